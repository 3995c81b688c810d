"""As-of joins against DuckDB's, by each of the operator's three ways."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest
import sql_loader
from differential.random_queries import SPILLING
from differential.results import difference, judged, loaded
from test_bounds import within


def side(rng, rows, keys, times):
    """A third of the rows have one key, and the rows of a key and a time are alike."""
    key = np.where(rng.random(rows) < 0.3, 0, rng.integers(0, keys, rows))
    time = rng.integers(0, times, rows)
    nulls = {"k": rng.random(rows) < 0.1, "t": rng.random(rows) < 0.1}
    columns = {"k": pa.array(key, mask=nulls["k"]), "t": pa.array(time, mask=nulls["t"])}
    return pa.table(
        columns | {"v": np.where(nulls["k"], -1, key) * 1000 + time, "id": np.arange(rows)}
    )


@pytest.fixture(scope="module")
def tables():
    rng = np.random.default_rng(0)
    return {"a": side(rng, 500, 22, 70), "b": side(rng, 400, 20, 60)}


def compare(query, tables, tuning=None, theirs=None):
    judge = duckdb.connect()
    for name, table in tables.items():
        judge.from_arrow(table).create(name)
    expected = judged(judge, theirs or query)
    assert expected and difference(loaded(query, tables=tables, tuning=tuning), expected) is None


@pytest.mark.parametrize("tuning", [None, SPILLING], ids=["small", "split and merged"])
@pytest.mark.parametrize("keys", ["a.k = b.k AND", "a.k IS NOT DISTINCT FROM b.k AND", ""])
@pytest.mark.parametrize("kind", ["", "LEFT"])
@pytest.mark.parametrize("operator", [">=", ">", "<=", "<"])
def test_ties_nulls_and_a_hot_key(tables, operator, kind, keys, tuning):
    columns = "a.id, b.t" + ", b.v" * bool(keys)
    compare(
        f"SELECT {columns} FROM a ASOF {kind} JOIN b ON {keys} a.t {operator} b.t", tables, tuning
    )


@pytest.mark.parametrize("tuning", [None, SPILLING, "optimizes=0"])
@pytest.mark.parametrize(
    "rest",
    [
        "ASOF JOIN b USING (k, t)",
        "ASOF LEFT JOIN b ON b.t < a.t AND b.k = a.k WHERE b.v % 2 = 0",
        "ASOF JOIN b ON a.k = b.k AND a.t >= b.t WHERE b.t < 30 AND a.k < 9",
        "ASOF JOIN b ON a.k::TEXT = b.k::TEXT AND a.k % 2 = b.k % 2 AND a.t - 0.5 >= b.t",
        "ASOF JOIN b ON a.k = b.k AND 'a long start, then ' || a.t >= 'a long start, then ' || b.t",
        "ASOF JOIN b ON a.k = b.k AND a.t >= b.t ASOF LEFT JOIN b c ON c.k = b.k AND b.t > c.t",
        "ASOF LEFT JOIN (FROM b WHERE id < 0) b ON a.k = b.k AND a.t >= b.t",
    ],
)
def test_other_conditions_and_filters_above_it(tables, rest, tuning):
    compare(f"SELECT a.id, b.v FROM a {rest}", tables, tuning)


@pytest.mark.parametrize("keys", ["ON a.k = b.k", "USING (k)"])
def test_snowflake_s_form_keeps_rows_with_no_match(tables, keys):
    start = "SELECT a.id, b.v FROM a ASOF"
    theirs = f"{start} LEFT JOIN b ON a.k = b.k AND a.t > b.t"
    compare(f"{start} JOIN b MATCH_CONDITION (a.t > b.t) {keys}", tables, theirs=theirs)


@pytest.mark.parametrize("tuning", [None, SPILLING])
@pytest.mark.parametrize("operator", [">=", "<="])
def test_of_rows_that_tie_the_last_is_taken(operator, tuning):
    right = "(SELECT value AS id, value % 2 AS k, 5 AS t FROM range(300))"
    query = f"SELECT id FROM range(2) ASOF JOIN {right} ON value = k AND value * 0 + 5 {operator} t"
    assert sorted(loaded(query, tuning=tuning)) == [(298,), (299,)]


@pytest.mark.parametrize(
    "rest",
    [
        "JOIN b ON a.k = b.k",
        "JOIN b ON a.t >= b.t AND a.t < b.t + 5",
        "JOIN b ON a.t >= b.t AND b.v > 0",
        "JOIN b ON a.t >= b.t OR a.k = b.k",
        "FULL JOIN b ON a.t >= b.t",
        "JOIN b",
    ],
)
def test_a_condition_with_no_one_meaning_is_refused(tables, rest):
    with pytest.raises(sql_loader.SpecError, match="(?s)an ASOF join.*help: write"):
        loaded(f"SELECT a.id FROM a ASOF {rest}", tables=tables)


@pytest.mark.parametrize("keys", [1, 1000])
def test_sides_that_are_larger_than_the_limit(keys):
    rows = f"""SELECT value % {keys} AS k, value AS t, repeat('x', 1000) || value AS text
        FROM range(150000)"""
    query = f"""SELECT 1 AS one FROM ({rows}) a ASOF JOIN ({rows}) b ON a.k = b.k AND a.t > b.t
                WHERE a.t - b.t = {keys} AND a.text <> b.text"""
    # It fills the pool, and the tests' unoptimised build runs 40 MiB more code than users'.
    assert within(query, code_mib=40) == 150000 - keys
