"""Shapes that are easy to make quadratic or wide, from Python: ten times the rows, and the peak."""

import argparse
import json
import sys
from pathlib import Path

import duckdb
from common import generated, print_heading, print_row, timed

MOST_TIMES = 15
MEMORY_MIB = 256

# `x` is missing in runs that grow with the table. An interval holds two events, at any size.
TABLES = {
    "events": """SELECT i AS id, (hash(i) % 1000)::BIGINT AS user_id, i * 7919 % {rows} AS ts,
        (hash(i, 1) % 100000)::DOUBLE AS y, CASE WHEN ts % ({rows} // 20) = 0 THEN y END AS x
        FROM range({rows}) t(i)""",
    "intervals": """SELECT (hash(i) % 1000)::BIGINT AS user_id, i * 7919 % {rows} AS since,
        since + 1 AS until FROM range({rows}) t(i)""",
}
CONSTANT = f"[{', '.join(map(str, range(1000)))}]"
FILL = "SELECT coalesce({}, 0) AS x FROM events"
JOIN = "SELECT e.id, i.since FROM events e JOIN intervals i ON {}e.ts BETWEEN i.since AND i.until"
SHAPES = {
    "forward fill": FILL.format("last_value(x IGNORE NULLS) OVER (ORDER BY ts)"),
    "backward fill": FILL.format(
        "first_value(x IGNORE NULLS)"
        " OVER (ORDER BY ts ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING)"
    ),
    "running median": "SELECT median(y) OVER (ORDER BY ts) AS m FROM events",
    "sliding median, 1,000 rows": "SELECT median(y) OVER (ORDER BY ts ROWS 999 PRECEDING) AS m"
    " FROM events",
    "sliding median, a tenth of the rows": "SELECT median(y)"
    " OVER (ORDER BY ts ROWS {tenth} PRECEDING) AS m FROM events",
    "sliding `stddev`, a tenth of the rows": "SELECT stddev_pop(y)"
    " OVER (ORDER BY ts ROWS {tenth} PRECEDING) AS s FROM events",
    "range join": JOIN.format(""),
    "range join with an equality": JOIN.format("e.user_id % 4 = i.user_id % 4 AND "),
    "constant list of 1,000": f"SELECT {CONSTANT}[id % 1000 + 1] AS x FROM events",
    "list of the last 100 rows": "SELECT array_agg(id) OVER (ORDER BY ts ROWS 99 PRECEDING) AS x"
    " FROM events",
    "`range` of 100 for each row": "SELECT range(id, id + 100) AS x FROM events",
}

CHILD = """
import json, re, sys, time, sql_loader
def mib(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
list(sql_loader.Loader("SELECT 1 AS x"))
before, started = mib("VmRSS"), time.perf_counter()
with sql_loader.Loader(sys.argv[1], memory=sys.argv[2], batch=4096, progress=False) as loader:
    rows = sum(len(next(iter(batch.values()))) for batch in loader)
seconds = time.perf_counter() - started
print(json.dumps({"rows": rows, "seconds": seconds, "mib": mib("VmHWM") - before}))
"""


def views(rows: int) -> str:
    def write(folder: Path) -> None:
        for name, query in TABLES.items():
            duckdb.sql(query.format(rows=rows)).write_parquet(str(folder / f"{name}.parquet"))

    folder = str(generated(f"scaling{rows}", write)).replace("'", "''")
    return "".join(f"CREATE VIEW {t} AS SELECT * FROM '{folder}/{t}.parquet';" for t in TABLES)


def measure(query: str, rows: int, runs: int) -> dict[str, float]:
    """The quickest run's time, and the largest peak."""
    spec = views(rows) + query.format(tenth=rows // 10)
    command = [sys.executable, "-c", CHILD, spec, f"{MEMORY_MIB}MiB"]
    found = [json.loads(timed(command).output) for _ in range(runs)]
    return {"seconds": min(run["seconds"] for run in found), "mib": max(r["mib"] for r in found)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the shapes whose names hold one")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    sizes, missed = (100_000, 1_000_000, 10_000_000), []
    print_heading("Shape", *(f"{rows:,} rows" for rows in sizes), "Ratios", "Peak")
    for name, query in SHAPES.items():
        if args.words and not any(word in name for word in args.words):
            continue
        found = [measure(query, rows, args.runs) for rows in sizes]
        times, peak = [run["seconds"] for run in found], max(run["mib"] for run in found)
        ratios = [times[1] / times[0], times[2] / times[1]]
        shown = ", ".join(f"{ratio:.1f}" for ratio in ratios)
        print_row(name, *(f"{seconds:.2f} s" for seconds in times), shown, f"{peak:.0f} MiB")
        if max(ratios) > MOST_TIMES or peak > MEMORY_MIB:
            missed.append(name)
    if missed:
        sys.exit(f"over {MOST_TIMES} times the time, or over the limit: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
