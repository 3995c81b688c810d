"""Tar shards against the webdataset package."""

import io
import os
import random
import tarfile
from pathlib import Path

import pytest
import sql_loader
import webdataset
from sharding import TUNING, loader, plain, run
from test_data_shapes import FULL, measured  # noqa: F401
from test_stores import bucket, moto, proxy  # noqa: F401
from test_stores import reader as store_reader  # noqa: F401

SQL = 'SELECT key, cls, txt, json.width AS width, json.tags AS tags, md5("seg.png") AS seg FROM {}'


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_shards(count, samples=40, ending="tar", first=0):
    Path("data").mkdir(exist_ok=True)
    for shard in range(first, first + count):
        rng = random.Random(shard)
        with webdataset.TarWriter(f"data/{shard:03}.{ending}") as writer:
            for n in range(shard * samples, (shard + 1) * samples):
                key = rng.choice([f"{n}", f"a.b/é {n}", f"../{'long' * 60}{n}"])
                sample = {
                    "__key__": key,
                    "cls": n,
                    "txt": f"NA, {n}\n",
                    "seg.png": rng.randbytes(n % 7 * 900),
                }
                sample["json"] = {"width": n / 2, "tags": [1] * (n % 3)}
                writer.write(sample if n % 11 else {"__key__": key, "cls": n})


def theirs(urls):
    import hashlib

    def row(sample):
        bytes, about = sample.get("seg.png"), sample.get("json", {})
        seg = None if bytes is None else hashlib.md5(bytes).hexdigest()
        return (
            sample["__key__"],
            sample["cls"],
            sample.get("txt"),
            about.get("width"),
            about.get("tags", []),
            seg,
        )

    samples = webdataset.WebDataset(urls, shardshuffle=False).decode(only=["cls", "txt", "json"])
    return dict(
        zip(
            ["key", "cls", "txt", "width", "tags", "seg"],
            map(list, zip(*map(row, samples), strict=True)),
            strict=True,
        )
    )


@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
def test_shards_are_what_webdataset_reads(reader, ending):
    write_shards(4, ending=ending)
    path = f"data/{{001..003}}.{ending}"
    expected = theirs(path)
    for table in [f"'{path}'", f"read_webdataset('{path}')"]:
        assert reader.columns(SQL.format(table)) == expected
    assert reader.columns(SQL.format(f"'{path}'"), "--tuning", "partition_bytes=512") == expected
    assert "warning" not in reader.messages
    assert f"no 'data/004.{ending}'" in reader.error(f"'data/{{002..005}}.{ending}'")
    assert sorted(os.listdir()) == ["data"]


def test_shards_on_s3(store_reader, bucket, proxy):  # noqa: F811
    write_shards(3, samples=300)
    for file in Path("data").iterdir():
        bucket.put(str(file), file.read_bytes())
    sql = SQL.format(f"'{bucket.url}/data/{{000..001}}.tar'")
    for flags in [[], ["--tuning", "partition_bytes=8192"]]:
        assert store_reader.columns(sql, *flags) == theirs("data/{000..001}.tar")
    assert not [it for it in proxy.requests if it[0] == "HEAD" and it[1].endswith("0.tar")]


@pytest.mark.parametrize("shuffle", ["global", "progressive", "streaming"])
def test_each_sample_comes_once_under_every_shuffle(shuffle):
    write_shards(2, samples=500)
    sql = "SELECT cls, file_row_number AS n FROM read_webdataset('data', file_row_number => true)"
    batches = plain(loader(f"{sql} ORDER BY random()", shuffle=shuffle))
    found = sorted(pair for it in batches for pair in zip(it["cls"], it["n"], strict=True))
    assert found == [(n, n % 500) for n in range(1000)]


