"""DuckDB's friendly SQL, and other dialects' functions. DuckDB is the judge."""

# Each query is easier to read on one line.
# ruff: noqa: E501

import re
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest
import sql_loader
from differential.random_queries import SPILLING
from differential.results import difference, judged, loaded

TABLES = """
CREATE VIEW e AS SELECT n AS id, nullif(n % 4, 3) AS u, nullif(n * 7 % 5, 4) AS item,
    TIMESTAMP '2023-12-29 22:15:30' + (n * 2381 || ' minutes')::INTERVAL AS ts,
    CASE n % 3 WHEN 0 THEN 'buy' WHEN 1 THEN 'view' END AS kind,
    nullif(n * 13 % 17, 5)::DOUBLE / 4 - 1 AS x FROM range(24) t(n);
CREATE VIEW p AS SELECT nullif(n, 0) AS u, 20 + n AS age, CASE WHEN n < 5 THEN range(n, 2 * n) END AS xs,
    {'zip': n, 'city': 'c' || n} AS home FROM range(6) t(n);
CREATE VIEW s AS SELECT * FROM (VALUES (1, 'añb 12, c=345'), (2, ''), (3, NULL), (4, 'a.b')) t(id, s);
CREATE VIEW j AS SELECT * FROM (VALUES
    (1, '{"a": {"b": [1, 2.5, "x y"]}, "n": null, "t": "q\\"é", "k.1": true}'),
    (2, ' [ {"a": 7}, {"a": null}, {} ] '), (3, NULL), (4, '12345678901234567')) t(id, j);
CREATE VIEW d AS SELECT a.t::TIMESTAMP AS a, b.t::TIMESTAMP AS b FROM
    (VALUES ('1969-12-31 23:59:59.5'), ('2024-01-31 12:00:00'), ('2024-02-29 00:00:00'), (NULL)) a(t),
    (VALUES ('1969-01-01 00:00:00'), ('2024-02-29 12:00:00'), ('2024-03-31 00:30:00'),
            ('2025-02-28 00:00:00')) b(t);
"""
UNITS = "year quarter month week day hour minute second millisecond".split()
EARLIER = "FROM e o WHERE o.u = e.u AND o.ts < e.ts"


def each(form, *parts):
    return [form.replace("#", part) for part in parts]


def listed(table, *items):
    """A query for each item."""
    return [f"SELECT {item} AS y FROM {table}" for item in items]


