"""Queries that DataFusion alone gets wrong. DuckDB is the judge wherever it has the syntax."""

from collections import Counter

import duckdb
import pytest
import sql_loader
from differential.random_queries import SPILLING
from differential.results import difference, judged, loaded

TABLES = """WITH
    orders AS (FROM (VALUES (1, 10, 'a'), (2, 20, 'b'), (NULL, 30, 'c'), (2, 40, 'b')) t(k, v, s)),
    people AS (FROM (VALUES (2, 31), (3, 45), (NULL, 60)) t(k, age)),
    cities AS (FROM (VALUES (3, 'x'), (1, 'y'), (4, 'z')) t(k, city)),
    prices AS (FROM (VALUES (1, 1e17::DOUBLE), (2, 0.1), (3, 7.3), (4, 7.3), (5, 7.3),
                            (6, 'inf'::DOUBLE), (7, 2), (8, NULL), (9, 3), (10, 1)) t(i, x)),
    odd AS (FROM (VALUES (1, 0::DOUBLE), (1, -(0::DOUBLE)), (1, 'NaN'::DOUBLE), (2, 'inf'::DOUBLE),
                         (3, -('NaN'::DOUBLE)), (3, -1), (4, '-inf'::DOUBLE)) t(g, x)),
    days AS (SELECT DATE '2024-02-20' + n::INT AS d FROM range(20) t(n)),
    lists AS (SELECT k, array_agg(v ORDER BY v DESC) AS vs FROM orders GROUP BY k)
""".replace("(FROM", "(SELECT * FROM")
BY_DAY = "SELECT d, count(*) OVER (ORDER BY d {} RANGE BETWEEN {} AND {}) AS n FROM days"
DELAYS = "(VALUES (INTERVAL '1 day'), (INTERVAL '1 millisecond')) delays(delay)"
ROLLING = "SELECT i, {} OVER (ORDER BY i ROWS 2 PRECEDING) AS y FROM prices"

