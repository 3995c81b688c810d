"""Each shape of query at 256MiB: its peak, its spill, and its time against its own at 8GiB."""

import argparse

from common import MIB, print_heading, print_row, run_loader, with_tables

HOT = "(SELECT id, CASE WHEN id % 2 = 0 THEN 0 ELSE id END AS k FROM {events})"
FIRST = "(SELECT * FROM {events} WHERE id < 10000000)"
SHAPES = {
    "inner join": "SELECT e.id, u.embedding FROM " + FIRST + " e JOIN {users} u ON u.id = user_id",
    "full join": "SELECT coalesce(e.ts, 0) AS ts, coalesce(c.c5, 0) AS c5"
    " FROM {events} e FULL JOIN {clicks} c ON c.id * 5 = e.id",
    "semi join": "SELECT id FROM {events} WHERE id IN (SELECT id * 3 FROM {events})",
    "anti join": "SELECT id FROM {events} e"
    " WHERE NOT EXISTS (SELECT 1 FROM {events} f WHERE f.id * 3 = e.id)",
    "`NOT IN`": "SELECT id FROM {events} WHERE id NOT IN (SELECT id * 3 FROM {events})",
    "join, small side unknown": "SELECT e.id, u.age FROM {events} e"
    " JOIN {users} u ON u.id = e.user_id WHERE u.age = 30",
    "join, half the rows on one key": "SELECT c.id, coalesce(h.id, 0) AS other"
    " FROM {clicks} c LEFT JOIN " + HOT + " h ON h.k = c.id",
    "`GROUP BY`": "SELECT user_id, count(*) AS n, avg(ts) FROM {events} GROUP BY user_id, item_id",
    "`DISTINCT`": "SELECT DISTINCT user_id, item_id FROM {events}",
    "`count(DISTINCT)`": "SELECT count(DISTINCT item_id), count(DISTINCT ts)"
    " FROM {events} GROUP BY user_id",
    "`median` of all rows": "SELECT median(user_id) FROM {events}",
    "percentile by group": "SELECT percentile_cont(0.9) WITHIN GROUP (ORDER BY user_id) AS p"
    " FROM {events} GROUP BY item_id",
    "`array_agg(x ORDER BY t)`": "SELECT array_agg(item_id ORDER BY id) AS items"
    " FROM {events} GROUP BY user_id",
    "`OVER ()`": "SELECT ts - avg(ts) OVER () FROM {events}",
    "`row_number`, one partition": "SELECT id, row_number() OVER (ORDER BY user_id) AS n"
    " FROM {events}",
    "`lag` by user": "SELECT ts - lag(ts, 1, 0) OVER (PARTITION BY user_id ORDER BY id) AS gap"
    " FROM {events}",
    "running sum, two partitions": "SELECT sum(c3) OVER (PARTITION BY label ORDER BY id) AS total"
    " FROM {clicks}",
    "sliding frame": "SELECT avg(c3) OVER (ORDER BY id ROWS 100 PRECEDING) AS mean FROM {clicks}",
    "`ORDER BY`": "SELECT * FROM {events} ORDER BY item_id, user_id",
    "large `LIMIT`": "SELECT * FROM {events} ORDER BY user_id LIMIT 20000000",
    "`unnest`": "SELECT id, unnest(items) AS item FROM {sessions}",
    "`UNION`": "SELECT id, item_id FROM {events} UNION SELECT id, c6 FROM {clicks}",
    "`CREATE TABLE`, group, join, window, shuffle": "CREATE TABLE h AS SELECT user_id,"
    " array_agg(item_id ORDER BY id) AS items FROM {events} GROUP BY user_id;"
    " SELECT items, embedding, rank() OVER (PARTITION BY age ORDER BY cardinality(items)) AS r"
    " FROM h JOIN {users} u ON u.id = h.user_id ORDER BY random()",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the shapes whose names hold one")
    args = parser.parse_args()
    print_heading("Shape", "Rows out", "Peak", "Spilled", "Time", "At 8GiB", "Ratio")
    for name, query in SHAPES.items():
        if args.words and not any(word in name for word in args.words):
            continue
        small, large = (run_loader(with_tables(query), "--memory", m) for m in ("256MiB", "8GiB"))
        if small["rows"] != large["rows"]:
            raise RuntimeError(f"{name} gives {small['rows']} rows, and {large['rows']} at 8GiB")
        print_row(
            name,
            f"{small['rows']:,}",
            f"{small['peak_mib']:.0f} MiB",
            f"{small['memory']['spilled_bytes'] / MIB:,.0f} MiB",
            f"{small['wall_seconds']:.1f} s",
            f"{large['wall_seconds']:.1f} s",
            f"{small['wall_seconds'] / large['wall_seconds']:.2f}",
        )


if __name__ == "__main__":
    main()