SYNTAX = [
    # Subqueries
    *each(
        f"SELECT id, (SELECT # {EARLIER}) AS y FROM e",
        "count(*)",
        "sum(o.x * e.x)",
        "max(o.id) - e.id",
    ),
    f"SELECT id, (SELECT o.item {EARLIER} ORDER BY o.ts DESC LIMIT 1) AS y FROM e",
    f"SELECT id, (SELECT o.id {EARLIER} ORDER BY o.id LIMIT 1 OFFSET 2) AS y FROM e",
    f"SELECT id, ARRAY(SELECT o.id * 2 {EARLIER} ORDER BY o.ts DESC LIMIT 3) AS y FROM e",
    f"SELECT id FROM e WHERE 2 < (SELECT count(DISTINCT o.item) {EARLIER})",
    f"SELECT id, (SELECT max(n) FROM (SELECT count(*) AS n {EARLIER} GROUP BY kind) g) AS y FROM e",
    f"SELECT id, l.* FROM e, LATERAL (SELECT o.id AS other {EARLIER} ORDER BY o.id DESC LIMIT 2) l",
    f"SELECT id, n FROM e LEFT JOIN LATERAL (SELECT count(*) AS n {EARLIER}) l ON n > 2",
    "SELECT id, (SELECT age FROM p WHERE p.u = e.u) AS y FROM e",
    "SELECT id, (SELECT e.id + 1) AS y, u IN (SELECT u FROM p) AS known FROM e",
    "SELECT id, v FROM e, LATERAL (SELECT x AS v UNION ALL SELECT age FROM p WHERE p.u < e.u) l",
    "SELECT id, twice + 1 AS y FROM e, LATERAL (SELECT id * 2 AS twice) l WHERE twice > 9",
    "SELECT age, (SELECT sum(v) FROM unnest(xs) t(v) WHERE v > 2) AS y FROM p",
    *each("SELECT id FROM e WHERE (u, item) # (SELECT u, age - 20 FROM p)", "IN", "NOT IN"),
    "SELECT id, (u, item) IN (SELECT u, age - 20 FROM p) AS y FROM e",
    "SELECT id FROM e WHERE (u, item) IN ((1, 2), (0, 0))",
    # Joins and lists
    *each("SELECT * FROM e # JOIN p USING (u)", "SEMI", "ANTI"),
    "SELECT age, v, n FROM p, unnest(xs) WITH ORDINALITY t(v, n)",
    "SELECT age, v FROM p LEFT JOIN unnest(xs) t(v) ON true",
    "SELECT age, v FROM p LEFT JOIN unnest(xs) t(v) ON v > 3",
    "SELECT age, id FROM p CROSS JOIN unnest(xs) t(item) JOIN e USING (item)",
    "SELECT age, a, b FROM p, unnest(xs) s(a), range(a) t(b)",
    "SELECT * FROM unnest([5, 6]) WITH ORDINALITY t(v, n)",
    "SELECT v::DATE AS y FROM generate_series(DATE '2024-02-27', DATE '2024-03-02', INTERVAL 2 DAY) t(v)",
    "SELECT [v * age FOR v IN xs IF v % 2 = 0] AS y, 3 IN xs AS has, 3 NOT IN [age, 3] AS no FROM p",
    # Pivots
    "FROM (SELECT u, kind, x FROM e) PIVOT (sum(x) AS s, count(*) AS n FOR kind IN ('buy', 'cart'))",
    "PIVOT e ON kind IN ('buy', 'view') USING max(x * 2) GROUP BY u",
    'SELECT "1" + "2" AS y FROM (PIVOT (SELECT kind, u FROM e) ON u IN (1, 2))',
    *each("FROM (SELECT id, u, item FROM e) UNPIVOT # (v FOR k IN (u, item))", "", "INCLUDE NULLS"),
    "UNPIVOT (SELECT id, u, item FROM e) ON COLUMNS(* EXCLUDE (id)) INTO NAME k VALUE v",
    # Windows
    *each(
        "SELECT id, sum(x) OVER (w RANGE BETWEEN 1 PRECEDING AND 1 FOLLOWING EXCLUDE #) AS y"
        " FROM e WINDOW w AS (PARTITION BY kind ORDER BY item NULLS LAST)",
        *["CURRENT ROW", "GROUP", "TIES", "NO OTHERS"],
    ),
    "SELECT id, count(*) OVER (ORDER BY ts RANGE INTERVAL 5 DAYS PRECEDING) AS y FROM e",
    "SELECT id, lag(item, 2, u) OVER (ORDER BY id) AS y, lead(x, 1, -x) OVER (ORDER BY id) AS z FROM e",
    # Select lists
    "SELECT id + 1 AS a, a * 2 AS b, sum(b) OVER (ORDER BY a) AS c FROM e WHERE b > 6",
    "SELECT u + 1 AS item, item AS own FROM e",
    "SELECT u, count(*) AS n, n * 2 AS twice FROM e GROUP BY u",
    "FROM e SELECT id WHERE x > 0",
    "WITH w AS (FROM e WHERE id < 3 UNION ALL FROM e WHERE id > 21) FROM w",
    "SELECT kind, u FROM e WHERE kind IS NOT NULL AND u > 0 ORDER BY ALL DESC LIMIT 4",
    "SELECT b, c FROM (SELECT * EXCLUDE (ts) REPLACE (x * 2 AS x) RENAME (id AS b, u AS c) FROM e)",
    "SELECT age, home.* FROM p",
    "SELECT id FROM e WHERE COLUMNS(['u', 'item']) > 0",
    "SELECT count(*) FILTER (x > 0) AS n, count() AS total FROM e",
    "SELECT count(*) AS n FROM (FROM e USING SAMPLE 7 ROWS)",
    "CREATE MACRO f(x, k := 2) AS x * k + len([x FOR x IN range(k)]); SELECT f(id, k := u) AS y, f(f(1)) AS z FROM e",
    "CREATE MACRO m(k) AS TABLE SELECT id FROM e WHERE kind = k; SELECT m.id FROM m('buy') m",
    *listed(
        "e",
        "(id - 7) // 2",
        "-2 ** u ** 2",
        "2 * id ** 2",
        "'n' || id % 3 + 1",
        "kind.upper().reverse()",
    ),
    *listed("e", "id::UTINYINT", "ts - INTERVAL (u) HOUR", "kind SIMILAR TO 'b|vi.*'"),
    *listed("s", "s[2:3]", "s[-4:]", "s[:-2]", "s[2]", "s[-1]", "s[0:99]", "s[5:2]"),
]

