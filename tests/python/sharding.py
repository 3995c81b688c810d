"""Folders of small files that the loader treats as large ones, and what it makes of them."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sql_loader

# A file of 4 KiB is a shard of its own, and over 32 runs are mixed.
TUNING = "run_bytes=32768,block_bytes=1024,part_bytes=16384,partition_bytes=32768"
ROWS = 1000
SQL = "SELECT id, x FROM 'data' ORDER BY random()"


def rows_of(day, rows=ROWS):
    random = np.random.default_rng(day)
    lengths = random.integers(1, 20, rows)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype("int32")
    ids = np.arange(rows) + day * rows
    tokens = pa.ListArray.from_arrays(offsets, np.repeat(ids, lengths))
    return pa.table({"id": ids, "x": random.random(rows), "k": ids % 7, "tokens": tokens})


def write_days(days, folder="data", rows=ROWS):
    os.makedirs(folder, exist_ok=True)
    for day in days:
        # Without statistics, so that a larger id does not widen the stored rows.
        pq.write_table(rows_of(day, rows), f"{folder}/{day:04}.parquet", write_statistics=False)


def loader(sql=SQL, **settings):
    return sql_loader.Loader(sql, **{"batch": 100, "tuning": TUNING, **settings})


def plain(batches):
    return [{name: np.asarray(it).tolist() for name, it in batch.items()} for batch in batches]


def ids(batches):
    return [row for batch in batches for row in batch["id"].tolist()]


def run(sql=SQL, **settings):
    """An epoch's batches, and the shards that were built and found for it."""
    with loader(sql, **settings) as opened:
        batches, stats = plain(opened), opened.stats()
    return batches, stats["shards_built"], stats["shards_reused"]
