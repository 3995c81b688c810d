"""`on_error = 'skip'`: rows that cannot be parsed, and rows that fail late."""

import json
import random
from pathlib import Path

import pyarrow as pa
import pytest
import sql_loader
from PIL import Image
from sharding import ids, loader, plain
from test_image_recipes import broken_in_the_middle, picture, saved

pytestmark = pytest.mark.filterwarnings(r"ignore:.*\[bad_rows\]")
SKIP = {"on_error": "skip"}
IMAGES = """SELECT split_part(path, '.', 2)::INT AS id,
                   decode_image(bytes, 4, crop => 'random') AS x
            FROM read_files('images') ORDER BY random()"""
LINES = [
    b'{"id": 5, "text": "cut',
    b"7",
    b'{"id": 1}}',
    b'{"id": 1, "text": "\\x"}',
    b'{"id": 1, "id": 2}',
    b'{"id": 1, "text": "\xc3\xa9\xff"}',
    b"\0\0",
    b"[1,",
]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(count, bad):
    Path("images").mkdir()
    jpeg = saved(picture(), "JPEG")
    kinds = [jpeg[:-200], broken_in_the_middle(jpeg), b"<html>", b""]
    for n in range(count):
        good = saved(Image.new("L", (6, 6), n % 256))
        Path(f"images/x.{n}.jpg").write_bytes(kinds[n % 4] if n in bad else good)
    return {(f"images/x.{n}.jpg", 0) for n in bad}


