"""A cache's shards save work, and whichever of them it holds, the batches are a fresh run's."""

import json
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import sql_loader
from sharding import ROWS, SQL, TUNING, ids, loader, plain, rows_of, run, write_days

pytestmark = pytest.mark.filterwarnings("error::sql_loader.LoaderWarning")
TOKENIZER = Path(__file__).parents[2] / "queries/data/tokenizer"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cached(sql=SQL, **settings):
    """The shards that were built and found, for batches that must be those of a fresh run."""
    batches, built, reused = run(sql, cache="cache", **settings)
    assert batches == run(sql, **settings)[0]
    return built, reused


def shards():
    return sorted(Path("cache/shards").glob("*.shard"))


def cache_bytes():
    return sum(path.stat().st_size for path in Path("cache").rglob("*") if path.is_file())


ROW_WISE = [
    (SQL, {}),
    ("SELECT id FROM 'data' WHERE k < 5", {}),
    ("SELECT id, unnest(tokens[1:2]) AS t FROM 'data' WHERE k = 1 ORDER BY random()", {}),
    ("SELECT id, name FROM 'data' JOIN 'small.parquet' USING (k) ORDER BY random()", {}),
    ("SELECT id, tokens FROM 'data' WHERE k < 2 ORDER BY random()", {"bucket_by": "tokens"}),
]


@pytest.mark.parametrize(("sql", "settings"), ROW_WISE)
def test_a_file_that_comes_changes_or_goes_costs_only_its_own_shards(sql, settings):
    pq.write_table(pa.table({"k": range(7), "name": range(10, 17)}), "small.parquet")
    write_days([1, 2, 4, 5])
    assert cached(sql, **settings) == (4, 0)
    write_days([3])
    assert cached(sql, **settings) == (1, 4)
    Path("data/0001.parquet").unlink()
    assert cached(sql, **settings) == (0, 4)
    pq.write_table(rows_of(9), "data/0004.parquet", write_statistics=False)
    assert cached(sql, **settings) == (1, 3)


def test_touched_renamed_and_copied_files_are_not_built_again():
    write_days(range(4))
    cached()
    Path("data/0002.parquet").touch()
    Path("data/0000.parquet").rename("data/0009.parquet")
    assert cached() == (0, 4)
    shutil.copytree("data", "copy")
    assert cached(SQL.replace("data", "copy")) == (0, 4)


def test_a_file_of_the_same_size_and_other_bytes_is_built():
    Path("data").mkdir()
    for digit in "12":
        Path("data/a.csv").write_text("id,x\n" + f"{digit},5\n" * 3)
        assert cached() == (1, 0)


def test_the_small_side_of_a_join_and_a_join_to_itself_count_whole():
    write_days(range(3))
    for first in (10, 20):
        pq.write_table(pa.table({"k": range(7), "name": range(first, first + 7)}), "small.parquet")
        assert cached(ROW_WISE[3][0]) == (3, 0)
    sql = "SELECT a.id, b.x FROM 'data' a JOIN 'data' b ON b.id = a.k + 3000 AND b.id < 3007"
    cached(sql)
    write_days([3])
    assert cached(sql)[1] == 0


def twin(random):
    """One of many queries that differ in little: a name, a side, a type or an order."""
    pick, names = random.choice, random.sample(["id", "k", "x"], 3)
    inner = ", ".join(f"{column} AS {name}" for column, name in zip(names, "abc", strict=True))
    source = f"(SELECT {inner} FROM '{pick(['texts', 'data'])}' WHERE k {pick('<>')} 3)"
    one, other = random.sample("abc", 2)
    value = pick(
        [
            f"{one} - {other}",
            f"{one} + {pick(['1', '1.0', '2'])}",
            f"CAST({one} AS {pick(['INT', 'FLOAT'])})",
            f"named_struct('{one}', {other})",
            f"list_transform([{one}, {other}], v -> v - {pick('abc')})",
            f"hash_fraction({one}::BIGINT)",
            f"{one} - (SELECT {pick(['min', 'max'])}(name) FROM 'small.parquet')",
            f"{one} + random()",
        ]
    )
    return pick(
        [
            f"SELECT {value} AS v FROM {source}",
            f"SELECT {value} AS v FROM {source} ORDER BY random()",
            f"SELECT {value} AS v, name FROM {source} JOIN 'small.parquet' ON {one} = k",
            f"SELECT {one}::BIGINT % 3 AS g, sum({other}) AS s FROM {source} GROUP BY 1",
        ]
    )


