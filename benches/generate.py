"""Writes the seeded tables of the workloads, each as a folder of Parquet files.

`id` counts a table's rows from 0 in file order, which is what `score.py` needs to judge a shuffle.
"""

import argparse
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import COUNTS, IDS
from numpy.typing import NDArray

ROWS = {"clicks": 10_000_000, "sessions": 4_000_000, "events": 40_000_000, "users": 2_000_000}
ROWS["versions"] = 10_000_000
ROWS_PER_FILE = 1_000_000
# A billion tokens, in 100 files.
ROWS["documents"], DOCUMENTS_PER_FILE, VOCABULARY = 1_520_000, 15_200, 50_257
ITEMS = 1_000_000
LONGEST_SESSION = 200
EMBEDDING_WIDTH = 64
FIRST_SECOND, EVENTS_PER_SECOND = 1_700_000_000, 10


@dataclass
class Part:
    """Draws the columns that follow `id` in one file."""

    random: np.random.Generator
    first_id: int
    rows: int
    scale: float

    def ids(self) -> NDArray[np.int64]:
        return np.arange(self.first_id, self.first_id + self.rows, dtype=np.int64)

    def labels(self, positive_share: float) -> NDArray[np.int32]:
        return self.random.binomial(1, positive_share, self.rows).astype(np.int32)

    def log_uniform(self, below: int, count: int) -> NDArray[np.int64]:
        """Ids from 1, whose frequencies fall as Zipf's law has them."""
        return np.exp(self.random.uniform(0, np.log(below), count)).astype(np.int64)

    def clicks(self) -> dict[str, Any]:
        columns = {"label": self.labels(0.25)}
        for number, name in enumerate(COUNTS, 1):
            values = self.random.lognormal(mean=1 + number / 6, sigma=1.5, size=self.rows)
            is_null = self.random.integers(5, size=self.rows) == 0
            columns[name] = pa.array(values.astype(np.int32), mask=is_null)
        # Vocabularies of ten to ten million, so that only some columns fit Parquet's dictionaries.
        sizes = {name: 10 * 10 ** (number % 7) for number, name in enumerate(IDS, 1)}
        return columns | {name: self.log_uniform(size, self.rows) for name, size in sizes.items()}

    def sessions(self) -> dict[str, Any]:
        lengths = self.random.lognormal(mean=3.3, sigma=0.8, size=self.rows).astype(np.int64)
        bounds = np.zeros(self.rows + 1, np.int32)
        bounds[1:] = lengths.clip(1, LONGEST_SESSION).cumsum()
        lists = {
            "items": self.log_uniform(ITEMS, bounds[-1]),
            "dwell": self.random.random(bounds[-1], dtype=np.float32),
        }
        columns = {name: pa.ListArray.from_arrays(bounds, flat) for name, flat in lists.items()}
        return {"label": self.labels(0.1), **columns}

    def documents(self) -> dict[str, Any]:
        lengths = self.random.lognormal(mean=6, sigma=1, size=self.rows).astype(np.int32)
        bounds = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        tokens = self.log_uniform(VOCABULARY, bounds[-1]).astype(np.int32)
        return {"tokens": pa.ListArray.from_arrays(bounds, tokens)}

    def events(self) -> dict[str, Any]:
        return {
            "user_id": self.random.integers(rows_of("users", self.scale), size=self.rows),
            "item_id": self.log_uniform(ITEMS, self.rows),
            "ts": FIRST_SECOND + self.ids() // EVENTS_PER_SECOND,
        }

    def versions(self) -> dict[str, Any]:
        """A user's score from a time on, over the same span as the events."""
        events_apart = ROWS["events"] // ROWS["versions"]
        return {
            "user_id": self.random.integers(rows_of("users", self.scale), size=self.rows),
            "ts": FIRST_SECOND + self.ids() * events_apart // EVENTS_PER_SECOND,
            "score": self.random.random(self.rows, dtype=np.float32),
        }

    def users(self) -> dict[str, Any]:
        flat = self.random.standard_normal(self.rows * EMBEDDING_WIDTH, dtype=np.float32)
        return {
            "age": self.random.integers(16, 89, size=self.rows, dtype=np.int32, endpoint=True),
            "embedding": pa.FixedSizeListArray.from_arrays(flat, EMBEDDING_WIDTH),
        }


def rows_of(name: str, scale: float) -> int:
    return max(1, int(ROWS[name] * scale))


def write_table(name: str, folder: Path, scale: float = 1) -> None:
    """Each file is one row group, compressed with Snappy, as pyarrow writes it by default."""
    folder.mkdir(parents=True, exist_ok=True)
    total = rows_of(name, scale)
    per_file = DOCUMENTS_PER_FILE if name == "documents" else ROWS_PER_FILE
    for number, first_id in enumerate(range(0, total, per_file)):
        random = np.random.default_rng([zlib.crc32(name.encode()), first_id])
        part = Part(random, first_id, min(per_file, total - first_id), scale)
        rows = pa.table({"id": part.ids(), **getattr(part, name)()})
        pq.write_table(rows, folder / f"part-{number:04}.parquet")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=list(ROWS))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rows")
    args = parser.parse_args()
    write_table(args.name, args.folder, args.scale)


if __name__ == "__main__":
    main()
