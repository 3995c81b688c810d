"""The queries of TPC-H and TPC-DS under a memory limit, against DuckDB's answers."""

import argparse
import importlib.resources
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

from .results import difference, judged

SUITES = {"tpch": "dbgen", "tpcds": "dsdgen"}
# The loader's dialect, where DuckDB has a setting for it.
DIALECT = "SET integer_division = true; SET default_null_order = 'nulls_last_on_asc_first_on_desc'"
# A decimal's mean or quotient keeps four more places than its input, where DuckDB gives a float.
TOLERANCE = 1e-5

# In a process of its own, so that the peak is the query's.
CHILD = """
import pickle, re, sys
from differential.results import loaded
def mib(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
loaded("SELECT 1 AS x")
before = mib("VmRSS")
rows = loaded(sys.stdin.read(), memory=sys.argv[1] + "MiB")
pickle.dump((rows, mib("VmHWM") - before), sys.stdout.buffer)
"""


def generate(suite, scale, folder):
    """A connection that has the suite's tables, and a spec's views of them in Parquet."""
    package = importlib.resources.files(f"duckdb_extension_{suite}")
    connection = duckdb.connect()
    connection.load_extension(str(next(Path(str(package)).rglob("*.duckdb_extension"))))
    connection.execute(f"CALL {SUITES[suite]}(sf = {scale}); {DIALECT}")
    views = {}
    for (table,) in connection.execute("SHOW TABLES").fetchall():
        path = str(folder / f"{suite}_{table}.parquet")
        connection.table(table).write_parquet(path)
        quoted = path.replace("'", "''")
        views[table] = f"CREATE VIEW {table} AS SELECT * FROM '{quoted}';\n"
    return connection, views


def check(connection, views, query, memory):
    """What is wrong with the query's result, if anything, and the growth of the process in MiB."""
    query, expected = query.rstrip("; \n"), judged(connection, query)
    # A tensor needs a name, which not every column of these queries has.
    names = ", ".join(f"c{number}" for number in range(len(connection.description)))
    spec = "".join(view for table, view in views.items() if table in query)
    spec += f"SELECT * FROM ({query}) AS answer({names})"
    command = [sys.executable, "-c", CHILD, str(memory)]
    child = subprocess.run(command, input=spec.encode(), capture_output=True)
    if child.returncode:
        return child.stderr.decode().rpartition("sql_loader.")[2], 0
    found, peak = pickle.loads(child.stdout)
    if peak > memory:
        return f"it took {peak:.0f} MiB", peak
    fault = difference(found, expected, tolerance=TOLERANCE)
    # Where a LIMIT falls among ties, either engine may keep any of them.
    whole = re.sub(r"LIMIT \d+$", "", query)
    if fault and whole != query:
        return check(connection, views, whole, memory)
    return fault, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="such as tpch or tpcds:14")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--memory", type=int, default=128, help="in MiB")
    args = parser.parse_args()
    faults = 0
    for suite in SUITES:
        if args.only and not any(name.partition(":")[0] == suite for name in args.only):
            continue
        with tempfile.TemporaryDirectory() as folder:
            connection, views = generate(suite, args.scale, Path(folder))
            queries = connection.execute(f"FROM {suite}_queries()").fetchall()
            right, peaks, started = 0, [], time.perf_counter()
            for number, query in queries:
                if args.only and not {suite, f"{suite}:{number}"} & set(args.only):
                    continue
                fault, peak = check(connection, views, query, args.memory)
                peaks.append(peak)
                right += not fault
                if fault:
                    print(f"{suite}:{number}: {fault}", flush=True)
        faults += len(peaks) - right
        took = f"{time.perf_counter() - started:.0f} s, with a peak of {max(peaks):.0f} MiB"
        print(f"{suite}: {right} of {len(peaks)} as in DuckDB, in {took}", flush=True)
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