def test_like_queries_in_one_cache_never_get_each_other_s_rows():
    pq.write_table(pa.table({"k": range(7), "name": range(10, 17)}), "small.parquet")
    write_days(range(1))
    write_texts(range(1))
    draws = random.Random(0)
    counts = [cached(twin(draws), batch=ROWS, seed=draws.randrange(2)) for _ in range(150)]
    assert sum(built for built, _ in counts) > 60


def test_draws_are_those_of_a_fresh_run_when_files_come_before():
    sql = "SELECT id FROM 'data' WHERE random() < 0.5 ORDER BY random()"
    write_days([1, 2, 3])
    cached(sql)
    write_days([4])
    assert cached(sql)[1] > 0
    write_days([0])
    cached(sql)


def test_names_that_reach_the_rows_are_part_of_the_key():
    write_days([0], "data/day=1")
    Path("blobs").mkdir()
    Path("blobs/a").write_text("one")
    queries = ["SELECT id, day FROM 'data'", "SELECT path, bytes FROM read_files('blobs')"]
    assert [cached(sql) for sql in queries] == [(1, 0)] * 2
    Path("data/day=1").rename("data/day=2")
    Path("blobs/a").rename("blobs/b")
    assert [cached(sql) for sql in queries] == [(1, 0)] * 2


def test_a_new_csv_file_that_changes_how_the_others_are_read_builds_them_again():
    Path("data").mkdir()
    Path("data/a.csv").write_text("id,x\n" + "1, tok\n2, tok\n" * 2000)
    Path("data/b.csv").write_text("id,x\n" + "3,7\n" * 2000)
    sql = "SELECT id FROM read_csv('data', header => true)"
    cached(sql)
    Path("data/c.csv").write_text("id,x\n" + "0.5,7\n" * 2000)
    assert cached(sql)[1] == 0


def test_an_append_mixes_only_the_last_group_again():
    write_days(range(90))
    whole, _ = cached()
    assert whole > 90
    write_days([90])
    built, reused = cached()
    assert 1 < built < whole / 4 and reused > 90


def test_many_small_files_are_kept_in_runs():
    write_days(range(0, 200, 2), rows=3)
    tuning = TUNING.replace("partition_bytes=32768", "partition_bytes=800000")
    whole, _ = cached(tuning=tuning)
    assert 3 < whole < 30
    write_days([101], rows=3)
    assert cached(tuning=tuning)[0] <= 3


def write_texts(days):
    Path("texts").mkdir(exist_ok=True)
    for day in days:
        table = rows_of(day).drop_columns("tokens")
        texts = pa.array(["my card is late " * (1 + row % 4) for row in range(ROWS)])
        pyarrow.csv.write_csv(table.append_column("text", texts), f"texts/{day}.csv")


@pytest.mark.parametrize(
    ("sql", "settings"),
    [
        ("SELECT k, sum(x) AS x, array_agg(id) AS ids FROM 'texts' GROUP BY k", {}),
        ("SELECT count(*) AS n, avg(x) AS x FROM 'texts'", {}),
        ("SELECT a.id, b.x FROM 'texts' a JOIN 'texts' b USING (id) ORDER BY random()", {}),
        ("SELECT id, avg(x) OVER (PARTITION BY k ORDER BY id) AS x FROM 'texts'", {}),
        (f"SELECT tokenize(text, '{TOKENIZER}') AS t FROM 'texts' ORDER BY random()", {"pack": 64}),
    ],
)
def test_parsed_and_tokenized_inputs_are_kept_for_the_next_build(sql, settings):
    write_texts(range(5))
    whole, _ = cached(sql, **settings)
    write_texts([5])
    built, reused = cached(sql, **settings)
    assert 0 < built <= whole / 2 and reused >= whole / 2


def test_the_input_of_a_fit_is_kept_and_cheap_inputs_are_not():
    sql = "SELECT standardize(x) AS x FROM 'texts'"
    write_texts(range(5))
    cached(sql)
    write_texts([5])
    assert cached(sql)[1] > 0
    write_days(range(5))
    assert cached("SELECT k, sum(x) AS x FROM 'data' GROUP BY k") == (0, 0)


def test_cut_tokens_are_counted_whoever_built_the_shard():
    sql = f"SELECT tokenize(text, '{TOKENIZER}', max_length => 8) AS t FROM 'texts'"

    def cut(**settings):
        with loader(sql, **settings) as opened:
            opened.prepare()
            return opened.stats()["truncated_tokens"]

    write_texts(range(2))
    cut(cache="cache")
    write_texts([2])
    assert cut(cache="cache") == cut(cache="cache") == cut() > 0


