"""How far each workload is from what the machine allows."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
from common import (
    LOADER,
    MIB,
    QUERIES,
    medians,
    plain_datafusion_seconds,
    print_heading,
    print_row,
    run_loader,
    shuffled,
)

# What each workload has to decode, with nothing computed.
DECODING = {
    "clicks": ["SELECT * FROM {clicks}"],
    "sessions": ["SELECT * FROM {sessions}"],
    "history": ["SELECT id, user_id, item_id FROM {events}"],
    "join": [
        "SELECT id, user_id, item_id FROM {events} WHERE id < 8000000",
        "SELECT id, embedding FROM {users}",
    ],
}


def seconds_on_two_threads(job: Callable[[int], None]) -> float:
    started = time.perf_counter()
    list(ThreadPoolExecutor(2).map(job, (0, 1)))
    return time.perf_counter() - started


def seconds_to_read(size: int) -> float:
    """In order, from the page cache, into a buffer that stays in the processor's."""
    with tempfile.TemporaryFile(dir=LOADER.parent, buffering=0) as file:
        for _ in range(size // MIB):
            file.write(bytes(MIB))

        def read(half: int) -> None:
            buffer = bytearray(MIB // 4)
            for offset in range(half * size // 2, (half + 1) * size // 2, len(buffer)):
                os.preadv(file.fileno(), [buffer], offset)

        return seconds_on_two_threads(read)


def seconds_to_write(size: int) -> float:
    """With `memset`, into as much memory as the batches that wait for a caller take."""
    buffers = np.ones((2, 4 * MIB), np.uint8)

    def write(half: int) -> None:
        for _ in range(size // buffers.size):
            buffers[half].fill(0)

    return seconds_on_two_threads(write)


def tensor_bytes(name: str) -> int:
    import sql_loader

    with sql_loader.Loader(shuffled(name), memory="256MiB") as loader:
        return sum(tensor.nbytes for batch in loader for tensor in batch.values())


def measure(name: str, delivered: int) -> dict[str, float]:
    sql = shuffled(name)
    run = {"decoding": plain_datafusion_seconds(*DECODING[name])}
    stats = run_loader(sql, "--memory", "256MiB", "--epochs", 2)
    run["later"] = stats["epoch_seconds"][1]
    run["first"] = stats["seconds"] - run["later"]
    run["reading"] = seconds_to_read(stats["snapshot_bytes"])
    return run | {"writing": seconds_to_write(delivered), "peak": stats["peak_mib"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(QUERIES))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print_heading(
        *("Workload", "Peak", "First epoch", "Decoding", "Ratio"),
        *("Later epoch", "Reading", "Writing", "Ratio"),
    )
    for name in args.names:
        # In a process of its own, since a child's peak size starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            delivered = pool.submit(tensor_bytes, name).result()
        run = medians(measure(name, delivered) for _ in range(args.repeats))
        cells = [f"`{name}`", f"{run['peak']:.0f} MiB"]
        for ours, *floors in [("first", "decoding"), ("later", "reading", "writing")]:
            cells += [f"{run[key]:.2f} s" for key in (ours, *floors)]
            cells.append(f"{run[ours] / sum(run[key] for key in floors):.1f}")
        print_row(*cells)


if __name__ == "__main__":
    main()
