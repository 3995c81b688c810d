"""Judges how near an order is to a uniform shuffle, from the source positions in each batch.

The figures are statistics: with fewer than a few hundred batches, a uniform shuffle can fail.
"""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.integer]


@dataclass(frozen=True)
class Measure:
    name: str
    figure: float
    least: float = -math.inf
    most: float = math.inf

    @property
    def passes(self) -> bool:
        return self.least <= self.figure <= self.most

    @property
    def label(self) -> str:
        bound = f"≥ {self.least:g}" if math.isfinite(self.least) else f"≤ {self.most:g}"
        return f"{self.name} ({bound})"


@dataclass(frozen=True)
class Score:
    # Whether each epoch is a permutation of the rows. If not, nothing is measured.
    is_complete: bool
    measures: list[Measure]

    @property
    def passes(self) -> bool:
        return self.is_complete and all(measure.passes for measure in self.measures)


def read_ids(stream: IO[bytes]) -> Iterator[Ids]:
    """The int64 tensor `id` of each batch that `loader --tensors id --out -` writes."""
    while header_size := int.from_bytes(stream.read(8), "little"):
        header = json.loads(stream.read(header_size))
        if set(header) - {"__metadata__"} != {"id"} or header["id"]["dtype"] != "I64":
            raise ValueError(f"a batch must hold only the int64 tensor `id`, not {header}")
        yield np.frombuffer(stream.read(header["id"]["data_offsets"][1]), "<i8")


def epochs_of(batches: Iterable[Ids], rows: int) -> Iterator[list[Ids]]:
    epoch, missing = [], rows
    for batch in batches:
        epoch.append(batch)
        missing -= len(batch)
        if missing <= 0:
            yield epoch
            epoch, missing = [], rows
    if epoch:
        yield epoch


def batch_numbers(epoch: list[Ids], rows: int) -> Ids | None:
    """For each source row, the batch that it fell in. None unless each row came exactly once."""
    if sum(map(len, epoch)) != rows:
        return None
    numbers = np.full(rows, -1, np.int64)
    for number, batch in enumerate(epoch):
        if ((batch < 0) | (batch >= rows)).any():
            return None
        numbers[batch] = number
    return numbers if numbers.min() >= 0 else None


def score(batches: Iterable[Ids], rows: int) -> Score:
    """Scores whole epochs over the ids 0 to `rows` - 1.

    A uniform shuffle has 1 for each epoch's three ratios, and 0 for the pairs that are kept.
    """
    measures: list[Measure] = []
    before = None
    id_variance = rows * rows / 12
    for index, epoch in enumerate(epochs_of(batches, rows)):
        numbers = batch_numbers(epoch, rows)
        if numbers is None:
            return Score(False, [])
        size = len(epoch[0])
        # The odds that two given rows share a batch.
        chance = size / rows
        # A short last batch has a noisier mean, so it is left out.
        matrix = np.stack([batch for batch in epoch if len(batch) == size])
        spread = matrix.std(axis=1).mean() / math.sqrt(id_variance)
        drift = matrix.mean(axis=1).var() * size / id_variance
        adjacent = np.count_nonzero(np.diff(numbers) == 0) / (rows - 1) / chance
        measures += [
            Measure(f"epoch {index}: spread within batches", float(spread), least=0.98),
            Measure(f"epoch {index}: variance between batches", float(drift), most=1.5),
            Measure(f"epoch {index}: adjacent rows batched together", float(adjacent), most=2),
        ]
        if before is not None:
            kept = sum(pairs_of_equals(before[batch]) for batch in epoch)
            excess = kept / (rows * (size - 1) / 2) - chance
            measures.append(Measure(f"epoch {index}: excess of pairs kept", excess, most=0.02))
        before = numbers
    return Score(bool(measures), measures)


def pairs_of_equals(values: Ids) -> int:
    _, counts = np.unique(values, return_counts=True)
    return int(counts @ (counts - 1)) // 2
