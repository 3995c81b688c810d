"""How far each workload is from what the machine allows, warm and cold."""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
    table,
    tables_of,
    timed,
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


def forget(*folders: Path) -> None:
    """Drops the files' pages from the page cache."""
    for path in (path for folder in folders for path in folder.iterdir()):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_to_read(path: Path) -> float:
    """On two threads, in order, each into one buffer that stays in the processor's cache."""

    def read(half: int) -> None:
        buffer, size = bytearray(MIB // 4), path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for offset in range(half * size // 2, (half + 1) * size // 2, len(buffer)):
                os.preadv(file.fileno(), [buffer], offset)

    started = time.perf_counter()
    list(ThreadPoolExecutor(2).map(read, (0, 1)))
    return time.perf_counter() - started


def measure(name: str) -> dict[str, float]:
    sql, limit = shuffled(name), ["--memory", "256MiB"]
    run = {"decoding": plain_datafusion_seconds(*DECODING[name])}
    stats = run_loader(sql, *limit, "--epochs", 2)
    run["later"] = stats["epoch_seconds"][1]
    run["first"] = stats["seconds"] - run["later"]
    forget(*map(table, tables_of(QUERIES[name])))
    run["cold first"] = run_loader(sql, *limit)["seconds"]
    with tempfile.TemporaryDirectory(dir=LOADER.parent) as folder:
        timed([LOADER, "prepare", "-c", sql, *limit, "--cache", folder])
        (snapshot,) = Path(folder).iterdir()
        run["reading"] = seconds_to_read(snapshot)
        forget(Path(folder))
        run["cold reading"] = seconds_to_read(snapshot)
        forget(Path(folder))
        run["cold later"] = run_loader(sql, *limit, "--cache", folder)["seconds"]
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(QUERIES))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print_heading(
        *("Workload", "First epoch / decoding", "Later epoch / reading"),
        *("Cold: first epoch", "later epoch / reading"),
    )
    for name in args.names:
        run = medians(measure(name) for _ in range(args.repeats))
        pairs = [("first", "decoding"), ("later", "reading"), ("cold later", "cold reading")]
        cells = [f"{run[a]:.2f} / {run[b]:.2f} s = {run[a] / run[b]:.1f}" for a, b in pairs]
        print_row(name, *cells[:2], f"{run['cold first']:.2f} s", cells[2])


if __name__ == "__main__":
    main()
