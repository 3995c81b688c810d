"""Small random tables, full of the values that engines get wrong."""

import datetime
import math
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

# Quarters add and multiply exactly, so a sum does not depend on its order.
FLOATS = [0.0, -0.0, 0.25, 0.5, 1.0, 1.0, -1.5, 2.0, 3.75, -4.0]
NOT_FINITE = [math.nan, -math.nan, math.inf, -math.inf]
TEXTS = ["", "a", "a", "A", "ab", "b", "b%", "é", "a text too long to be stored inline"]
DATES = [datetime.date(2024, 2, 26) + datetime.timedelta(n) for n in (0, 1, 2, 3, 4, 4, 8, 34, 310)]
TIMES = [
    datetime.datetime.combine(date, datetime.time()) + datetime.timedelta(seconds=seconds)
    for date in DATES[:7]
    for seconds in (0, 1, 43200)
]

TYPES = {
    "int": pa.int64(),
    "float": pa.float64(),
    "text": pa.string(),
    "bool": pa.bool_(),
    "date": pa.date32(),
    "time": pa.timestamp("us"),
    "list": pa.list_(pa.int64()),
}
# Other types that hold the same values. A file has them, and DuckDB's table has the usual ones.
STORED = {
    "int": [pa.int32()],
    "float": [pa.float32()],
    "text": [pa.large_string(), pa.dictionary(pa.int32(), pa.string())],
    "time": [pa.timestamp("ms"), pa.timestamp("ns")],
}
# Some names are shared, for USING and NATURAL. `id0`, `id1` and `id2` are unique and never null.
COLUMNS = [
    {"k": "int", "j": "int", "x": "float", "s": "text", "d": "date", "b": "bool", "l": "list"},
    {"k": "int", "m": "int", "x": "float", "y": "float", "t": "text", "d": "date", "w": "time"},
    {"k": "int", "j": "int", "z": "float", "s": "text", "e": "date", "c": "bool", "h": "list"},
]


@dataclass
class Table:
    name: str
    key: str
    columns: dict
    data: pa.Table


def random_tables(random, most_rows):
    nulls = random.choice([0, 0.1, 0.2, 0.5])
    floats = FLOATS + NOT_FINITE * random.choice([0, 1, 1])
    largest = max(3, most_rows // 5)

    def value(kind):
        if random.random() < nulls:
            return None
        if kind == "int":
            return random.randint(-1, largest)
        if kind == "list":
            return [value("int") for _ in range(random.randint(0, 4))]
        pools = {"float": floats, "text": TEXTS, "date": DATES, "time": TIMES}
        return random.choice(pools.get(kind, [True, False]))

    def table(number, columns):
        rows = 0 if random.random() < 0.05 else random.randint(most_rows // 3, most_rows)
        key = f"id{number}"
        data = {key: pa.array(random.sample(range(rows), rows), pa.int64())}
        for name, kind in columns.items():
            data[name] = pa.array([value(kind) for _ in range(rows)], TYPES[kind])
        return Table(f"t{number}", key, {key: "int", **columns}, pa.table(data))

    return [table(number, columns) for number, columns in enumerate(COLUMNS)]


def write(table, folder, random):
    """Small row groups have narrow statistics, which filters then prune by."""
    path = folder / f"{table.name}.parquet"
    rows = max(1, len(table.data) // random.choice([1, 1, 3]))
    types = {
        name: random.choice([TYPES[kind]] * 3 + STORED.get(kind, []))
        for name, kind in table.columns.items()
    }
    pq.write_table(table.data.cast(pa.schema(types)), path, row_group_size=rows)
    return path
