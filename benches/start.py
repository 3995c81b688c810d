"""How soon `clicks` starts under each shuffle, and how little the build holds a trainer up."""

import argparse
import time
from typing import Any

from common import (
    LOADER,
    QUERIES,
    medians,
    print_heading,
    print_row,
    run_loader,
    shuffled,
    timed,
    with_tables,
)

MEMORY = "256MiB"
STEP_SECONDS = 0.005


def first_batch(scale: float) -> dict[str, float]:
    sql = f"{with_tables(QUERIES['clicks'], scale)} ORDER BY random()"
    run = run_loader(sql, "--memory", MEMORY, "--shuffle", "progressive", "--steps", 1)
    return {"first": run["first_batch_seconds"], "show": timed([LOADER, "show", "-c", sql]).seconds}


def train(shuffle: str) -> dict[str, float]:
    """The trainer sleeps, as one does that waits for its GPU."""
    from sql_loader import Loader

    sql, busy, first = shuffled("clicks"), 0.0, 0.0
    settings: dict[str, Any] = {"memory": MEMORY, "shuffle": shuffle}
    started = time.perf_counter()
    with Loader(sql, **settings) as loader:
        for _ in loader:
            arrived = time.perf_counter()
            first = first or arrived - started
            time.sleep(STEP_SECONDS)
            busy += time.perf_counter() - arrived
        return {"first": first, "busy": busy, "whole": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=10, help="needs 1 GB of disk for each")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print_heading("Size of `clicks`", "First batch, progressive", "`loader show`")
    for scale in (1, args.scale):
        run = medians(first_batch(scale) for _ in range(args.repeats))
        print_row(f"{scale:g} times", f"{run['first']:.2f} s", f"{run['show']:.2f} s")
    print()
    print_heading("Shuffle", "First batch", "Trainer's time", "First epoch", "Against those two")
    for shuffle in ("global", "progressive"):
        run = train(shuffle)
        ratio = run["whole"] / (run["busy"] + run["first"])
        print_row(shuffle, *(f"{seconds:.2f} s" for seconds in run.values()), f"{ratio:.3f}")


if __name__ == "__main__":
    main()
