"""The quality and speed of each shuffle on `clicks`, with a picture."""

import argparse
import importlib
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from common import LOADER, QUERIES, ROOT, print_heading, print_row, run_loader, with_tables
from score import Ids, Score, epochs_of, read_ids, score

KINDS = ("global", "progressive", "streaming")
ROWS = 10_000_000
# The positions that the picture shows closely: about two windows of the streaming shuffle.
CLOSE_POSITIONS = 250_000


def id_batches(sql: str, kind: str) -> list[Ids]:
    flags = ["--shuffle", kind, "--memory", "256MiB", "--epochs", "2", "--tensors", "id"]
    command = [str(LOADER), "-c", sql, *flags, "--out", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as loader:
        assert loader.stdout
        return list(read_ids(loader.stdout))


def late_score(batches: list[Ids]) -> Score:
    """Of the first epoch's last four fifths, with its rows numbered anew in the source's order."""
    epoch = next(epochs_of(batches, ROWS))
    late = epoch[len(epoch) // 5 :]
    numbers = np.cumsum(np.bincount(np.concatenate(late), minlength=ROWS)) - 1
    return score((numbers[batch] for batch in late), sum(map(len, late)))


def draw(orders: dict[str, Any], path: Path) -> None:
    pyplot = importlib.import_module("matplotlib.pyplot")
    figure, axes = pyplot.subplots(2, 3, figsize=(12, 6), sharey=True, layout="constrained")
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
    sql = f"{with_tables(QUERIES['clicks'])} ORDER BY random()"
    runs = [run_loader(sql, "--shuffle", kind, "--memory", "256MiB") for kind in KINDS]
    batches = {kind: id_batches(sql, kind) for kind in KINDS}
    scores = [score(batches[kind], ROWS) for kind in KINDS]
    print_heading("", *KINDS)
    print_row("each epoch is a permutation", *(each.is_complete for each in scores))
    for measures in zip(*(each.measures for each in scores), strict=True):
        print_row(measures[0].label, *(f"{measure.figure:.3f}" for measure in measures))
    for measures in zip(*(late_score(batches[kind]).measures for kind in KINDS), strict=True):
        label = measures[0].label.replace("epoch 0", "its last 80%")
        print_row(label, *(f"{measure.figure:.3f}" for measure in measures))
    eighths = (len(np.unique(batches[kind][0] * 8 // ROWS)) for kind in KINDS)
    print_row("eighths of the source that the first batch draws on", *eighths)
    print_row("first batch", *(f"{run['first_batch_seconds']:.2f} s" for run in runs))
    print_row("first epoch", *(f"{run['seconds']:.1f} s" for run in runs))
    print_row("peak", *(f"{run['peak_mib']:.0f} MiB" for run in runs))
    draw({kind: np.concatenate(ids)[:ROWS] for kind, ids in batches.items()}, args.picture)


if __name__ == "__main__":
    main()