FUNCTIONS = [
    *listed("e", "if(x > 0, id, u)", "ceiling(x)", "sign(x)", "isinf(x / 0)", "isfinite(x / u)"),
    *listed("e", "mod(-id, 5)", "xor(id, 2)"),
    *listed("s", "len(s)", "strlen(s)", "lcase(s) || ucase(s)", "prefix(s, 'a')", "suffix(s, 'b')"),
    *listed("s WHERE s <> ''", "unicode(s[2:]) + ord(s)", "editdist3(s[-2:], 'ab')"),
    *each(
        "SELECT id, unnest(#) AS y FROM s",
        "string_split(s, '.')",
        "str_split(s, '')",
        "split(s, ' ')",
    ),
    *each(
        "SELECT id, unnest(#(s, '[ ,]+')) AS y FROM s",
        "string_split_regex",
        "str_split_regex",
        "regexp_split_to_array",
    ),
    *each("SELECT id, unnest(regexp_extract_all(s, #)) AS y FROM s", "'\\d+'", "'(\\d)(\\d)', 2"),
    *listed("s", "regexp_extract(s, '\\d+')", "regexp_extract(s, '(\\w)=(\\d+)', 2)"),
    *listed("s", "regexp_matches(s, 'B', 'i')", "regexp_full_match(s, 'a|a.b')"),
    *listed(
        "j", "j -> 'a'", "j ->> 'a'", "j -> 'n'", "j ->> 'n'", "j -> 't'", "j ->> 't' = 'q\"é'"
    ),
    *listed(
        "j",
        "j -> 'a' -> 'b' ->> 1",
        "j ->> '$.a.b[#-1]'",
        "j ->> '/0/a'",
        "j ->> '$'",
        "j ->> '$.\"k.1\"'",
    ),
    *listed(
        "j",
        "json_extract_path(j, '$[0]')",
        "json_extract_path_text(j, '$[0].a')",
        "json_exists(j, '$.n')",
    ),
    *listed("j", "json_array_length(j)", "json_array_length(j, '$.a.b')", "json_valid(j[:9])"),
    *each("SELECT id, unnest(#) AS y FROM j", "json_keys(j)", "json_extract_string(j, '$[*].a')"),
    *listed(
        "d",
        *each(
            "#(a)", *"year isoyear quarter month week weekofyear day dayofmonth dayofyear".split()
        ),
    ),
    *listed(
        "d", *each("#(a)", *"dayofweek weekday isodow hour minute second dayname monthname".split())
    ),
    *listed("d", "epoch(a)", "epoch_ms(a) + 1", "epoch_us(a) + 1", "last_day(a)", "date(a)"),
    *listed(
        "d", *each("date_diff('#', a, b) + 1", *UNITS), *each("date_sub('#', a, b) + 1", *UNITS)
    ),
    *listed("d", "datediff('days', a, b::DATE) + datesub('hour', b, a)"),
    *listed(
        "e",
        *each(
            "ts + to_#(u::INT)", "years", "months", "weeks", "days", "hours", "minutes", "seconds"
        ),
    ),
    *listed("e", *each("time_bucket(INTERVAL #, ts)", "1 WEEK", "5 HOUR", "5 MONTH", "7 DAY")),
    *listed(
        "e",
        "time_bucket(INTERVAL 5 DAY, ts::DATE)",
        "time_bucket(INTERVAL 5 DAY, ts, DATE '2020-01-02')",
    ),
    *listed(
        "e",
        "make_timestamp(2024, 2, id + 1, u, 5, 7)",
        "epoch(make_timestamp(id * 1000000))",
        "date_add(ts, INTERVAL 1 MONTH)",
    ),
    *listed(
        "d",
        "strftime(a, '%d/%m/%Y %H:%M:%S.%f')",
        "epoch(strptime(strftime(b, '%Y%m %H'), '%Y%m %H'))",
    ),
    *listed("s", "try_strptime(s[5:6] || ' 2020', '%m %Y')"),
    *listed(
        "p",
        "list_value(u, age)",
        "list_pack(1)",
        "struct_extract(home, 'zip')",
        "struct_pack(a := u).a",
    ),
    *listed(
        "p",
        *each("#(xs, lambda v: v + 1)", "list_apply", "array_apply", "apply"),
        "filter(xs, lambda v: v > 2)",
    ),
    *listed("p", "list_min(xs)"),
    *listed(
        "p",
        *each(
            "#([u, 3, NULL, 3])",
            "list_count",
            "list_unique",
            "array_unique",
            "list_reverse_sort",
            "array_reverse_sort",
        ),
    ),
    *listed(
        "p",
        *each(
            "#(xs)", "list_first", "list_last", "list_median", "list_stddev_samp", "list_stddev_pop"
        ),
    ),
    *listed(
        "p", "list_mode([age, 7, age])", "list_aggregate(xs, 'var_samp')", "list_aggr(xs, 'sum')"
    ),
    *listed("p WHERE age < 25", *each("#(xs, [2, 1])", "list_select", "array_select")),
    *listed(
        "p",
        *each(
            "list_#([age::DOUBLE, 2], [3::DOUBLE, 1])",
            "dot_product",
            "inner_product",
            "cosine_similarity",
            "cosine_distance",
        ),
    ),
    "SELECT unnest(xs) AS v, generate_subscripts(xs, 1) AS n FROM p",
]
AGGREGATES = [
    *each("#(item, id)", "arg_max", "argmax", "max_by", "arg_min", "argmin", "min_by"),
    *["count_if(x > 0)", "countif(id > 20)", "mode((id > 3)::INT)", "variance(x)"],
    *["geomean(id + 1)", "geometric_mean(id + 1)", "weighted_avg(x, id + 1)", "wavg(x, id + 1)"],
    *["quantile_disc(x, 0.3)", "quantile(item, 0.5)", "product(x)"],
]
OF_GROUPS = [
    *["list(item ORDER BY id DESC)", "first(item ORDER BY id)", "last(kind ORDER BY id)"],
    *["arg_max(id, -id, 2)", "min_by(id, id, 3)", "max(x, 2)", "min(x, 2)", "arbitrary(u)"],
    *[
        "string_agg(kind ORDER BY id)",
        "group_concat(kind, '+' ORDER BY id)",
        "listagg(id ORDER BY id)",
    ],
    "arg_max(kind, id) FILTER (WHERE x > 0)",
]
FUNCTIONS += [f"SELECT u, {call} AS y FROM e GROUP BY u" for call in AGGREGATES + OF_GROUPS]
FUNCTIONS += listed(
    "e",
    *(
        f"{call} OVER (ORDER BY id ROWS 2 PRECEDING)"
        for call in AGGREGATES
        if not call.startswith(("mode", "geo", "w"))
    ),
)
FUNCTIONS += listed("e", "mode(id > 3) OVER (PARTITION BY u)")

