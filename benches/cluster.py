"""The work of each executor, and a cluster's time against a local build on the same cores."""

import argparse
import os
import re
import tempfile

from common import LOADER, QUERIES, medians, print_heading, print_row, timed, with_tables
from local_cluster import Cluster


def prepare(name: str, *flags: object) -> dict[str, float]:
    sql = f"{with_tables(QUERIES[name])} ORDER BY random()"
    with tempfile.TemporaryDirectory(dir=LOADER.parent) as cache:
        run = timed([LOADER, "prepare", "-c", sql, "--cache", cache, "--memory", "256MiB", *flags])
    return {"seconds": run.seconds, "peak": run.peak_mib}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(QUERIES))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    print_heading(
        *("Workload", "Local", f"{cores} executors", "Ratio"),
        *("Tasks of each", "Busy time of each", "Peak of each", "Client's peak"),
    )
    for name in args.names:
        local = medians(prepare(name) for _ in range(args.repeats))
        with Cluster(LOADER).add(cores, "--threads", 1, "--memory", "256MiB") as cluster:
            far = medians(prepare(name, "--cluster", cluster.address) for _ in range(args.repeats))
            busy = [re.findall(r", (\S+) s: wrote", it.said()) for it in cluster.executors]
            print_row(
                name,
                f"{local['seconds']:.1f} s",
                f"{far['seconds']:.1f} s",
                f"{far['seconds'] / local['seconds']:.2f}",
                ", ".join(f"{len(times) / args.repeats:.0f}" for times in busy),
                ", ".join(f"{sum(map(float, times)) / args.repeats:.1f} s" for times in busy),
                ", ".join(f"{it.peak_mib():.0f}" for it in cluster.executors) + " MiB",
                f"{far['peak']:.0f} MiB",
            )


if __name__ == "__main__":
    main()