def write_lines(count, bad):
    Path("lines").mkdir()

    def line(n):
        return LINES[n % len(LINES)] if n in bad else f'{{"id": {n}, "text": "é"}}'.encode()

    for file in range(4):
        Path(f"lines/{file}.jsonl").write_bytes(b"\n".join(map(line, range(file, count, 4))))
    return {(f"lines/{n % 4}.jsonl", n // 4) for n in bad}


def real_ids(batches):
    return [
        id for it in batches for id, is_real in zip(it["id"], it["__real"], strict=True) if is_real
    ]


def places(opened):
    return [(row["file"], row["file_row"]) for row in opened.bad_rows()]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cache": "cache"},
        {"shuffle": "progressive"},
        {"batch": None, "global_batch": 64, "last": "pad"},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["images", "lines"])
def test_four_ranks_with_one_row_in_a_hundred_damaged(kind, settings):
    count = 1000 if kind == "images" else 8000
    bad = {0, *random.Random(kind).sample(range(1, count), count // 100 - 1)}
    expected = (write_images if kind == "images" else write_lines)(count, bad)
    sql = IMAGES if kind == "images" else "SELECT id FROM 'lines' ORDER BY random()"
    with pytest.raises(sql_loader.DataError):
        list(loader(sql, **settings))

    settings = {"batch": 16, "world": 4, **SKIP, **settings}
    ranks = [loader(sql, rank=rank, **settings) for rank in range(4)]
    with pytest.warns(sql_loader.LoaderWarning, match="bad_rows"):
        loader(sql, **settings).prepare() if kind == "lines" else list(loader(sql, **SKIP))
    batches = [plain(rank) for rank in ranks]
    assert len({len(own) for own in batches}) == 1
    assert sorted(real_ids(sum(batches, []))) == sorted(set(range(count)) - bad)
    assert set(sum(map(places, ranks), [])) == expected
    assert [rank.stats()["bad_rows"] for rank in ranks] == [len(places(rank)) for rank in ranks]

    stopped = loader(sql, rank=1, **settings)
    first = plain(batch for _, batch in zip(range(5), stopped, strict=False))
    for rank in range(4):
        resumed = loader(sql, rank=rank, threads=1, **settings)
        resumed.load_state_dict(stopped.state_dict())
        assert plain(resumed) == batches[rank][5:]
    assert first == batches[1][:5]


def test_a_run_that_failed_goes_on_and_each_row_is_listed_once(reader):
    expected = write_images(200, {50, 123})
    failing, seen = loader(IMAGES, batch=8), []
    with pytest.raises(sql_loader.DataError, match="set on_error to skip"):
        for batch in failing:
            seen += batch["id"].tolist()
            state = failing.state_dict()
    resumed = loader(IMAGES, batch=8, **SKIP)
    resumed.load_state_dict(state)
    assert sorted(seen + real_ids(plain(resumed))) == sorted(set(range(200)) - {50, 123})
    list(resumed)
    assert sorted(places(resumed)) == sorted(expected)

    reader.run("-c", IMAGES, "--on-error=skip", "--bad-rows=bad.jsonl", "--epochs=2")
    listed = [json.loads(line) for line in Path("bad.jsonl").read_text().splitlines()]
    assert {(it["file"], it["file_row"]) for it in listed} == expected
    assert (
        all("cannot be decoded" in it["reason"] for it in listed)
        and "left out as bad" in reader.messages
    )


@pytest.mark.parametrize(
    "settings", [{"batch": 1}, {"shuffle": "streaming"}, {"skip_rows": [0, 1, 2]}], ids=str
)
def test_a_batch_with_no_good_row_and_other_settings(settings):
    write_images(40, {0, 9})
    opened = loader(IMAGES, max_errors=2, **SKIP, **settings)
    skipped = {0, 1, 10} if "skip_rows" in settings else set()
    assert sorted(real_ids(plain(opened))) == sorted(set(range(40)) - {0, 9} - skipped)
    assert len(opened.bad_rows()) == 2 - len(skipped) // 3


def test_past_max_errors_the_run_fails():
    write_images(200, set(range(9)))
    write_lines(200, {4, 5, 6})
    for sql, most in [(IMAGES, 9), ("SELECT id FROM 'lines'", 3)]:
        for limit in [None, most - 1]:
            with pytest.raises(sql_loader.DataError, match="max_errors is"):
                list(loader(sql, max_errors=limit, **SKIP))
        for limit in [most, f"{most / 2}%"]:
            assert len(real_ids(plain(loader(sql, max_errors=limit, **SKIP)))) == 200 - most
        with pytest.raises(sql_loader.Error, match="strict"):
            list(loader(sql, max_errors=most, strict=True, **SKIP))
    with pytest.raises(sql_loader.SettingError, match="a count, or a share"):
        loader(IMAGES, max_errors=0.05)


def test_one_rank_of_many_fails_when_most_rows_are_bad():
    write_images(640, set(range(0, 640, 2)))
    with pytest.raises(sql_loader.DataError, match="max_errors is 10%"):
        list(loader(IMAGES, batch=4, world=16, max_errors="10%", **SKIP))


def test_the_rows_left_out_do_not_depend_on_the_query_or_the_cache():
    lines = [f"{n},{n / 2},w" for n in range(3000)]
    lines[7], lines[1500], lines[2999] = "7,x,w", "1500,1,w,more", "2999"
    Path("t.csv").write_text("\n".join(["id,x,word", *lines]))
    table = "read_csv('t.csv', types => {x: 'DOUBLE'}, file_row_number => true)"
    good = sorted(set(range(3000)) - {7, 1500, 2999})
    opened = loader(
        f"SELECT id, file_row_number AS n FROM {table} ORDER BY random()", cache="c", **SKIP
    )
    batches = plain(opened)
    assert sorted(real_ids(batches)) == good and all(it["id"] == it["n"] for it in batches)
    assert places(opened) == [("t.csv", 7), ("t.csv", 1500), ("t.csv", 2999)]
    assert opened.trace(3, 0)["file_row"].to_pylist() == batches[3]["id"]
    assert ids(loader(f"SELECT count(*) AS id FROM {table}", **SKIP)) == [len(good)]

    Path("t.jsonl").write_text("".join(f'{{"id": {n}, "x": {n or [n]}}}\n' for n in range(200)))
    sql = "SELECT id FROM read_json('t.jsonl', types => {id: 'INT', x: 'INT'})"
    assert ids(loader(sql, cache="c", **SKIP)) == [*range(1, 200)]
    assert ids(loader(sql, cache="c")) == [*range(200)]

    Path("t.txt").write_bytes("é\n".encode() * 200 + b"\xff\n")
    assert places(loader("SELECT * FROM read_text('t.txt')", **SKIP)) == [("t.txt", 200)]


def test_a_function_that_raises_on_some_rows():
    def inverse(x):
        return [1 / (n % 100) for n in x.to_pylist()]

    functions = {"inverse": sql_loader.function(inverse, returns=pa.float64(), late=True)}
    sql = "SELECT value AS id, inverse(value) AS y FROM range(1000) ORDER BY random()"
    opened = loader(sql, functions=functions, **SKIP)
    batches = plain(opened)
    assert sorted(real_ids(batches)) == [n for n in range(1000) if n % 100]
    assert all(
        y == 1 / (id % 100) for it in batches for id, y in zip(it["id"], it["y"], strict=True)
    )
    assert ["ZeroDivisionError" in row["reason"] for row in opened.bad_rows()] == [True] * 10
