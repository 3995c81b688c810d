"""Rows/s and resident size of the Python package, beside the Rust iterator in the same run."""

import argparse
import gc
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from common import (
    MIB,
    QUERIES,
    ROOT,
    medians,
    print_heading,
    print_row,
    run_loader,
    timed,
    with_tables,
)

WORKLOADS = {
    "stacked": "SELECT id, label,"
    r" stack(cast(ln(1 + coalesce(COLUMNS('i\d+'), 0)) AS float)) AS dense,"
    r" stack(COLUMNS('c\d+')) AS sparse FROM {clicks}",
    **QUERIES,
}


def resident_mib(field: str) -> float:
    found = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024 / MIB


def iterate(sql: str, framework: Any, memory: str, epochs: str) -> None:
    """The measured process. Its garbage collector is off."""
    sys.path.append(str(ROOT / "python"))
    __import__("numpy")
    __import__(framework)
    gc.disable()
    from sql_loader import Loader

    imported, seconds, sizes = resident_mib("VmRSS"), [], []
    loader = Loader(sql, framework=framework, memory=memory, epochs=int(epochs))
    for _ in loader.epochs():
        started = time.perf_counter()
        rows = sum(batch["id"].shape[0] for batch in loader)
        seconds.append(time.perf_counter() - started)
        sizes.append(resident_mib("VmRSS") - imported)
    peak = resident_mib("VmHWM") - imported
    print(json.dumps({"rows": rows, "seconds": seconds, "sizes": sizes, "peak": peak}))


def measure(sql: str, caller: str, memory: str, epochs: int) -> dict[str, float]:
    if caller == "rust":
        stats = run_loader(sql, "--memory", memory, "--epochs", epochs)
        run = {"rows": stats["rows"] / epochs, "seconds": stats["epoch_seconds"]}
        run |= {"peak": stats["peak_mib"], "sizes": [0]}
    else:
        command = [sys.executable, __file__, "--iterate", sql, caller, memory, epochs]
        run = json.loads(timed(command).output)
    return {
        "first": run["rows"] / run["seconds"][0],
        "later": run["rows"] * (epochs - 1) / sum(run["seconds"][1:]),
        "peak": run["peak"],
        "early": run["sizes"][:2][-1],
        "late": run["sizes"][-1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["stacked", "clicks"])
    parser.add_argument("--frameworks", nargs="+", default=["numpy", "torch"])
    parser.add_argument("--memory", default="256MiB")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--iterate", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.iterate:
        return iterate(*args.iterate)
    if args.epochs < 2:
        parser.error("--epochs must be at least 2")
    print_heading(
        *("Workload", "Caller", "First epoch, rows/s", "Later epochs, rows/s"),
        *("Peak", "After epoch 2", f"After epoch {args.epochs}"),
    )
    for name in args.names:
        sql = f"{with_tables(WORKLOADS[name], args.scale)} ORDER BY random()"
        callers = ["rust", *args.frameworks]
        # Callers take turns, so that a slow spell of the machine falls on them all.
        rounds = [
            {caller: measure(sql, caller, args.memory, args.epochs) for caller in callers}
            for _ in range(args.repeats)
        ]
        runs = {caller: medians(each[caller] for each in rounds) for caller in callers}
        for caller, run in runs.items():
            rates = [
                f"{run[key] / 1e6:.1f} M ({run[key] / runs['rust'][key]:.0%})"
                for key in ("first", "later")
            ]
            sizes = [f"{run[key]:.0f} MiB" if run[key] else "" for key in ("peak", "early", "late")]
            print_row(name, caller, *rates, *sizes)


if __name__ == "__main__":
    main()
