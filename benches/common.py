"""What the benchmarks share: the workloads, and timing a process."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
LOADER = Path(os.environ.get("LOADER", ROOT / "target/release/loader"))
MIB = 1 << 20

# Runs its arguments, and ends its own errors with their peak in MiB. A child's peak starts at its
# parent's size, so this small process stands in between.
PRINT_PEAK = """import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak / (1 << (20 if sys.platform == "darwin" else 10)), file=sys.stderr)
sys.exit(code)"""

COUNTS = [f"i{n}" for n in range(1, 14)]
IDS = [f"c{n}" for n in range(1, 27)]
LOGARITHMS = [f"cast(ln(1 + coalesce({name}, 0)) AS float) AS {name}" for name in COUNTS]
QUERIES = {
    "clicks": f"SELECT id, label, {', '.join(LOGARITHMS + IDS)} FROM {{clicks}}",
    "sessions": "SELECT id, label, items, dwell FROM {sessions}",
    "history": "SELECT user_id AS id, array_agg(item_id ORDER BY id) AS items"
    " FROM {events} GROUP BY user_id",
    "join": "SELECT e.id, e.item_id, u.embedding FROM {events} e"
    " JOIN {users} u ON u.id = e.user_id WHERE e.id < 8000000",
}


def generated(name: str, write: Callable[[Path], object], scale: float = 1) -> Path:
    """A folder of data, which `write` fills if it is not there."""
    folder = Path(os.environ.get("WORKLOADS", ROOT / "target/workloads")) / f"x{scale:g}"
    if not (folder / name).is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as partial:
            (Path(partial) / name).mkdir()
            write(Path(partial) / name)
            (Path(partial) / name).rename(folder / name)
    return folder / name


def table(name: str, scale: float = 1) -> Path:
    """The folder of a workload's Parquet files."""

    def write(folder: Path) -> None:
        # In a process of its own, since a child's peak size starts from its parent's.
        command = [sys.executable, ROOT / "benches/generate.py", name, folder, f"--scale={scale}"]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)

    return generated(name, write, scale)


def tables_of(query: str) -> list[str]:
    names = ("clicks", "sessions", "events", "users", "versions", "documents")
    return [name for name in names if f"{{{name}}}" in query]


def warm(folders: Iterable[Path]) -> None:
    """Reads the files into the page cache, from which some virtual machines soon drop them."""
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with path.open("rb", buffering=0) as file:
            while file.read(MIB):
                pass


def shuffled(workload: str) -> str:
    """A workload's spec, with its files warm."""
    warm(map(table, tables_of(QUERIES[workload])))
    return f"{with_tables(QUERIES[workload])} ORDER BY random()"


def with_tables(query: str, scale: float = 1) -> str:
    """Puts the quoted glob of a workload's files in place of each `{name}`."""
    for name in tables_of(query):
        glob = str(table(name, scale) / "*.parquet").replace("'", "''")
        query = query.replace(f"{{{name}}}", f"'{glob}'")
    return query


@dataclass
class Timed:
    seconds: float
    peak_mib: float
    output: str


def timed(command: Sequence[object]) -> Timed:
    """Runs a process to its end. Its peak resident size is the kernel's figure."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if child.returncode:
            raise RuntimeError(f"{command[0]} ended with {child.returncode}:\n{errors.read()}")
        return Timed(seconds, usage.ru_maxrss / 1024, output.read())


def run_loader(sql: str, *flags: object) -> dict[str, Any]:
    """The program's `--stats`, with its `wall_seconds` and `peak_mib` measured from outside."""
    run = timed([LOADER, "-c", sql, "--stats", "/dev/stdout", *flags])
    return {**json.loads(run.output), "wall_seconds": run.seconds, "peak_mib": run.peak_mib}


def plain_datafusion_seconds(*queries: str) -> float:
    """By the process's own clock, as the program's `--stats` are."""
    script = ROOT / "benches/plain_datafusion.py"
    return float(timed([sys.executable, script, *map(with_tables, queries)]).output)


def medians(runs: Iterable[dict[str, float]]) -> dict[str, float]:
    runs = list(runs)
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*cells: str) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")
