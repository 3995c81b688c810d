"""What a second thread gains, beside what the machine's second core gives to a second process."""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor

from common import QUERIES, medians, print_heading, print_row, run_loader, shuffled


def epochs(sql: str, threads: int) -> dict[str, float]:
    stats = run_loader(sql, "--memory", "256MiB", "--epochs", 3, "--threads", threads)
    later = stats["epoch_seconds"][1:]
    return {"first": stats["seconds"] - sum(later), "later": statistics.mean(later)}


def measure(name: str, repeat: int) -> dict[str, float]:
    """Two processes share only the machine, so they show what it has to give."""
    sql = shuffled(name)
    # A run gains from the memory that the one before has just freed, so the order changes.
    ways = [("one", 1), ("two", 2)][:: 1 if repeat % 2 else -1]
    runs = {way: epochs(sql, threads) for way, threads in ways}
    runs["pair"] = medians(ThreadPoolExecutor(2).map(epochs, [sql, sql], [1, 1]))
    return {f"{way} {epoch}": run[epoch] for way, run in runs.items() for epoch in run}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(QUERIES))
    parser.add_argument("--repeats", type=int, default=4)
    args = parser.parse_args()
    print_heading("Workload", "Epoch", "One thread", "Two", "Gain", "Gain of two processes")
    for name in args.names:
        run = medians(measure(name, repeat) for repeat in range(args.repeats))
        for epoch in ("first", "later"):
            one, two, pair = (run[f"{way} {epoch}"] for way in ("one", "two", "pair"))
            gains = (f"{gain:.2f}" for gain in (one / two, 2 * one / pair))
            print_row(name, epoch, f"{one:.2f} s", f"{two:.2f} s", *gains)


if __name__ == "__main__":
    main()