# Spark's and BigQuery's, each with what gives the same in DuckDB.
OTHER_DIALECTS = {
    "iff(isnull(x), 1, 0) + int(isnotnull(u)) + bigint(is_nan(x) OR is_inf(x))": "(x IS NULL)::INT + (u IS NOT NULL)::INT + 0 * x",
    "pmod(-id, 5) + div(id, 2) + id DIV 3": "(-id % 5 + 5) % 5 + id // 2 + id // 3",
    "safe_divide(id, u) + try_divide(1, u) + ieee_divide(id, 2)": "(id + 1) / nullif(u, 0) + id / 2",
    "shiftleft(id, 2) + shiftright(id, 1)": "id * 4 + id // 2",
    "double(id) + float(u) + size(string(id)) + array_size([1]) + byte_length('é')": "id + u + len(id::TEXT) + 3",
    "log1p(id) + expm1(x)": "ln(1 + id) + exp(x) - 1",
    "width_bucket(x, -0.5, 2, 5)": "CASE WHEN x < -0.5 THEN 0 WHEN x >= 2 THEN 6 ELSE floor((x + 0.5) * 2) + 1 END",
    "width_bucket(id, 20, 0, 4)": "CASE WHEN id > 20 THEN 0 ELSE (20 - id) // 5 + 1 END",
    "range_bucket(x, [0, 1])": "(x >= 0)::INT + (x >= 1)::INT",
    "startswith(kind, 'b') AND endswith(kind, 'y') AND kind RLIKE 'u' AND regexp_contains(kind, r'\\w')": "kind = 'buy'",
    "locate('e', kind) + edit_distance(kind, 'bay')": "strpos(kind, 'e') + levenshtein(kind, 'bay')",
    "regexp_substr(kind, 'i.')": "nullif(regexp_extract(kind, 'i.'), '')",
    "sha2(kind, 256)": "sha256(kind)",
    "get_json_object('{\"a\": [' || id || ']}', '$.a[0]') || json_value('[\"x\"]', '$[0]')": "id || 'x'",
    "coalesce(json_extract_scalar('[[1]]', '$[0]'), json_query('[[1]]', '$[0]'))": "'[1]'",
    "json_value_array('{\"a\": [1, 2]}', '$.a')::INT[]": "[1, 2]",
    "unix_timestamp(ts) + unix_seconds(ts) + unix_date(ts)": "2 * epoch(ts) + (ts::DATE - DATE '1970-01-01')",
    "timestamp_seconds(id) = timestamp_millis(unix_micros(timestamp_micros(id)) * 1000)": "true",
    "datediff(ts, '2024-01-01') + date_diff(ts, ts - INTERVAL 3 HOUR, DAY)": "date_diff('day', DATE '2024-01-01', ts) + (hour(ts) < 3)::INT",
    "timestamp_diff(ts, DATE '2024-01-01', DAY) + timestampdiff(HOUR, '2024-01-01', ts)": "date_sub('day', DATE '2024-01-01', ts) + date_sub('hour', DATE '2024-01-01', ts)",
    "date_sub(date_add(ts::DATE, id), 1)": "ts::DATE + id::INT - 1",
    "timestamp_sub(timestampadd(HOUR, id, ts), INTERVAL 1 MINUTE)": "ts + to_minutes(id * 60 - 1)",
    "add_months(ts, u)": "(ts::DATE + to_months(u::INT))::DATE",
    "timestamp_trunc(ts, HOUR)": "date_trunc('hour', ts)",
    "parse_date('%d.%m.%Y', format_date('%d.%m.%Y', ts))": "ts::DATE",
    "from_utc_timestamp(ts, 'Asia/Tokyo')": "ts + INTERVAL 9 HOUR",
    "transform(slice(sort_array(array(id, 5, 9), false), 2, 2), v -> v * 2)": "[v * 2 FOR v IN list_sort([id, 5, 9], 'DESC')[2:]]",
    "forall(sequence(1, 3), v -> v < id)": "id > 3",
    "generate_array(1, 3)[SAFE_OFFSET(u - 1)] + [7][ORDINAL(1)]": "nullif(u, 0) + 7",
    "id IN UNNEST([1, 2])": "id IN (1, 2)",
    "last(x, true) OVER (ORDER BY id)": "last_value(x IGNORE NULLS) OVER (ORDER BY id)",
    "collect_list(item) OVER (ORDER BY id ROWS 1 PRECEDING)": "list(item) FILTER (WHERE item IS NOT NULL) OVER (ORDER BY id ROWS 1 PRECEDING)",
    "size(collect_set(item) OVER (PARTITION BY u))": "count(DISTINCT item) OVER (PARTITION BY u)",
    "every(x > 0) OVER (PARTITION BY u) OR logical_or(id = 5) OVER (PARTITION BY u)": "bool_and(x > 0) OVER (PARTITION BY u) OR u IS NOT DISTINCT FROM 1",
    "std(x) OVER () + percentile(x, 0.5) OVER () + approx_count_distinct(u) OVER ()": "stddev(x) OVER () + median(x) OVER () + 3",
}
PAIRS = [
    (f"SELECT id, {ours} AS y FROM e", f"SELECT id, {theirs} FROM e")
    for ours, theirs in OTHER_DIALECTS.items()
]
PAIRS += [
    (f"SELECT {it} AS y FROM {table}",) * 2
    for table, it in [
        ("p", "len([home, NULL]) + len(home.city) + len(MAP {'a': 1}['a']::TEXT)"),
        ("p", "list_select(xs, [1, -1, 0, 9])"),
        ("d", "strftime(a, '%S.%g %S.%f %S.%n') || yearweek(b)"),
        ("d", "hour(TIMESTAMPTZ '2024-06-01 12:00:00+00' AT TIME ZONE 'Asia/Tokyo')"),
    ]
]
PAIRS += [
    (f"SELECT {series}::TIMESTAMP[] AS y",) * 2
    for name in ["range", "generate_series"]
    for series in each(
        f"{name}(DATE '2024-01-01', #)",
        "DATE '2024-01-10', INTERVAL 7 DAY",
        "DATE '2024-03-01', INTERVAL 1 MONTH",
        "DATE '2024-01-03', INTERVAL 18 HOUR",
        "DATE '2023-12-26', INTERVAL '-2 days'",
    )
]
PAIRS += [
    ("CREATE MACRO up(a) AS a.upper(); SELECT up(s) AS y FROM s", "SELECT upper(s) FROM s"),
    ("SELECT age, v FROM p LATERAL VIEW explode(xs) t AS v", "SELECT age, unnest(xs) FROM p"),
    ("SELECT age, explode(xs) AS v FROM p", "SELECT age, unnest(xs) FROM p"),
    (
        "SELECT age, explode_outer(xs) AS v FROM p",
        "SELECT age, v FROM p LEFT JOIN unnest(xs) t(v) ON true",
    ),
    (
        "SELECT age, n, v FROM p LATERAL VIEW OUTER posexplode(xs) t AS n, v",
        "SELECT age, n - 1, v FROM p LEFT JOIN unnest(xs) WITH ORDINALITY t(v, n) ON true",
    ),
    (
        "SELECT v, n FROM p, UNNEST(xs) AS v WITH OFFSET AS n",
        "SELECT v, n - 1 FROM p, unnest(xs) WITH ORDINALITY t(v, n)",
    ),
    (
        "SELECT u, array_agg(id ORDER BY id DESC LIMIT 2) AS y FROM e GROUP BY u",
        "SELECT u, max(id, 2) FROM e GROUP BY u",
    ),
]


