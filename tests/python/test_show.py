"""`loader show` looks at a sample where the real first batch would take long, and says so."""

import pyarrow.csv
import pytest
from sharding import ROWS, SQL, TUNING, rows_of, write_days

SAMPLE = "not the run's real first batch"


@pytest.fixture
def show(reader):
    write_days(range(40), reader.folder / "data")
    return lambda sql, *flags: reader.run("show", "-c", sql, "--tuning", TUNING, *flags).decode()


def test_a_row_wise_query_is_shown_without_reading_most_files(show, reader):
    for day in set(range(40)) - set(range(0, 40, 5)):
        path = reader.folder / f"data/{day:04}.parquet"
        path.write_bytes(b"PAR1" + bytes(path.stat().st_size - 4))
    assert SAMPLE in show(SQL)
    # Files are opened side by side, so any of the damaged ones may be named.
    assert ".parquet is damaged" in reader.error(SQL)


def test_a_text_file_is_not_read_to_its_end(show, reader):
    path = reader.folder / "rows.csv"
    pyarrow.csv.write_csv(rows_of(0, 100 * ROWS).drop_columns("tokens"), path)
    path.write_bytes(path.read_bytes() + b"1,2,3,4,5\n")
    assert SAMPLE in show("SELECT * FROM 'rows.csv' ORDER BY random()")
    assert "rows.csv" in reader.error("'rows.csv'")


@pytest.mark.parametrize(
    ("sql", "flags"),
    [
        (SQL, ["--shuffle", "progressive"]),
        (SQL, ["--shuffle", "streaming"]),
        ("SELECT id FROM 'data'", []),
        ("SELECT count(*) AS id FROM 'data'", []),
        (f"SELECT id FROM 'data' WHERE id = {39 * ROWS} ORDER BY random()", []),
    ],
)
def test_the_real_batch_is_shown_where_it_is_quick_or_no_sample_would_do(show, reader, sql, flags):
    page = show(sql, *flags)
    first = reader.columns(sql, "--tuning", TUNING, "--steps", 1, *flags)["id"][0]
    assert page.startswith("The first batch has") and str(first) in page


def test_a_sample_leaves_nothing_in_the_cache_and_a_built_one_is_shown(show, reader):
    assert SAMPLE in show(SQL, "--cache", "cache")
    assert not list(reader.folder.glob("cache/**/*.s*"))
    reader.run("prepare", "-c", SQL, "--tuning", TUNING, "--cache", "cache")
    assert SAMPLE not in show(SQL, "--cache", "cache")
