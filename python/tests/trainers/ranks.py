"""This process's place among those that run these tests, and the rows that they should get."""

import os

import pytest
import torch
from sql_loader import Error, Loader

RANK, WORLD = int(os.environ.get("TEST_RANK", 0)), int(os.environ.get("TEST_WORLD", 1))
# One rank trains on a GPU where there is one.
ON_CPU = WORLD > 1 or not torch.cuda.is_available()
# No batch size here divides it, and two ranks end with batches of different sizes.
ROWS = 43
ROW = "SELECT value AS id, [value / 43.0, value % 3] AS x, value % 5 / 2.0 AS labels"
ORDERED = f"{ROW} FROM range({ROWS})"
SHUFFLED = f"{ORDERED} ORDER BY random()"
INTERLEAVED = f"WITH a AS ({ORDERED}), b AS ({ORDERED}) SELECT * FROM interleave(a => 1, b => 1)"
SETTINGS = {"batch": 4, "float": "f32"}
# Its small windows give its epochs different numbers of batches.
BUDGETED = f"{ROW}, range(1 + value * 7 % 12) AS items FROM range(300) ORDER BY random()"
BUDGET = {
    "bucket_by": "items",
    "max_tokens": 96,
    "float": "f32",
    "tuning": "run_bytes=4096,block_bytes=256",
}
STREAM = {"shuffle": "streaming", "steps_per_epoch": 5, "tuning": "run_bytes=128", **SETTINGS}
# One of its 64 partitions fails, so only a run that starts before the build ends can take a step.
EARLY = f"{ROW} FROM (SELECT value + 0 * (1 / (value - 31000)) AS value FROM range(64000))"
EARLY += " ORDER BY random()"
PROGRESSIVE = {"shuffle": "progressive", **SETTINGS}
PROGRESSIVE["tuning"] = "partition_bytes=8000,run_bytes=32768,block_bytes=512"


def from_all(value):
    """A list of every rank's `value`."""
    if WORLD == 1:
        return [value]
    values = [None] * WORLD
    torch.distributed.all_gather_object(values, value)
    return values


def all_ids(batches):
    return sorted(id for rank in from_all(batches) for batch in rank for id in batch)


def epochs(count, spec=SHUFFLED, settings=SETTINGS):
    """This rank's ids in each batch of each epoch, from a loop with no trainer."""
    loader = Loader(spec, rank=RANK, world=WORLD, **settings)
    return [[batch["id"].tolist() for batch in loader] for _ in range(count)]


def first_steps(count):
    """Of `EARLY`, whose whole epoch must fail."""
    seen = []
    with pytest.raises(Error, match="zero"):
        for batch in Loader(EARLY, rank=RANK, world=WORLD, **PROGRESSIVE):
            seen.append(batch["id"].tolist())
    return seen[:count]


def joined(epochs):
    return [batch for epoch in epochs for batch in epoch]


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)
