"""`interleave` and `shares`."""

import pickle
from collections import Counter

import pytest
import sql_loader
from sharding import ids, loader, plain, write_days

SIZES = {"web": 3000, "code": 37, "books": 500}
VIEWS = "".join(
    f"CREATE VIEW {name} AS SELECT value + {10_000 * at} AS id FROM range({size});"
    for at, (name, size) in enumerate(SIZES.items())
)
FROM = "FROM interleave(web => 0.7, code => 0.25, books => 0.05)"
SQL = f"{VIEWS} SELECT id {FROM} ORDER BY random()"
SCHEDULE = {0: {"web": 0.7, "code": 0.25, "books": 0.05}, 30: {"web": 1, "books": 2}}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(sql=SQL, **settings):
    return loader(sql, **{"steps_per_epoch": 20, "batch": 50} | settings)


def take(source, steps):
    """The ids of the next batches, across epochs."""
    found = []
    while len(found) < steps:
        wanted = range(steps - len(found))
        found += [batch["id"].tolist() for _, batch in zip(wanted, source, strict=False)]
    return found


def assert_shares(rows, shares):
    counts = Counter(id // 10_000 for id in rows)
    for at, name in enumerate(SIZES):
        assert abs(counts[at] - len(rows) * shares.get(name, 0) / sum(shares.values())) < 1


def assert_whole_passes(rows):
    for at, size in enumerate(SIZES.values()):
        own = [id % 10_000 for id in rows if id // 10_000 == at]
        passes = [own[start : start + size] for start in range(0, len(own), size)]
        assert all(len(set(each)) == len(each) for each in passes)
        assert len({tuple(each) for each in passes}) == len(passes)


def joined(steps):
    return [id for step in steps for id in step]


@pytest.mark.parametrize(("world", "more"), [(1, {}), (3, {}), (4, {"global_batch": 128})])
def test_every_step_has_the_shares_and_no_row_comes_early(world, more):
    settings = {"world": world, "shares": SCHEDULE, **more, **({"batch": None} if more else {})}
    ranks = [take(opened(rank=rank, strict=True, **settings), 160) for rank in range(world)]
    steps = list(zip(*ranks, strict=True))
    for number, batches in enumerate(steps):
        for rows in [*batches, joined(batches)]:
            assert_shares(rows, SCHEDULE[30 if number >= 30 else 0])
    rows = joined(map(joined, steps))
    assert_whole_passes(rows)
    assert len({id for id in rows if id < 10_000}) == SIZES["web"]


def test_later_shares_build_nothing_and_leave_earlier_steps_as_they_were():
    first = opened(cache="cache")
    start, state = take(first, 25), first.state_dict()
    unchanged = take(first_again(state), 15)

    second = opened(cache="cache", shares="0: web=14, code=5, books=1; 30: web=1, books=2")
    second.load_state_dict(state)
    rest = take(second, 15)
    assert second.stats()["cache_hit"] and rest[:5] == unchanged[:5]
    assert_shares(rest[5], SCHEDULE[30])
    assert start + rest == take(opened(shares=SCHEDULE), 40)

    with pytest.raises(sql_loader.StateError, match="shares of the 25 steps(.|\n)*from step 25"):
        opened(shares={24: {"web": 1}}).load_state_dict(state)
    with pytest.raises(sql_loader.StateError, match="steps_per_epoch"):
        opened(steps_per_epoch=21).load_state_dict(state)


def first_again(state, **settings):
    resumed = opened(**settings)
    resumed.load_state_dict(state)
    return resumed


def test_passes_stay_whole_through_resumes_on_other_worlds_and_batches():
    rows, state = [], None
    for world, batch, steps in [(2, 30, 13), (3, 7, 27), (1, 90, 31), (4, 25, 30)]:
        ranks = [opened(rank=rank, world=world, batch=batch) for rank in range(world)]
        for rank in ranks if state else []:
            rank.load_state_dict(state)
        for step in zip(*(take(rank, steps) for rank in ranks), strict=True):
            rows += joined(step)
        state = ranks[-1].state_dict()
    assert_whole_passes(rows)
    assert [start for start, _ in state["interleave"]["divisions"]] == [0, 13, 40, 71]

    # A copy has no state, but must still know the worlds that the run has had.
    list(ranks[0])
    assert plain(pickle.loads(pickle.dumps(ranks[0]))) == plain(ranks[0])


def test_any_epoch_and_step_can_be_reached_at_once():
    steps = take(opened(shares=SCHEDULE), 70)
    late = opened(shares=SCHEDULE, epoch=3)
    late.seek(4)
    assert len(late) == 16 and take(late, 6) == steps[64:]
    assert_shares(take(opened(epoch=10**12), 1)[0], SCHEDULE[0])
    assert take(opened(seed=1), 1) != steps[:1]


@pytest.mark.parametrize("mode", ["whole", "split", "concat"])
def test_with_pack_shares_count_sequences(mode):
    sql = f"{VIEWS} SELECT array_repeat(id, 1 + id % 5) AS x {FROM}"
    source, seen = opened(sql, pack=8, pack_mode=mode, batch=20), Counter()
    batches = [batch for _ in range(2) for batch in source]
    for batch in batches:
        assert_shares(batch["x"][:, 0].tolist(), SCHEDULE[0])
        assert (batch["x"] // 10_000 == batch["x"][:, :1] // 10_000)[batch["x__mask"]].all()
        seen.update(batch["x"][batch["x__mask"]].tolist())
    passes = [seen[id] / (1 + id % 5) for id in range(10_000, 10_037)]
    assert min(passes) > 10 and max(passes) - min(passes) <= 1
    late = opened(sql, pack=8, pack_mode=mode, batch=20, epoch=1)
    assert plain(late) == plain(batches[20:])


def test_views_share_their_types_and_fitted_state_and_may_be_filtered_joined_and_sampled():
    write_days([0], "a"), write_days([1], "b")
    sql = """WITH a AS (SELECT id::INT AS id, k, 'a' AS source, 1 AS w FROM 'a'),
                  b AS (SELECT 'b' AS source, k, id, 0.5 * (id % 4) AS w FROM 'b')
             SELECT i.id, label_encode(source) AS source, twice, w
             FROM interleave(a => 1, b => 1) i
             JOIN (SELECT value AS k, 2 * value AS twice FROM range(7)) USING (k)
             WHERE i.id % 10 > 0"""
    for batch in opened(sql, sample_by="w", cache="cache"):
        assert (batch["source"] == (batch["id"] >= 1000)).all() and batch["source"].sum() == 25
        assert (batch["twice"] == batch["id"] % 7 * 2).all() and (batch["id"] % 10).all()
        assert batch["w"].all()


def test_a_hundred_views():
    views = "".join(
        f"CREATE VIEW v{at} AS SELECT value + {at * 1000} AS id FROM range({10 + at});"
        for at in range(100)
    )
    shares = ", ".join(f"v{at} => {1 + at % 3}" for at in range(100))
    source = opened(f"{views} SELECT id FROM interleave({shares})", batch=199, steps_per_epoch=3)
    assert Counter(id // 1000 for id in ids(source)) == {at: 3 + at % 3 * 3 for at in range(100)}


def test_the_progressive_shuffle_says_that_it_waits():
    with pytest.warns(sql_loader.LoaderWarning, match="late_start"):
        assert take(opened(shuffle="progressive"), 3) == take(opened(), 3)


@pytest.mark.parametrize(
    ("query", "settings", "words"),
    [
        (f"SELECT id {FROM}", {"steps_per_epoch": None}, "needs steps_per_epoch"),
        (f"SELECT id {FROM}", {"shares": "0: webb=1"}, 'no view(.|\n)*did you mean "web"'),
        (f"SELECT id {FROM}", {"shares": {5: {"web": -1}}}, '"web" at step 5'),
        (f"SELECT id {FROM}", {"shares": {5: {"web": None}}}, "numbers from 0"),
        (f"SELECT id {FROM}", {"shares": "web=nan"}, "numbers from 0"),
        (f"SELECT id {FROM}", {"shares": "7: web=0"}, "see step 7"),
        (f"SELECT id {FROM}", {"shares": "1: web=1; 1: code=1"}, "once for step 1"),
        (f"SELECT id {FROM}", {"shares": "web=1, web=2"}, "twice"),
        (f"SELECT id {FROM}", {"shares": "web"}, "as in '0: web"),
        (f"SELECT id {FROM}", {"bucket_by": "id"}, "by their lengths"),
        (f"SELECT id {FROM}", {"refresh": "epoch"}, "refresh cannot"),
        (f"SELECT id {FROM}", {"shuffle": "streaming"}, "from a snapshot"),
        (f"SELECT id {FROM} ORDER BY id", {}, "cannot sort"),
        (f"SELECT id {FROM} LIMIT 5", {}, "LIMIT"),
        (f"SELECT count(*) AS n {FROM}", {}, "goes into an aggregate"),
        (f"SELECT id {FROM} UNION ALL SELECT 1", {}, "UNION ALL"),
        (
            f"WITH i AS (SELECT id {FROM}) SELECT a.id FROM i a JOIN i b USING (id)",
            {},
            "read twice",
        ),
        (f"CREATE TABLE i AS SELECT id {FROM}; SELECT id FROM i", {}, "read twice"),
        (f"SELECT id {FROM} WHERE id < 20000", {}, '"books" has a share, but no rows'),
        ("SELECT id FROM interleave(web => -1)", {}, "numbers from 0"),
        ("SELECT id FROM interleave(wbe => 1)", {}, "unknown table"),
        ("SELECT id FROM web", {"shares": "web=1", "steps_per_epoch": None}, "does not"),
    ],
)
def test_what_cannot_work_is_refused(query, settings, words):
    with pytest.raises(sql_loader.Error, match=words):
        list(opened(f"{VIEWS} {query}", **settings))


@pytest.mark.parametrize("mode", ["split", "concat"])
def test_a_pass_that_draws_only_empty_lists_is_passed_over(mode):
    sql = """WITH a AS (SELECT range(value % 2 * 3) AS t, 0.3 AS w FROM range(10)),
                  b AS (SELECT range(10, 13) AS t, 1 AS w)
             SELECT * FROM interleave(a => 1, b => 1)"""
    settings = {"pack": 3, "pack_mode": mode, "sample_by": "w", "batch": 2, "steps_per_epoch": 300}
    batches = [batch["t"].tolist() for batch in sql_loader.Loader(sql, seed=1, **settings)]
    assert batches == [[[0, 1, 2], [10, 11, 12]]] * 300
    with pytest.raises(sql_loader.Error, match="has a share, but no tokens"):
        list(sql_loader.Loader(sql.replace("% 2", "% 1"), **settings))