def test_a_new_shard_costs_only_itself_and_a_trace_names_it():
    write_shards(3, samples=10)
    sql = "SELECT cls FROM 'data' ORDER BY random()"
    assert run(sql, cache="cache")[1:] == (3, 0)
    write_shards(1, samples=10, first=3)
    batches, *shards = run(sql, cache="cache")
    assert shards == [1, 3]
    trace = loader(sql, cache="cache").trace(0).to_pylist()
    assert [int(Path(it["file"]).stem) * 10 + it["file_row"] for it in trace] == batches[0]["cls"]


def archive(*members, format=tarfile.GNU_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as tar:
        for name, contents in members:
            info = tarfile.TarInfo(name)
            info.size, info.type = (
                len(contents or b""),
                tarfile.DIRTYPE if contents is None else tarfile.REGTYPE,
            )
            tar.addfile(info, io.BytesIO(contents or b""))
    return file.getvalue()


def test_archives_as_people_make_them(reader):
    first = [
        ("./", None),
        ("./._a.cls", b"\0\5"),
        ("./a.CLS", b"1\n"),
        ("README", b""),
        ("__meta__/x.cls", b""),
    ]
    nested = [("/b.cls", b"2"), ("/b.bin", archive(*[(f"{n}.cls", b"9") for n in range(40)]))]
    reader.write("t.tar", archive(*first) + archive(*nested, format=tarfile.PAX_FORMAT))
    found = reader.columns("SELECT key, cls FROM 't.tar'", "--tuning", "partition_bytes=512")
    assert found == {"key": ["./a", "/b"], "cls": [1, 2]} and "warning" not in reader.messages


def test_a_member_that_no_shard_starts_with_is_told_of(reader):
    reader.write(
        "t.tar", archive(*[(f"{n}.jpg", bytes(70_000)) for n in range(9)], ("8.cls", b"3"))
    )
    assert len(reader.columns("SELECT key FROM 't.tar'")["key"]) == 9
    assert "columns => ['cls']" in reader.messages
    found = reader.columns("SELECT cls FROM read_webdataset('t.tar', columns => ['cls'])")
    assert found == {"cls": [None] * 8 + [3]}


def test_what_is_damaged_is_an_error(reader):
    whole = archive(("a.cls", b"1"), ("a.jpg", bytes(2000)), ("b.cls", b"2"))
    claims = tarfile.TarInfo("b.jpg")
    claims.size = 900 << 20
    cases = [(whole[:size], "cut short") for size in (100, 600, 1024, 2000, 3584)]
    cases += [(whole[:1030] + b"x" + whole[1031:], "damaged"), (archive(), "no sample")]
    cases += [(archive(("a.cls", b"1"), ("a.cls", b"2")), "a.cls twice")]
    cases += [(archive(("a.cls", b"cat")), "types => {\"cls\": 'TEXT'}")]
    cases += [(archive(("a.json", b"{")), "a.json in t.tar")]
    for contents, words in cases:
        reader.write("t.tar", contents)
        assert words in reader.error("'t.tar'")
    with open("t.tar", "wb") as file:
        file.write(claims.tobuf())
        file.truncate(claims.size + 2048)
    with pytest.raises(sql_loader.MemoryLimitError, match="b.jpg in t.tar"):
        list(sql_loader.Loader("SELECT jpg FROM 't.tar'", memory="128MiB", tuning=TUNING))


def test_a_shard_that_is_larger_than_the_limit(measured, tmp_path):  # noqa: F811
    count, image = 20_000 if FULL else 2000, os.urandom(100_000)
    with webdataset.TarWriter(str(tmp_path / "t.tar")) as writer:
        for n in range(count):
            writer.write({"__key__": str(n), "jpg": image, "cls": n})
    sql = """CREATE TABLE shuffled AS SELECT cls, jpg FROM 't.tar' ORDER BY random();
             SELECT sum(cls) AS ids, count(jpg) AS n FROM shuffled"""
    assert measured(sql) == {"ids": count * (count - 1) // 2, "n": count}
