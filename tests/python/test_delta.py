"""Delta tables against the deltalake package, and the streams of Iceberg and Lance."""

import datetime
import decimal
import json
import random
import shutil
import struct
import warnings
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sql_loader
from deltalake import DeltaTable, QueryBuilder, write_deltalake
from sharding import ids, loader, plain, rows_of, run
from test_stores import bucket, moto, proxy  # noqa: F401
from test_stores import reader as store_reader  # noqa: F401

COLUMNS = """id, x, word, day::TEXT AS day, (ts AT TIME ZONE 'UTC')::BIGINT AS ts,
    price::TEXT AS price, array_length(xs)::BIGINT AS n, s.a AS a"""


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(numbers, word=None):
    def row(n):
        return {
            "id": n,
            "x": n / 7,
            "word": word or ["a b", "50%", "c/d=é", None][n % 4],
            "day": datetime.date(2024, 1, 1 + n % 3),
            "ts": datetime.datetime(2024, 1, 1, n % 2, tzinfo=datetime.timezone.utc),
            "price": decimal.Decimal(n % 5) / 4 + decimal.Decimal("100.00"),
            "xs": list(range(n % 3)),
            "s": {"a": -n},
        }

    return pa.Table.from_pylist([row(n) for n in numbers])


def theirs(folder, version=None, columns=COLUMNS):
    query = QueryBuilder().register("t", DeltaTable(folder, version=version))
    return pa.table(query.execute(f"SELECT {columns} FROM t ORDER BY id").read_all()).to_pydict()


def ours(reader, table, columns=COLUMNS):
    return reader.columns(f"SELECT {columns} FROM {table} ORDER BY id")


def write_history(rng, partitions):
    """A table that has been through each kind of commit, and the version that added a column."""
    write_deltalake("t", rows(range(60)), partition_by=partitions)
    steps = ["append", "delete", "update", "merge", "checkpoint", "column", "compact", "delete"]
    for number, step in enumerate(rng.sample(steps, len(steps)), 1):
        table, new = DeltaTable("t"), rows(range(100 * number, 100 * number + 20))
        if step in ("append", "column"):
            new = new.append_column("extra", new["id"]) if step == "column" else new
            write_deltalake("t", new, mode="append", schema_mode="merge")
        elif step == "delete":
            table.delete(f"id % 9 = {number}")
        elif step == "update":
            table.update({"x": "x + 1000", "word": "'new'"}, predicate="id % 5 = 0")
        elif step == "merge":
            source = rows([*range(0, 60, 4), *new["id"].to_pylist()], "merged")
            merge = table.merge(source, "s.id = t.id", source_alias="s", target_alias="t")
            merge.when_matched_update_all().when_not_matched_insert_all().execute()
        elif step == "compact":
            table.optimize.compact()
        else:
            table.create_checkpoint()
    return DeltaTable("t").version()


@pytest.mark.parametrize("partitions", [None, ["word"], ["day", "price"], ["ts"]], ids=str)
def test_every_version_is_what_deltalake_reads(reader, partitions):
    last = write_history(random.Random(str(partitions)), partitions)
    for version in range(last + 1):
        assert ours(reader, f"read_delta('t', version => {version})") == theirs("t", version)
    assert ours(reader, "'t'", "id, extra") == theirs("t", columns="id, extra")
    assert "warning" not in reader.messages
    condition = "word = 'merged' AND day > DATE '2024-01-01' AND id > 8"
    expected = QueryBuilder().register("t", DeltaTable("t"))
    expected = expected.execute(f"SELECT id FROM t WHERE {condition} ORDER BY id").read_all()
    assert ours(reader, f"'t/' WHERE {condition}", "id") == pa.table(expected).to_pydict()
    assert f"no version {last + 1}" in reader.error(f"read_delta('t', version => {last + 1})")


def test_a_table_on_s3(store_reader, bucket):  # noqa: F811
    write_history(random.Random(0), ["word"])
    for file in [it for it in Path("t").rglob("*") if it.is_file()]:
        bucket.put(str(file), file.read_bytes())
    assert ours(store_reader, f"'{bucket.url}/t'") == theirs("t")
    assert ours(store_reader, f"read_delta('{bucket.url}/t/', version => 2)") == theirs("t", 2)


