"""Files that land while a job runs: which of them it reads, and that its ranks agree."""

import datetime
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import sql_loader
from sharding import ROWS, SQL, ids, loader, plain, write_days

pytestmark = pytest.mark.filterwarnings("error::sql_loader.LoaderWarning")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_days([0, 2, 4])


def days(batches):
    rows = ids(batches)
    found = sorted({row // ROWS for row in rows})
    assert len(rows) == len(set(rows)) == len(found) * ROWS
    return found


def take(opened, steps):
    return [batch for _, batch in zip(range(steps), opened, strict=False)]


@pytest.mark.parametrize("shuffle", ["global", "progressive", "streaming"])
def test_a_resumed_run_keeps_the_files_that_it_began_with(shuffle):
    whole, first = loader(shuffle=shuffle), loader(shuffle=shuffle)
    expected, taken = [plain(whole), plain(whole)], plain(take(first, 7))
    write_days([1, 9])
    second = loader(shuffle=shuffle)
    with pytest.warns(sql_loader.LoaderWarning, match="leaves out 2.*newer_files"):
        second.load_state_dict(first.state_dict())
    assert [taken + plain(second), plain(second)] == expected


def test_a_table_of_over_a_thousand_files_is_kept_by_their_times():
    Path("many").mkdir()
    for number in range(1002):
        Path(f"many/{number}.csv").write_text(f"id\n{number}\n")
        os.utime(f"many/{number}.csv", (1e9, 1e9 + number * (number < 1001)))
    sql = "SELECT id FROM 'many' ORDER BY random()"
    first = sql_loader.Loader(sql, batch=100)
    taken, state = take(first, 3), first.state_dict()
    assert len(str(state)) < 1000
    Path("many/0a.csv").write_text("id\n-1\n")
    second = sql_loader.Loader(sql, batch=100, allow="newer_files")
    second.load_state_dict(state)
    assert sorted(ids([*taken, *second])) == list(range(1002))


@pytest.mark.parametrize("change", ["remove", "rewrite"])
def test_a_file_that_went_or_changed_is_still_refused(change):
    first = loader()
    take(first, 2)
    write_days([1, 3])
    Path("data/0002.parquet").unlink() if change == "remove" else write_days([2], rows=5)
    second = loader()
    with pytest.raises(sql_loader.StateError, match="have changed"):
        second.load_state_dict(first.state_dict())
    assert len(second) >= 40


@pytest.mark.parametrize("shuffle", ["global", "progressive", "streaming"])
def test_refresh_takes_in_files_between_epochs_and_never_within_one(shuffle):
    settings = {"refresh": "epoch", "shuffle": shuffle}
    first = loader(**settings)
    taken, state = take(first, 3), first.state_dict()
    write_days([1])
    assert days(first) == [0, 2, 4] and days(first) == [0, 1, 2, 4]
    between = first.state_dict()
    write_days([3])
    second = loader(**settings)
    second.load_state_dict(state)
    assert days([*taken, *second]) == [0, 2, 4] and days(second) == [0, 1, 2, 3, 4]
    second.load_state_dict(between)
    assert second.epoch == 2 and days(second) == [0, 1, 2, 3, 4]


def test_refreshing_ranks_read_the_files_that_the_first_one_listed():
    ranks = [loader(refresh="epoch", cache="cache", rank=rank, world=2) for rank in (0, 1)]
    assert days([*ranks[0], *ranks[1]]) == [0, 2, 4]
    write_days([1])
    batches = list(ranks[0])
    assert ranks[0].stats()["shards_built"] == 1
    write_days([3])
    with pytest.warns(sql_loader.LoaderWarning, match="newer_files"):
        assert days([*batches, *ranks[1]]) == [0, 1, 2, 4]
    assert days([*ranks[1], *ranks[0]]) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("sql", "settings", "cure"),
    [
        ("SELECT categorify(k) FROM 'data'", {}, "--fitted"),
        (SQL, {"world": 2, "rank": 0}, "--cache"),
        (SQL, {"as_of": "2100-01-01"}, "one or the other"),
    ],
)
def test_refresh_is_refused_where_it_could_not_be_right(sql, settings, cure):
    with pytest.raises(sql_loader.Error, match=cure):
        loader(sql, refresh="epoch", **settings)


def test_as_of_leaves_out_newer_files_and_counts_them(monkeypatch):
    noon = datetime.datetime(2020, 5, 1, 12, tzinfo=datetime.timezone.utc).timestamp()
    os.utime("data/0002.parquet", (noon, noon))
    monkeypatch.setenv("TZ", "WEST+9")
    time.tzset()
    try:
        local = datetime.datetime.fromtimestamp(noon)
        for as_of in (noon, int(noon), "2020-05-02", "2020-05-01T07:00:00-05:00", local):
            with pytest.warns(sql_loader.LoaderWarning, match="2 files.*newer_files"):
                assert days(loader(as_of=as_of)) == [2]
    finally:
        monkeypatch.undo()
        time.tzset()


@pytest.mark.parametrize(("as_of", "problem"), [("2020-01-01", "no file"), (20200101, "a time")])
def test_a_wrong_as_of_is_refused(as_of, problem):
    with pytest.raises(sql_loader.SettingError, match=problem):
        loader(as_of=as_of)


@pytest.mark.parametrize("cache", [None, "cache"])
def test_ranks_that_see_different_files_are_stopped(cache):
    before = time.time()
    ranks = [loader(rank=0, world=2, cache=cache)]
    time.sleep(0.02)
    write_days([1])
    ranks.append(loader(rank=1, world=2, cache=cache))
    first = list(ranks[0])
    with pytest.raises(sql_loader.StateError, match="(?s)ranks 0 and 1 see different files.*as_of"):
        list(ranks[1])
    agreed = loader(rank=1, world=2, cache=cache, as_of=before, allow="newer_files")
    assert days([*first, *agreed]) == [0, 2, 4]
    # A second run of the job, beside the first, has files of its own.
    assert days([it for rank in (0, 1) for it in list(loader(rank=rank, world=2, cache=cache))])


IN_A_GROUP = f"""
import os, sys, sql_loader, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
for attempt in range(2):
    if rank == 0:
        loader = sql_loader.Loader({SQL!r})
    dist.barrier()
    if rank == 1:
        if attempt == 0:
            os.rename("data/0004.parquet", "data/0005.parquet")
        loader = sql_loader.Loader({SQL!r})
    dist.barrier()
    try:
        if rank == 1:
            dist.barrier()
        iter(loader)
        print("same")
    except sql_loader.StateError as error:
        print(str(error).split(",")[0])
    if rank == 0:
        dist.barrier()
"""


def test_ranks_in_a_process_group_compare_their_files(tmp_path):
    def start(rank):
        # As if on machines of their own.
        (tmp_path / str(rank)).mkdir()
        env = {**os.environ, "TMPDIR": str(tmp_path / str(rank)), "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, "-c", IN_A_GROUP, str(rank)]
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)

    outputs = [rank.communicate(timeout=200)[0].splitlines() for rank in [start(0), start(1)]]
    assert outputs == [["same", "same"], ["ranks 0 and 1 see different files", "same"]]