@pytest.fixture(scope="module")
def judge():
    connection = duckdb.connect()
    connection.execute(TABLES)
    return connection


@pytest.mark.parametrize(
    ("query", "tuning"),
    [(it, None) for it in SYNTAX + FUNCTIONS] + [(it, SPILLING) for it in SYNTAX],
)
def test_same_as_duckdb(query, tuning, judge):
    expected = judged(judge, query.replace("CREATE", "CREATE OR REPLACE"))
    assert expected and difference(loaded(TABLES + query, tuning=tuning), expected) is None


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_other_dialects(ours, theirs, judge):
    assert difference(loaded(TABLES + ours), judged(judge, theirs)) is None


def test_every_alias_is_written_out_as_functions_that_exist():
    reference = (Path(__file__).parents[2] / "docs/functions.md").read_text()
    forms = re.findall(r"`(\w+)(?:\(([^`]*)\))?`", reference.partition("\n**")[2])
    assert len(forms) > 200
    for name, parameters in forms:
        try:
            loaded(f"SELECT {name}({re.sub(r'[a-z]+', 'NULL', parameters)}) AS y")
        except sql_loader.Error as error:
            assert not isinstance(error, sql_loader.InternalError), name
            assert "unknown" not in str(error), name


@pytest.mark.parametrize(
    ("refused", "cure", "rewrite"),
    [
        (
            "PIVOT e ON u IN (1) USING max(x) * 2",
            "outer query",
            'SELECT "1" * 2 AS y FROM (PIVOT e ON u IN (1) USING max(x))',
        ),
        (
            "PIVOT e ON kind USING count(*)",
            "kind IN (",
            "PIVOT e ON kind IN ('buy') USING count(*)",
        ),
        (
            "SELECT hash(id) AS y FROM e",
            "hash_bucket(x, n)",
            "SELECT hash_bucket(id, 9) AS y FROM e",
        ),
        ("SELECT sum(x > 0) AS y FROM e", "count_if", "SELECT count_if(x > 0) AS y FROM e"),
        ("SELECT element_at(xs, 1) AS y FROM p", "xs[i]", "SELECT xs[1] AS y FROM p"),
        ("SELECT arg_mx(id, x) AS y FROM e", '"arg_max"', "SELECT arg_max(id, x) AS y FROM e"),
        (
            "SELECT jaro(s) AS y FROM s",
            "CREATE MACRO",
            "CREATE MACRO jaro(s) AS 1; SELECT jaro(s) AS y FROM s",
        ),
        (
            "SELECT list_transform(xs, (v, i) -> i) AS y FROM p",
            "FOR i IN range(1, len(xs) + 1)",
            "SELECT [xs[i] * i FOR i IN range(1, len(xs) + 1)] AS y FROM p",
        ),
        (
            "SELECT skewness(x) AS y FROM e",
            "avg(z ** 3)",
            "SELECT avg(z ** 3) AS y FROM (SELECT (x - avg(x) OVER ()) / stddev_pop(x) OVER () AS z FROM e)",
        ),
        ("SELECT inline(xs) FROM p", "item.*", "SELECT item.* FROM p, unnest([home]) AS u(item)"),
        (
            "SELECT date_diff(day, ts, ts) AS y FROM e",
            "date_sub('day'",
            "SELECT date_sub('day', ts, ts) AS y FROM e",
        ),
        (
            "FROM e POSITIONAL JOIN s",
            "USING (n)",
            "FROM (SELECT row_number() OVER () AS n FROM e) FULL JOIN (SELECT row_number() OVER () AS n FROM s) USING (n)",
        ),
        (
            "SELECT random() AS r FROM e WHERE r < 2",
            "subquery",
            "FROM (SELECT random() AS r FROM e) WHERE r < 2",
        ),
        (
            "SELECT (SELECT id FROM e WHERE e.u = p.u) AS y FROM p",
            "LIMIT 1",
            "SELECT (SELECT id FROM e WHERE e.u = p.u ORDER BY id LIMIT 1) AS y FROM p",
        ),
        (
            "SELECT s ->> 'a' AS y FROM s",
            "json_valid",
            "SELECT j ->> 'a' AS y FROM j WHERE json_valid(j)",
        ),
        *[
            (
                f"SELECT {call.format('s')} AS y FROM s",
                "CASE",
                f"SELECT {call.format(text)} AS y FROM s",
            )
            for call, text in [
                ("regexp_extract('s', {})", "'s'"),
                ("json_extract_string('[]', {})", "'s'"),
                ("strptime('2024', {})", "'%Y'"),
            ]
        ],
        (
            "SELECT first(x, ts) AS y FROM e",
            "ORDER BY ts",
            "SELECT first(x ORDER BY ts) AS y FROM e",
        ),
        (
            "CREATE MACRO m(k) AS (SELECT max(age) FROM p WHERE p.u = k); SELECT m(u) AS y FROM e",
            "t.u",
            "CREATE MACRO m(k) AS (SELECT max(age) FROM p WHERE p.u = k); SELECT m(t.u) AS y FROM e t",
        ),
        (
            f"SELECT id FROM e ORDER BY (SELECT o.id {EARLIER} LIMIT 1)",
            "subquery in FROM",
            f"SELECT id FROM (SELECT id, (SELECT o.id {EARLIER} LIMIT 1) AS k FROM e) ORDER BY k",
        ),
        (
            "SELECT id FROM e JOIN p USING (u) USING SAMPLE 3",
            "FROM (SELECT",
            "FROM (SELECT id FROM e JOIN p USING (u)) USING SAMPLE 3",
        ),
    ],
)
def test_a_refusal_has_a_rewrite_that_works(refused, cure, rewrite):
    with pytest.raises(sql_loader.Error, match=f"(?s)help: .*{re.escape(cure)}"):
        loaded(TABLES + refused)
    assert loaded(TABLES + rewrite)


