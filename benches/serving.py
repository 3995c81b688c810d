"""The time and memory that `Transform` takes for a request."""

import argparse
import tempfile
import time

import numpy as np
import psutil
from common import COUNTS, IDS, MIB, print_heading, print_row, table

FEATURES = """SET loader.float = 'f32';
SELECT label, stack(standardize(log1p(coalesce(COLUMNS('i[0-9]+'), 0)))) AS dense,
    stack(categorify(COLUMNS('c[0-9]+'), min_count => 5)) AS sparse
FROM $clicks ORDER BY random()"""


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
    parser.add_argument("--calls", type=int, default=1_000_000)
    requests(parser.parse_args().calls)


if __name__ == "__main__":
    main()
