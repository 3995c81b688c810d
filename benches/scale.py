"""What one rank of 1,024 needs to read a snapshot of up to 100 TB, from a synthetic store."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

from common import LOADER, MIB, PRINT_PEAK, print_heading, print_row
from synthetic_snapshot import FLAGS, SyntheticStore


@dataclass
class RankCosts:
    first_seconds: float
    peak_mib: float
    # Those that the first batch waits for.
    first_requests: int
    mean_request_mib: float
    # The bytes of rows that were fetched, over those that were delivered.
    shares: float


def measure(
    program: object, store: SyntheticStore, size: float, steps: int, *flags: object
) -> RankCosts:
    store.resize(size)
    variables = [f"{name}={value}" for name, value in store.environment().items()]
    command = ["env", "-i", *variables, f"PATH={os.defpath}", program, *FLAGS, "--cache", "s3://b"]
    command += ["--world", 1024, "--rank", 700, "--memory", "256MiB", "--tensors", "id"]
    command += ["--steps", steps, "--stats", "/dev/stdout", *flags]
    between = [sys.executable, "-c", PRINT_PEAK, *map(str, command)]
    done = subprocess.run(between, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    stats, made = json.loads(done.stdout), store.requests
    rows = [(path, size) for _, path, size in made if ".part" in path]
    assert len(set(rows)) == len(rows), "a range was fetched twice"
    # The first window is three ranges. Whatever else is in flight by then is read ahead.
    first = [".part" in path for _, path, _ in made].index(True) + 3
    fetched = sum(size for _, size in rows)
    delivered = stats["rows"] * store.entry["bytes"] / store.entry["rows"]
    mean = fetched / len(rows) / MIB
    peak = float(done.stderr.split()[-1])
    return RankCosts(stats["first_batch_seconds"], peak, first, mean, fetched / delivered)


def main() -> None:
    store = SyntheticStore(LOADER)
    print_heading(
        *("Snapshot", "Batches", "First batch", "Requests before it", "Peak"),
        *("Mean request", "Fetched over delivered"),
    )
    lanes = ["--global-batch", 2**20]
    for size, flags in [(10, []), (100, []), (100, lanes)]:
        costs = measure(LOADER, store, size * 1e12, 3000 if flags else 48_000, *flags)
        print_row(
            f"{size} TB",
            "`global_batch`" if flags else "`batch`",
            f"{costs.first_seconds:.2f} s",
            "" if flags else costs.first_requests,
            f"{costs.peak_mib:.0f} MiB",
            f"{costs.mean_request_mib:.1f} MiB",
            f"{costs.shares:.2f}",
        )


if __name__ == "__main__":
    main()
