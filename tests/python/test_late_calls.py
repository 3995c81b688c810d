"""Late functions in views, CTEs and unions."""

from pathlib import Path

import numpy as np
import pytest
import sql_loader
from sharding import plain

SHAPES = Path(__file__).parents[2] / "queries/data/shapes.parquet"
VIEWS = f"""
    CREATE VIEW pool AS SELECT value + 1000 AS id FROM range(5000);
    CREATE VIEW other AS SELECT value + 9000 AS id FROM range(5000);
    CREATE VIEW squares AS SELECT value, value * value FROM range(100);
    CREATE VIEW a AS SELECT value AS id, negatives('pool', 4, exclude => value) AS n,
        lookup(value, 'squares') AS square FROM range(20);
    CREATE VIEW b AS SELECT negatives('other', 4, exclude => [value]) AS n, value AS id,
        value * value AS square FROM range(20, 30);
    CREATE VIEW bare AS SELECT value AS id, negatives('pool', 4) AS n, value * value AS square
        FROM range(20);
    CREATE VIEW crops AS SELECT id, decode_image(image, 8, crop => 'random') AS n,
        id * id AS square FROM '{SHAPES}';
"""


def epochs(query, **settings):
    """For two epochs, the `n` of each id."""
    loader = sql_loader.Loader(f"{VIEWS} {query}", epochs=2, **settings)
    found = []
    for _ in range(2):
        [batch] = plain(loader)
        assert batch["square"] == [id * id for id in batch["id"]]
        found.append(dict(zip(batch["id"], batch["n"], strict=True)))
    return found


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM a",
        "SELECT * FROM bare",
        "SELECT id, n, square FROM a WHERE id > 2 ORDER BY random()",
        "WITH c AS (SELECT n AS m, * EXCLUDE (n) FROM a)"
        " SELECT m AS n, id, square FROM c ORDER BY -id",
        "SELECT * FROM (SELECT * FROM a ORDER BY id DESC LIMIT 9) x",
        "SELECT a.* FROM a LEFT JOIN pool USING (id)",
        "SELECT *, row_number() OVER (ORDER BY id) AS place FROM a",
        "SELECT * FROM a UNION ALL BY NAME SELECT * FROM b",
        "SELECT id, n, square FROM a UNION ALL SELECT 50, negatives('other', 4), 2500 ORDER BY id",
        "SELECT * FROM mix(a => 2, b => 1) ORDER BY random()",
        "SELECT * FROM interleave(a => 2, b => 1)",
        "SELECT * FROM crops",
        "SELECT * FROM crops WHERE id < 4 UNION ALL SELECT * FROM crops WHERE id >= 4",
    ],
)
def test_draws_are_anew_in_each_epoch(query):
    settings = {"steps_per_epoch": 1, "batch": 30} if "interleave" in query else {}
    # It draws its own rows once.
    settings |= {"allow": "fixed_draw"} if "mix" in query else {}
    first, second = epochs(query, strict=True, **settings)
    assert first.keys() == second.keys()
    assert sum(first[id] != second[id] for id in first) >= 0.7 * len(first)
    if "crops" not in query:
        assert all((np.array(n) >= 9000).all() == (id >= 20) for id, n in first.items())


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM a WHERE n[1] > 2000",
        "SELECT *, n[1] AS first FROM a",
        "SELECT DISTINCT * FROM a",
        "SELECT a.* FROM range(9) r LEFT JOIN a ON a.id = r.value",
        "SELECT * FROM a WHERE EXISTS (SELECT 1 FROM pool WHERE pool.id = a.n[1])",
    ],
)
def test_a_column_that_the_query_looks_at_is_drawn_once_with_a_warning(query):
    with pytest.warns(sql_loader.LoaderWarning, match="fixed_draw"):
        first, second = epochs(query)
    assert first == second


def test_a_table_and_a_spelled_random_are_still_drawn_once():
    first, second = epochs("CREATE TABLE t AS SELECT * FROM a; SELECT * FROM t", strict=True)
    assert first == second
    view = "SELECT value AS id, lookup((random() * 99)::INT, 'squares') AS n FROM range(20)"
    first, second = epochs(f"SELECT *, id * id AS square FROM ({view}) v", allow="fixed_draw")
    assert first == second


def test_one_call_under_two_names_is_one_draw_and_two_rows_do_not_share_theirs():
    twice = "SELECT x, y FROM (SELECT n AS x, n AS y FROM a) v"
    [batch] = plain(sql_loader.Loader(f"{VIEWS} {twice}"))
    assert batch["x"] == batch["y"]
    pairs = "SELECT l.n AS x, r.n AS y FROM a l JOIN a r ON r.id = l.id + 1"
    [batch] = plain(sql_loader.Loader(f"{VIEWS} {pairs}"))
    assert all(x != y for x, y in zip(batch["x"], batch["y"], strict=True))


def test_what_is_bucketed_sampled_or_packed_is_still_computed_first():
    lists = "CREATE VIEW lists AS SELECT value, range(1 + value % 5) FROM range(40);"
    view = "SELECT lookup(value, 'lists') AS x, lookup(value % 2, 'squares') AS w FROM range(40)"
    sql = f"{VIEWS} {lists} SELECT * FROM ({view}) v"
    assert all(
        np.ptp(it["x__lengths"]) == 0 for it in sql_loader.Loader(sql, bucket_by="x", batch=8)
    )
    assert next(iter(sql_loader.Loader(sql, sample_by="w")))["w"].tolist() == [1] * 20
    assert next(iter(sql_loader.Loader(sql, pack=8)))["x__lengths"].sum() == 120
