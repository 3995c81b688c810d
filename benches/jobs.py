"""Jobs with real preprocessing: sql-loader at 256MiB, beside peers with no limit."""

from collections.abc import Callable
from typing import Any

import numpy as np
from common import COUNTS, IDS, QUERIES, table, tables_of, with_tables
from table_entrants import Batches, Entrant, files

MIN_COUNT = 5
ASOF = """SELECT e.id, e.item_id, coalesce(v.score, 0) AS score
FROM {events} e ASOF LEFT JOIN {versions} v ON e.user_id = v.user_id AND e.ts >= v.ts"""
# These are the same SQL for DuckDB.
SHARED = {
    "rolling": """SELECT id,
        count(*) OVER (by_user RANGE BETWEEN 604800 PRECEDING AND CURRENT ROW) AS in_a_week,
        avg(item_id) OVER (by_user ROWS BETWEEN 5 PRECEDING AND CURRENT ROW) AS of_last_six
    FROM {events} WHERE id < 10000000 WINDOW by_user AS (PARTITION BY user_id ORDER BY ts)""",
    "sort": "SELECT id, user_id, item_id FROM {events} ORDER BY item_id, id",
    "asof": ASOF,
    "asof-shuffled": f"{ASOF} ORDER BY random()",
}
OURS = SHARED | {
    "clicks": f"{QUERIES['clicks']} ORDER BY random()",
    "dlrm": f"""SET loader.float = 'f32';
    SELECT id, label, stack(standardize(log1p(coalesce(COLUMNS('i[0-9]+'), 0)))) AS dense,
        stack(categorify(COLUMNS('c[0-9]+'), min_count => {MIN_COUNT})) AS sparse
    FROM {{clicks}} ORDER BY random()""",
}
# A peer's batches are this large, which is less work than ours of 1,024.
PEER_ROWS = 1 << 17


def ours(job: str) -> Callable[[], Batches]:
    import sql_loader

    loader = sql_loader.Loader(with_tables(OURS[job]), memory="256MiB")
    return lambda: iter(loader)


def stacked(chunk: Any) -> dict[str, Any]:
    columns = {name: chunk[name].to_numpy() for name in chunk.schema.names}
    if IDS[0] in columns:
        for name, parts in {"dense": COUNTS, "sparse": IDS}.items():
            columns[name] = np.stack([columns.pop(part) for part in parts], axis=1)
    return columns


def dlrm_in_duckdb(connection: Any) -> str:
    """Learns, and gives the query that applies what was learned."""
    connection.execute(with_tables("CREATE VIEW t AS FROM {clicks}"))
    logs = [f"ln(1 + coalesce({name}, 0))" for name in COUNTS]
    moments = ", ".join(f"[avg({it}), stddev_pop({it})]" for it in logs)
    [found] = connection.sql(f"SELECT {moments} FROM t").fetchall()
    learned = zip(COUNTS, logs, found, strict=True)
    columns = [f"(({log} - {mean}) / {sd})::FLOAT AS {name}" for name, log, (mean, sd) in learned]
    joins = []
    for name in IDS:
        connection.execute(f"""CREATE TABLE of_{name} AS
            SELECT {name} AS key, 2 + row_number() OVER (ORDER BY count(*) DESC, {name}) AS number
            FROM t GROUP BY key HAVING count(*) >= {MIN_COUNT}""")
        columns.append(f"coalesce(of_{name}.number, 2) AS {name}")
        joins.append(f"LEFT JOIN of_{name} ON of_{name}.key = {name}")
    return f"SELECT id, label, {', '.join(columns)} FROM t {' '.join(joins)} ORDER BY random()"


def with_duckdb(job: str) -> Callable[[], Batches]:
    import duckdb

    connection = duckdb.connect()
    connection.execute("SET enable_progress_bar = false")
    sql = dlrm_in_duckdb(connection) if job == "dlrm" else with_tables(SHARED[job])
    return lambda: map(stacked, connection.sql(sql).to_arrow_reader(PEER_ROWS))


def with_polars(_: str) -> Callable[[], Batches]:
    import polars as pl

    rows = pl.read_parquet(files("clicks"))

    def categorified(name: str) -> Any:
        counts = rows[name].value_counts().filter(pl.col("count") >= MIN_COUNT)
        keys = counts.sort("count", name, descending=[True, False])[name]
        return pl.col(name).replace_strict(keys, np.arange(3, 3 + len(keys)), default=2)

    logs = pl.col(COUNTS).fill_null(0).cast(pl.Float32).log1p()
    scaled = (logs - logs.mean()) / logs.std(ddof=0)
    rows = rows.with_columns(scaled, *map(categorified, IDS))

    def epoch() -> Batches:
        shuffled = rows.sample(fraction=1, shuffle=True)
        return map(stacked, shuffled.to_arrow().to_batches(PEER_ROWS))

    return epoch


ENTRANTS: dict[str, Entrant] = {
    "sql-loader": ours,
    "DuckDB": with_duckdb,
    "Polars": with_polars,
}
PEERS = {"clicks": [], "dlrm": ["DuckDB", "Polars"]} | {job: ["DuckDB"] for job in SHARED}


def main() -> None:
    from contest import Entry, options, report

    def entries(job: str) -> list[Entry]:
        folders = [table(name) for name in tables_of(OURS[job])]
        return [Entry("jobs", name, job, folders) for name in ["sql-loader", *PEERS[job]]]

    report(entries, options(__doc__, PEERS).parse_args())


if __name__ == "__main__":
    main()