QUERIES = [
    *(f"SELECT * FROM orders {how} JOIN people USING (k)" for how in ("LEFT", "RIGHT", "FULL")),
    "SELECT * FROM people NATURAL FULL JOIN orders NATURAL FULL JOIN cities",
    "SELECT k, orders.k AS a, people.k AS b FROM orders FULL JOIN people USING (k) WHERE k > 1",
    "SELECT k, count(*) AS n FROM orders RIGHT JOIN cities USING (k) GROUP BY k",
    "SELECT DISTINCT k FROM (SELECT k, unnest(vs) AS v FROM lists)",
    "SELECT k, v, count(*) AS n FROM (SELECT k, unnest(vs) AS v FROM lists) GROUP BY k, v",
    "SELECT k, unnest(vs) AS v FROM lists WHERE false",
    "SELECT k + 1 AS k, unnest(vs) AS v FROM lists",
    "SELECT k + 1 AS k, unnest(vs) + k AS v FROM (SELECT * FROM lists)",
    "SELECT k AS v, v AS k, unnest([k, v]) AS w FROM (SELECT * FROM orders)",
    "SELECT * REPLACE (k * 2 AS k), unnest(vs) AS v FROM (SELECT * FROM lists)",
    "SELECT k + 1 AS k, max(v) AS v, unnest(array_agg(v)) AS w FROM orders GROUP BY k",
    "SELECT k FROM orders EXCEPT ALL SELECT k FROM people",
    "SELECT k FROM orders INTERSECT ALL SELECT k FROM people",
    "SELECT v FROM orders WHERE k NOT IN (SELECT k FROM people) OR v = 40",
    "SELECT v, 2 < ANY (SELECT k FROM people) AS larger FROM orders",
    "SELECT v, k IN (SELECT k FROM people) AS known FROM orders",
    "SELECT v FROM orders o WHERE k NOT IN (SELECT k FROM people p WHERE p.age > o.v)",
    "SELECT v FROM orders o WHERE 0 IN (SELECT count(*) FROM people p WHERE p.k = o.k)",
    "SELECT v, (SELECT count(*) + 1 FROM people p WHERE p.k = o.k) AS n FROM orders o",
    "SELECT v FROM orders WHERE k IN (1, 2, NULL) AND k NOT IN (2, 3)",
    "SELECT v FROM orders WHERE k IN (9, CASE WHEN v > 15 THEN 2 END)",
    "SELECT k AS a, v AS b FROM orders WHERE false"
    " UNION ALL (SELECT k AS b, v AS a FROM orders INTERSECT SELECT k, v FROM orders)",
    "SELECT i, lag(abs(x) IGNORE NULLS) OVER (ORDER BY i) AS y FROM prices",
    "SELECT v, -(v & 6) AS a FROM orders",
    "SELECT sum(v) AS a, sum(v::DOUBLE) AS b, sum(v::DOUBLE / 3) AS c FROM orders",
    "SELECT v + 1 AS v FROM (SELECT v + 1 AS v FROM orders)",
    *(ROLLING.format(call) for call in ("sum(x)", "avg(x)", "bool_or(x > 7)", "bit_xor(i)")),
    ROLLING.format("stddev(x)") + " WHERE i < 6",
    ROLLING.format("median(x)") + " WHERE i <> 6",
    "SELECT i, last_value(x IGNORE NULLS) OVER (ORDER BY i) AS y FROM prices",
    BY_DAY.format("", "INTERVAL '3 days' PRECEDING", "INTERVAL '1 second' PRECEDING"),
    BY_DAY.format("DESC", "INTERVAL '1 hour' FOLLOWING", "INTERVAL '36 hours' FOLLOWING"),
    BY_DAY.format("", "3 PRECEDING", "CURRENT ROW"),
    "SELECT a.d, count(*) AS n FROM days a JOIN days b ON b.d <= a.d - INTERVAL '1 second'"
    " GROUP BY 1",
    "SELECT d FROM (SELECT INTERVAL '90 minutes' + d AS d FROM days) WHERE d > DATE '2024-03-01'",
    "SELECT g, min(x) AS lo, max(x) AS hi FROM odd GROUP BY g",
    "SELECT x, count(*) AS n FROM odd GROUP BY x",
    "SELECT g, x, dense_rank() OVER (ORDER BY x) AS r FROM odd",
    "SELECT g, x FROM odd WHERE x - x < 1",
    "SELECT a.g, b.g AS h FROM odd a JOIN odd b ON a.x = b.x",
    "SELECT a.g, b.g AS h FROM odd a FULL JOIN odd b ON a.x > b.x AND a.g <= b.g",
    "SELECT k, length(vs) AS n, vs[1:array_length(vs) - 1] AS history FROM lists",
    "SELECT quantile_cont(v, 0.35) AS q FROM orders",
    "SELECT concat(NULL::TEXT, '') AS s FROM orders",
    *(
        query.format(mixed)
        for mixed in (
            "(SELECT k FROM cities UNION ALL SELECT 2.5::DOUBLE) o",
            "(SELECT CASE WHEN v < 35 THEN k ELSE 2.5::DOUBLE END AS k FROM orders) o",
        )
        for query in (
            "SELECT k FROM {} WHERE EXISTS (SELECT 1 FROM people p WHERE p.k::BIGINT = o.k)",
            "SELECT k, (SELECT count(*) FROM people p WHERE p.k = o.k) AS n FROM {}",
            "SELECT o.k, age FROM {}, LATERAL (SELECT age FROM people p WHERE p.k::INT = o.k) q",
        )
    ),
]


@pytest.mark.parametrize("tuning", [None, SPILLING])
@pytest.mark.parametrize("query", QUERIES)
def test_same_as_duckdb(query, tuning):
    expected = judged(duckdb.connect(), TABLES + query)
    assert difference(loaded(TABLES + query, tuning=tuning), expected) is None


def test_a_nested_unnest_beside_swapped_names():
    query = "SELECT a AS b, b AS a, unnest(unnest([[a], [b, 3]])) AS c FROM (SELECT 1 AS a, 2 AS b)"
    assert loaded(query) == [(1, 2, 1), (1, 2, 2), (1, 2, 3)]


