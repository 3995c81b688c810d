"""`sample_by`: rows drawn anew in each epoch."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import sql_loader
from sharding import TUNING, ids, loader, plain

SQL = "SELECT * FROM t ORDER BY random()"
WEIGHTS = [0, 0.05, 0.3, 1, 2.3, 0.5, 4]
SMALL_PARTITIONS = f"{TUNING},partition_bytes=1024"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weighted(weights, **settings):
    lists = [[id] * (1 + id % 9) for id in range(len(weights))]
    table = pa.table({"id": range(len(weights)), "w": weights, "x": lists})
    return loader(SQL, tables={"t": table}, sample_by="w", **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bucket_by": "x"},
        {"bucket_by": "x", "max_tokens": 300},
        {"shuffle": "progressive", "tuning": SMALL_PARTITIONS, "allow": "late_start"},
    ],
)
def test_counts_fit_the_weights_and_each_epoch_has_their_rounded_sum(settings):
    weights, epochs = np.tile(WEIGHTS, 103), 60
    opened, counts = weighted(weights, **settings), []
    for _ in range(epochs):
        steps, batches = len(opened), list(opened)
        counts.append(np.bincount(ids(batches), minlength=len(weights)))
        assert steps == len(batches) and counts[-1].sum() == round(weights.sum())
        assert (abs(counts[-1] - weights) < 1).all()
    # Each row's count varies as that of independent draws does.
    chance = weights % 1
    drawn = chance > 0
    errors = (np.sum(counts, 0) - epochs * weights)[drawn]
    scores = errors / np.sqrt(epochs * chance * (1 - chance))[drawn]
    assert abs(scores.mean()) < 0.2 and 0.8 < scores.std() < 1.2


def test_ranks_stay_equal_and_resume_on_another_world():
    weights = np.tile(WEIGHTS, 300)
    whole = Counter(ids(weighted(weights, epoch=3)))
    ranks = [weighted(weights, epoch=3, rank=rank, world=3) for rank in range(3)]
    assert len({len(rank) for rank in ranks}) == 1
    seen = [batch for rank in ranks for _, batch in zip(range(4), rank, strict=False)]
    for rank in range(2):
        resumed = weighted(weights, rank=rank, world=2, cache="cache")
        resumed.load_state_dict(ranks[0].state_dict())
        seen += resumed
    assert Counter(ids(seen)) == whole


def test_a_row_s_copies_are_as_far_apart_as_any_rows():
    order = np.array(ids(weighted([2] * 5000)))
    first, second = np.argsort(order, kind="stable").reshape(-1, 2).T
    # Two uniform places lie a third of the epoch apart.
    assert 0.31 < (second - first).mean() / len(order) < 0.36
    assert (first // 100 == second // 100).mean() < 0.02


@pytest.mark.parametrize("mode", ["split", "concat"])
def test_drawn_rows_are_packed(mode):
    weights = np.tile(WEIGHTS, 50)
    opened = weighted(weights, pack=16, pack_mode=mode, batch=8)
    for _ in range(3):
        steps, batches = len(opened), list(opened)
        tokens = np.concatenate([batch["x"][batch["x__mask"]] for batch in batches])
        counts = np.bincount(tokens, minlength=len(weights)) / (1 + np.arange(len(weights)) % 9)
        assert steps == len(batches) and counts.sum() == round(weights.sum())
        assert (abs(counts - weights) < 1).all() and (counts % 1 == 0).all()


def test_it_shuffles_by_itself_and_takes_any_kind_of_number():
    sql = "SELECT value AS id, {} AS w FROM range(50)"
    for weight, rows in [("2", 100), ("value < 10", 10), ("0.5::DECIMAL(3, 1)", 25), ("0", 0)]:
        found = ids(sql_loader.Loader(sql.format(weight), sample_by="w"))
        assert len(found) == rows and (found != sorted(found) or not rows)
    limited = sql_loader.Loader(sql.format(3) + " ORDER BY random() LIMIT 70", sample_by="W")
    assert len(ids(limited)) == 70


@pytest.mark.parametrize("weight", [-1.0, None, float("nan"), float("inf"), 2e6])
def test_a_wrong_weight_is_an_error(weight):
    with pytest.raises(sql_loader.DataError, match="weights from 0 to 1000000, and a row has"):
        plain(weighted([1.0, weight]))


@pytest.mark.parametrize(
    ("sql", "settings", "words"),
    [
        ("SELECT value AS weight FROM range(3)", {}, "not a column"),
        ("SELECT [value] AS w FROM range(3)", {}, "needs a number"),
        ("SELECT random() AS w FROM range(3)", {}, "computed once"),
        ("SELECT value AS w FROM range(3) ORDER BY w", {}, "cannot also sort"),
        ("SELECT value AS w, [1] AS x FROM range(3)", {"pack": 4}, "'split'"),
        ("SELECT value AS w FROM range(3)", {"shuffle": "streaming"}, "progressive"),
    ],
)
def test_what_cannot_work_is_refused(sql, settings, words):
    with pytest.raises(sql_loader.SettingError, match=words):
        sql_loader.Loader(sql, sample_by="w", **settings)
