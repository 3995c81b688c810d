"""sql-loader at 256MiB beside other loaders with no limit, each delivering batches to Python."""

import argparse
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import distributed_entrants
import media_entrants
import numpy as np
import psutil
import table_entrants
from common import (
    MIB,
    QUERIES,
    ROOT,
    medians,
    print_heading,
    print_row,
    table,
    tables_of,
    warm,
)
from score import score

HERE = Path(__file__).parent
# These read files one at a time, and have no joins or aggregates.
ROW_WISE = {"torch DataLoader", "datasets", "pyarrow, not shuffled", *distributed_entrants.ENTRANTS}
# For the others, a later epoch is the first again.
EPOCHS = {"sql-loader": 3, "DuckDB": 2, "arrays in memory": 2}
IMPORTS = {
    "sql-loader": "sql_loader",
    "DuckDB": "duckdb, pandas, pyarrow.compute",
    "Polars": "polars, pandas, pyarrow.compute",
    "DataFusion": "datafusion, pandas, pyarrow.compute",
    "torch DataLoader": "torch, pandas, pyarrow.parquet, tokenizers, PIL.Image",
    "datasets": "datasets, torch, tokenizers, PIL.Image",
    "pyarrow, not shuffled": "pandas, pyarrow.compute, pyarrow.parquet",
    "arrays in memory": "polars, pandas, pyarrow.compute",
    "Ray Data": "ray.data",
    "Daft": "daft",
    "MosaicML Streaming": "streaming",
}
# How long after its time an entrant that has not stopped by itself is killed.
GRACE_SECONDS = 15
NO_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DAFT_PROGRESS_BAR": "0",
    "SCARF_NO_ANALYTICS": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@dataclass
class Entry:
    module: str
    name: str
    workload: str
    python: list[str]
    folders: list[Path]

    def warm(self) -> None:
        """Brings its data and its libraries into the page cache."""
        warm(self.folders)
        command = [*self.python, "-c", f"import numpy, {IMPORTS[self.name]}"]
        subprocess.run(command, env=os.environ | QUIET, check=True)


def isolated_python(requirement: str) -> list[str] | None:
    """An interpreter with no network but loopback. Their versions clash, so each has its own."""
    venv = Path(f"{sys.prefix}-{requirement.split('[')[0]}")
    if not venv.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    install = [venv / "bin/pip", "install", "--quiet", "aiohttp", "numpy", "pyarrow", requirement]
    is_there = subprocess.run(list(map(str, install)), stdout=sys.stderr).returncode == 0
    return [*NO_NETWORK, "sh", str(venv / "bin/python")] if is_there else None


def entries(workload: str, args: argparse.Namespace) -> list[Entry]:
    here = [sys.executable]
    if workload not in QUERIES:
        names, folders = media_entrants.ENTRANTS, [media_entrants.folder_of(workload)]
        return [Entry("media_entrants", name, workload, here, folders) for name in names]
    folders = [table(name) for name in tables_of(QUERIES[workload])]
    is_row_wise = workload in ("clicks", "sessions")
    names_here = [name for name in table_entrants.ENTRANTS if is_row_wise or name not in ROW_WISE]
    found = [Entry("table_entrants", name, workload, here, folders) for name in names_here]
    packages = {"Ray Data": "ray[data]", "Daft": "daft", "MosaicML Streaming": "mosaicml-streaming"}
    for name, package in packages.items() if args.distributed and is_row_wise else ():
        if name in args.without:
            continue
        if not (python := isolated_python(package)):
            print(f"{name} does not install here", file=sys.stderr)
            continue
        own = folders
        if name == "MosaicML Streaming":
            convert = f"import distributed_entrants as it; it.shards({workload!r})"
            subprocess.run([*python, "-c", convert], cwd=HERE, env=os.environ | QUIET, check=True)
            own = [distributed_entrants.shards(workload)]
        found.append(Entry("distributed_entrants", name, workload, python, own))
    return found


def shared_fairly_mib(process: psutil.Process) -> float:
    """With workers, the sum of all their proportional sizes, so that a shared page counts once."""
    with contextlib.suppress(psutil.Error):
        if workers := process.children(recursive=True):
            return float(sum(it.memory_full_info().pss for it in [process, *workers]) / MIB)
    return 0


