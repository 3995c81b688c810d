"""What a cache's shards save on `clicks`: after an append, after a kill, and between ranks."""

import argparse
import hashlib
import logging
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import LOADER, MIB, QUERIES, medians, print_heading, print_row, table, timed, warm
from generate import Part

MEMORY = ("--memory", "256MiB")
# Runs of 4 MiB have too few blocks for the windows of `clicks`, as those of 16 have past 8 GiB.
MIXED = ("--tuning", f"run_bytes={4 * MIB}")
# Makes a shard of each small file.
SMALL = ("--tuning", f"partition_bytes={4 * MIB}")
SMALL_FILE_ROWS = 20_000


class Job:
    """A folder of files, and a cache for the shuffled `clicks` over them."""

    def __init__(self, folder: Path, *flags: str, cache: str | None = None) -> None:
        self.data, self.cache = folder / "data", cache or str(folder / "cache")
        self.data.mkdir(exist_ok=True)
        glob = str(self.data / "*.parquet").replace("'", "''")
        sql = QUERIES["clicks"].replace("{clicks}", f"'{glob}'")
        self.fresh = ["-c", f"{sql} ORDER BY random()", *MEMORY, *flags]
        self.cached = [*self.fresh, "--cache", self.cache]

    def start(self, *flags: str) -> subprocess.Popen[bytes]:
        command = [str(LOADER), "prepare", *self.cached, *flags]
        return subprocess.Popen(command, stderr=subprocess.DEVNULL)

    def build(self, processes: int = 1, *flags: str) -> float:
        started = time.perf_counter()
        builders = [self.start(*flags) for _ in range(processes)]
        if any([builder.wait() for builder in builders]):
            raise RuntimeError("a build failed")
        return time.perf_counter() - started

    def kill_after(self, seconds: float) -> bool:
        """Whether the builder was still at work."""
        builder = self.start()
        time.sleep(seconds)
        builder.kill()
        return builder.wait() != 0

    def clear(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)

    def is_as_fresh(self) -> bool:
        return digest(self.cached) == digest(self.fresh)


def digest(flags: list[str]) -> str:
    command = [str(LOADER), *flags, "--out", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as loader:
        assert loader.stdout
        hashed = hashlib.sha256()
        while chunk := loader.stdout.read(MIB):
            hashed.update(chunk)
    if loader.returncode:
        raise RuntimeError("a run failed")
    return hashed.hexdigest()


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=table("clicks").parent) as folder:
        yield Path(folder)


def append(job: Job) -> dict[str, float]:
    whole, last = job.build(), max(job.data.iterdir())
    job.clear()
    aside = last.rename(job.data.parent / last.name)
    job.build()
    aside.rename(last)
    return {"whole": whole, "part": job.build()}


def touch(job: Job) -> dict[str, float]:
    whole = job.build()
    for file in job.data.iterdir():
        file.touch()
    return {"whole": whole, "part": job.build()}


def kill_half_way(job: Job) -> dict[str, float]:
    whole = job.build()
    job.clear()
    job.kill_after(whole / 2)
    return {"whole": whole, "part": job.build()}


def share(job: Job) -> dict[str, float]:
    whole = job.build(1, "--threads=1")
    job.clear()
    return {"whole": whole, "part": job.build(2, "--threads=1")}


def savings(repeats: int) -> None:
    cases: dict[str, tuple[Callable[[Job], dict[str, float]], tuple[str, ...]]] = {
        "A tenth file joins nine": (append, ()),
        "The same, with mixing forced": (append, MIXED),
        "All ten are touched": (touch, ()),
        "Finishing after `SIGKILL` at half way": (kill_half_way, ()),
        "Two ranks of one thread, against one": (share, ()),
    }
    print_heading("Case", "A full build", "This", "Share", "Batches as a fresh run's")
    with scratch() as folder:
        shutil.copytree(table("clicks"), folder / "data")
        for name, (measure, flags) in cases.items():
            job, runs = Job(folder, *flags), []
            for _ in range(repeats):
                job.clear()
                warm([job.data])
                runs.append(measure(job))
            whole, part = medians(runs).values()
            times = (f"{whole:.2f} s", f"{part:.2f} s", f"{part / whole:.2f}")
            print_row(name, *times, job.is_as_fresh())


def write_day(job: Job, day: int) -> None:
    part = Part(np.random.default_rng(day), day * SMALL_FILE_ROWS, SMALL_FILE_ROWS, 1)
    pq.write_table(pa.table({"id": part.ids(), **part.clicks()}), job.data / f"{day:04}.parquet")


@contextmanager
def bucket() -> Iterator[str]:
    """On moto's S3 server, which listens on loopback."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = import_module("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_REGION="us-east-1",
    )
    try:
        import_module("boto3").client("s3", "us-east-1").create_bucket(Bucket="shards")
        yield "s3://shards"
    finally:
        server.stop()


def kills(count: int = 50, in_a_row: int = 5) -> None:
    print_heading("Cache", "Builders killed at work", "Builds", "Batches as a fresh run's")
    draws = random.Random(0)
    with scratch() as folder, bucket() as url:
        for day in range(20):
            write_day(Job(folder), day)
        for name, root in {"folder": str(folder), "S3": url}.items():
            job = Job(folder, *SMALL, cache=f"{root}/timed")
            seconds, expected, killed = job.build(), digest(job.fresh), 0
            verdicts: list[bool] = []
            while killed < count:
                job = Job(folder, *SMALL, cache=f"{root}/{len(verdicts)}")
                killed += sum(
                    job.kill_after(draws.uniform(0, seconds / 2))
                    for _ in range(min(in_a_row, count - killed))
                )
                verdicts.append(digest(job.cached) == expected)
            print_row(name, killed, len(verdicts), all(verdicts))


def daily(days: int = 30, window: int = 7, bound: int = 48 * MIB) -> None:
    """Each day a file lands and the oldest goes, while a reader of the first day's files waits."""
    with scratch() as folder:
        job = Job(folder, *SMALL)
        job.cached += ["--cache-size", str(bound)]
        for day in range(window):
            write_day(job, day)
        expected, sizes = digest(job.fresh), []
        command = [str(LOADER), *job.cached, "--out", "-"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as old:
            assert old.stdout
            hashed = hashlib.sha256(old.stdout.read(1))
            for day in range(window, window + days):
                write_day(job, day)
                min(job.data.iterdir()).unlink()
                timed([LOADER, *job.cached])
                files = (path for path in Path(job.cache).rglob("*") if path.is_file())
                sizes.append(sum(path.stat().st_size for path in files))
            hashed.update(old.stdout.read())
    print_heading("Daily runs", "`cache_size`", "Largest size after one", "Old reader's batches")
    verdict = "unchanged" if hashed.hexdigest() == expected else "WRONG"
    print_row(days, f"{bound / MIB:.0f} MiB", f"{max(sizes) / MIB:.1f} MiB", verdict)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["savings", "kills", "daily"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    parts: dict[str, Callable[[], None]] = {"kills": kills, "daily": daily}
    parts["savings"] = lambda: savings(args.repeats)
    for name in args.parts:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
