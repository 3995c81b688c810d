"""TPC-H at scale 1 from Parquet: sql-loader at 256MiB beside DuckDB with no limit, in turns."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import ROOT, generated, medians, print_heading, print_row, warm

WRITE = """import pathlib, sys
from differential.tpc import generate
folder = pathlib.Path(sys.argv[1])
connection, _ = generate("tpch", 1, folder)
for number, query in connection.execute("FROM tpch_queries()").fetchall():
    (folder / f"{number:02}.sql").write_text(query)"""


def write(folder: Path) -> None:
    """The generator needs a DuckDB of its own version."""
    tests = ROOT / "tests/python"
    with tempfile.TemporaryDirectory(dir=folder.parent) as packages:
        install = ["-m", "pip", "install", "--quiet", "--target", packages, "--requirement"]
        requirements = tests / "differential/requirements.txt"
        subprocess.run([sys.executable, *install, requirements], check=True, stdout=sys.stderr)
        paths = [packages, str(tests), str(ROOT / "benches"), os.environ.get("PYTHONPATH", "")]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, "-c", WRITE, str(folder)]
        subprocess.run(command, env=variables, check=True, stdout=sys.stderr)


def with_views(query: str, folder: Path) -> str:
    tables = {it.stem.removeprefix("tpch_"): it for it in folder.glob("*.parquet")}
    paths = {name: str(path).replace("'", "''") for name, path in tables.items() if name in query}
    return "".join(f"CREATE VIEW {name} AS FROM '{it}';" for name, it in paths.items()) + query


def rows_of_ours(sql: str) -> int:
    import sql_loader

    with sql_loader.Loader(sql, memory="256MiB", batch=65_536) as loader:
        list(loader)
        return int(loader.stats()["rows"])


def rows_of_duckdb(sql: str) -> int:
    import duckdb

    with duckdb.connect() as connection:
        return len(connection.sql(sql).to_arrow_table())


def in_turns(sql: str) -> dict[str, float]:
    engines: dict[str, Callable[[str], int]] = {"ours": rows_of_ours, "DuckDB": rows_of_duckdb}
    seconds, counts = {}, set()
    for name, rows in engines.items():
        started = time.perf_counter()
        counts.add(rows(sql))
        seconds[name] = time.perf_counter() - started
    if len(counts) > 1:
        raise RuntimeError(f"the engines give {counts} rows for {sql}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    folder, ratios = generated("tpch", write), []
    warm([folder])
    in_turns("SELECT 1 AS imported")
    print_heading("Query", "Ours", "DuckDB", "Against ours")
    for path in sorted(folder.glob("*.sql")):
        sql = with_views(path.read_text(), folder)
        run = medians(in_turns(sql) for _ in range(args.repeats))
        ratios.append(run["DuckDB"] / run["ours"])
        print_row(path.stem, *(f"{it:.3f} s" for it in run.values()), f"{ratios[-1]:.2f}")
    print(f"\nBy geometric mean, we have {statistics.geometric_mean(ratios):.2f} of its speed.")


if __name__ == "__main__":
    main()
