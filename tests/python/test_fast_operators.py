"""The short ways to filter, join, group and compute with decimals give what DuckDB gives."""

import decimal
import random

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sql_loader
from differential.results import difference, judged, loaded

SMALL = "run_bytes=16384,block_bytes=128,part_bytes=8192,partition_bytes=16384"
WORDS = ["", "a", "ab", "a\0", "abcdefg", "abcdefgh", "abcdefgi", "é", "ba\nab", "a_b", "a%b"]
WORDS += ["abab", "x" * 100, "x" * 356, "x" * 612]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_as_duckdb(sql, **settings):
    expected = judged(duckdb.connect(), sql)
    assert difference(loaded(sql, **settings), expected) is None, sql
    return expected


def condition(draw, depth=3):
    if depth and draw.random() < 0.7:
        sides = (condition(draw, depth - 1) for _ in range(2))
        return "(" + draw.choice([" AND ", " OR "]).join(sides) + ")"
    texts = [f"'{it}'" for it in draw.sample([it for it in WORDS if "\0" not in it], 5)]
    pattern = "".join(draw.choices(["a", "b", "ab", "é", "%", "%", "%"], k=draw.randint(0, 5)))
    compare, negate = draw.choice(["=", "<>", "<", ">="]), draw.choice(["", "NOT"])
    return draw.choice(
        [
            f"n {compare} {draw.randint(0, 9)}",
            f"n {compare} m",
            f"x {compare} {draw.choice([0, 0.5])}",
            f"n {negate} IN (1, 3, 5, 7, {draw.choice(['8', 'NULL'])})",
            f"{draw.choice('nxs')} IS {negate} NULL",
            f"s {draw.choice(['=', '<>'])} {texts[0]}",
            f"s {negate} IN ({', '.join(texts)})",
            f"s {negate} LIKE '{pattern}'",
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_conditions_over_numbers_texts_and_nulls(seed):
    draw, rows = random.Random(seed), 300
    columns = {
        "id": range(rows),
        "n": draw.choices([None, *range(10)], k=rows),
        "m": draw.choices(range(10), k=rows),
        "x": draw.choices([None, 0.0, -0.0, 0.5, -1.0, float("inf")], k=rows),
        "s": draw.choices([None, *WORDS], k=rows),
    }
    pq.write_table(pa.table(columns), "t.parquet")
    # The offset makes the filter see a slice.
    query = "SELECT id FROM (FROM 't.parquet' OFFSET 3) WHERE {}"
    counts = {len(assert_as_duckdb(query.format(condition(draw)))) for _ in range(40)}
    assert len(counts) > 15


KEYS = {
    "close": lambda it: it,
    "around zero": lambda it: it - 150,
    "far apart": lambda it: it * 7_000_003,
    "at the least": lambda it: it + np.iinfo(it.dtype).min,
    "at the greatest": lambda it: np.iinfo(it.dtype).max - it,
    "at both ends": lambda it: np.where(it % 2, np.iinfo(it.dtype).max - it, it - 300),
}


def write_keys(name, keys, count, seed, is_unique=False):
    numbers = np.random.default_rng(seed)
    own = numbers.permutation(300)[:count] if is_unique else numbers.integers(300, size=count)
    table = {"id": np.arange(count), "k": pa.array(keys(own), mask=numbers.random(count) < 0.05)}
    pq.write_table(pa.table(table | {"s": own.astype(str)}), name, count // 3)


@pytest.mark.parametrize("name", KEYS)
@pytest.mark.parametrize("kind", ["int32", "int64", "uint64"])
def test_joins_and_groups_of_whole_numbers(kind, name):
    def keys(numbers):
        return KEYS[name](numbers.astype(kind))

    write_keys("a.parquet", keys, 900, 1)
    for is_unique, settings in [(True, {}), (False, {}), (False, {"tuning": SMALL})]:
        write_keys("b.parquet", keys, 200 if is_unique else 500, 2, is_unique)
        pairs = "SELECT a.id AS x, b.id AS y, a.s FROM 'a.parquet' a {} JOIN 'b.parquet' b ON {}"
        for sql in [
            pairs.format("", "a.k = b.k"),
            pairs.format("FULL", "a.k = b.k AND a.id % 3 <> b.id % 3"),
            pairs.format("LEFT", "a.k IS NOT DISTINCT FROM b.k"),
            "SELECT id FROM 'a.parquet' a WHERE NOT EXISTS (FROM 'b.parquet' b WHERE a.k = b.k)",
            "SELECT k::TEXT AS t, sum(id) AS total, count(*) AS n FROM 'a.parquet' GROUP BY k",
            "SELECT k::TEXT AS t, array_agg(id ORDER BY id) AS ids FROM 'a.parquet' GROUP BY k",
        ]:
            assert assert_as_duckdb(sql, **settings)


@pytest.mark.parametrize("largest", [10**6, 2**63 - 1, 2**63])
@pytest.mark.parametrize("has_nulls", [False, True])
def test_decimals_at_the_edge_of_64_bits(reader, largest, has_nulls):
    draw = random.Random(largest)
    digits = [largest, -largest, 0, 1, -1, *(draw.randint(-largest, largest) for _ in range(60))]
    a = [decimal.Decimal(it).scaleb(-2) for it in digits] + [None] * has_nulls
    b = [decimal.Decimal(it).scaleb(-5) for it in digits[::-1]] + [decimal.Decimal(1)] * has_nulls
    table = {"a": pa.array(a, pa.decimal128(19, 2)), "b": pa.array(b, pa.decimal128(19, 5))}
    pq.write_table(pa.table(table), reader.folder / "t.parquet")
    forms = ["a + b", "a - b", "b - a", "a * b", "1 - a", "b - 2", "a * 3", "(a - b) * 2"]
    columns = ", ".join(f"({it})::TEXT AS c{at}" for at, it in enumerate(forms))
    found = reader.columns(f"SELECT {columns} FROM 't.parquet'")
    with decimal.localcontext(prec=60):
        for at, form in enumerate(forms):
            pairs = ({"a": x, "b": y} for x, y in zip(a, b, strict=True))
            expected = [None if it["a"] is None and "a" in form else eval(form, it) for it in pairs]
            assert [it and decimal.Decimal(it) for it in found[f"c{at}"]] == expected, form


def test_a_product_of_decimals_that_overflows_is_an_error():
    big = "(value + 4611686018427387904)::DECIMAL(38, 0)"
    with pytest.raises(sql_loader.Error, match="(?i)overflow"):
        loaded(f"SELECT {big} * {big} * {big} AS x FROM range(3)")
