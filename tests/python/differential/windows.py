"""Random window functions and frames."""

OFFSETS = {
    "int": ["0", "1", "2", "5"],
    "float": ["0", "0.5", "1", "2.25"],
    "date": [f"INTERVAL '{n}'" for n in ("0 days", "1 second", "1 day", "36 hours", "1 month")],
    "time": [f"INTERVAL '{n}'" for n in ("0 days", "1 second", "12 hours", "2 days")],
    "rows": ["0", "1", "2", "3", "10"],
}
EXCLUSIONS = [""] * 7 + [f" EXCLUDE {rows}" for rows in ("CURRENT ROW", "GROUP", "TIES")]


def frame(random, unit, offsets):
    bounds = [
        "UNBOUNDED PRECEDING",
        *(f"{offset} PRECEDING" for offset in reversed(offsets)),
        "CURRENT ROW",
        *(f"{offset} FOLLOWING" for offset in offsets),
        "UNBOUNDED FOLLOWING",
    ]
    weights = [3 if "UNBOUNDED" in bound or "CURRENT" in bound else 1 for bound in bounds]
    while True:
        start, end = sorted(random.choices(range(len(bounds)), weights, k=2))
        if start < len(bounds) - 1 and end > 0:
            exclusion = random.choice(EXCLUSIONS)
            return f"{unit} BETWEEN {bounds[start]} AND {bounds[end]}{exclusion}"


def window(of, key, kinds):
    """A call and its kind, which is one of `kinds`. `key` is a unique column, to break ties."""
    random, kind = of.random, of.random.choice(kinds)
    keys = [of.of(of.kind(), 0) for _ in range(random.choice([0, 0, 1, 1, 2]))]
    partition = f"PARTITION BY {', '.join(keys)} " if keys else ""
    first = of.column(of.kind()) or key
    total = f"{partition}ORDER BY {of.order([first, key][random.randint(0, 1) :])}"
    tied = f"{partition}ORDER BY {of.order([first])}"
    rows = f"{total} {frame(random, 'ROWS', OFFSETS['rows'])}"

    if kind == "list":
        return f"array_agg({of.of('int')}::BIGINT) OVER ({rows})", kind
    if kind in ("int", "rounded") and random.random() < 0.25:
        calls = {
            "int": [("row_number()", total), ("ntile(3)", total), ("rank()", tied)]
            + [("dense_rank()", tied)],
            "rounded": [("percent_rank()", tied), ("cume_dist()", tied)],
        }
        call, over = random.choice(calls[kind])
        return f"({call} OVER ({over})){'::BIGINT' if kind == 'int' else ''}", kind
    if kind != "rounded" and random.random() < 0.35:
        value, nulls = of.of(kind), random.choice(["", " IGNORE NULLS"])
        call, over = random.choice(
            [
                (f"first_value({value}{nulls})", rows),
                (f"last_value({value}{nulls})", rows),
                (f"nth_value({value}, {random.randint(1, 3)}{nulls})", rows),
                (f"{random.choice(['lag', 'lead'])}({value}{nulls})", total),
                (f"lag({value}, {random.randint(1, 3)}, {of.of(kind, 0)}{nulls})", total),
                (f"lead({value}, {random.randint(1, 3)}{nulls})", total),
            ]
        )
        return f"{call} OVER ({over})", kind

    by_value = frame(random, "RANGE", OFFSETS.get(of.columns[first], []))
    groups = frame(random, "GROUPS", OFFSETS["rows"])
    over = random.choice([partition, tied, rows, rows, f"{tied} {by_value}", f"{tied} {groups}"])
    return f"{of.aggregate(kind)} OVER ({over})", kind
