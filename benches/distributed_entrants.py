"""Loaders that are made for clusters. `peers.py` starts them only where there is no network."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import COUNTS, generated
from table_entrants import BATCH, Batches, Entrant, featured, files, from_arrow


def ray(workload: str) -> Callable[[], Batches]:
    import ray

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="ERROR")
    ray.data.DataContext.get_current().enable_progress_bars = False

    def epoch() -> Batches:
        rows = ray.data.read_parquet(files(workload)).map_batches(featured, batch_format="pyarrow")
        tables = rows.random_shuffle().iter_batches(batch_size=64 * BATCH, batch_format="pyarrow")
        return from_arrow(chunk for it in tables for chunk in it.combine_chunks().to_batches())

    return epoch


def daft(workload: str) -> Callable[[], Batches]:
    import daft

    def epoch() -> Batches:
        rows = daft.read_parquet(files(workload))
        counts = [name for name in COUNTS if name in rows.column_names]
        float32 = daft.DataType.float32()
        logarithms = {name: daft.col(name).fill_null(0).cast(float32).log1p() for name in counts}
        return from_arrow(rows.with_columns(logarithms).shuffle().to_arrow_iter())

    return epoch


def write_shards(workload: str, folder: Path) -> None:
    """One sample is one record of bytes, which is the quickest for it to decode."""
    import pyarrow.parquet as pq
    from streaming import MDSWriter

    names = ["row"] if workload == "clicks" else ["row", "items", "dwell"]
    with MDSWriter(out=str(folder), columns=dict.fromkeys(names, "bytes")) as writer:
        for path in files(workload):
            rows = featured(pq.read_table(path))
            flat = [name for name in rows.schema.names if name not in names]
            columns = [rows[name].to_numpy() for name in flat]
            fields = [(name, it.dtype) for name, it in zip(flat, columns, strict=True)]
            records = np.rec.fromarrays(columns, fields)
            np.save(folder / "record.npy", records[:0])
            lists = [rows[name].to_numpy() for name in names[1:]]
            for values in zip(records, *lists, strict=True):
                writer.write({name: it.tobytes() for name, it in zip(names, values, strict=True)})


def shards(workload: str) -> Path:
    return generated(f"{workload}-mds", lambda folder: write_shards(workload, folder))


def mosaic(workload: str) -> Callable[[], Batches]:
    """Converting the data to its own format is not timed."""
    from streaming import StreamingDataset
    from torch.utils.data import DataLoader

    record = np.load(shards(workload) / "record.npy").dtype

    def collate(samples: list[dict[str, bytes]]) -> dict[str, Any]:
        joined = {name: b"".join(it[name] for it in samples) for name in samples[0]}
        records = np.frombuffer(joined.pop("row"), record)
        batch = {name: records[name].copy() for name in record.names}
        for name, values in joined.items():
            dtype = np.dtype(np.int64 if name == "items" else np.float32)
            lengths = np.array([len(it[name]) // dtype.itemsize for it in samples])
            mask = np.arange(lengths.max()) < lengths[:, None]
            batch |= {name: np.zeros(mask.shape, dtype), f"{name}__mask": mask}
            batch[name][mask] = np.frombuffer(values, dtype)
        return batch

    rows = StreamingDataset(local=str(shards(workload)), shuffle=True, batch_size=BATCH)
    return lambda: iter(DataLoader(rows, BATCH, num_workers=2, collate_fn=collate))


ENTRANTS: dict[str, Entrant] = {"Ray Data": ray, "Daft": daft, "MosaicML Streaming": mosaic}