def test_names_that_are_now_syntax_still_name_columns_and_tables():
    query = """WITH pivot AS (SELECT 1 AS "asof", 2 AS "all", 3 AS len), positional AS (SELECT 1 AS k)
               SELECT p.asof + len AS y FROM pivot p JOIN positional ON k = p.asof LEFT JOIN positional b ON true
               ORDER BY all"""
    assert loaded(query) == [(4,)]


def test_a_caller_s_function_wins_over_an_alias():
    functions = dict.fromkeys(
        ["len", "log1p", "hash"], lambda x: pa.array([7] * len(x), pa.int64())
    )
    query = "SELECT len(value) + log1p(value) + hash(value) AS y FROM range(1)"
    assert loaded(query, functions=functions) == [(21,)]


def test_an_alias_draws_once_however_often_it_reads_its_argument():
    query = """SELECT random() AS r, r * 2 AS twice, pmod(7, floor(random() * 5 + 1)::INT) AS rest
               FROM range(500)"""
    rows = loaded(query)
    assert all(twice == 2 * r for r, twice, _ in rows) and {it[2] for it in rows} == {0, 1, 2, 3}


def test_a_subquery_sees_the_sample_that_the_outer_query_drew():
    query = """SELECT r, (SELECT count(*) FROM range(10) WHERE value < r) AS n
               FROM (SELECT a.value AS id, random() * 10 AS r FROM range(300) a JOIN range(300) b USING (value))
               WHERE id % 3 = 0"""
    rows = loaded(query, tuning=SPILLING)
    assert len(rows) == 100 and all(n == int(r) + 1 for r, n in rows)


