"""`global_batch`: the same rows in each step, on any number of ranks."""

import random
import sys
from pathlib import Path

import numpy as np
import pytest
import sql_loader
from sharding import TUNING, loader, plain, write_days

sys.path.append(str(Path(__file__).parents[2] / "benches"))
from score import score  # noqa: E402

WORLDS = [1, 2, 3, 4, 8, 64]
ROWS = "SELECT value AS id, range(value, value + 1 + value % 7) AS t, value % 4 / 2.0 AS w"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(batch):
    """Each row as all its values, late draws among them, without its padding."""
    for at, is_real in enumerate(batch.get("__real", [True] * len(batch["t"]))):
        yield batch["id"][at], batch["t"][at][: batch["t__lengths"][at]], batch["r"][at], is_real


def run(sql, world, settings, state=None, steps=None):
    """The rows of each step until the epoch ends, or of so many `steps`, and the state then."""
    ranks, states = [], []
    for rank in range(world):
        with loader(sql, rank=rank, world=world, batch=None, threads=1, **settings) as opened:
            if state:
                opened.load_state_dict(state)
            batches = (batch for _, batch in zip(range(steps or 10**6), opened, strict=False))
            ranks.append([list(rows_of(batch)) for batch in plain(batches)])
            states.append(opened.state_dict())
    assert all(each == states[0] for each in states)
    return [sum(step, []) for step in zip(*ranks, strict=True)], states[0]


def drawn_job(rng):
    size = rng.choice([6, 24, 64, 128, 192])
    rows = rng.choice([size * 3, size * 4 + 1, rng.randint(size, 1500)])
    settings = {"global_batch": size, "seed": rng.randrange(9), "epoch": rng.randrange(2)}
    settings |= {"last": rng.choice(["keep", "drop", "pad"]), "cache": "cache"}
    ending, source = "ORDER BY random()", f"({ROWS} FROM range({rows}))"
    draw, views = "random()", ""
    match rng.randrange(10):
        case 0:
            ending = rng.choice(["", "ORDER BY id % 3, random()", f"{ending} LIMIT {size * 2 + 5}"])
        case 1:
            settings["bucket_by"] = "t"
        case 2:
            settings |= {"sample_by": "w", "skip_rows": [2, 3]}
        case 3 | 4:
            settings |= {"pack": 8, "pack_mode": rng.choice(["whole", "split", "concat"])}
            draw = "w"
        case 5 | 6:
            settings |= {"shuffle": "progressive", "tuning": f"{TUNING},partition_bytes=512"}
        case 7:
            views = f"CREATE VIEW a AS {source}; CREATE VIEW b AS {ROWS} FROM range(-9, 0);"
            source = "interleave(a => 5, b => 1)"
            settings |= {"steps_per_epoch": 9, "shares": "3: a=1, b=1; 11: a=9, b=1"}
    return f"{views} SELECT id, t, w, {draw} AS r FROM {source} {ending}", settings


@pytest.mark.parametrize("seed", range(24))
def test_each_step_has_the_same_rows_on_every_world_and_through_resumes(seed):
    rng = random.Random(seed)
    sql, settings = drawn_job(rng)
    if seed % 2:
        settings.setdefault("tuning", "run_bytes=4096,block_bytes=512,large_windows=2")
    size = settings["global_batch"]
    # One row for each rank leaves no room for a short last step.
    worlds = [it for it in WORLDS if size % it == 0 and (it < size or settings["last"] != "keep")]
    expected, end = run(sql, 1, settings)
    assert expected and end["epoch"] == settings["epoch"] + 1
    if not {"pack", "sample_by", "shares"} & set(settings) and "LIMIT" not in sql:
        ids = [row[0] for step in expected for row in step if row[-1]]
        assert len(set(ids)) == len(ids)
        assert settings["last"] == "drop" or sorted(ids) == list(range(len(ids)))
    # Each rank is a loader of its own, so only some jobs have the largest world.
    worlds = [it for it in worlds if it < 64 or seed % 3 == 0]
    assert run(sql, worlds[-1], settings)[0] == expected

    found, state = [], None
    while len(found) < len(expected):
        world, steps = rng.choice(worlds[:5]), rng.randint(1, 1 + len(expected) // 2)
        more, state = run(sql, world, settings, state, steps)
        found += more
    assert found == expected


def test_the_shuffle_meets_its_bounds_and_a_rank_reads_little_more_than_its_share():
    rows = 300_000
    sql = f"SELECT value AS id FROM range({rows}) ORDER BY random()"
    tuning = "run_bytes=524288,block_bytes=1024,partition_bytes=524288"
    settings = {"global_batch": 384, "batch": None, "tuning": tuning, "cache": "cache"}
    with loader(sql, **settings) as one:
        result = score([batch["id"] for _ in range(2) for batch in one], rows)
    assert result.passes, result
    for world, rank in [(2, 1), (3, 1), (8, 3), (48, 17), (64, 0), (64, 63)]:
        with loader(sql, rank=rank, world=world, **settings) as opened:
            assert len(list(opened)) == 782
            stats = opened.stats()
        assert stats["snapshot_bytes_read"] <= 2 * stats["snapshot_bytes"] / world


def test_the_batch_can_grow_within_an_epoch_but_keeps_its_lanes():
    write_days(range(3))
    first = loader(global_batch=64, batch=None)
    seen = [batch["id"] for _, batch in zip(range(5), first, strict=False)]
    state = first.state_dict()
    assert state["taken"] == [{"world": 1, "batch": 64, "last": "keep", "lanes": 64, "steps": 5}]
    for rank in range(5):
        second = loader(global_batch=320, batch=None, rank=rank, world=5)
        second.load_state_dict(state)
        seen += [batch["id"] for batch in second]
    assert sorted(np.concatenate(seen)) == list(range(3000))

    for settings, words in [({"global_batch": 96, "batch": None}, "64 lanes"), ({}, "has none")]:
        with pytest.raises(sql_loader.StateError, match=words):
            loader(**settings).load_state_dict(state)
    # Between epochs, anything goes.
    loader().load_state_dict(second.state_dict())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"world": 5}, "does not divide global_batch, 64\n.*60 or 65"),
        ({"batch": 8, "world": 2}, "one or the other"),
        ({"bucket_by": "t", "max_tokens": 50}, "as many as fit"),
        ({"shuffle": "streaming"}, "progressive"),
    ],
)
def test_what_cannot_work_is_refused(settings, words):
    with pytest.raises(sql_loader.SettingError, match=words):
        sql_loader.Loader(f"{ROWS} FROM range(9) ORDER BY random()", global_batch=64, **settings)


def test_it_takes_the_place_of_a_spec_s_batch():
    sql = "SET loader.batch = 3; SELECT value AS id FROM range(20)"
    opened = sql_loader.Loader(sql, global_batch=8, rank=1, world=2)
    assert [batch["id"].tolist() for batch in opened] == [[4, 5, 6, 7], [12, 13, 14, 15], [18, 19]]


def test_the_copies_of_a_padded_step_are_the_same_on_every_world():
    sql = "SELECT value AS id, [value] AS t, random() AS r FROM range(14)"
    steps = [run(sql, world, {"global_batch": 12, "last": "pad"})[0] for world in (1, 2, 3, 4, 12)]
    assert all(each == steps[0] for each in steps)
    assert [(row[0], row[-1]) for row in steps[0][1][:4]] == [(12, 1), (13, 1), (12, 0), (13, 0)]
