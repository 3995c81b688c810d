"""Snapshots built by a real scheduler and executors, in a folder and on moto's S3 server.

Each is a process of its own on loopback, with dummy credentials. The sizes are shrunk, so that
a few thousand rows make many tasks and take every spilling path.
"""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
import pytest
from differential import on_cluster
from local_cluster import Cluster, Server
from proxy import Proxy
from reading import Reader, batches_in
from sharding import TUNING, write_days

TOKENIZER = Path(__file__).resolve().parents[2] / "queries/data/tokenizer/tokenizer.json"
SMALL = ["--tuning", "run_bytes=131072,block_bytes=2048,part_bytes=65536,partition_bytes=131072"]
EVENTS = 12_000
SPECS = {
    "row-wise": "SELECT id, ln(1 + item) AS x FROM 'events' WHERE id % 7 > 0 ORDER BY random()",
    "join": "SELECT e.id, u.age FROM 'events' e JOIN 'users.parquet' u ON u.id = e.user_id"
    " ORDER BY random()",
    "history": "SELECT user_id, array_agg(item ORDER BY id) AS items FROM 'events'"
    " GROUP BY user_id ORDER BY random()",
    "window": "SELECT id, sum(item) OVER (PARTITION BY user_id ORDER BY id) AS n FROM 'events'"
    " ORDER BY random()",
    "as-of": "SELECT a.id, b.item FROM 'events' a ASOF JOIN 'events' b"
    " ON a.user_id = b.user_id AND a.id > b.id ORDER BY random()",
    "fitted": "SELECT id, categorify(item) AS item, standardize(id) AS z,"
    f" tokenize(words, '{TOKENIZER}') AS ids FROM 'events' ORDER BY random()",
}
OTHER_SHAPES = {
    "sorted": "SELECT id, (SELECT median(item) FROM 'events') AS m, (SELECT avg(id) FROM 'events')"
    " AS a, rank() OVER (PARTITION BY item % 3 ORDER BY id) AS r FROM 'events' ORDER BY item, id",
    "grouped": "SELECT id FROM 'events' WHERE random() < $share ORDER BY item % 3, random()",
    "bucketed": "SET loader.bucket_by = 'xs'; SET loader.max_tokens = 999;"
    " SELECT range(id % 9) AS xs FROM 'events'",
    "packed": "SET loader.pack = 32; SELECT range(id % 9) AS xs FROM 'events' ORDER BY random()",
    "sampled and packed": "SET loader.sample_by = 'w'; SET loader.pack = 32;"
    " SET loader.pack_mode = 'split'; SELECT range(id % 40) AS xs, id % 4 / 2.0 AS w FROM 'events'",
    "interleaved": "SET loader.steps_per_epoch = 9; CREATE VIEW a AS SELECT id FROM 'events';"
    " CREATE VIEW b AS SELECT max(id) AS id FROM 'events' GROUP BY item;"
    " SELECT id FROM interleave(a => 3, b => 1)",
    "lookup": "CREATE VIEW t AS SELECT value AS k, value + 1 AS v FROM range(30000);"
    " SELECT id, v FROM (SELECT value AS id, lookup(value % 30000, 't', missing => 'zero') AS v"
    " FROM range(90000)) WHERE v >= 0 ORDER BY random()",
    "learned from a lookup": "CREATE TABLE t AS SELECT id, age / 9 AS band FROM 'users.parquet';"
    " CREATE VIEW named AS SELECT id, categorify(band, name => 'band') AS band FROM t;"
    " SELECT x FROM (SELECT standardize(lookup(user_id, 'named'), name => 'x') AS x FROM 'events')"
    " WHERE x < 9 UNION ALL SELECT * FROM (VALUES (lookup(5, 'named')))",
    "empty": "SELECT id FROM 'events' WHERE id < 0 ORDER BY random()",
}
SLOW = "SELECT value AS id, md5(repeat(value::TEXT, 99)) AS x FROM range(150000) ORDER BY random()"


