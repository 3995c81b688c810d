"""Random tables, as other libraries write them by default, read back equal or with a message.

`ROUND_TRIPS=500 pytest -s tests/python/test_round_trip.py` runs more, and prints the shares.
"""

import os
import random
import warnings
from collections import Counter

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import sql_loader

TABLES = int(os.environ.get("ROUND_TRIPS", "60"))
NAMES = ["id", "text", "label", "score", "y", "Species", "user name", "history", "w2", "Größe"]
WORDS = ["the", "word", "Oslo", "naïve", "東京", "it's", "NA", "text", "x"]
ODD = [" the", "the ", "the", " ", "", "a  b", '"', 'say "hi"', "a,b", "a;b", "a\tb", "a\nb", "#1"]


def ids(rng, gap):
    most = rng.choice([28, 999])
    return gap.join(str(rng.randint(most // 10, most)) for _ in range(rng.randint(1, 3)))


KINDS = {
    "int": (pa.int64(), lambda rng: rng.randint(-5, 2100)),
    "float": (pa.float64(), lambda rng: round(rng.uniform(-50, 50), rng.randint(1, 6))),
    "bool": (pa.bool_(), lambda rng: rng.random() < 0.5),
    "word": (pa.string(), lambda rng: rng.choice(WORDS)),
    "prose": (pa.string(), lambda rng: rng.choice([" ", ", ", "; "]).join(rng.sample(WORDS, 4))),
    "odd": (pa.string(), lambda rng: rng.choice(ODD)),
    "ids with commas": (pa.string(), lambda rng: ids(rng, ",")),
    "ids with spaces": (pa.string(), lambda rng: ids(rng, " ")),
}
TEXT_KINDS = [name for name, (kind, _) in KINDS.items() if kind == pa.string()]


def random_table(seed):
    rng = random.Random(seed)
    rows, kinds = rng.choice([2, 5, 40]), rng.choice([list(KINDS), list(KINDS), TEXT_KINDS])
    columns = {}
    for name in rng.sample(NAMES, rng.choice([1, 2, 3, 5])):
        (kind, draw), nulls = KINDS[rng.choice(kinds)], rng.choice([0, 0, 0.3])
        values = [None if rng.random() < nulls else draw(rng) for _ in range(rows)]
        columns[name] = pa.array(values, kind)
    return pa.table(columns)


def by_duckdb(table, path):
    duckdb.sql(f"COPY (FROM \"table\") TO '{path}'")


WRITERS = {
    "pandas.csv": lambda table, path: table.to_pandas().to_csv(path, index=False),
    "pandas.tsv": lambda table, path: table.to_pandas().to_csv(path, index=False, sep="\t"),
    "pandas.json": lambda table, path: table.to_pandas().to_json(path, orient="records"),
    "pandas.parquet": lambda table, path: table.to_pandas().to_parquet(path),
    "polars.csv": lambda table, path: pl.from_arrow(table).write_csv(path),
    "polars.jsonl": lambda table, path: pl.from_arrow(table).write_ndjson(path),
    "polars.parquet": lambda table, path: pl.from_arrow(table).write_parquet(path),
    "duckdb.csv": by_duckdb,
    "duckdb.json": by_duckdb,
    "duckdb.parquet": by_duckdb,
    "pyarrow.csv": pyarrow.csv.write_csv,
    "pyarrow.feather": pyarrow.feather.write_feather,
    "pyarrow.parquet": pq.write_table,
}
# What a message must name, for each way in which a file can be misread.
CAUSES = {
    "names": ["header", "delimiter", "quote"],
    "rows": ["skipped", "quote"],
    "values": ["may be a list", "trimmed", "decimal =>", "quote"],
}


def read_back(path):
    """The columns, or None after an error, and what was said."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with sql_loader.Loader(f"SELECT * FROM '{path}'", nulls="mask") as loader:
                (batch,) = loader
        except sql_loader.Error as error:
            assert not isinstance(error, sql_loader.InternalError)
            return None, str(error)
    columns = {}
    for name in (name for name in batch if "__" not in name):
        values = batch[name] if isinstance(batch[name], list) else batch[name].tolist()
        pairs = zip(values, batch[f"{name}__valid"], strict=True)
        columns[name] = [value if is_valid else None for value, is_valid in pairs]
    return columns, " ".join(str(it.message) for it in caught)


def is_same(found, written, writer):
    """Allows for what the file itself cannot hold."""
    if writer.endswith("sv") and isinstance(written, str):
        # CSV has no types, so text that spells a number or NA is one.
        if not isinstance(found, str) and written.isdigit():
            return found == int(written)
        if found is None and written == "NA":
            return True
    if writer in ("pandas.csv", "pandas.tsv") and written in ("", None):
        return found in ("", None)
    return found == (pytest.approx(written, rel=1e-6) if isinstance(written, float) else written)


def difference(found, table, writer):
    if list(found) != table.column_names:
        return "names"
    for name, written in table.to_pydict().items():
        if len(found[name]) != len(written):
            return "rows"
        if not all(is_same(*pair, writer) for pair in zip(found[name], written, strict=True)):
            return "values"
    return None


@pytest.mark.parametrize("writer", WRITERS)
def test_a_table_reads_back_equal_or_the_cause_is_named(writer, tmp_path):
    outcomes = Counter()
    for seed in range(TABLES):
        table, path = random_table(seed), tmp_path / f"{seed}.{writer.split('.')[1]}"
        WRITERS[writer](table, str(path))
        found, said = read_back(path)
        if found is None:
            causes, outcome = [word for words in CAUSES.values() for word in words], "refused"
        elif kind := difference(found, table, writer):
            causes, outcome = CAUSES[kind], "warned"
        else:
            causes, outcome = [""], "equal, warned" if said else "equal"
        assert any(word in said for word in causes), (seed, path.read_bytes()[:400], found, said)
        outcomes[outcome] += 1
    print(f"\n{writer}: {dict(outcomes)}")
    assert outcomes["equal"] >= TABLES * (0.4 if writer.endswith("sv") else 1)