def test_an_order_after_unnest_uses_all_its_keys():
    query = "SELECT k, v FROM (SELECT k, unnest(vs) AS v FROM lists) WHERE k = 2 ORDER BY k, v"
    assert loaded(TABLES + query) == [(2, 20), (2, 40)]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("SELECT 3037000500 * 3037000500 AS x", "overflow"),
        ("SELECT sum(value + 4611686018427387904) AS x FROM range(3)", "overflow"),
        ("SELECT sum(value + 4611686018427387904) OVER () AS x FROM range(3)", "overflow"),
        ("SELECT value FROM range(3) WHERE value < DATE '2020-01-01'", "to_timestamp_seconds"),
        (
            "SELECT count(*) OVER (ORDER BY to_timestamp(value) RANGE 7 PRECEDING) AS n"
            " FROM range(3)",
            "INTERVAL",
        ),
        (f"SELECT DATE '2020-01-01' + delay AS d FROM {DELAYS}", "a part of a day"),
        (f"SELECT delay + DATE '2020-01-01' AS d FROM {DELAYS}", "a part of a day"),
        (f"SELECT to_timestamp_seconds(0) - delay AS t FROM {DELAYS}", "a part of a second"),
    ],
)
def test_what_has_no_one_answer_is_refused(query, cause):
    with pytest.raises(sql_loader.Error, match=cause):
        loaded(query)


def test_arithmetic_on_a_position_stays_whole():
    rows = loaded("SELECT row_number() OVER (ORDER BY value) - 1 AS p FROM range(2)")
    assert repr(rows) == "[(0,), (1,)]"


def test_no_fraction_is_dropped_to_fit_a_column_s_type():
    query = """SELECT t - INTERVAL '1 millisecond' < t AS earlier, lag(n, 1, 0.5) OVER () AS y
               FROM (SELECT to_timestamp_seconds(value) AS t, value AS n FROM range(2))"""
    assert loaded(query) == [(True, 0.5), (True, 0)]


def test_text_is_cast_to_the_list_that_it_spells():
    query = """SELECT array_length(t::TEXT[]) AS n, (t::TEXT[])[1] AS a
               FROM (VALUES ('["a, b", "c"]')) v(t)"""
    assert loaded(query) == [(2, "a, b")]


def test_a_distinct_list_is_the_same_for_a_group_of_any_size():
    query = """SELECT array_agg(DISTINCT item ORDER BY ts) AS items
               FROM range({}), (VALUES (7, 3), (8, 2), (7, 1), (9, 4)) t(item, ts)"""
    assert loaded(query.format(1)) == loaded(query.format(500), tuning=SPILLING) == [((7, 8, 9),)]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT value % 50 AS g, count(*) AS n FROM range(1000) GROUP BY 1",
        "SELECT DISTINCT value % 50 AS g FROM range(5000)",
        "SELECT value, row_number() OVER (ORDER BY value) AS n FROM range(100)",
        "SELECT unnest(range(100)) AS x",
        "SELECT value FROM range(1000) ORDER BY value LIMIT 100",
        "SELECT a.value AS a, b.value AS b FROM range(1) a, range(100) b",
        "SELECT a.value AS a, b.value AS b FROM range(100) a LEFT JOIN range(50) b USING (value)",
    ],
)
def test_a_sample_is_about_half_of_the_rows_that_it_is_written_on(query):
    whole = Counter(loaded(query))
    for sample in ("TABLESAMPLE (50 PERCENT)", "WHERE random() < 0.5"):
        rows = Counter(loaded(f"CREATE VIEW v AS {query}; SELECT * FROM v {sample}"))
        assert rows <= whole and 0.25 < rows.total() / whole.total() < 0.75


def test_a_lambda_takes_the_type_that_a_union_ends_up_with():
    lists = "SELECT [1::INT] AS xs UNION ALL SELECT [1.25::DOUBLE]"
    query = f"SELECT array_transform(xs, x -> x + 1::BIGINT) AS y FROM ({lists})"
    assert loaded(query) == [((2.0,),), ((2.25,),)]


def test_a_lambda_draws_for_each_item_and_a_column_once():
    query = """SELECT array_transform(range(100), x -> random()) AS own,
                      array_transform(range(100), x -> r) AS shared
               FROM (SELECT random() AS r FROM range(3))"""
    assert [(len(set(own)), len(set(shared))) for own, shared in loaded(query)] == [(100, 1)] * 3
    query = """CREATE VIEW ids AS SELECT value FROM range(100000);
               SELECT array_transform(range(20), x -> negatives('ids', 1)[1]) AS n"""
    assert len(set(loaded(query)[0][0])) > 15
