"""`Transform` against the tensors of training."""

import csv
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sql_loader
from reference import QUERIES, joined
from sql_loader import Transform

COUNTS, IDS = [f"i{n}" for n in range(1, 14)], [f"c{n}" for n in range(1, 27)]
SPEC = """SET loader.float = 'f32';
SELECT id, label, stack(standardize(ln(2 + coalesce(COLUMNS('i[0-9]+'), 0)::DOUBLE))) AS dense,
    stack(categorify(COLUMNS('c[0-9]+'), min_count => 2, unseen_buckets => 3)) AS sparse,
    coalesce(hash_bucket(c1, 1000), 0) AS hashed, one_hot(hash_bucket(c2, c3, 5), 5) AS crossed,
    impute(i1) AS i1, coalesce(min_max(i2), 0) AS i2, coalesce(quantile_bucket(i3, 4), 4) AS i3,
    hour(ts) AS hour,
    pad(categorify(str_split(coalesce(c4, ''), ''), name => 'digits'), 8) AS digits
FROM $data WHERE id <> 7 ORDER BY random()"""


def write_csv(path, rows, columns):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


class Trained:
    """Rows as Criteo's, whose hex ids may look like numbers: `00123456`, `123e4567`."""

    def __init__(self, folder):
        rng = np.random.default_rng(0)
        words = ["".join(rng.choice(list("0123456789" * 2 + "eab"), 8)) for _ in range(700)]

        def row(id):
            values = {name: int(rng.lognormal(2, 2)) - 1 for name in COUNTS}
            values |= {name: words[int(700 ** rng.random()) - 1] for name in IDS}
            values = {name: None if rng.random() < 0.1 else it for name, it in values.items()}
            return {"id": id, "label": id % 2, "ts": f"2024-01-02 {id % 24:02}:00:00", **values}

        self.rows = [row(id) for id in range(1001)]
        self.fitted = folder / "fitted"
        self.params = {"data": str(write_csv(folder / "day.csv", self.rows, self.rows[0]))}
        with sql_loader.Loader(SPEC, params=self.params, save_fitted=self.fitted) as loader:
            self.tensors = joined(list(loader))
        self.places = {id: place for place, id in enumerate(self.tensors["id"])}
        del self.rows[7]
        # A server has no training data.
        (folder / "day.csv").unlink()
        self.transform = self.open()

    def open(self, **settings):
        return Transform(SPEC, self.fitted, "data", params=self.params, **settings)

    def check(self, batch, rows):
        assert batch.keys() == self.tensors.keys()
        for name, tensor in batch.items():
            expected = self.tensors[name][[self.places[row["id"]] for row in rows]]
            assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
            assert tensor.tobytes() == expected.tobytes(), name


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Trained(tmp_path_factory.mktemp("serving"))


def test_each_training_row_gives_its_tensors_bit_for_bit(trained, tmp_path):
    rng = np.random.default_rng(1)
    assert len(trained.rows) == 1000
    for row in trained.rows:
        columns = rng.permutation(list(row)).tolist()
        trained.check(trained.transform([{name: row[name] for name in columns}]), [row])
        trained.check(trained.transform(write_csv(tmp_path / "row.csv", [row], columns)), [row])


@pytest.mark.parametrize(
    "form", [list, iter, pd.DataFrame, pa.Table.from_pylist, pa.RecordBatch.from_pylist]
)
@pytest.mark.parametrize("count", [1, 300])
def test_a_request_of_any_form_keeps_its_order(trained, form, count):
    rows = trained.rows[::-1][:count]
    trained.check(trained.transform(form(rows)), rows)


def test_an_empty_request_gives_an_empty_batch(trained):
    trained.check(trained.transform([]), [])


def test_a_row_that_training_filters_out_is_served(trained):
    assert trained.transform(trained.rows[0] | {"id": 7})["id"].tolist() == [7]


def test_a_request_needs_only_what_its_tensors_read(trained):
    transform = trained.open(tensors="hashed, i1 AS first")
    assert list(transform.columns) == ["i1", "c1"]
    assert transform({"c1": None, "i1": 4})["first"].tolist() == [4]


@pytest.mark.parametrize(
    "change",
    [
        {"c9": 12345678},
        {"i4": "7"},
        {"i4": 0.5},
        {"i4": 2**64},
        {"i4": True},
        {"i4": [1]},
        {"ts": "noon"},
        {"ts": 5},
        {"c9": object()},
        {"i4": 2.0**53},
    ],
)
def test_a_wrong_type_is_an_error_that_names_its_column(trained, change):
    [name] = change
    for rows in [[trained.rows[0] | change], [trained.rows[1], trained.rows[0] | change]]:
        with pytest.raises(sql_loader.DataError, match=f'"{name}"'):
            trained.transform(rows)


def test_the_nulls_and_times_of_pandas_and_numpy_are_taken(trained):
    row = trained.rows[0]
    plain = trained.transform(row | {"c1": None, "i1": None})
    other = trained.transform(row | {"c1": pd.NA, "i1": pd.NaT, "ts": np.datetime64(row["ts"])})
    assert all(plain[name].tobytes() == other[name].tobytes() for name in plain)


def test_a_struct_with_none_of_its_keys_is_an_error():
    tables = {"t": pa.table({"home": [{"zip": 1, "floor": 2}]})}
    transform = Transform("SELECT coalesce(home.zip, 0) AS zip FROM t", tables=tables)
    assert transform([{"home": {"zip": 5}}, {"home": {}}])["zip"].tolist() == [5, 0]
    with pytest.raises(sql_loader.DataError, match='"home"'):
        transform({"home": {"postcode": 5}})