def test_sparks_tables_with_a_deletion_vector_and_column_mapping(reader, shared):
    folder = shared / "data/delta"
    deleted = f"read_delta('{folder}/table-with-dv-small', file_row_number => true)"
    assert reader.columns(deleted) == {"value": [*range(1, 9)], "file_row_number": [*range(8)]}
    for name, key in [
        ("table-with-dv-small", "value"),
        ("table_with_column_mapping", "Super Name"),
    ]:
        expected = theirs(folder / name, columns=f'"{key}" AS id, *')
        assert ours(reader, f"'{folder / name}'", f'"{key}" AS id, *') == expected


def commit(version, *actions):
    Path("t/_delta_log").mkdir(parents=True, exist_ok=True)
    Path(f"t/_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def start_log(fields, features=(), **configuration):
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= {"readerFeatures": features, "writerFeatures": features}
    metadata = {"id": "x", "format": {"provider": "parquet", "options": {}}, "partitionColumns": []}
    schema = json.dumps({"type": "struct", "fields": fields})
    metadata |= {"schemaString": schema, "configuration": configuration}
    commit(0, {"protocol": protocol}, {"metaData": metadata})


def field(name, type, physical=None, id=0):
    mapped = {"delta.columnMapping.physicalName": physical, "delta.columnMapping.id": id}
    return {"name": name, "type": type, "nullable": True, "metadata": mapped if physical else {}}


def file_action(name, **more):
    size = Path("t", name).stat().st_size
    common = {"partitionValues": {}, "modificationTime": 0, "dataChange": True}
    return {"path": name, "size": size, **common, **more}


def deletion_vector(numbers):
    from pyroaring import BitMap64

    data = struct.pack("<I", 1681511377) + BitMap64(numbers).serialize()
    path = Path(f"t/deletion_vector_{len(numbers)}.bin").absolute()
    path.write_bytes(
        b"\1" + struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))
    )
    place = {"storageType": "p", "pathOrInlineDv": path.as_uri(), "offset": 1}
    return {**place, "sizeInBytes": len(data), "cardinality": len(numbers)}


@pytest.mark.parametrize("shuffle", ["global", "progressive", "streaming"])
def test_deletions_across_row_groups_in_a_cache_and_a_resumed_run(shuffle):
    start_log([field("id", "long"), field("x", "double")], ["deletionVectors"])
    pq.write_table(rows_of(0, 9000).select(["id", "x"]), "t/a.parquet", row_group_size=4000)
    gone = random.Random(0).sample(range(9000), 3000)
    first = file_action("a.parquet", deletionVector=deletion_vector(gone[:1000]))
    commit(1, {"add": first})
    sql, settings = "SELECT * FROM 't' ORDER BY random()", {"shuffle": shuffle}
    settings |= {} if shuffle == "streaming" else {"cache": "cache"}
    started = loader(sql, **settings)
    before, state = ids([next(iter(started))]), started.state_dict()

    second = file_action("a.parquet", deletionVector=deletion_vector(gone))
    commit(2, {"add": second}, {"remove": first})
    assert sorted(ids(loader(sql, **settings))) == theirs("t", columns="id")["id"]
    resumed = loader(sql, **settings)
    resumed.load_state_dict(state)
    assert sorted(before + ids(resumed)) == sorted(set(range(9000)) - set(gone[:1000]))
    assert ids(loader("SELECT id FROM 't' WHERE id >= 8000")) == sorted(
        {*range(8000, 9000)} - {*gone}
    )

    Path("t/deletion_vector_3000.bin").write_bytes(
        Path("t/deletion_vector_3000.bin").read_bytes()[:-1] + b"?"
    )
    with pytest.raises(sql_loader.DataError, match="deletion vector .* damaged"):
        list(loader("SELECT id FROM 't'"))


def test_nested_columns_that_were_renamed_and_widened(reader):
    inner = {"type": "struct", "fields": [field("b", "long", "p", 3), field("a", "long", "q", 4)]}
    fields = [field("id", "long", "s", 1), field("s", inner, "id", 2)]
    start_log(fields, ["columnMapping"], **{"delta.columnMapping.mode": "name"})
    stored = {"s": pa.array([1, 2], pa.int32()), "id": [{"q": 5, "p": 6}, {"q": 7, "p": 8}]}
    pq.write_table(pa.table(stored | {"dropped": [0, 0]}), "t/a.parquet")
    commit(1, {"add": file_action("a.parquet")})
    assert reader.columns("SELECT id, s.a AS a FROM 't' WHERE id > 1") == {"id": [2], "a": [7]}


