"""An as-of join against DuckDB's, and the time and memory that `Transform` takes for a request."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from common import COUNTS, IDS, MIB, ROOT, medians, print_heading, print_row, table, timed, warm
from table_entrants import Batches, Entrant

ASOF = """SELECT e.id, e.item_id, coalesce(v.score, 0) AS score
FROM '{events}/*.parquet' e ASOF LEFT JOIN '{versions}/*.parquet' v
ON e.user_id = v.user_id AND e.ts >= v.ts"""
FEATURES = """SET loader.float = 'f32';
SELECT label, stack(standardize(log1p(coalesce(COLUMNS('i[0-9]+'), 0)))) AS dense,
    stack(categorify(COLUMNS('c[0-9]+'), min_count => 5)) AS sparse
FROM $clicks ORDER BY random()"""


def asof() -> str:
    return ASOF.format(**{it: str(table(it)).replace("'", "''") for it in ("events", "versions")})


def ours(workload: str) -> Callable[[], Batches]:
    import sql_loader

    order = " ORDER BY random()" if workload == "shuffled" else ""
    loader = sql_loader.Loader(asof() + order, memory="256MiB")
    return lambda: iter(loader)


def with_duckdb(workload: str) -> Callable[[], Batches]:
    """In large batches, which is less work than ours of 1,024."""
    import duckdb

    def epoch() -> Batches:
        order = " ORDER BY random()" if workload == "shuffled" else ""
        for rows in duckdb.connect().sql(asof() + order).to_arrow_reader(1 << 17):
            yield {name: rows[name].to_numpy() for name in rows.schema.names}

    return epoch


ENTRANTS: dict[str, Entrant] = {"sql-loader": ours, "DuckDB": with_duckdb}


def run(name: str, workload: str) -> dict[str, float]:
    arguments = [Path(__file__).stem, name, workload, 1, time.time(), 600]
    result = json.loads(timed([sys.executable, ROOT / "benches/entrant.py", *arguments]).output)
    return {"seconds": result["ends"][0], "peak": result["peak_mib"]}


def joins(repeats: int) -> None:
    print_heading("Rows come", "Engine", "Time", "Against ours", "Peak")
    for workload in ["in any order", "shuffled"]:
        warm(map(table, ["events", "versions"]))
        runs = [[run(name, workload) for name in ENTRANTS] for _ in range(repeats)]
        results = [medians(own) for own in zip(*runs, strict=True)]
        for name, own in zip(ENTRANTS, results, strict=True):
            ratio = own["seconds"] / results[0]["seconds"]
            print_row(
                workload, name, f"{own['seconds']:.2f} s", f"{ratio:.2f}", f"{own['peak']:.0f} MiB"
            )


def requests(calls: int) -> None:
    import pyarrow.parquet as pq
    import sql_loader

    file = min(table("clicks").iterdir())
    rows = next(pq.ParquetFile(file).iter_batches(10_000, columns=COUNTS + IDS)).to_pylist()
    with tempfile.TemporaryDirectory() as fitted:
        params = {"clicks": str(file)}
        with sql_loader.Loader(FEATURES, params=params, save_fitted=fitted) as loader:
            loader.prepare()
        transform = sql_loader.Transform(
            FEATURES, fitted, params=params, tensors="dense, sparse", memory="256MiB"
        )
    print_heading(
        "Rows in a request", "Calls", "Median", "99th percentile", "Growth after 10,000 calls"
    )
    for size, count in [(1, calls), (100, 20_000)]:
        seconds, resident = np.ones(count), 0
        for call in range(count):
            if call == 10_000:
                resident = psutil.Process().memory_info().rss
            first = call * size % len(rows)
            started = time.perf_counter()
            transform(rows[first : first + size])
            seconds[call] = time.perf_counter() - started
        growth = (psutil.Process().memory_info().rss - resident) / MIB
        times = [f"{1000 * it:.2f} ms" for it in np.quantile(seconds, [0.5, 0.99])]
        print_row(size, f"{count:,}", *times, f"{growth:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["asof", "transform"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--calls", type=int, default=1_000_000)
    args = parser.parse_args()
    if "asof" in args.parts:
        joins(args.repeats)
    if "transform" in args.parts:
        requests(args.calls)


if __name__ == "__main__":
    main()
