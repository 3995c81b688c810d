"""Target encoding, imputing, scaling, crosses and unseen buckets, against pandas and NumPy."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import reference
import sql_loader
from reference import QUERIES, joined
from test_fitted import TINY

ROWS = 4000


@pytest.fixture
def frame(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(ROWS), "x": rng.lognormal(1, 1, ROWS).round(1)})
    frame["city"] = [f"c{n}" if n % 7 else None for n in (600 ** rng.random(ROWS)).astype(int)]
    frame["y"] = (rng.random(ROWS) < 0.3).astype(float)
    frame.loc[rng.random(ROWS) < 0.1, "x"] = None
    frame.loc[rng.random(ROWS) < 0.05, "y"] = None
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=500)
    return frame


def by_id(batches, items, *flags):
    found = joined(batches("-c", f"SELECT id, {items} FROM 't.parquet' ORDER BY random()", *flags))
    return {name: tensor[np.argsort(found["id"])] for name, tensor in found.items()}


def encoded(rows, learned_from, mean, smoothing):
    totals = learned_from.groupby(learned_from.city.fillna("")).y.agg(["sum", "count"])
    totals = totals.reindex(rows.city.fillna(""), fill_value=0)
    values = (totals["sum"] + smoothing * mean) / (totals["count"] + smoothing)
    return pd.Series(values.fillna(mean).to_numpy(), rows.index)


@pytest.mark.parametrize("smoothing", [0, 20])
def test_target_encoding_is_out_of_fold_until_it_is_loaded(batches, frame, smoothing):
    item = f"target_encode(city, y, smoothing => {smoothing}, fold => id % 5) AS city"
    mean, fold = frame.y.mean(), frame.id % 5
    folds = [encoded(frame[fold == n], frame[fold != n], mean, smoothing) for n in range(5)]
    grown = ["--fitted=f", "--grow-fitted"]
    for flags in [["--save-fitted=f"], [TINY], ["--cache=c"], ["--cache=c"], grown]:
        found = by_id(batches, item, *flags)["city"]
        np.testing.assert_allclose(found, pd.concat(folds).sort_index(), atol=1e-12)
    for flags in [[], [TINY], ["--cache=c"]]:
        found = by_id(batches, item, "--fitted=f", *flags)["city"]
        np.testing.assert_allclose(found, encoded(frame, frame, mean, smoothing), atol=1e-12)


def test_unique_ids_learn_nothing_of_the_label(batches, frame):
    found = by_id(batches, "target_encode(id, y) AS leak")["leak"]
    assert np.ptp(found) == 0 and found[0] == pytest.approx(frame.y.mean())


def test_drawn_folds_follow_from_the_seed(batches, frame):
    def run(*flags):
        return by_id(batches, "target_encode(id % 2, y, folds => 4) AS z", *flags)["z"]

    first = run()
    assert np.array_equal(first, run("--memory=128MiB", "--threads=3"))
    assert not np.array_equal(first, run("--seed=1"))
    values, sizes = np.unique(first[::2], return_counts=True)
    assert len(values) == 4 and sizes.min() > ROWS / 10
    evens = frame[::2]
    for value in values:
        others = evens.y[first[::2] != value]
        assert value == pytest.approx((others.sum() + 20 * frame.y.mean()) / (others.count() + 20))


def test_imputing_and_scaling_equal_pandas(batches, frame):
    items = """impute(x) AS median, impute(x, with => 'mean') AS mean,
        impute(x, with => 'mode') AS mode,
        coalesce(min_max(x), -1) AS scaled, length(impute(city, with => 'mode')) AS city,
        standardize(impute(x, name => 'filled'), name => 'z') AS z"""
    x, filled = frame.x, frame.x.fillna(frame.x.median())
    expected = {
        "median": filled,
        "mean": x.fillna(x.mean()),
        "mode": x.fillna(x.mode()[0]),
        "scaled": ((x - x.min()) / (x.max() - x.min())).fillna(-1),
        "city": frame.city.fillna(frame.city.mode()[0]).str.len(),
        "z": (filled - filled.mean()) / filled.std(ddof=0),
    }
    for flags in [["--save-fitted=f"], [TINY], ["--fitted=f"]]:
        found = by_id(batches, items, *flags)
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, atol=1e-12, err_msg=name)


def test_a_cross_is_hashed_as_documented_and_one_hot_marks_its_bucket(batches, frame):
    found = by_id(
        batches, "hash_bucket(id, city, 97) AS n, one_hot(hash_bucket(id, city, 97), 97) AS hot"
    )
    for id, city, bucket in zip(frame.id, frame.city, found["n"], strict=True):
        assert bucket == reference.hashed(id, None if pd.isna(city) else city) % 97
    assert np.array_equal(found["hot"], np.eye(97, dtype=np.float32)[found["n"]])


@pytest.mark.parametrize("id", [-1, 3])
def test_one_hot_refuses_an_id_that_has_no_place(reader, id):
    assert str(id) in reader.error(f"SELECT one_hot(value + {id}, 3) AS x FROM range(1)")


def test_unseen_values_are_spread_over_their_buckets_and_counted(batches, reader, frame, tmp_path):
    items = """categorify(city, min_count => 5, unseen_buckets => 4) AS city,
        coalesce(hash_bucket(city, 4), 0) AS n"""
    found = by_id(batches, items, "--stats=stats")
    cities = [None if pd.isna(city) else city for city in frame.city]
    ids = {
        city: id + 3 * (id > 2) for city, id in reference.vocabulary(cities, min_count=5).items()
    }
    expected = [ids.get(city, 2 + n) for city, n in zip(cities, found["n"], strict=True)]
    assert found["city"].tolist() == expected
    share = np.isin(expected, range(2, 6)).mean()
    assert json.loads((tmp_path / "stats").read_text())["unseen_share"] == {
        "city": pytest.approx(share)
    }
    reader.run("-c", f"SELECT {items} FROM 't.parquet'")
    assert f"{100 * share:.2f}% unseen ids" in reader.messages


@pytest.mark.parametrize("float", [None, "f32", "f16"])
def test_stats_count_what_the_tensors_hold(float, tmp_path):
    rows = {"x": [np.nan, np.inf, 1.0, -np.inf], "xs": [[np.nan], [np.nan, 0.0], [], [1.0]]}
    rows |= {"words": [["a", "a", "b"], ["a"], [], ["c"]]}
    sql = "SELECT x, xs, categorify(words, min_count => 2) AS words FROM t"
    settings = {"float": float} if float else {}
    with sql_loader.Loader(sql, tables={"t": pa.table(rows)}, batch=3, **settings) as loader:
        list(loader)
        stats = loader.stats()
    assert stats["unseen_share"] == {"words": 0.4}
    assert stats["nan_values"] == {"x": 1, "xs": 2}
    assert stats["infinite_values"] == {"x": 2, "xs": 0}


def test_two_labels_of_one_column_never_share_a_state(reader):
    calls = "target_encode(value, value % 2{0}) + target_encode(value, value % 3{0})"
    for name in ["", ", name => 'rate'"]:
        assert "name =>" in reader.error(f"SELECT {calls.format(name)} AS y FROM range(9)")


SAMPLE_SPEC = """SELECT categorify(city, unseen_buckets => 2) AS city,
    target_encode(city, y, smoothing => 1) AS rate, coalesce(min_max(age), 0) AS scaled,
    impute(age) AS age, impute(city, with => 'mode') = 'Oslo' AS is_oslo FROM {}"""


def test_version_2_of_the_saved_state_still_loads(batches):
    # It was fitted on (Oslo, 1, 10), (Lima, 0, 30), (Oslo, 1, 20), (null, 0, 50), and grew by Bern.
    rows = "(VALUES ('Bern', 0, 30), ('Oslo', 0, NULL), (NULL, 0, 90)) t(city, y, age)"
    [found] = batches(
        "-c", SAMPLE_SPEC.format(rows), "--fitted", QUERIES.parent / "tests/formats/v2/fitted"
    )
    assert {name: tensor.tolist() for name, tensor in found.items()} == {
        "city": [6, 4, 1],
        "rate": [0.5, 2.5 / 3, 0.25],
        "scaled": [0.5, 0, 2.0],
        "age": [30, 25, 90],
        "is_oslo": [False, True, True],
    }
