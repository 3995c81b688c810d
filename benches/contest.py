"""Runs loaders in turns, each in a process of its own, and prints a table of their medians."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
from common import MIB, medians, print_heading, print_row, warm
from score import score

HERE = Path(__file__).parent
OURS = "sql-loader"
# By the first word of an entrant's name.
IMPORTS = {
    OURS: "sql_loader",
    "DuckDB": "duckdb, pandas, pyarrow.compute",
    "Polars": "polars, pandas, pyarrow.compute",
    "arrays": "polars, pandas, pyarrow.compute",
    "DataFusion": "datafusion, pandas, pyarrow.compute",
    "torch": "torchvision, pandas, pyarrow.parquet",
    "datasets": "datasets, torch",
    "Grain": "grain, torchvision",
    "LanceDB": "lancedb, pandas",
    "LitData": "litdata, torchvision",
    "SPDL": "spdl.pipeline, torchvision",
    "WebDataset": "webdataset, torchvision",
    "Ray": "ray.data",
    "Daft": "daft",
    "MosaicML": "streaming",
}
# How long after its time an entrant that has not stopped by itself is killed.
GRACE_SECONDS = 15
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DAFT_PROGRESS_BAR": "0",
    "SCARF_NO_ANALYTICS": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "PYTHONWARNINGS": "ignore",
}
Results = dict[str, dict[str, dict[str, float]]]


@dataclass
class Entry:
    """One loader on one workload. `module` has it among its `ENTRANTS`."""

    module: str
    name: str
    workload: str
    folders: list[Path]
    epochs: int = 1
    is_scored: bool = False
    python: list[str] = field(default_factory=lambda: [sys.executable])

    def warm(self) -> None:
        """Brings its data and its libraries into the page cache."""
        warm(self.folders)
        imports = IMPORTS.get(self.name.split()[0].strip(","), "pyarrow.compute, pyarrow.parquet")
        command = [*self.python, "-c", f"import numpy, {imports}"]
        subprocess.run(command, env=os.environ | QUIET, check=True)


def converted(module: str, call: str, python: Iterable[str] = (sys.executable,)) -> Path:
    """The folder that `call` gives, which holds some data in a peer's own format."""
    command = [*python, "-c", f"import {module}; print({module}.{call})"]
    output = subprocess.check_output(command, cwd=HERE, env=os.environ | QUIET, text=True)
    return Path(output.splitlines()[-1])


def shared_fairly_mib(process: psutil.Process) -> float:
    """With workers, the sum of all their proportional sizes, so that a shared page counts once."""
    with contextlib.suppress(psutil.Error):
        if workers := process.children(recursive=True):
            return float(sum(it.memory_full_info().pss for it in [process, *workers]) / MIB)
    return 0


def run_once(entry: Entry, ids: str, timeout: float) -> dict[str, float]:
    numbers = [entry.epochs, time.time(), timeout]
    words = [entry.module, entry.name, entry.workload, *map(str, numbers), ids]
    with tempfile.TemporaryFile("w+") as output:
        command = [*entry.python, str(HERE / "entrant.py"), *words]
        child = psutil.Popen(command, stdout=output, env=os.environ | QUIET, start_new_session=True)
        deadline, peak = time.monotonic() + entry.epochs * timeout + GRACE_SECONDS, 0.0
        try:
            while child.poll() is None and time.monotonic() < deadline:
                time.sleep(0.5)
                peak = max(peak, shared_fairly_mib(child))
        finally:
            status = child.poll()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        if status != 0:
            raise RuntimeError(f"over {timeout:.0f} s" if status is None else f"fails ({status})")
        output.seek(0)
        run = json.loads(next(line for line in output if line.startswith('{"first_batch"')))
    ends = run.pop("ends")
    later = (ends[-1] - ends[0]) / max(len(ends) - 1, 1)
    return {**run, "first": ends[0], "later": later, "peak_mib": max(peak, run["peak_mib"])}


def shuffle_score(ids: str) -> str:
    order = np.fromfile(ids, np.int32)
    found = score(np.split(order, range(1024, len(order), 1024)), len(order))
    figures = " / ".join(f"{measure.figure:,.2f}" for measure in found.measures)
    return f"{'passes' if found.passes else 'fails'}: {figures or 'rows are lost or repeated'}"


@dataclass
class Outcome:
    runs: list[dict[str, float]] = field(default_factory=list)
    shuffle: str = ""
    failure: str = ""


def compete(entered: list[Entry], args: argparse.Namespace) -> dict[str, Outcome]:
    """The entrants take turns, so that a slow spell of the machine falls on them all."""
    outcomes = {entry.name: Outcome() for entry in entered}
    for entry in entered * args.repeats:
        outcome = outcomes[entry.name]
        if outcome.failure or any(run["first"] > args.once_over for run in outcome.runs[:1]):
            continue
        entry.warm()
        is_scored = entry.is_scored and not outcome.runs
        with tempfile.NamedTemporaryFile() as ids:
            try:
                outcome.runs.append(run_once(entry, ids.name if is_scored else "", args.timeout))
            except RuntimeError as failure:
                outcome.failure = str(failure)
                continue
            if is_scored and not outcome.runs[0]["is_cut"]:
                outcome.shuffle = shuffle_score(ids.name)
    return outcomes


def options(about: str | None, workloads: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("workloads", nargs="*", default=list(workloads))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--once-over", type=float, default=45, help="seconds: do not repeat it")
    parser.add_argument("--without", action="append", default=[], help="an entrant to leave out")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for a first epoch")
    return parser


def report(entries: Callable[[str], list[Entry]], args: argparse.Namespace) -> Results:
    results: Results = {}
    print_heading(
        *("Workload", "Loader", "First batch", "First epoch", "Against ours"),
        *("Later epoch", "Against ours", "Peak, MiB", "Shuffle"),
    )
    for workload in args.workloads:
        runs = results[workload] = {}
        entered = [entry for entry in entries(workload) if entry.name not in args.without]
        for name, outcome in compete(entered, args).items():
            if outcome.failure:
                print_row(f"`{workload}`", name, "", outcome.failure, *[""] * 5)
                continue
            run = runs[name] = medians(outcome.runs)
            ours = runs.get(OURS, run)
            cut = f"cut at {run['rows']:,.0f} rows, " if run["is_cut"] else ""
            later = run["later"] and ours["later"]
            print_row(
                f"`{workload}`",
                name + (", one run" if len(outcome.runs) < args.repeats else ""),
                f"{run['first_batch']:.2f} s",
                f"{cut}{run['first']:.2f} s",
                f"{ours['rows'] / ours['first'] * run['first'] / run['rows']:.2f}",
                f"{run['later']:.2f} s" if later else "",
                f"{run['later'] / ours['later']:.2f}" if later else "",
                f"{run['peak_mib']:,.0f}",
                outcome.shuffle,
            )
    return results
