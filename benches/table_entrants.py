"""The loaders that are compared on the tables of `generate.py`.

Each entrant yields shuffled, padded batches of 1,024 rows as dicts of arrays, in the fastest way
that its own documentation gives. Imports are inside the functions, so that start-up is counted.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import COUNTS, IDS, QUERIES, generated, table, with_tables

BATCH = 1024
Batches = Iterator[dict[str, Any]]
# Takes a workload, and gives a way to start an epoch.
Entrant = Callable[[str], Callable[[], Batches]]


def files(name: str) -> list[str]:
    return sorted(map(str, table(name).glob("*.parquet")))


def padded(column: Any, name: str) -> dict[str, Any]:
    """An Arrow list column as a padded array, its mask and its lengths, with no Python loop."""
    lengths = np.diff(column.offsets.to_numpy())
    values = column.flatten().to_numpy()
    mask = np.arange(lengths.max()) < lengths[:, None]
    dense = np.zeros(mask.shape, values.dtype)
    dense[mask] = values
    return {name: dense, f"{name}__mask": mask, f"{name}__lengths": lengths}


def from_arrow(chunks: Iterable[Any]) -> Batches:
    """Cuts record batches of any size into padded batches. Flat columns are converted once."""
    import pyarrow as pa

    for chunk in chunks:
        flat, lists = {}, {}
        for name, column in zip(chunk.schema.names, chunk.columns, strict=True):
            if name == "embedding":
                flat[name] = column.flatten().to_numpy().reshape(-1, 64)
            elif pa.types.is_nested(column.type):
                lists[name] = column
            else:
                flat[name] = column.to_numpy(zero_copy_only=False)
        for start in range(0, len(chunk), BATCH):
            batch = {name: column[start : start + BATCH] for name, column in flat.items()}
            for name, column in lists.items():
                batch |= padded(column.slice(start, BATCH), name)
            yield batch


def featured(rows: Any) -> Any:
    """The logarithms of `clicks`, on an Arrow table or batch. Other tables pass unchanged."""
    import pyarrow as pa

    for name in set(COUNTS) & set(rows.schema.names):
        logarithm = np.log1p(rows[name].fill_null(0).to_numpy().astype(np.float32))
        rows = rows.set_column(rows.schema.get_field_index(name), name, pa.array(logarithm))
    return rows


def sql_loader(workload: str) -> Callable[[], Batches]:
    import sql_loader

    sql = f"{with_tables(QUERIES[workload])} ORDER BY random()"
    loader = sql_loader.Loader(sql, batch=BATCH, memory="256MiB")
    return lambda: iter(loader)


def duckdb(workload: str) -> Callable[[], Batches]:
    import duckdb

    sql = f"{with_tables(QUERIES[workload])} ORDER BY random()"
    connection = duckdb.connect()
    connection.execute("SET enable_progress_bar = false")
    return lambda: from_arrow(connection.sql(sql).to_arrow_reader(128 * BATCH))


def datafusion(workload: str) -> Callable[[], Batches]:
    import datafusion

    def epoch() -> Batches:
        context = datafusion.SessionContext().enable_url_table()
        stream = context.sql(f"{with_tables(QUERIES[workload])} ORDER BY random()").execute_stream()
        return from_arrow(chunk.to_pyarrow() for chunk in stream)

    return epoch


def polars_frame(workload: str) -> Any:
    import polars as pl

    def scan(name: str) -> Any:
        return pl.scan_parquet(files(name))

    queries: dict[str, Callable[[], Any]] = {
        "clicks": lambda: scan("clicks").select(
            "id", "label", pl.col(COUNTS).fill_null(0).cast(pl.Float32).log1p(), *IDS
        ),
        "sessions": lambda: scan("sessions"),
        "history": lambda: (
            scan("events")
            .group_by("user_id")
            .agg(items=pl.col("item_id").sort_by("id"))
            .rename({"user_id": "id"})
        ),
        "join": lambda: (
            scan("events")
            .filter(pl.col("id") < 8_000_000)
            .join(scan("users"), left_on="user_id", right_on="id")
            .select("id", "item_id", "embedding")
        ),
    }
    return queries[workload]().collect()


def polars(workload: str) -> Callable[[], Batches]:
    def epoch() -> Batches:
        shuffled = polars_frame(workload).sample(fraction=1, shuffle=True)
        return from_arrow(shuffled.to_arrow().to_batches())

    return epoch


def in_memory(workload: str) -> Callable[[], Batches]:
    """Arrays that are held in memory, and indexed by a new permutation in each epoch."""
    rows = polars_frame(workload).rechunk().to_arrow().combine_chunks().to_batches()[0]

    def epoch() -> Batches:
        order = np.random.default_rng().permutation(len(rows))
        step = 64 * BATCH
        return from_arrow(rows.take(order[at : at + step]) for at in range(0, len(rows), step))

    return epoch


def pyarrow(workload: str) -> Callable[[], Batches]:
    """Not shuffled: the cost of reading and padding alone."""
    import pyarrow.parquet as pq

    def chunks() -> Iterator[Any]:
        for path in files(workload):
            yield from featured(pq.read_table(path)).to_batches(128 * BATCH)

    return lambda: from_arrow(chunks())


def torch(workload: str) -> Callable[[], Batches]:
    """Two workers, each of which shuffles one file at a time. Batches are made in the workers."""
    import pyarrow.parquet as pq
    import torch.utils.data as data

    def shuffled_files(_: object) -> Batches:
        worker: Any = data.get_worker_info()
        paths = np.random.default_rng(0).permutation(files(workload))
        for path in paths[worker.id :: worker.num_workers]:
            rows = featured(pq.read_table(path, use_threads=False))
            shuffled = rows.take(np.random.default_rng().permutation(len(rows)))
            yield from from_arrow(shuffled.to_batches(128 * BATCH))

    dataset = type("Files", (data.IterableDataset,), {"__iter__": shuffled_files})()
    # Left as NumPy arrays, a batch is one pickle; as tensors, each needs shared memory of its own.
    return lambda: iter(data.DataLoader(dataset, batch_size=None, num_workers=2, collate_fn=dict))


def datasets(workload: str) -> Callable[[], Batches]:
    import datasets

    def epoch() -> Batches:
        stream = datasets.load_dataset("parquet", data_files=files(workload), streaming=True)
        shuffled = stream["train"].with_format("arrow").shuffle(seed=0, buffer_size=100_000)
        tables = (featured(rows).combine_chunks() for rows in shuffled.iter(64 * BATCH))
        return from_arrow(chunk for rows in tables for chunk in rows.to_batches())

    return epoch


def lance_table(workload: str) -> Path:
    def write(folder: Path) -> None:
        import lancedb
        import pyarrow.dataset

        lancedb.connect(folder).create_table("t", pyarrow.dataset.dataset(files(workload)))

    return generated(f"{workload}-lance", write)


def lance(workload: str) -> Callable[[], Batches]:
    """A permutation of its table. Converting the data to its own format is not timed."""
    import lancedb
    from lancedb.permutation import Permutation, permutation_builder

    # Its sort of the permutation fails in the default of 100 MiB.
    os.environ["LANCEDB_PERM_BUILDER_MEMORY_LIMIT"] = str(16 << 30)
    stored = lancedb.connect(lance_table(workload)).open_table("t")

    def epoch() -> Batches:
        order = permutation_builder(stored).shuffle().execute()
        chunks = Permutation.from_tables(stored, order).with_format("arrow").iter(64 * BATCH)
        return from_arrow(map(featured, chunks))

    return epoch


def indexed_files(workload: str) -> Path:
    """Links to the Parquet files, with LitData's index of them."""

    def write(folder: Path) -> None:
        import litdata

        for path in map(Path, files(workload)):
            (folder / path.name).hardlink_to(path)
        litdata.index_parquet_dataset(str(folder))

    return generated(f"{workload}-litdata", write)


def collated(rows: list[dict[str, Any]]) -> dict[str, Any]:
    import pyarrow as pa

    return next(from_arrow([featured(pa.RecordBatch.from_pylist(rows))]))


def litdata(workload: str) -> Callable[[], Batches]:
    """It gives a row at a time, so two workers gather them into Arrow again. It refuses to fork."""
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    folder, reader = str(indexed_files(workload)), ParquetLoader(low_memory=False)
    rows = litdata.StreamingDataset(folder, item_loader=reader, shuffle=True)
    workers = {"num_workers": 2, "multiprocessing_context": "spawn"}
    loader = litdata.StreamingDataLoader(rows, batch_size=BATCH, collate_fn=collated, **workers)
    return lambda: iter(loader)


ENTRANTS: dict[str, Entrant] = {
    "sql-loader": sql_loader,
    "DuckDB": duckdb,
    "Polars": polars,
    "DataFusion": datafusion,
    "torch DataLoader": torch,
    "datasets": datasets,
    "LanceDB": lance,
    "LitData": litdata,
    "pyarrow, not shuffled": pyarrow,
    "arrays in memory": in_memory,
}
