"""Rows/s, time to first batch and peak memory of each workload, beside a plain DataFusion scan."""

import argparse
import tempfile

from common import (
    LOADER,
    QUERIES,
    medians,
    plain_datafusion_seconds,
    print_heading,
    print_row,
    run_loader,
    shuffled,
    timed,
)

# Plain DataFusion takes minutes, and more memory than a small machine has, for the history.
SCANNED = ("clicks", "sessions", "join")


def measure(name: str, memory: str) -> dict[str, float]:
    stats = run_loader(shuffled(name), "--memory", memory, "--epochs", 3)
    later = stats["epoch_seconds"][1:]
    return {
        "rows": stats["rows"] / 3,
        "first_batch": stats["first_batch_seconds"],
        "first": stats["seconds"] - sum(later),
        "later": sum(later) / len(later),
        "peak": stats["peak_mib"],
        "scan": plain_datafusion_seconds(QUERIES[name]) if name in SCANNED else 0,
    }


def warm_cache(name: str, memory: str, repeats: int) -> float:
    sql = shuffled(name)
    with tempfile.TemporaryDirectory(dir=LOADER.parent) as cache:
        flags = ["--memory", memory, "--cache", cache]
        timed([LOADER, "prepare", "-c", sql, *flags])
        runs = (run_loader(sql, *flags, "--steps", 1) for _ in range(repeats))
        return medians({"first": run["first_batch_seconds"]} for run in runs)["first"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(QUERIES))
    parser.add_argument("--memory", default="256MiB")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print_heading(
        *("Workload", "First batch", "First epoch", "Later epoch", "Later rows/s", "Peak"),
        *("Plain scan", "First / scan", "Later / scan"),
    )
    for name in args.names:
        run = medians(measure(name, args.memory) for _ in range(args.repeats))
        times = [f"{run[key]:.2f} s" for key in ("first_batch", "first", "later")]
        against = [""] * 3
        if scan := run["scan"]:
            against = [f"{scan:.2f} s", f"{run['first'] / scan:.2f}", f"{run['later'] / scan:.2f}"]
        rate = f"{run['rows'] / run['later'] / 1e6:.1f} M"
        print_row(name, *times, rate, f"{run['peak']:.0f} MiB", *against)
    if "clicks" in args.names:
        seconds = warm_cache("clicks", args.memory, args.repeats)
        print(f"\nFrom a warm cache, the first batch of clicks comes after {seconds:.3f} s.")


if __name__ == "__main__":
    main()
