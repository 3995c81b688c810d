"""One clean CSV file of 1 GB, read by DataFusion's own wheel and by the program.

The query adds up every column, so all are parsed. Each side is timed inside its process.
"""

import argparse
import time
from pathlib import Path

from common import generated, medians, print_heading, print_row, run_loader, warm

COLUMNS = {
    "id": ("BIGINT", "i"),
    "label": ("INT", "hash(i, 1) % 2"),
    "clicks": ("INT", "hash(i, 2) % 5000"),
    "price": ("DOUBLE", "(hash(i, 3) % 1000000 / 100)::DECIMAL(9, 2)"),
    "score": ("DOUBLE", "(hash(i, 4) % 1000000 / 1e6)::DECIMAL(9, 6)"),
    "day": ("DATE", "DATE '2024-01-01' + (hash(i, 5) % 366)::INT"),
    "item": ("TEXT", "'item-' || lower(hex(hash(i, 6) % 16777216))"),
    # One title in a hundred needs quotes.
    "title": (
        "TEXT",
        """trim(left('a few plain words of a short title', 5 + (hash(i, 7) % 29)::INT))
        || if(hash(i, 8) % 100 = 0, ', new', '')""",
    ),
}
TOTAL = """SELECT sum(id + label + clicks + CAST(floor(price + score) AS BIGINT) + CAST(day AS INT)
    + octet_length(item) + octet_length(title)) AS total"""


def write(folder: Path) -> None:
    import duckdb

    columns = ", ".join(f"{value} AS {name}" for name, (_, value) in COLUMNS.items())
    duckdb.sql(f"SELECT {columns} FROM range(13500000) t(i)").write_csv(str(folder / "t.csv"))


def measure(path: str) -> dict[str, float]:
    from datafusion import SessionContext

    started, context = time.perf_counter(), SessionContext()
    columns = ", ".join(f"{name} {kind}" for name, (kind, _) in COLUMNS.items())
    context.sql(f"""CREATE EXTERNAL TABLE t ({columns}) STORED AS CSV LOCATION '{path}'
        OPTIONS ('format.has_header' 'true')""")
    [total] = context.sql(f"{TOTAL} FROM t").to_pydict()["total"]
    seconds = {"DataFusion, declared types": time.perf_counter() - started}
    types = [kind for kind, _ in COLUMNS.values()]
    for how, options in {"declared": f", types => {types}", "inferred": ""}.items():
        sql = f"FROM ({TOTAL} FROM read_csv('{path}'{options})) WHERE total = {total}"
        stats = run_loader(sql, "--memory", "256MiB")
        if stats["rows"] != 1:
            raise RuntimeError(f"with {how} types, the total is not DataFusion's")
        seconds[f"sql-loader, {how} types"] = stats["seconds"]
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    path = generated("csv", write) / "t.csv"
    warm([path.parent])
    times = medians(measure(str(path).replace("'", "''")) for _ in range(args.repeats))
    print_heading("Reader", "Time", "MB/s", "Against DataFusion's speed")
    for name, seconds in times.items():
        ratio = times["DataFusion, declared types"] / seconds
        rate = path.stat().st_size / 1e6 / seconds
        print_row(name, f"{seconds:.2f} s", f"{rate:.0f}", f"{ratio:.2f}")


if __name__ == "__main__":
    main()