@pytest.mark.parametrize("form", ["parts", "sidecars"])
def test_checkpoints_of_several_files(reader, form):
    for start in range(0, 30, 10):
        write_deltalake("t", rows(range(start, start + 10)), mode="append")
    DeltaTable("t").create_checkpoint()
    log, expected = Path("t/_delta_log"), theirs("t")
    whole = pq.read_table(log / f"{2:020}.checkpoint.parquet")
    first = [json.loads(line) for line in (log / f"{0:020}.json").read_text().splitlines()]
    shutil.rmtree(log)
    (log / "_sidecars").mkdir(parents=True)
    if form == "parts":
        for part, rest in enumerate([whole[:2], whole[2:]], 1):
            pq.write_table(rest, log / f"{2:020}.checkpoint.{part:010}.{2:010}.parquet")
        pq.write_table(whole[:1], log / f"{3:020}.checkpoint.{1:010}.{2:010}.parquet")
    else:
        pq.write_table(whole.select(["add", "remove"]), log / "_sidecars/a.parquet")
        actions = [it for it in first if "add" not in it] + [{"sidecar": {"path": "a.parquet"}}]
        (log / f"{2:020}.checkpoint.80a0-1.json").write_text("\n".join(map(json.dumps, actions)))
    assert ours(reader, "'t'") == expected
    assert "lacks commit 0" in reader.error("read_delta('t', version => 1)")


def test_an_append_costs_only_its_files_and_a_run_keeps_its_version():
    sql = "SELECT id, x FROM 't' ORDER BY random()"
    for day in range(6):
        write_deltalake("t", rows_of(day).select(["id", "x"]), mode="append")
    _, built, _ = run(sql, cache="cache")
    running = loader(sql, cache="cache")
    first, state = plain([next(iter(running))]), running.state_dict()

    write_deltalake("t", rows_of(6).select(["id", "x"]), mode="append")
    batches, *shards = run(sql, cache="cache")
    assert (sorted(ids(loader(sql))), shards) == ([*range(7000)], [1, built])
    assert batches == run(sql)[0]
    DeltaTable("t").delete("id < 2500")
    resumed = loader(sql, cache="cache")
    resumed.load_state_dict(state)
    assert first + plain(resumed) == plain(running)


def test_what_cannot_be_honoured_is_refused_by_name(reader):
    start_log([field("id", "long")], ["catalogManaged"])
    assert "table feature catalogManaged" in reader.error("read_delta('t')")
    start_log([field("id", "long", "c")], ["columnMapping"], **{"delta.columnMapping.mode": "id"})
    assert "columnMapping by id" in reader.error("read_delta('t')")
    start_log([field("id", "long"), field("v", "variant")], ["variantType"])
    assert reader.columns("SELECT count(id) AS n FROM read_delta('t')") == {"n": [0]}
    assert 'variant for its column "v"' in reader.error("read_delta('t')")

    pq.write_table(pa.table({"id": [1]}), "t/a.parquet")
    commit(1, {"add": file_action("a.parquet")}, {"add": file_action("a.parquet", path="b")})
    assert "needs b, which is not there" in reader.error("'t'")
    commit(1, {"add": file_action("a.parquet", path="s3://elsewhere/a.parquet")})
    assert "outside its folder" in reader.error("'t'")
    Path(f"t/_delta_log/{1:020}.json").write_text('{"add": {"pa')
    assert "damaged or cut short" in reader.error("'t'")
    assert reader.columns("read_parquet('t')") == {"id": [1]} and "table_log" in reader.messages


def test_iceberg_and_lance_come_as_streams(tmp_path):
    import lance
    from pyiceberg.catalog.sql import SqlCatalog

    everything = rows_of(0).select(["id", "x"])
    catalog = SqlCatalog("own", uri="sqlite:///catalog.db", warehouse=tmp_path.as_uri())
    catalog.create_namespace("n")
    table = catalog.create_table("n.t", everything.schema)
    table.append(everything)
    table.delete("id < 100")
    dataset = lance.write_dataset(everything, "t.lance")
    dataset.delete("id < 100")
    with pytest.raises(sql_loader.SpecError, match="Iceberg(.|\n)*to_arrow_batch_reader"):
        sql_loader.Loader("SELECT * FROM 'n/t'")

    for open in [
        lambda: table.scan().to_arrow_batch_reader(),
        lambda: dataset.scanner().to_reader(),
    ]:
        with warnings.catch_warnings():
            warnings.simplefilter("error", sql_loader.LoaderWarning)
            found = ids(loader("SELECT id FROM t ORDER BY random()", tables={"t": open}))
        assert sorted(found) == [*range(100, 1000)]
