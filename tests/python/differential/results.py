"""A query's rows from each engine, in a form that can be compared."""

import datetime
import decimal
import math
import warnings
from collections import Counter

import sql_loader

EPOCH = datetime.date(1970, 1, 1)


def loaded(sql, **settings):
    """The loader's rows."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with sql_loader.Loader(sql, nulls="mask", progress=False, **settings) as loader:
            return [row for batch in loader for row in zip(*columns(batch), strict=True)]


def columns(batch):
    for name in (name for name in batch if f"{name}__valid" in batch):
        values, valid = batch[name], batch[f"{name}__valid"].tolist()
        values = values if isinstance(values, list) else values.tolist()
        if f"{name}__lengths" in batch:
            rows = zip(values, valid, batch[f"{name}__lengths"], strict=True)
            yield [tuple(masked(items, are_valid))[:length] for items, are_valid, length in rows]
        else:
            yield masked(values, valid)


def masked(values, valid):
    return [plain(value) if ok else None for value, ok in zip(values, valid, strict=True)]


def judged(connection, sql):
    """DuckDB's rows. A tensor cannot tell a null list from an empty one."""
    result = connection.execute(sql)
    nulls = [() if str(column[1]).endswith("[]") else None for column in result.description]
    return [
        tuple(
            null if value is None else plain(value) for value, null in zip(row, nulls, strict=True)
        )
        for row in result.fetchall()
    ]


def plain(value):
    """Dates become days, and times seconds. A time's tensor does not say what it counts."""
    while isinstance(value, int) and value > 10**12 and value % 1000 == 0:
        value //= 1000
    if isinstance(value, list):
        return tuple(map(plain, value))
    if isinstance(value, datetime.datetime):
        return int(value.replace(tzinfo=datetime.UTC).timestamp())
    if isinstance(value, datetime.date):
        return (value - EPOCH).days
    if isinstance(value, decimal.Decimal):
        return float(value)
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def close(a, b, tolerance):
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(close(*pair, tolerance) for pair in zip(a, b, strict=True))
    if float in (type(a), type(b)) and {type(a), type(b)} <= {float, int}:
        return math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance)
    return a == b


def unmatched(rows, others, tolerance=1e-9):
    """The rows that `others` lacks, counting copies."""
    rows, others = Counter(rows), Counter(others)
    spare, missing = list((others - rows).elements()), []
    for row in (rows - others).elements():
        at = next((at for at, other in enumerate(spare) if close(row, other, tolerance)), None)
        if at is None:
            missing.append(row)
            if len(missing) == 5:
                break
        else:
            del spare[at]
    return missing


def difference(found, expected, in_order=False, tolerance=1e-9):
    """In words, or None if there is none."""
    extra, missing = unmatched(found, expected, tolerance), unmatched(expected, found, tolerance)
    if extra or missing:
        return f"{len(found)} rows for {len(expected)}, with {extra} and without {missing}"
    if in_order and not close(tuple(found), tuple(expected), tolerance):
        return f"the order is {found[:8]}, not {expected[:8]}"
    return None