@pytest.fixture(scope="module")
def proxy():
    moto = Server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"])
    proxy = Proxy(int(moto.wait_for(r"Running on http://127.0.0.1:(\d+)")[1]))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(urllib.request.Request(f"{proxy.url}/bucket", method="PUT")).close()
    yield proxy
    proxy.close()
    moto.stop()


def write_tables(folder):
    rng = np.random.default_rng(0)
    events = {
        "id": np.arange(EVENTS),
        "user_id": rng.integers(0, 4000, EVENTS),
        "item": rng.integers(0, 300, EVENTS),
        "words": rng.choice(["where is my card", "hello", "top up failed again"], EVENTS),
    }
    (folder / "events").mkdir()
    for part in range(4):
        rows = pa.table(events).slice(part * EVENTS // 4, EVENTS // 4)
        pq.write_table(rows, folder / f"events/{part}.parquet", compression="none")
    users = {"id": np.arange(4000), "age": rng.integers(16, 90, 4000)}
    pq.write_table(pa.table(users), folder / "users.parquet")


@pytest.fixture(scope="module")
def client(program, proxy, tmp_path_factory):
    write_tables(folder := tmp_path_factory.mktemp("cluster"))
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    return Reader(program, folder, {"HOME": str(folder), "AWS_ENDPOINT_URL": proxy.url, **keys})


@pytest.fixture
def cluster(client):
    with Cluster(Path(client.program).resolve(), client.env) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def clusters(client):
    program, flags = Path(client.program).resolve(), ["--threads", 1, "--memory", "256MiB"]
    with Cluster(program, client.env) as one, Cluster(program, client.env) as three:
        yield {1: one.add(1, *flags), 3: three.add(3, *flags)}


def prepare(client, sql, cache, cluster, *flags):
    flags = ["--cache", cache, "--cluster", cluster.address, *flags]
    return client.start("prepare", "-c", sql, *tuned(flags))


def tuned(flags):
    return flags if "--tuning" in flags else [*SMALL, *flags]


def succeed(client, child):
    client.finish(child)
    assert child.returncode == 0 and "built a snapshot" in client.messages, client.messages


def fail(client, child, status):
    client.finish(child)
    assert child.returncode == status, client.messages
    return client.messages


def assert_as_local(client, sql, cache, *flags):
    flags = ["-c", sql, "--out", "-", "--epochs", 2, *tuned(flags)]
    cached = client.run(*flags, "--cache", cache, "--stats", "stats.json")
    assert json.loads((client.folder / "stats.json").read_text())["cache_hit"]
    assert cached == client.run(*flags)
    return cached


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("executors", [1, 3])
def test_any_number_of_executors_give_the_batches_of_none(client, clusters, name, executors):
    cache = f"s3://bucket/{name}{executors}"
    succeed(client, prepare(client, SPECS[name], cache, clusters[executors]))
    assert assert_as_local(client, SPECS[name], cache)


@pytest.mark.parametrize("name", ["join", "fitted"])
def test_a_run_on_a_cluster_s_snapshot_resumes_with_it_and_without(client, clusters, name):
    cache = ["--cache", f"s3://bucket/resumed-{name}"]
    succeed(client, prepare(client, SPECS[name], cache[1], clusters[3]))
    flags = ["-c", SPECS[name], "--out", "-", *SMALL]
    first = client.run(*flags, *cache, "--steps=5", "--save-state=state.json")
    for rest in (cache, []):
        assert first + client.run(*flags, *rest, "--resume=state.json") == client.run(*flags)


@pytest.mark.parametrize(
    "flags",
    [
        ["--global-batch=128", "--world=2", "--pack=16", "--pack-mode=concat"],
        ["--sample-by=w", "--bucket-by=xs"],
        ["--pack=64"],
    ],
)
def test_lanes_draws_and_skipped_rows_from_a_store(client, flags):
    sql = "SELECT range(id % 40) AS xs, id % 4 / 2.0 AS w FROM 'events' ORDER BY random()"
    cache, flags = f"s3://bucket/{len(flags)}-flags", [*flags, "--skip-rows=1,2,3,5000"]
    client.run("prepare", "-c", sql, *SMALL, *flags, "--cache", cache)
    assert assert_as_local(client, sql, cache, *flags)


@pytest.mark.parametrize("name", [*SPECS, *OTHER_SHAPES])
def test_every_shape_in_a_shared_folder(client, clusters, tmp_path, name):
    sql = (SPECS | OTHER_SHAPES)[name]
    flags = ["--param", "share=0.5", "--seed", 3] if "$share" in sql else []
    succeed(client, prepare(client, sql, tmp_path, clusters[3], *flags))
    assert bool(assert_as_local(client, sql, tmp_path, *flags)) == (name != "empty")
    if name in ("packed", "sampled and packed", "interleaved", "grouped"):
        trace = ["trace", "-c", sql, *SMALL, *flags, "--step", 1]
        assert client.run(*trace, "--cache", tmp_path) == client.run(*trace)
    assert {path.suffix for path in tmp_path.rglob("*.*")} <= {".snapshot", ".part", ".shard"}
    client.run("cache", "clear", tmp_path)
    assert not list(tmp_path.iterdir())


def test_random_queries_give_the_same_bytes_on_executors_with_unlike_limits(program):
    with on_cluster.clusters(Path(program).resolve()) as addresses:
        counts, different = on_cluster.compare(range(42, 58), addresses)
    assert not different, "\n".join(different)
    assert counts["with rows"] > 8 and counts["with spilling forced"] == 8


def test_fitted_state_from_the_client_reaches_the_executors(client, clusters, tmp_path):
    sql = "SELECT id FROM 'events' WHERE categorify(item, name => 'i') % 2 = {} ORDER BY random()"
    cache, saved = tmp_path / "cache", tmp_path / "fitted"
    client.run("prepare", "-c", sql.format(0), *SMALL, "--cache", cache, "--save-fitted", saved)
    for flags in ([], ["--fitted", saved]):
        succeed(client, prepare(client, sql.format(1), cache, clusters[3], *flags))
        assert assert_as_local(client, sql.format(1), cache, *flags)


def test_a_warning_of_a_task_reaches_the_client(client, clusters, tmp_path):
    times = pa.array([1], pa.timestamp("ns"))
    path = tmp_path / "times.parquet"
    pq.write_table(pa.table({"t": times}), path, use_deprecated_int96_timestamps=True)
    sql = f"SELECT t FROM '{path}'"
    succeed(client, prepare(client, sql, tmp_path / "cache", clusters[1]))
    assert "[time_precision]" in client.messages
    strict = prepare(client, sql, tmp_path / "other", clusters[1], "--strict")
    assert "[time_precision]" in fail(client, strict, 1)


def test_the_work_is_shared_and_now_is_one_moment(client, clusters, tmp_path):
    sql, executors = SLOW.replace(" AS x", " AS x, now() AS at"), clusters[3].executors
    before = [executor.tasks() for executor in executors]
    succeed(client, prepare(client, sql, tmp_path, clusters[3]))
    assert all(executor.tasks() > count for executor, count in zip(executors, before, strict=True))
    batches = batches_in(client.run("-c", sql, *SMALL, "--cache", tmp_path, "--out", "-"))
    assert len({int(moment) for batch in batches for moment in np.unique(batch["at"])}) == 1


MIXINGS = {
    "mixed": "run_bytes=16384,block_bytes=8192,part_bytes=65536,partition_bytes=131072",
    "volumes": "run_bytes=16384,block_bytes=4096,part_bytes=65536,large_windows=4",
}


@pytest.mark.parametrize("mixing", MIXINGS)
@pytest.mark.parametrize("name", ["row-wise", "join"])
def test_only_the_finished_rows_go_to_the_cache(client, clusters, proxy, name, mixing):
    cache, flags = f"s3://bucket/{name}-{mixing}", ["--tuning", MIXINGS[mixing]]
    proxy.requests.clear()
    succeed(client, prepare(client, SPECS[name], cache, clusters[3], *flags, "--stats", "s.json"))
    size = json.loads((client.folder / "s.json").read_text())["snapshot_bytes"]
    puts = [(it[1], int(it[3]["Content-Length"])) for it in proxy.requests if it[0] == "PUT"]
    words = {path.rpartition(".")[2] for path, _ in puts}
    assert words <= {"shard", "part", "snapshot", "provenance", "building", "needs", "reading"}
    if name == "join":
        assert sum(bytes for path, bytes in puts if path.endswith(".part")) == size
    assert assert_as_local(client, SPECS[name], cache, *flags)


def test_rows_that_were_expected_to_need_mixing_still_reach_the_cache(client, clusters, tmp_path):
    sql = "SELECT max(id) AS id FROM 'events' GROUP BY id HAVING id % 100 = 0 ORDER BY random()"
    flags = ["--tuning", MIXINGS["mixed"]]
    succeed(client, prepare(client, sql, tmp_path, clusters[3], *flags))
    assert assert_as_local(client, sql, tmp_path, *flags)


def test_ranks_and_a_cluster_reuse_each_other_s_shards(client, clusters, tmp_path):
    def shards(days, *flags):
        write_days(days, tmp_path / "days")
        sql = f"SELECT id, x FROM '{tmp_path}/days' ORDER BY random()"
        flags = ["--cache", tmp_path / "cache", "--tuning", TUNING, *flags]
        client.run("prepare", "-c", sql, *flags, "--stats", "s.json")
        assert assert_as_local(client, sql, *flags[1:4])
        stats = json.loads((client.folder / "s.json").read_text())
        return stats["shards_built"], stats["shards_reused"]

    assert shards([0, 1]) == (2, 0)
    assert shards([2, 3, 4], "--cluster", clusters[3].address) == (3, 2)
    assert shards([5]) == (1, 5)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_only_the_client_lists_and_inspects(client, clusters, proxy, kind):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for number in range(6):
        rows, path = pd.DataFrame({"id": range(number * 50, number * 50 + 50)}), client.folder / "f"
        match kind:
            case "csv":
                rows.assign(x="1,5", day="31.01.2024").to_csv(path, index=False, sep=";")
            case "jsonl":
                rows.assign(x=0.5 if number else 1).to_json(path, orient="records", lines=True)
            case "parquet":
                rows.assign(x=number * 999).to_parquet(path)
        url = f"{proxy.url}/bucket/{kind}/{number}.{kind}"
        headers = {"Content-Type": "application/octet-stream"}
        opener.open(urllib.request.Request(url, path.read_bytes(), headers, method="PUT")).close()
    sql, cache = f"SELECT * FROM 's3://bucket/{kind}/*' ORDER BY random()", f"s3://bucket/c-{kind}"

    def requests(*arguments):
        proxy.requests.clear()
        client.run("prepare", "-c", sql, *SMALL, *arguments)
        paths = [urllib.parse.unquote(it[1]) for it in proxy.requests]
        return [sum(word in it for it in paths) for word in (f"prefix={kind}/", f"/bucket/{kind}/")]

    alone = requests("--cache", f"c-{kind}")
    shared = requests("--cache", cache, "--cluster", clusters[3].address)
    # An executor reads one footer of each schema.
    assert shared[0] == alone[0] > 0 and shared[1] <= alone[1] + 3 * (kind == "parquet")
    assert assert_as_local(client, sql, cache)


def test_builds_that_overlap_are_each_planned_once_and_leave_no_rows(client, cluster, tmp_path):
    executor = cluster.add(1, "--threads", 1).executors[0]
    children = [prepare(client, SPECS[it], tmp_path, cluster) for it in ("join", "window", "as-of")]
    for child in children:
        succeed(client, child)
    assert executor.said().count("planning") == 3
    deadline = time.monotonic() + 30
    while list(Path(cluster.spill.name).glob("*/rows-*")):
        assert time.monotonic() < deadline, "the shuffle's files outlast their builds"
        time.sleep(0.05)


def test_a_large_vocabulary_reaches_the_executors_in_pieces(client, clusters, tmp_path):
    sql = """SELECT value FROM range(30000)
        WHERE categorify(repeat(value::TEXT, 40), name => 'v') % 7 = 0 ORDER BY random()"""
    client.run("prepare", "-c", sql, "--save-fitted", tmp_path / "f")
    succeed(client, prepare(client, sql, tmp_path / "c", clusters[3], "--fitted", tmp_path / "f"))
    assert assert_as_local(client, sql, tmp_path / "c", "--fitted", tmp_path / "f")


def test_a_later_executor_removes_what_a_killed_one_left(cluster):
    first, _ = cluster.add(2).executors
    first.stop()
    cluster.add(1)
    assert len(os.listdir(cluster.spill.name)) == 2


def test_all_must_have_the_same_secret(client, tmp_path):
    def having(secret):
        return Reader(client.program, client.folder, {"SQL_LOADER_CLUSTER_SECRET": secret})

    with Cluster(Path(client.program).resolve(), having("right").env).add(2) as cluster:
        for other in map(having, ["", "wrong"]):
            joining = other.start("cluster", "executor", "--scheduler", cluster.address)
            for child in [joining, prepare(other, "SELECT 1 AS x", tmp_path, cluster)]:
                assert "does not have the same secret" in fail(other, child, 2)
        executor = cluster.executors[0].wait_for(r"the executor (\S+)")[1]
        for address in [cluster.address, executor]:
            with pytest.raises(flight.FlightUnauthenticatedError):
                flight.connect(f"grpc://{address}").do_get(flight.Ticket(b""))
        succeed(right := having("right"), prepare(right, SPECS["join"], tmp_path, cluster))
        assert "right" not in "".join(it.said() for it in [cluster.scheduler, *cluster.executors])


@pytest.mark.parametrize("tuning", [SMALL[1], MIXINGS["volumes"]])
@pytest.mark.parametrize("views", [False, True])
def test_ranks_keep_their_downloads_within_cache_size(client, proxy, tmp_path, tuning, views):
    sql = OTHER_SHAPES["interleaved"].replace("= 9", "= 16") if views else SPECS["row-wise"]
    flags = ["-c", sql, "--tuning", tuning, "--cache", "s3://bucket/kept"]
    client.run("prepare", *flags)

    def fetched(*more):
        proxy.requests.clear()
        batches = client.run(*flags, *more, "--out", "-")
        rows = [it[2] for it in proxy.requests if it[2] and it[2] != "bytes=0-35"]
        spans = [span[6:].split("-") for span in rows]
        return batches, sum(int(last) - int(first) + 1 for first, last in spans)

    (expected, size), local = fetched("--epoch", 1), ["--local-cache", tmp_path / "all"]
    assert sum(fetched(*local, "--world", 2, "--rank", it)[1] for it in range(2)) > 0
    assert fetched(*local, "--epoch", 1) == (expected, 0)
    for path in (tmp_path / "all").glob("*.blocks"):
        path.write_bytes(b"?" + path.read_bytes()[:-1])
    assert fetched(*local, "--epoch", 1)[0] == expected

    bound = sum(it.stat().st_size for it in (tmp_path / "all").glob("*.blocks")) * 2 // 3
    for _ in range(2):
        batches, rest = fetched(*local, "--cache-size", bound, "--epoch", 1)
        assert batches == expected and 0 < rest <= size
        assert 0 < sum(it.stat().st_size for it in (tmp_path / "all").glob("*.blocks")) <= bound
    refused = client.start("-c", sql, "--cache", tmp_path, *local)
    assert "needs a cache in a store" in fail(client, refused, 2)


def test_ctrl_c_cancels_the_job(client, cluster, tmp_path):
    executor = cluster.add(1, "--threads", 1).executors[0]
    child = prepare(client, SLOW.replace("150000", "50000000"), tmp_path, cluster)
    executor.wait_for("wrote")
    child.send_signal(signal.SIGINT)
    assert "interrupted" in fail(client, child, 130)
    # With its one slot, the executor could not build this if it were still at the other.
    succeed(client, prepare(client, SPECS["row-wise"], tmp_path, cluster))
    tasks = executor.tasks()
    time.sleep(0.5)
    assert executor.tasks() == tasks < 1000
    assert len({path.name.split(".")[0] for path in tmp_path.glob("v*")}) == 1


def test_an_executor_keeps_to_its_memory(client, cluster, tmp_path):
    executor = cluster.add(1, "--memory", "160MiB", "--threads", 8).executors[0]
    sql = """SELECT a.value AS id, repeat('x', 2000) || b.value AS x FROM range(150000) a
             JOIN (SELECT value, repeat('y', 2000) || value AS y FROM range(150000)) b
             ON a.value = b.value AND b.y > a.value::TEXT ORDER BY random()"""
    flags = ["--cache", tmp_path, "--cluster", cluster.address, "--stats", "stats.json"]
    succeed(client, client.start("prepare", "-c", sql, *flags))
    stats = json.loads((client.folder / "stats.json").read_text())
    assert executor.peak_mib() <= 160 < stats["snapshot_bytes"] / 2**20
    assert stats["memory"]["total"]["peak_bytes"] < 2**20, "rows passed through the client"


def test_four_ranks_each_read_their_share_of_the_bucket(client, clusters, proxy):
    rows, tuning = (
        800_000,
        ["--tuning", "run_bytes=2097152,block_bytes=4096,partition_bytes=2097152"],
    )
    sql = f"SELECT value AS id, array_repeat(value, 6) AS x FROM range({rows}) ORDER BY random()"
    cache = "s3://bucket/ranks"
    succeed(client, prepare(client, sql, cache, clusters[3], *tuning, "--stats", "stats.json"))
    size = json.loads((client.folder / "stats.json").read_text())["snapshot_bytes"]
    ids, steps = [], set()
    for rank in range(4):
        proxy.requests.clear()
        flags = ["--cache", cache, "--world", 4, "--rank", rank, "--out", "-", "--tensors", "id"]
        batches = [batch["id"] for batch in batches_in(client.run("-c", sql, *tuning, *flags))]
        ids += batches
        steps.add(len(batches))
        spans = [span[6:].split("-") for _, path, span, _ in proxy.requests if ".part" in path]
        reads = [int(last) - int(first) + 1 for first, last in spans]
        assert size / 4 <= sum(reads) * 1.01 <= 1.3 * size / 4
        assert np.mean(reads) > 30 * 4096
    assert len(steps) == 1
    assert np.array_equal(np.sort(np.concatenate(ids)), np.arange(rows))


def test_a_reader_need_not_write_and_one_that_may_is_spared_by_clear(client, clusters, proxy):
    sql, cache = "SELECT value AS id FROM range(50000) ORDER BY random()", "s3://bucket/spared"
    succeed(client, prepare(client, sql, cache, clusters[1]))
    proxy.choose_fault = lambda request, _: None if request[0] in ("GET", "HEAD") else "403"
    try:
        expected = assert_as_local(client, sql, cache)
    finally:
        proxy.choose_fault = lambda *_: None
    stalled = client.start("-c", sql, *SMALL, "--out", "-", "--epochs", 2, "--cache", cache)
    first = os.read(stalled.stdout.fileno(), 8)
    client.run("cache", "clear", cache)
    assert first + client.finish(stalled) == expected
    assert "50,000" in client.run("cache", "list", cache).decode()
    client.run("cache", "clear", cache)
    assert "50,000" not in client.run("cache", "list", cache).decode()


def test_a_damaged_part_is_never_delivered(client, clusters, tmp_path):
    sql = SPECS["history"]
    succeed(client, prepare(client, sql, tmp_path, clusters[1]))
    part = next(tmp_path.glob("*.part"))
    part.write_bytes(b"?" + part.read_bytes()[:-1])
    flags = ["-c", sql, *SMALL, "--cache", tmp_path]
    assert "does not match its checksum" in fail(client, client.start(*flags), 1)
    succeed(client, prepare(client, sql, tmp_path, clusters[1]))
    next(tmp_path.glob("*.part")).unlink()
    rebuilt = client.run(*flags, "--out", "-")
    assert "a part is missing; building it again" in client.messages
    assert rebuilt == client.run("-c", sql, *SMALL, "--out", "-")
    assert not list(tmp_path.glob("*.part"))


def test_an_error_in_the_data_comes_back_whole(client, clusters, tmp_path):
    sql = "SELECT words::INT AS n FROM 'events'"
    message = fail(client, prepare(client, sql, tmp_path, clusters[3]), 1)
    assert re.search(r"^error: on the executor 127.0.0.1:\d+: .*Cannot cast string '", message)
    assert not list(tmp_path.rglob("*.*"))


def test_an_unreachable_scheduler_is_named(client, proxy, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{unused.getsockname()[1]}", proxy.url):
            flags = ["--cache", tmp_path, "--cluster", address]
            message = fail(client, client.start("prepare", "-c", "SELECT 1 AS x", *flags), 1)
            assert f"cannot reach a scheduler at {address}" in message
    without_cache = client.start("-c", "SELECT 1 AS x", "--cluster", "127.0.0.1:1")
    assert "--cache" in fail(client, without_cache, 2)


def test_another_version_is_named(client, cluster, tmp_path):
    later = ["--tuning", "later_protocol=1"]
    cluster.add(1, *later)
    message = fail(client, prepare(client, "SELECT 1 AS x", tmp_path, cluster), 2)
    assert re.search(r"the executor \S+ runs loader .*6\), and the client runs .*5\)", message)
    message = fail(client, prepare(client, "SELECT 1 AS x", tmp_path, cluster, *later), 2)
    assert re.search(r"the scheduler runs loader .*5\), and the client runs .*6\)", message)


def test_what_an_executor_cannot_see_is_named(client, cluster, tmp_path):
    hidden = tmp_path / "hidden"
    hidden.mkdir()
    script = 'mount -t tmpfs none "$0" && exec "$@"'
    wrapper = ["/usr/bin/unshare", "--map-root-user", "--mount", "/bin/sh", "-c", script, hidden]
    if subprocess.run([*wrapper, "/bin/true"], capture_output=True).returncode:
        pytest.skip("this system gives no private mounts")
    cluster.add(1, wrapper=wrapper)
    (hidden / "rows.csv").write_text("x\n1\n")
    sql = f"SELECT x FROM '{hidden}/rows.csv'"
    message = fail(client, prepare(client, sql, tmp_path / "cache", cluster), 2)
    assert "on the executor" in message and "rows.csv" in message and "same paths" in message
    message = fail(client, prepare(client, "SELECT 1 AS x", hidden / "cache", cluster), 2)
    assert f"cannot see {hidden}/cache/" in message


def test_a_delta_table_tar_shards_and_bad_lines(client, clusters, monkeypatch):
    from test_delta import write_history
    from test_webdataset import write_shards

    monkeypatch.chdir(client.folder)
    write_history(random.Random(0), ["word"])
    write_shards(3, samples=100)
    client.write("lines.jsonl", "".join(f'{{"id": {n}{"}" * (n != 7)}\n' for n in range(900)))
    sql = """SELECT id FROM 't' UNION ALL SELECT cls FROM 'data/{000..002}.tar'
             UNION ALL SELECT file_row_number FROM read_json('lines.jsonl', file_row_number => true)
             ORDER BY random()"""
    flags = ["-c", sql, *SMALL, "--on-error", "skip", "--out", "-"]
    built = client.run(*flags, "--cache", "sources", "--cluster", clusters[3].address)
    assert built == client.run(*flags) and "1 row left out as bad" in client.messages
