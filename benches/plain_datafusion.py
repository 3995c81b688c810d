"""The baseline: runs queries on DataFusion's own wheel, drops the batches, and prints the seconds.

Built in this workspace, DataFusion would take our profile's lower optimisation levels.
"""

import argparse
import time

from datafusion import SessionContext


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries", nargs="+")
    args = parser.parse_args()
    # The clock starts after the imports, so that Python's start-up is not held against it.
    started = time.perf_counter()
    context = SessionContext().enable_url_table()
    for query in args.queries:
        for _ in context.sql(query).execute_stream():
            pass
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main()