def test_a_later_file_keeps_the_types_of_training_or_is_warned_of(tmp_path):
    sql, fitted = "SELECT x / 2 AS half, standardize(x) AS z FROM $file", tmp_path / "fitted"

    def halves(name, text, **settings):
        (tmp_path / name).write_text(text)
        [batch] = sql_loader.Loader(sql, params={"file": str(tmp_path / name)}, **settings)
        return batch["half"].tolist()

    assert halves("a.jsonl", '{"x": 0.5}', save_fitted=fitted) == [0.25]
    assert halves("b.jsonl", '{"x": 3}', fitted=fitted) == [1.5]
    assert halves("b.jsonl", '{"x": 3}', save_fitted=fitted) == [1]
    with pytest.warns(sql_loader.LoaderWarning, match='"x" .* whole numbers .*changed_type'):
        assert halves("a.jsonl", '{"x": 3.0}', fitted=fitted) == [1.5]


def test_a_missing_column_is_an_error_that_names_it(trained, tmp_path):
    row = {name: value for name, value in trained.rows[0].items() if name != "c9"}
    file = write_csv(tmp_path / "row.csv", [row], row)
    for request in [[row], [trained.rows[1], row], pd.DataFrame([row]), file]:
        with pytest.raises(sql_loader.DataError, match='no column "c9"'):
            trained.transform(request)
    with pytest.raises(sql_loader.DataError, match="i4"):
        trained.transform(write_csv(file, [trained.rows[0] | {"i4": "x"}], trained.rows[0]))


def test_threads_and_copies_give_the_same(trained):
    rows = trained.rows[:64]
    with ThreadPoolExecutor(8) as pool:
        for row, batch in zip(rows, pool.map(trained.transform, rows), strict=True):
            trained.check(batch, [row])
    trained.check(pickle.loads(pickle.dumps(trained.transform))(rows), rows)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: trained.check(trained.transform(rows), rows)
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_later_csv_file_is_read_with_the_types_of_training(trained, tmp_path):
    rows = [row for row in trained.rows if (row["c1"] or "").isdigit()][:3]
    params = {"data": str(write_csv(tmp_path / "later.csv", rows, list(rows[0])))}
    [batch] = sql_loader.Loader(
        SPEC.removesuffix("ORDER BY random()"),
        params=params,
        fitted=trained.fitted,
        allow="csv_values",
    )
    trained.check(batch, rows)


TABLES = {
    "events": pa.table({"u": [1, 2, 1, 2], "city": list("aabb"), "y": [1, 0, 1, 1]}),
    "users": pa.table({"u": [1, 2, 4, 4], "age": [30, 40, 50, 60]}),
}


def test_target_encoding_serves_from_all_rows_and_needs_no_label(tmp_path):
    sql = "SELECT y, target_encode(city, y, smoothing => 2) AS city FROM events"
    tables = {"events": TABLES["events"]}
    list(sql_loader.Loader(sql, tables=tables, save_fitted=tmp_path))
    transform = Transform(sql, tmp_path, "events", tensors="city")
    assert transform([{"city": it} for it in "abc"])["city"].tolist() == [2.5 / 4, 3.5 / 4, 0.75]
    with pytest.raises(sql_loader.Error, match="fitted"):
        Transform(sql, tables=tables)


def test_a_join_gives_one_row_for_each_of_the_request():
    def serve(join, *users):
        sql = f"SELECT coalesce(age, 0) AS age FROM events {join} users USING (u)"
        return Transform(sql, input="events", tables=TABLES)([{"u": u} for u in users])["age"]

    assert serve("LEFT JOIN", 2, 3, 1).tolist() == [40, 0, 30]
    with pytest.raises(sql_loader.DataError, match="row 1 .* matches no row"):
        serve("JOIN", 2, 3, 1)
    with pytest.raises(sql_loader.DataError, match="row 1 .* matches several"):
        serve("JOIN", 2, 4)


def test_a_feature_across_the_rows_of_a_request_is_warned_of():
    sql = "SELECT count(*) OVER (PARTITION BY u) AS n FROM events"
    with pytest.warns(sql_loader.LoaderWarning, match="request_rows"):
        transform = Transform(sql, tables={"events": TABLES["events"]})
    assert transform([{"u": u} for u in (2, 1, 2)])["n"].tolist() == [2, 1, 2]
    with pytest.warns(sql_loader.LoaderWarning, match="request_rows"):
        Transform("SELECT DISTINCT u FROM events", tables={"events": TABLES["events"]})


def test_the_point_in_time_spec_sees_only_the_past_in_training_and_serving(tmp_path):
    spec, views = QUERIES / "point_in_time.sql", pd.read_csv(QUERIES / "data/views.csv")
    past = "FROM views p WHERE p.ts < e.ts AND"
    expected = duckdb.sql(f"""SELECT
        (SELECT ln(1 + count(*)) {past} p.user_id = e.user_id) AS user_views,
        (SELECT avg(seconds) {past} p.user_id = e.user_id) AS user_seconds,
        e.ts, e.user_id, e.item_id,
        (SELECT ln(1 + count(*)) {past} p.item_id = e.item_id AND seconds >= 10) AS item_long_views
        FROM views e""").df()
    expected = expected.fillna(expected.user_seconds.median())
    features = ["user_views", "user_seconds", "item_long_views"]
    training = joined(list(sql_loader.Loader(spec, save_fitted=tmp_path)))
    transform = Transform(
        spec, tmp_path, "examples", tensors=", ".join(["user_id", "item_id", *features])
    )
    served = transform(expected[["ts", "user_id", "item_id"]])
    assert len(served["user_id"]) == len(views)
    for name in features:
        np.testing.assert_allclose(served[name], expected[name], rtol=1e-6)

    def rows(batch):
        return sorted(zip(*(batch[name].tolist() for name in served), strict=True))

    assert rows(served) == rows(training)