def run_once(entry: Entry, ids: str, timeout: float) -> dict[str, float]:
    numbers = [EPOCHS.get(entry.name, 1), time.time(), timeout]
    words = [entry.module, entry.name, entry.workload, *map(str, numbers), ids]
    with tempfile.TemporaryFile("w+") as output:
        command = [*entry.python, str(HERE / "entrant.py"), *words]
        child = psutil.Popen(command, stdout=output, env=os.environ | QUIET, start_new_session=True)
        deadline, peak = time.monotonic() + timeout + GRACE_SECONDS, 0.0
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


def shuffle_score(ids: str, workload: str) -> str:
    order = np.fromfile(ids, np.int32)
    if workload not in QUERIES:
        return ""
    found = score(np.split(order, range(1024, len(order), 1024)), len(order))
    figures = " / ".join(f"{measure.figure:,.2f}" for measure in found.measures)
    return f"{'passes' if found.passes else 'fails'}: {figures or 'rows are lost or repeated'}"


@dataclass
class Outcome:
    runs: list[dict[str, float]] = field(default_factory=list)
    shuffle: str = ""
    failure: str = ""


def compete(workload: str, args: argparse.Namespace) -> dict[str, Outcome]:
    """The entrants take turns, so that a slow spell of the machine falls on them all."""
    entered = [entry for entry in entries(workload, args) if entry.name not in args.without]
    outcomes = {entry.name: Outcome() for entry in entered}
    for entry in entered * args.repeats:
        outcome = outcomes[entry.name]
        if outcome.failure or any(run["first"] > args.once_over for run in outcome.runs[:1]):
            continue
        entry.warm()
        with tempfile.NamedTemporaryFile() as ids:
            try:
                outcome.runs.append(run_once(entry, "" if outcome.runs else ids.name, args.timeout))
            except RuntimeError as failure:
                outcome.failure = str(failure)
                continue
            if len(outcome.runs) == 1 and not outcome.runs[0]["is_cut"]:
                outcome.shuffle = shuffle_score(ids.name, workload)
    return outcomes


def draw(results: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    pyplot = importlib.import_module("matplotlib.pyplot")
    figure, axes = pyplot.subplots(2, 3, figsize=(12, 7), sharex=True, layout="constrained")
    names = list(dict.fromkeys(name for runs in results.values() for name in runs))
    marks = {}
    for plot, (workload, runs) in zip(axes.flat, results.items(), strict=False):
        for name, run in runs.items():
            number = names.index(name)
            style = {"marker": "*sD^v<>PXohd"[number], "color": f"C{number % 10}"}
            size = 260 if name == "sql-loader" else 60
            marks[name] = plot.scatter(run["peak_mib"], run["rows"] / run["first"], size, **style)
        plot.set(title=workload, xscale="log", ylim=(0, plot.get_ylim()[1] * 1.05))
        plot.set_xticks([250, 1000, 4000], ["250", "1,000", "4,000"])
        plot.minorticks_off()
    figure.supxlabel("peak memory of the Python process and its workers, MiB")
    figure.supylabel("rows per second in the first epoch, with start-up")
    figure.legend(marks.values(), marks.keys(), loc="outside right upper")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*QUERIES, "text", "images"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--once-over", type=float, default=45, help="seconds: do not repeat it")
    parser.add_argument("--without", action="append", default=[], help="an entrant to leave out")
    parser.add_argument("--distributed", action="store_true", help="add Ray, Daft and MosaicML")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each run")
    parser.add_argument("--chart", type=Path, help=f"where to draw, such as {ROOT}/docs/peers.png")
    args = parser.parse_args()
    results: dict[str, dict[str, dict[str, float]]] = {}
    print_heading(
        *("Workload", "Loader", "First batch", "First epoch", "Rows/s", "Against ours"),
        *("Later epoch", "Peak, MiB", "Shuffle"),
    )
    for workload in args.workloads:
        runs = results[workload] = {}
        for name, outcome in compete(workload, args).items():
            if outcome.failure:
                print_row(workload, name, "", outcome.failure, *[""] * 5)
                continue
            run = runs[name] = medians(outcome.runs)
            rate, ours = run["rows"] / run["first"], runs.get("sql-loader", run)
            cut = f"cut at {run['rows']:,.0f} rows, " if run["is_cut"] else ""
            print_row(
                workload,
                name + (", one run" if len(outcome.runs) < args.repeats else ""),
                f"{run['first_batch']:.2f} s",
                f"{cut}{run['first']:.2f} s",
                f"{rate:,.0f}",
                f"{ours['rows'] / ours['first'] / rate:.2f}",
                f"{run['later']:.2f} s" if run["later"] else "",
                f"{run['peak_mib']:,.0f}",
                outcome.shuffle,
            )
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
