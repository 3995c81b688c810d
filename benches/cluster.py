"""A cluster against one executor and against a local build, on the same cores."""

import argparse
import os
import re
import tempfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any
from urllib.parse import parse_qs, urlparse

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import LOADER, QUERIES, medians, print_heading, print_row, shuffled, timed
from local_cluster import Cluster

EXECUTOR = ["--threads", 1, "--memory", "256MiB"]


def prepare(sql: str, *flags: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=LOADER.parent) as cache:
        run = timed([LOADER, "prepare", "-c", sql, "--cache", cache, "--memory", "256MiB", *flags])
    return {"seconds": run.seconds, "peak": run.peak_mib}


def workloads(names: list[str], repeats: int) -> None:
    cores = len(os.sched_getaffinity(0))
    print_heading(
        *("Workload", "Local", "1 executor", f"{cores} executors", "Over one", "Against local"),
        *("Busy time of each", "Peak of each", "Client's peak"),
    )
    for name in names:
        with Cluster(LOADER).add(1, *EXECUTOR) as one, Cluster(LOADER).add(cores, *EXECUTOR) as all:
            ways = [[], ["--cluster", one.address], ["--cluster", all.address]]
            runs = [[prepare(shuffled(name), *flags) for flags in ways] for _ in range(repeats)]
            local, single, several = (medians(own) for own in zip(*runs, strict=True))
            busy = [re.findall(r", (\S+) s: wrote", it.said()) for it in all.executors]
            print_row(
                name,
                *(f"{it['seconds']:.1f} s" for it in (local, single, several)),
                f"{single['seconds'] / several['seconds']:.2f}",
                f"{several['seconds'] / local['seconds']:.2f}",
                ", ".join(f"{sum(map(float, times)) / repeats:.1f} s" for times in busy),
                ", ".join(f"{it.peak_mib():.0f}" for it in all.executors) + " MiB",
                f"{several['peak']:.0f} MiB",
            )


class SlowStore(BaseHTTPRequestHandler):
    """A bucket of copies of one file, which answers each request after 50 ms."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    contents, files = b"", 8

    def do_GET(self) -> None:
        time.sleep(0.05)
        headers = {"ETag": '"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        if span := self.headers.get("Range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            headers["Content-Range"] = f"bytes {first}-{last}/{len(self.contents)}"
            body = self.contents[first : last + 1]
        else:
            prefix = parse_qs(urlparse(self.path).query).get("prefix", [""])[0]
            names = [f"t/{number}.parquet" for number in range(self.files)]
            item = f"""<Contents><Key>{{}}</Key><Size>{len(self.contents)}</Size><ETag>"1"</ETag>
                <LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"""
            items = "".join(item.format(name) for name in names if name.startswith(prefix))
            body = f"<ListBucketResult>{items}</ListBucketResult>".encode()
        self.send_response_only(206 if span else 200)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


def waiting_scan(repeats: int) -> None:
    """One narrow column of files with many row groups, so that nearly all the time is requests."""
    rows, sink = 640_000, pa.BufferOutputStream()
    random = np.random.default_rng(0)
    columns = {"id": np.arange(rows), **{f"x{it}": random.random(rows) for it in range(12)}}
    pq.write_table(pa.table(columns), sink, row_group_size=16_000, use_dictionary=False)
    SlowStore.contents = sink.getvalue().to_pybytes()
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowStore) as store:
        Thread(target=store.serve_forever, daemon=True).start()
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{store.server_port}"
        os.environ["AWS_ACCESS_KEY_ID"] = os.environ["AWS_SECRET_ACCESS_KEY"] = "dummy"
        sql, seconds = "SELECT id FROM 's3://b/t/*.parquet' ORDER BY random()", {}
        for count in (1, 4):
            with Cluster(LOADER).add(count, *EXECUTOR) as cluster:
                runs = (prepare(sql, "--cluster", cluster.address) for _ in range(repeats))
                seconds[count] = medians(runs)["seconds"]
    print_heading("Scan", "1 executor", "4 executors", "Over one")
    times = [f"{it:.1f} s" for it in seconds.values()]
    print_row("50 ms for each request", *times, f"{seconds[1] / seconds[4]:.2f}")


def large_job() -> None:
    """A job as large as any that a build submits, of tasks that are each next to nothing."""
    sql = "SELECT sum(value) AS total FROM range(524288)"
    with Cluster(LOADER).add(4, "--threads", 64, "--memory", "8GiB") as cluster:
        before = cluster.scheduler.peak_mib()
        run = prepare(sql, "--cluster", cluster.address, "--tuning", "partition_bytes=1024")
        tasks, after = sum(it.tasks() for it in cluster.executors), cluster.scheduler.peak_mib()
    print_heading("Tasks", "Time", "Scheduler's peak before", "And after")
    print_row(f"{tasks:,}", f"{run['seconds']:.1f} s", f"{before:.0f} MiB", f"{after:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*QUERIES, "waiting", "job"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if names := [name for name in args.names if name in QUERIES]:
        workloads(names, args.repeats)
    if "waiting" in args.names:
        waiting_scan(args.repeats)
    if "job" in args.names:
        large_job()


if __name__ == "__main__":
    main()