@pytest.mark.parametrize("keeps_snapshot", [True, False])
@pytest.mark.parametrize("harm", ["remove", "cut", "empty", "copy", "head"])
def test_a_harmed_shard_is_built_again_and_alone(harm, keeps_snapshot):
    write_days(range(3))
    expected = run(cache="cache")[0]
    victim, other, _ = shards()
    sound = victim.read_bytes()
    harmed = {"cut": sound[:999], "empty": b"", "copy": other.read_bytes(), "head": sound[:-1]}
    victim.write_bytes(harmed[harm]) if harm in harmed else victim.unlink()
    if not keeps_snapshot:
        next(Path("cache").glob("*.snapshot")).unlink()
    batches, built, _ = run(cache="cache", allow="damaged_cache")
    # The snapshot has its own copy of a shard's head.
    assert batches == expected and built == (0 if harm == "head" and keeps_snapshot else 1)


def test_a_damaged_block_ends_the_run_and_costs_one_shard():
    write_days(range(3))
    expected = run(cache="cache")[0]
    damaged = bytearray(shards()[0].read_bytes())
    damaged[500] ^= 1
    shards()[0].write_bytes(damaged)
    with pytest.raises(sql_loader.Error, match="damaged"):
        run(cache="cache")
    assert run(cache="cache", allow="damaged_cache") == (expected, 1, 2)


def test_builders_that_are_killed_keep_what_they_finished_and_leave_no_litter(reader):
    write_days(range(60))
    prepare = ["prepare", "-c", SQL, "--cache", "cache", "--tuning", TUNING]
    expected, draws, kept = run()[0], random.Random(0), []
    for _ in range(6):
        reader.run("cache", "clear", "cache") if Path("cache").exists() else None
        builders, wanted = [reader.start(*prepare) for _ in range(2)], draws.randrange(1, 60)
        while len(shards()) < wanted and builders[0].poll() is None:
            time.sleep(0.001)
        for builder in builders:
            builder.kill()
            reader.finish(builder)
        finished = len(shards())
        batches, _, reused = run(cache="cache")
        assert batches == expected and reused in (0, finished)
        assert not list(Path("cache").rglob("*.draft"))
        kept.append(reused)
    assert max(kept) > 0
    reader.run("cache", "clear", "cache")
    assert list(Path("cache").iterdir()) == []


def test_ranks_share_the_building(reader):
    write_days(range(100))
    flags = ["-c", SQL, "--cache", "cache", "--tuning", TUNING, "--threads", 1, "--world", 2]
    ranks = [reader.start(*flags, "--rank", rank, "--stats", "/dev/stdout") for rank in (0, 1)]
    built = [json.loads(reader.finish(rank))["shards_built"] for rank in ranks]
    assert sum(built) == len(shards())


def test_a_full_disk_is_an_error_that_loses_no_finished_shard(program):
    def with_a_small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    write_days(range(3))
    write_days([3], rows=4 * ROWS)
    command = [program, "prepare", "-c", SQL, "--cache", "cache", "--tuning", TUNING, "--threads=1"]
    done = subprocess.run(command, preexec_fn=with_a_small_disk, capture_output=True, text=True)
    assert done.returncode == 1 and "free some space" in done.stderr
    assert not list(Path("cache").rglob("*.draft"))
    assert cached() == (1, 3)


def test_thirty_daily_runs_keep_the_bound_and_cut_off_no_reader():
    bound = 250_000
    write_days(range(3))
    old = loader(cache="cache", cache_size=bound)
    expected, batches = run()[0], iter(old)
    first = plain([next(batches)])
    for day in range(3, 33):
        write_days([day])
        Path(f"data/{day - 3:04}.parquet").unlink()
        _, built, _ = run(cache="cache", cache_size=bound)
        assert built == 1 and cache_bytes() <= bound
    assert first + plain(batches) == expected
    assert sorted(ids(old)) == list(range(3 * ROWS))


def test_what_was_used_least_recently_goes_first():
    def is_hit(number):
        with loader(f"SELECT value + {number} FROM range(9000)", **settings) as opened:
            opened.prepare()
            return opened.stats()["cache_hit"]

    settings = {"cache": "cache", "cache_size": 200_000}
    assert [is_hit(n) for n in (1, 2, 1, 3, 1, 2)] == [False, False, True, False, True, False]


def test_a_bound_that_is_too_small_for_what_is_in_use_is_told():
    write_days(range(3))
    with pytest.warns(sql_loader.LoaderWarning, match="cache_size"):
        assert run(cache="cache", cache_size=1000)[0] == run()[0]


def test_clear_spares_the_shards_of_a_snapshot_in_use(reader):
    write_days(range(3))
    run(cache="cache")
    write_days([3])
    with loader(cache="cache") as opened:
        opened.prepare()
        run("SELECT id FROM 'data'", cache="cache")
        assert b"removed 2 snapshots" in reader.run("cache", "clear", "cache")
        assert len(shards()) == 4 and plain(opened) == run()[0]
