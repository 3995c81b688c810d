"""The quality and speed of the global and the streaming shuffle on `clicks`, with a picture."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from common import LOADER, QUERIES, ROOT, TOOLS, print_heading, print_row, run_loader, with_tables

KINDS = ("global", "streaming")
ROWS = 10_000_000
# The positions that the picture shows closely: about two windows of the streaming shuffle.
CLOSE_POSITIONS = 250_000


def id_batches(sql: str, kind: str, scorer: Any) -> list[Any]:
    flags = ["--shuffle", kind, "--memory", "256MiB", "--epochs", "2", "--tensors", "id"]
    command = [str(LOADER), "-c", sql, *flags, "--out", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as loader:
        return [batch["id"].copy() for batch in scorer.batches(loader.stdout)]


def draw(orders: dict[str, Any], path: Path) -> None:
    pyplot = importlib.import_module("matplotlib.pyplot")
    figure, axes = pyplot.subplots(2, 2, figsize=(9, 6), sharey=True, layout="constrained")
    for column, (kind, ids) in enumerate(orders.items()):
        for row, end in enumerate((ROWS, CLOSE_POSITIONS)):
            positions = np.arange(0, end, end // 10_000)
            axes[row, column].plot(positions, ids[positions], ",", color="#1f3b73")
            axes[row, column].set_title(f"{kind}: {'the start' if row else 'one epoch'}")
            axes[row, 0].set_ylabel("source row")
        axes[1, column].set_xlabel("position in the epoch")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=ROOT / "docs/shuffle.png")
    args = parser.parse_args()
    sys.path.append(str(TOOLS))
    scorer = importlib.import_module("score")
    sql = f"{with_tables(QUERIES['clicks'])} ORDER BY random()"
    runs = [run_loader(sql, "--shuffle", kind, "--memory", "256MiB") for kind in KINDS]
    batches = {kind: id_batches(sql, kind, scorer) for kind in KINDS}
    print_heading("", *KINDS)
    for checks in zip(*(scorer.score(batches[kind], ROWS) for kind in KINDS), strict=True):
        figures = [figure if figure is True else f"{figure:.3f}" for _, figure, _ in checks]
        print_row(checks[0][0], *figures)
    print_row("first batch", *(f"{run['first_batch_seconds']:.2f} s" for run in runs))
    print_row("first epoch", *(f"{run['seconds']:.1f} s" for run in runs))
    print_row("peak", *(f"{run['peak_mib']:.0f} MiB" for run in runs))
    draw({kind: np.concatenate(ids)[:ROWS] for kind, ids in batches.items()}, args.picture)


if __name__ == "__main__":
    main()
