"""sql-loader at 256MiB beside other loaders with no limit, on tables with few features."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

import table_entrants
from common import QUERIES, ROOT, table, tables_of
from contest import OURS, Entry, Results, converted, options, report

# These have no joins or aggregates.
ROW_WISE = {"torch DataLoader", "datasets", "pyarrow, not shuffled", "LanceDB", "LitData"}
DISTRIBUTED = {"Ray Data": "ray[data]", "Daft": "daft", "MosaicML Streaming": "mosaicml-streaming"}
# For the others, a later epoch is the first again.
EPOCHS = {OURS: 3, "arrays in memory": 2}
CONVERTERS = {"LanceDB": "lance_table", "LitData": "indexed_files", "MosaicML Streaming": "shards"}
NO_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']


def isolated_python(requirement: str) -> list[str] | None:
    """An interpreter with no network but loopback. Their versions clash, so each has its own."""
    venv = Path(f"{sys.prefix}-{requirement.split('[')[0]}")
    if not venv.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    install = [venv / "bin/pip", "install", "--quiet", "aiohttp", "numpy", "pyarrow", requirement]
    is_there = subprocess.run(list(map(str, install)), stdout=sys.stderr).returncode == 0
    return [*NO_NETWORK, "sh", str(venv / "bin/python")] if is_there else None


def entries(workload: str, args: argparse.Namespace) -> list[Entry]:
    is_row_wise, found = workload in ("clicks", "sessions"), []
    names = [name for name in table_entrants.ENTRANTS if is_row_wise or name not in ROW_WISE]
    names += DISTRIBUTED if args.distributed and is_row_wise else []
    for name in (name for name in names if name not in args.without):
        folders = [table(name) for name in tables_of(QUERIES[workload])]
        entry = Entry("table_entrants", name, workload, folders, EPOCHS.get(name, 1), True)
        if name in DISTRIBUTED:
            if not (python := isolated_python(DISTRIBUTED[name])):
                print(f"{name} does not install here", file=sys.stderr)
                continue
            entry.module, entry.python = "distributed_entrants", python
        if name in CONVERTERS:
            call = f"{CONVERTERS[name]}({workload!r})"
            entry.folders = [converted(entry.module, call, entry.python)]
        found.append(entry)
    return found


def draw(results: Results, path: Path) -> None:
    pyplot = importlib.import_module("matplotlib.pyplot")
    figure, axes = pyplot.subplots(2, 2, figsize=(10, 7), sharex=True, layout="constrained")
    names = list(dict.fromkeys(name for runs in results.values() for name in runs))
    marks = {}
    for plot, (workload, runs) in zip(axes.flat, results.items(), strict=False):
        for name, run in runs.items():
            number = names.index(name)
            style = {"marker": "*sD^v<>PXohdp"[number], "color": f"C{number % 10}"}
            size = 260 if name == OURS else 60
            marks[name] = plot.scatter(run["peak_mib"], run["rows"] / run["first"], size, **style)
        plot.set(title=workload, xscale="log", ylim=(0, plot.get_ylim()[1] * 1.05))
        plot.set_xticks([250, 1000, 4000], ["250", "1,000", "4,000"])
        plot.minorticks_off()
    figure.supxlabel("peak memory of the Python process and its workers, MiB")
    figure.supylabel("rows per second in the first epoch, with start-up")
    figure.legend(marks.values(), marks.keys(), loc="outside right upper")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = options(__doc__, QUERIES)
    parser.add_argument("--distributed", action="store_true", help="add Ray, Daft and MosaicML")
    parser.add_argument("--chart", type=Path, help=f"where to draw, such as {ROOT}/docs/peers.png")
    args = parser.parse_args()
    results = report(lambda workload: entries(workload, args), args)
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
