"""Every public data file reads with no options, and holds what an independent reader finds."""

import csv
import json
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from reading import assert_same, leaves, text_of

DATA = Path(__file__).resolve().parents[3] / "shared/data"


def files(pattern):
    """With no data, one case that is skipped."""
    return [str(path.relative_to(DATA)) for path in sorted(DATA.glob(pattern))] or [pattern]


@pytest.mark.parametrize("name", files("parquet-testing/*.parquet"))
def test_parquet(reader, shared, name):
    found = reader.columns(f"'{DATA / name}'")
    if "int96_from_spark" in name:
        # pyarrow overflows on the last, which Spark wrote for the year 290000.
        expected = pq.read_table(DATA / name, coerce_int96_timestamp_unit="us").slice(0, 5)
        assert found["a"].pop() == 9089380393200000000
    else:
        expected = pq.read_table(DATA / name, coerce_int96_timestamp_unit="us")
    assert_same(found, leaves(expected) if len(expected) else {})


def spelled_as(value, text):
    """Whether `text`, as Python's csv module gives it, spells `value`."""
    match value:
        case None:
            return text in ("", "NA")
        case bool():
            return text.lower() in (("yes", "y") if value else ("no", "n"))
        case int() if len(text) == 10 and text[4] == "-":
            return (date.fromisoformat(text) - date(1970, 1, 1)).days == value
        case _:
            return type(value)(text) == value


ENCODINGS = {"latin1": "cp1252", "avengers": "cp1252", "utf16": "utf-16"}


@pytest.mark.parametrize("name", [*files("**/*.csv"), "sms-spam/SMSSpamCollection"])
def test_csv(reader, shared, name):
    encoding = next((it for word, it in ENCODINGS.items() if word in name), "utf-8-sig")
    with (DATA / name).open(newline="", encoding=encoding) as file:
        if "sms" in name:
            rows = [
                ["column_1", "column_2"],
                *csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE),
            ]
        elif "world-bank" in name:
            rows = [row[:-1] for row in list(csv.reader(file))[4:]]
        else:
            rows = list(csv.reader(file))
    found = reader.columns(f"'{DATA / name}'")
    assert sorted(found) == sorted(name.strip() for name in rows[0])
    for column, *texts in zip(*rows, strict=True):
        pairs = zip(found[column.strip()], texts, strict=True)
        assert [pair for pair in pairs if not spelled_as(*pair)] == [], column


def test_the_types_of_real_columns(reader, shared):
    penguins = reader.columns(f"'{DATA}/penguins/penguins_raw.csv'")
    first = {name: values[0] for name, values in penguins.items()}
    assert (
        repr([first[it] for it in ["Body Mass (g)", "Culmen Depth (mm)", "Date Egg"]])
        == "[3750, 18.7, 13828]"
    )
    assert (penguins["Body Mass (g)"][3], penguins["Sex"][3]) == (None, "NA")
    assert reader.columns(f"'{DATA}/csv-spectrum/csvs/comma_in_quotes.csv'")["zip"] == ["08123"]


@pytest.mark.parametrize("name", files("csv-spectrum/json/*.json"))
def test_json_arrays_and_the_csv_that_they_stand_for(reader, shared, name):
    expected = leaves(pa.Table.from_pylist(json.loads((DATA / name).read_text())))
    assert_same(reader.columns(f"'{DATA / name}'"), expected)
    twin = DATA / "csv-spectrum/csvs" / Path(name).with_suffix(".csv").name
    assert_same(reader.columns(f"read_csv('{twin}', types => 'TEXT')"), expected)


def test_nested_json_lines(reader, shared):
    [path] = DATA.glob("chat-jsonl/*")
    rows = [json.loads(line) for line in path.read_text().split("\n") if line]
    assert_same(reader.columns(f"'{path}'"), leaves(pa.Table.from_struct_array(pa.array(rows))))


def test_one_large_document(reader, shared):
    [path] = DATA.glob("visdial/*")
    document = json.loads(path.read_text())
    assert_same(reader.columns(f"'{path}'"), leaves(pa.Table.from_pylist([document])))
    dialogs = pa.Table.from_pylist(document["data"]["dialogs"])
    assert_same(reader.columns(f"read_json('{path}', records => 'data.dialogs')"), leaves(dialogs))


@pytest.mark.parametrize("name", files("spark-layouts/*"))
def test_spark_layouts(reader, shared, name):
    paths = sorted(map(str, (DATA / name).rglob("*.parquet")))
    form = ds.ParquetFileFormat(coerce_int96_timestamp_unit="us")
    options = {"format": form, "partitioning": "hive", "partition_base_dir": str(DATA / name)}
    schemas = [
        ds.dataset(paths, **options).schema,
        *(ds.dataset(it, format=form).schema for it in paths),
    ]
    expected = ds.dataset(paths, schema=pa.unify_schemas(schemas), **options).to_table()
    assert_same(reader.columns(f"'{DATA / name}'"), leaves(expected))


def test_spark_files_in_order(reader, shared):
    table = pq.read_table(sorted(map(str, DATA.glob("spark-covid-nyt/*"))))
    found = reader.table(f"'{DATA}/spark-covid-nyt'", "--batch", 100_000)
    assert found.equals(table.select(sorted(table.column_names)))
    condition = "date >= '2021-01-01' AND fips IS NULL"
    sql = f"SELECT count(*) AS n FROM '{DATA}/spark-covid-nyt' WHERE {condition}"
    passing = table.filter((pc.field("date") >= "2021-01-01") & pc.field("fips").is_null())
    assert reader.columns(sql) == {"n": [passing.num_rows]}


def test_a_row_for_each_image(reader, shared):
    paths = sorted(map(str, DATA.glob("mnist-png/**/*.png")))
    contents = [text_of(Path(path).read_bytes()) for path in paths]
    assert reader.columns(f"read_files('{DATA}/mnist-png')") == {"path": paths, "bytes": contents}