@pytest.mark.parametrize(
    "clause",
    [
        "USING SAMPLE 25%",
        "USING SAMPLE $n PERCENT (bernoulli)",
        "JOIN range(1) b ON true USING SAMPLE 25%",
        "TABLESAMPLE 25%",
    ],
)
def test_a_sample_by_percent(clause):
    rows = loaded(f"SET param.n = 25; SELECT a.value FROM range(4000) a {clause}")
    assert 900 < len(set(rows)) == len(rows) < 1100


@pytest.mark.parametrize(
    ("frame", "value"), [("$w", "5 days"), ("INTERVAL $w", "5 days"), ("INTERVAL $w DAY", 5)]
)
def test_a_frame_s_interval_can_be_a_parameter(frame, value, judge):
    query = "SELECT id, count(*) OVER (ORDER BY ts RANGE {} PRECEDING) AS n FROM e"
    found = loaded(TABLES + query.format(frame), params={"w": value})
    assert difference(found, judged(judge, query.format("INTERVAL 5 DAY"))) is None


def test_a_reader_takes_duckdb_s_options(tmp_path):
    (tmp_path / "a.csv").write_text("1|x\n?|007\n")
    options = "delim = '|', header = false, nullstr = '?', columns = {'n': 'INT', 's': 'TEXT'}"
    query = f"SELECT n, s FROM read_csv_auto('{tmp_path}/a.csv', {options})"
    assert loaded(query) == judged(duckdb.connect(), query) == [(1, "x"), (None, "007")]


@pytest.mark.parametrize(
    "query",
    [
        "CREATE MACRO m0(x) AS x + x;"
        + "".join(f"CREATE MACRO m{n + 1}(x) AS m{n}(m{n}(x));" for n in range(40))
        + "SELECT 1 AS y",
        "SELECT 1 AS a0, " + ", ".join(f"a{n} + a{n} AS a{n + 1}" for n in range(60)),
        f"SELECT {'pmod(1, ' * 40}2{')' * 40} AS y",
    ],
    ids=["macros", "aliases", "functions"],
)
def test_a_spec_that_doubles_at_each_step_is_refused(query):
    with pytest.raises(sql_loader.SpecError, match="too large"):
        loaded(query)
