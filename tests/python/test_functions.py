"""The reference and its examples, the hashes, and what is drawn at random."""

import json
import re

import numpy as np
import pytest
import reference
from reference import QUERIES, joined

PAGE = (QUERIES.parent / "docs/functions.md").read_text()
EXAMPLES = re.findall(r"^## (\w+)$.*?```sql\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL)


def test_the_reference_is_what_the_code_gives(reader):
    assert reader.run("functions").decode() == PAGE, "run: loader functions > docs/functions.md"
    assert len(EXAMPLES) == len(re.findall(r"^## \w+$", PAGE, re.MULTILINE)) > 0


@pytest.mark.parametrize("example", [pytest.param(sql, id=name) for name, sql in EXAMPLES])
def test_the_example_gives_what_it_says(batches, tmp_path, example):
    (tmp_path / "data").symlink_to(QUERIES / "data")
    expected = dict(re.findall(r"^-- (\w+): (.*)$", example, re.MULTILINE))
    [found] = batches("-c", example)
    assert expected
    for name, values in expected.items():
        assert found[name].tolist() == json.loads(values), name


def test_hashes_are_the_documented_ones(batches):
    sql = """SELECT hash_bucket(n::TINYINT, 1000003) AS narrow, hash_bucket(n, 1000003) AS wide,
        hash_bucket([s], 97, salt => 5) AS text, hash_bucket(x::FLOAT, 97) AS float,
        hash_fraction(n, nullif(s, ''), x, salt => 9) AS fraction
        FROM (VALUES (-3, 'é', 0.5), (0, '', -2.0), (127, 'longer than sixteen bytes', 8.0))
        t(n, s, x)"""
    rows = [(-3, "é", 0.5), (0, "", -2.0), (127, "longer than sixteen bytes", 8.0)]
    [found] = batches("-c", sql, "--seed", 4)
    for at, (n, s, x) in enumerate(rows):
        assert found["narrow"][at] == found["wide"][at] == reference.hashed(n) % 1000003
        assert found["text"][at] == [reference.hashed(s, salt=5) % 97]
        assert found["float"][at] == reference.hashed(x) % 97
        assert found["fraction"][at] == reference.hash_fraction(n, s or None, x, salt=9)


NEGATIVES = """CREATE VIEW items AS SELECT value, value * value FROM range(5);
SELECT negatives('items', 10, exclude => 2, power => 0.5) AS drawn FROM range(2000)"""


def test_negatives_follow_their_weights(batches):
    drawn = joined(batches("-c", NEGATIVES))["drawn"]
    shares = np.bincount(drawn.ravel()) / drawn.size
    assert shares[0] == shares[2] == 0
    np.testing.assert_allclose(shares, np.array([0, 1, 0, 3, 4]) / 8, atol=0.015)


def test_negatives_follow_the_seed_and_the_epoch_alone(batches):
    def drawn(*flags):
        return joined(batches("-c", NEGATIVES, *flags))["drawn"]

    first, second = np.split(drawn("--epochs", 2), 2)
    assert (first == drawn("--batch", 77, "--threads", 1)).all()
    assert (second == drawn("--epoch", 1)).all()
    assert (first != second).mean() > 0.5 and (first != drawn("--seed", 1)).mean() > 0.5


@pytest.mark.parametrize(("size", "slack"), [("10 PERCENT", 120), ("1000 ROWS", 0)])
def test_a_sample_is_drawn_once_from_the_seed(batches, size, slack):
    def sample(*flags):
        sql = f"SELECT value FROM range(10000) TABLESAMPLE ({size}) ORDER BY random()"
        return sorted(joined(batches("-c", sql, *flags))["value"])

    first = sample()
    assert abs(len(set(first)) - 1000) <= slack and abs(np.mean(first) - 5000) < 400
    assert first == sample("--epoch", 3, "--threads", 1) != sample("--seed", 1)


def test_describe_says_what_runs_once_and_what_in_each_epoch(reader):
    text = reader.run("describe", QUERIES / "next_item.sql").decode()
    sections = {part.split("\n")[0]: part for part in text.split("\n\n")}
    [once] = [part for title, part in sections.items() if "once" in title.lower()]
    [late] = [part for title, part in sections.items() if "each" in title.lower()]
    assert "array_agg" in once and "lookup[" not in once and "negatives[" not in once
    assert "embeddings = lookup[" in late and "negatives = negatives[" in late
