"""The random queries again: no executor, one, and two with unlike limits give the same bytes."""

import argparse
import os
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from random import Random

import sql_loader
from local_cluster import Cluster

from .queries import Queries
from .random_queries import QUERIES_PER_DATASET, Dataset


@contextmanager
def clusters(program):
    """The addresses of a cluster with one executor, and of one with two."""
    with Cluster(program) as one, Cluster(program) as two:
        one.add(1, "--threads", 2)
        two.add(1, "--threads", 1, "--memory", "128MiB").add(1, "--threads", 3, "--memory", "2GiB")
        yield [one.address, two.address]


def delivered(sql, **settings):
    """Every tensor of a shuffled epoch, or the kind of error."""
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as cache:
        warnings.simplefilter("ignore")
        try:
            with sql_loader.Loader(sql, nulls="mask", cache=cache, **settings) as loader:
                return [
                    (name, values if isinstance(values, list) else (values.shape, values.tobytes()))
                    for batch in loader
                    for name, values in batch.items()
                ]
        except sql_loader.Error as error:
            return type(error).__name__


def compare(seeds, addresses):
    """Counts of what was run, and the queries that differ."""
    counts, different, datasets = Counter(), [], {}
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            if (number := seed // QUERIES_PER_DATASET) not in datasets:
                datasets = {number: Dataset(number, Path(folder))}
            dataset = datasets[number]
            sql = Queries(Random(f"query {seed}"), dataset.tables).whole().sql
            sql = sql.format(**dataset.paths)
            sql = f"SELECT * FROM ({sql}) ORDER BY random()" if seed % 2 else sql
            settings = {"tuning": ",".join(dataset.tuning) or None, "progress": False}
            local = delivered(sql, **settings)
            counts["refused" if isinstance(local, str) else "with rows" if local else "empty"] += 1
            counts["with spilling forced"] += bool(dataset.tuning)
            if any(delivered(sql, cluster=address, **settings) != local for address in addresses):
                different.append(f"seed {seed}: {sql}")
    return counts, different


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first query")
    args = parser.parse_args()
    with clusters(os.environ["LOADER"]) as addresses:
        counts, different = compare(range(args.seed, args.seed + args.queries), addresses)
    print(*different, sep="\n")
    for name, count in {**counts, "different": len(different)}.items():
        print(f"{count:6} {name}")
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
