"""The progressive shuffle: it starts on the first rows, loses none, and follows from positions."""

import random
import sys
import threading
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sharding
import sql_loader
from proxy import Mock, serve
from sharding import ROWS, SQL, ids, plain, write_days

sys.path.insert(0, str(Path(__file__).parents[2] / "benches"))
from score import score

pytestmark = pytest.mark.filterwarnings("error::sql_loader.LoaderWarning")
DAYS = 24


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_days(range(DAYS))
    pq.write_table(pa.table({"k": range(7), "name": range(10, 17)}), "small.parquet")


def loader(sql=SQL, **settings):
    return sharding.loader(sql, **{"shuffle": "progressive", **settings})


@pytest.mark.parametrize("days", [DAYS, 150])
def test_it_starts_on_places_all_over_and_then_is_as_good_as_the_global_shuffle(days):
    write_days(range(DAYS, days))
    rows, opened = days * ROWS, loader(batch=50)
    first, second = ([batch["id"].copy() for batch in opened] for _ in range(2))
    assert score(second, rows).passes and score(first + second, rows).is_complete
    assert set(first[0] * 4 // rows) == {0, 1, 2, 3} and len(set(first[0] // ROWS)) >= 7
    for position in (rows // 64, rows // 16):
        days_read = len(set(np.concatenate(first)[:position] // ROWS))
        assert days_read * ROWS <= max(16 * ROWS, 16 * position)
    late = first[len(first) // 5 :]
    ranks = np.argsort(np.argsort(np.concatenate(late)))
    assert score(np.split(ranks, len(late)), len(ranks)).passes


def test_the_first_batch_comes_while_most_of_the_source_cannot_be_read():
    opened_after, may_go_on = set(), threading.Event()
    is_planned = threading.Event()

    def answer(request):
        if is_planned.is_set():
            opened_after.add(request.path)
            if len(opened_after) > 12:
                may_go_on.wait(60)
        return serve(request, Path("data", request.path.strip("/")).read_bytes())

    with Mock(answer) as server:
        urls = ", ".join(f"'{server.url}/{day:04}.parquet'" for day in range(DAYS))
        opened = loader(f"SELECT id, x FROM read_parquet([{urls}]) ORDER BY random()", threads=2)
        is_planned.set()
        try:
            assert len(opened) == DAYS * ROWS // 100
            batches = iter(opened)
            first = next(batches)
            assert len(opened_after) < DAYS and 0 < opened.stats()["built_share"] < 1
        finally:
            may_go_on.set()
        assert sorted(ids([first, *batches])) == list(range(DAYS * ROWS))


TOKENS = "SELECT id, tokens FROM 'data' WHERE k < 3 ORDER BY random()"
JOBS = [
    (SQL, {}),
    ("SELECT id FROM 'data' WHERE id % 3000 < 40 ORDER BY random()", {"batch": 3}),
    ("SELECT id FROM 'data' WHERE random() < 0.5 ORDER BY random()", {"allow": "fixed_draw"}),
    ("SELECT id, name FROM 'data' LEFT JOIN 'small.parquet' USING (k) ORDER BY random()", {}),
    ("SELECT value AS id FROM range(90000) ORDER BY random()", {"batch": 700}),
    (TOKENS, {"bucket_by": "tokens"}),
    (TOKENS, {"bucket_by": "tokens", "max_tokens": 900}),
    ("SELECT id, max(x) AS x FROM 'data' GROUP BY id ORDER BY random()", {"allow": "late_start"}),
]


@pytest.mark.parametrize(("sql", "settings"), JOBS)
def test_the_order_does_not_depend_on_threads_or_on_what_the_cache_holds(sql, settings):
    def two_epochs(**more):
        with loader(sql, **settings, **more) as opened:
            return [plain(opened), plain(opened)]

    expected = two_epochs(threads=1)
    rows = sorted(ids(sharding.loader(sql, **settings)))
    assert all(sorted(row for it in epoch for row in it["id"]) == rows for epoch in expected)
    assert two_epochs(threads=3, cache="cache") == expected == two_epochs(cache="cache")
    for shard in sorted(Path("cache/shards").glob("*.shard"))[::3]:
        shard.unlink()
    next(Path("cache").glob("*.snapshot")).unlink()
    assert two_epochs(cache="cache") == expected
    assert plain(loader(sql, **settings, cache="cache", epoch=1)) == expected[1]
    assert plain(loader(sql, **settings, cache="cache", seed=1)) != expected[0]


@pytest.mark.parametrize("seed", range(8))
def test_chains_of_resumes_on_other_worlds_give_every_row_once(seed):
    draws = random.Random(seed)
    sql, settings = JOBS[seed % 7]
    settings = {**settings, "cache": "cache", "allow": "late_start, fixed_draw"}
    rows, seen, state = Counter(ids(sharding.loader(sql, **settings))), Counter(), None
    for steps in (draws.randrange(1, 5), draws.randrange(1, 12), None):
        world = draws.choice([1, 2, 3])
        if "bucket_by" not in settings:
            settings["batch"] = draws.choice([4, 7]) * (1 if len(rows) < 1000 else 11)
        taken = []
        for rank in range(world):
            with loader(sql, **settings, rank=rank, world=world) as opened:
                if state:
                    opened.load_state_dict(state)
                length = len(opened)
                batches = [batch for _, batch in zip(range(steps or 10**9), opened, strict=False)]
                assert steps or len(batches) == length
                taken.append(len(batches))
                seen.update(ids(batches))
                after = opened.state_dict()
        assert len(set(taken)) == 1
        state = after
    assert seen == rows


@pytest.mark.parametrize("step", [1, 13, 100])
def test_a_resume_is_exact_with_no_cache(step):
    expected, first = plain(loader()), loader()
    taken = plain(batch for _, batch in zip(range(step), first, strict=False))
    second = loader()
    second.load_state_dict(first.state_dict())
    assert taken + plain(second) == expected


def test_pack_keeps_every_token_and_whole_rows():
    sql = "SELECT tokens FROM 'data' ORDER BY random()"
    batches = plain(loader(sql, pack=64, cache="cache"))
    assert batches == plain(loader(sql, pack=64))
    rows = (zip(it["tokens"], it["tokens__mask"], strict=True) for it in batches)
    given = Counter(
        token for each in rows for row, mask in each for token in np.array(row)[mask].tolist()
    )
    stored = pq.read_table("data")["tokens"].combine_chunks().flatten()
    assert given == Counter(stored.to_pylist())


def test_loaded_fitted_state_starts_at_once_and_learning_says_that_it_cannot():
    sql = "SELECT id, categorify(k) AS c FROM 'data' ORDER BY random()"
    with pytest.warns(sql_loader.LoaderWarning, match="must first see every row.*late_start"):
        learned = plain(loader(sql, save_fitted="fitted"))
    assert plain(loader(sql, fitted="fitted")) == learned


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("SELECT max(id) AS id FROM 'data' GROUP BY k ORDER BY random()", "an aggregate"),
        ("SELECT a.id FROM 'data' a JOIN 'data' b USING (id) ORDER BY random()", "a join"),
        (f"{SQL} LIMIT 500", "LIMIT"),
        ("SELECT id FROM 'data' ORDER BY k, random()", "sorts"),
    ],
)
def test_a_plan_that_must_see_all_rows_says_so(sql, reason):
    with pytest.warns(sql_loader.LoaderWarning, match=f"{reason}.*late_start"):
        given = ids(loader(sql))
    assert sorted(given) == sorted(ids(sharding.loader(sql)))


def test_len_waits_and_warns_only_where_rows_must_be_counted():
    filtered = "SELECT id FROM 'data' WHERE k < 3 ORDER BY random()"
    for opened in (loader(last="drop", batch=7), loader(filtered, steps_per_epoch=30)):
        length = len(opened)
        assert opened.stats()["snapshot_bytes"] == 0
        assert length == len(list(opened)) == len(list(opened))
    opened = loader(filtered)
    with pytest.warns(sql_loader.LoaderWarning, match="steps_per_epoch"):
        length = len(opened)
    assert plain(opened) == plain(loader(filtered)) and length == len(list(opened))


def test_steps_per_epoch_beyond_the_rows_repeats_them_evenly():
    ranks = [loader(steps_per_epoch=300, rank=rank, world=2) for rank in (0, 1)]
    with pytest.warns(sql_loader.LoaderWarning, match="repeated_rows"):
        counts = Counter(row for rank in ranks for row in ids(rank))
    assert counts.total() == 60_000 and set(counts.values()) == {2, 3}
    with warnings.catch_warnings(), pytest.raises(sql_loader.Error, match="lower it"):
        warnings.simplefilter("ignore")
        list(loader("SELECT 1 AS id ORDER BY random()", steps_per_epoch=5))


def test_a_fork_in_the_middle_of_the_build_loses_nothing():
    expected, opened, given = plain(loader()), loader(cache="cache"), []
    for step, batch in enumerate(opened):
        given.append(batch)
        if step < 20:
            opened._native.pause()
    assert plain(given) == expected


def test_an_error_in_the_build_reaches_the_loop():
    sql = "SELECT id, 1 / (id - 20500) AS y FROM 'data' ORDER BY random()"
    with pytest.raises(sql_loader.Error, match="zero"):
        list(loader(sql))


def test_it_is_refused_with_a_cluster_and_another_shuffles_state():
    with pytest.raises(sql_loader.Error, match="cluster"):
        loader(cluster="localhost:1", cache="cache")
    with pytest.raises(sql_loader.Error, match="shuffle"):
        loader().load_state_dict(sharding.loader().state_dict())
