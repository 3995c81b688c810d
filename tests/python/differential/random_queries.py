"""Seeded random queries: DuckDB judges each, and some are also checked against themselves."""

import argparse
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import duckdb
import sql_loader

from .queries import Queries
from .results import difference, judged, loaded, unmatched
from .tables import random_tables, write

QUERIES_PER_DATASET = 25
# A few rows fill a part, so each operator partitions, spills and merges.
SPILLING = "run_bytes=1024,block_bytes=128,part_bytes=512,partition_bytes=512,resident_bytes=0"


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    wrong: list = field(default_factory=list)
    refusals: Counter = field(default_factory=Counter)


class Dataset:
    """Tables, in Parquet for the loader and in DuckDB's own storage, and the checks on them."""

    def __init__(self, number, folder):
        random, spills = Random(f"tables {number}"), number % 3 == 2
        self.tables = random_tables(random, 45 if spills else random.choice([4, 9, 20]))
        self.tuning = [SPILLING] * spills
        self.paths = {table.name: f"'{write(table, folder, random)}'" for table in self.tables}
        self.duckdb = duckdb.connect(config={"threads": 1})
        for table in self.tables:
            self.duckdb.from_arrow(table.data).create(table.name)

    def ours(self, sql, *tuning):
        tuning = ",".join([*self.tuning, *tuning]) or None
        return loaded(sql.format(**self.paths), tuning=tuning, threads=1 + bool(self.tuning))

    def theirs(self, sql, optimized=True):
        self.duckdb.execute(f"PRAGMA {'enable' if optimized else 'disable'}_optimizer")
        return judged(self.duckdb, sql.format(**{name: name for name in self.paths}))

    def against_duckdb(self, query, found, expected):
        fault = difference(found, expected, query.is_sorted)
        # DuckDB's optimiser has faults too, which show as its disagreeing with itself.
        return fault and difference(found, self.theirs(query.sql, False), query.is_sorted) and fault

    def without_rules(self, query, found):
        fault = difference(found, self.ours(query.sql, "optimizes=0"), query.is_sorted)
        return fault and f"against the optimiser's rules off, {fault}"

    def sampled(self, query, found, random):
        samples = [
            "SELECT * FROM ({}) AS sampled WHERE random() < 0.5",
            "CREATE VIEW sampled AS {}; SELECT * FROM sampled TABLESAMPLE (50 PERCENT)",
        ]
        extra = unmatched(self.ours(random.choice(samples).format(query.sql)), found)
        return extra and f"a sample has {extra}, which the query lacks"

    def narrowed(self, queries):
        """The innermost query that is wrong by itself, and how."""
        for query in queries:
            try:
                fault = self.against_duckdb(query, self.ours(query.sql), self.theirs(query.sql))
            except (sql_loader.Error, duckdb.Error):
                continue
            if fault:
                return query, fault
        return None

    def check(self, seed, tally):
        random = Random(f"query {seed}")
        queries = Queries(random, self.tables)
        query = queries.whole()
        try:
            expected = self.theirs(query.sql)
        except duckdb.Error:
            tally.counts["not run, as DuckDB refuses them"] += 1
            return
        tally.counts["queries"] += 1
        tally.counts["with spilling forced"] += bool(self.tuning)
        tally.counts["with rows"] += bool(expected)
        try:
            found = self.ours(query.sql)
            fault = self.against_duckdb(query, found, expected)
            if fault:
                query, fault = self.narrowed(queries.made) or (query, fault)
            elif difference(found, expected, query.is_sorted):
                tally.counts["right only by DuckDB without its optimiser"] += 1
            elif seed % 5 == 0:
                tally.counts["also run with the rules off"] += 1
                fault = self.without_rules(query, found)
            elif seed % 5 == 1:
                tally.counts["also sampled"] += 1
                fault = self.sampled(query, found, random)
        except sql_loader.InternalError as error:
            fault = str(error)
        except sql_loader.Error as error:
            tally.counts["refused"] += 1
            tally.refusals[re.sub(r"\d+", "#", str(error).splitlines()[0])[:100], seed] += 1
            return
        if fault:
            tally.wrong.append(f"seed {seed}: {fault}\n    {query.sql}")


def run(first, queries, on_progress=None):
    """Takes seeds from `first` on, until DuckDB has answered so many queries."""
    tally, seed, dataset = Tally(), first, None
    with tempfile.TemporaryDirectory() as folder:
        while tally.counts["queries"] < queries:
            if dataset is None or seed % QUERIES_PER_DATASET == 0:
                dataset = Dataset(seed // QUERIES_PER_DATASET, Path(folder))
            dataset.check(seed, tally)
            seed += 1
            if on_progress and seed % 1000 == 0:
                on_progress(tally)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first query")
    args = parser.parse_args()

    def progress(tally):
        print(f"{tally.counts['queries']} queries, {len(tally.wrong)} wrong", file=sys.stderr)

    tally = run(args.seed, args.queries, progress)
    print(*tally.wrong, sep="\n")
    causes = {}
    for cause, seed in tally.refusals:
        causes.setdefault(cause, []).append(seed)
    for cause, seeds in sorted(causes.items(), key=lambda pair: -len(pair[1])):
        print(f"{len(seeds):6} refused, such as seed {seeds[0]}: {cause}")
    for name, count in {**tally.counts, "wrong": len(tally.wrong)}.items():
        print(f"{count:6} {name}")
    sys.exit(bool(tally.wrong) or tally.counts["refused"] > 0.02 * tally.counts["queries"])


if __name__ == "__main__":
    main()
