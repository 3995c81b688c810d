"""`global_batch`, the modes of packing, `interleave`, `sample_by` and `trace`, at full size."""

import argparse
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

from common import (
    LOADER,
    QUERIES,
    medians,
    print_heading,
    print_row,
    run_loader,
    shuffled,
    table,
    timed,
    warm,
    with_tables,
)

CLICKS = 10_000_000
LENGTH = 2048
TOKENS = "SELECT tokens FROM {documents} ORDER BY random()"
PACKED = ("--pack", LENGTH, "--batch", 64, "--allow", "cut_tokens")


def later_epoch(run: dict[str, Any]) -> float:
    return float(statistics.median(run["epoch_seconds"][1:]))


def global_batch(cache: str) -> None:
    sql, flags = shuffled("clicks"), ("--memory", "128MiB", "--cache", cache, "--epochs", 4)
    timed([LOADER, "prepare", "-c", sql, "--cache", cache])
    print_heading("Step of `clicks`", "World", "Most read, in shares", "Later epoch", "Peak")
    cases = [("batch", 1024, 1), *(("global-batch", 1536, it) for it in (1, 2, 3, 8, 48, 64))]
    for setting, rows, world in cases:
        ranks = sorted({0, world // 3, world // 2, world - 1})
        place = [(f"--{setting}", rows, "--world", world, "--rank", rank) for rank in ranks]
        runs = [run_loader(sql, *flags, *own) for own in place]
        read = max(run["snapshot_bytes_read"] / 4 / run["snapshot_bytes"] * world for run in runs)
        seconds, peak = max(map(later_epoch, runs)), max(run["peak_mib"] for run in runs)
        step = f"`{setting.replace('-', '_')}` {rows:,}"
        print_row(step, world, f"{read:.2f}", f"{seconds:.2f} s", f"{peak:.0f} MiB")


def quality(cache: str) -> None:
    from score import read_ids, score

    flags = ["--global-batch", "1024", "--epochs", "2", "--tensors", "id", "--cache", cache]
    command = [str(LOADER), "-c", shuffled("clicks"), *flags, "--out", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as loader:
        assert loader.stdout
        result = score(read_ids(loader.stdout), CLICKS)
    print_heading("`global_batch` 1,024", "Score")
    print_row("each epoch is a permutation", result.is_complete)
    for measure in result.measures:
        print_row(measure.label, f"{measure.figure:.3f}")


def packing(cache: str) -> None:
    print_heading("`pack_mode`", "Tokens", "Padding", "First epoch", "Later epochs", "Peak")
    for mode in ("whole", "split", "concat"):
        warm([table("documents")])
        flags = ("--pack-mode", mode, "--memory", "256MiB", "--epochs", 4)
        run = run_loader(with_tables(TOKENS), *PACKED, *flags)
        tokens = run["rows"] / 4 * LENGTH * (1 - run["padding_share"])
        rate, first = tokens / later_epoch(run), run["epoch_seconds"][0]
        figures = f"{run['padding_share']:.2%}", f"{first:.1f} s", f"{rate / 1e6:.0f} M tokens/s"
        print_row(f"`{mode}`", f"{tokens / 1e6:,.1f} M", *figures, f"{run['peak_mib']:.0f} MiB")


def interleave(cache: str) -> None:
    files = [str(path).replace("'", "''") for path in sorted(table("documents").iterdir())]
    views = "".join(f"CREATE VIEW v{n} AS SELECT tokens FROM '{it}';" for n, it in enumerate(files))
    shares = ", ".join(f"v{n} => {1 + n % 10}" for n in range(len(files)))
    sql = f"{views} SELECT tokens FROM interleave({shares})"
    flags = ("--pack", LENGTH, "--pack-mode", "concat", "--memory", "1GiB", "--cache", cache)
    print_heading(f"{len(files)} views", "Built", "First batch", "Later epochs", "Peak")
    for step in [("--batch", 64), ("--batch", 64), ("--global-batch", 64)]:
        run = run_loader(sql, *flags, *step, "--steps-per-epoch", 2000, "--epochs", 4)
        rate = f"{2000 * 64 * LENGTH / later_epoch(run) / 1e6:.0f} M tokens/s"
        first, peak = f"{run['first_batch_seconds']:.2f} s", f"{run['peak_mib']:.0f} MiB"
        print_row(f"`{step[0]}` {step[1]}", "no" if run["cache_hit"] else "yes", first, rate, peak)


def sampling(cache: str) -> None:
    print_heading("`sample_by` on `clicks`", "Rows", "Later epochs")
    warm([table("clicks")])
    for label, weight in [("none", 1), ("all 1", 1), ("all 0.1", 0.1)]:
        query = with_tables(QUERIES["clicks"].replace("SELECT", f"SELECT id * 0 + {weight} AS w,"))
        flags = ("--memory", "256MiB", "--epochs", 6, *(("--sample-by", "w") * (label != "none")))
        run = run_loader(f"{query} ORDER BY random()", *flags)
        print_row(label, f"{run['rows'] // 6:,}", f"{later_epoch(run):.2f} s")


def tracing(cache: str) -> None:
    clicks, tokens = shuffled("clicks"), with_tables(TOKENS)
    jobs: dict[str, tuple[object, ...]] = {
        "`clicks`": (clicks,),
        "`clicks` with a filter": (clicks.replace("ORDER BY", "WHERE label = 0 ORDER BY"),),
        "`sessions`, bucketed": (shuffled("sessions"), "--bucket-by", "items"),
        "Tokens, `whole`": (tokens, *PACKED),
        "Tokens, `split`": (tokens, *PACKED, "--pack-mode", "split"),
        "Tokens, `concat`": (tokens, *PACKED, "--pack-mode", "concat"),
    }
    print_heading("Job", "`loader trace`")
    for label, job in jobs.items():
        arguments = ["-c", *job, "--cache", cache]
        timed([LOADER, "prepare", *arguments])
        command = [LOADER, "trace", *arguments, "--step", 2000]
        run = medians({"seconds": timed(command).seconds} for _ in range(3))
        print_row(label, f"{run['seconds']:.2f} s")


# The scores come last, since a child's peak size starts from its parent's.
PARTS: dict[str, Callable[[str], None]] = {
    part.__name__: part for part in [global_batch, packing, interleave, sampling, tracing, quality]
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory(dir=table("clicks").parent) as cache:
            PARTS[name](cache)
        print()


if __name__ == "__main__":
    main()
