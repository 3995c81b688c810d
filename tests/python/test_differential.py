"""A few hundred of the random queries that `scripts/compare random` runs by the thousand."""

import pytest
from differential.random_queries import run
from differential.results import difference


def test_random_queries_give_duckdb_s_answers():
    tally = run(first=0, queries=450)
    assert not tally.wrong, "\n".join(tally.wrong)
    assert tally.counts["refused"] <= 9, tally.refusals
    assert tally.counts["with rows"] > 300 and tally.counts["with spilling forced"] > 100


@pytest.mark.parametrize(
    "found",
    [
        [(1, 0.5)],
        [(1, 0.5), (1, 0.5), (2, None)],
        [(1, 0.500001), (2, None)],
        [(1, 0.5), (2, "NaN")],
        [(2, None), (1, 0.5)],
    ],
)
def test_the_comparison_sees_a_small_difference(found):
    expected = [(1, 0.5), (2, None)]
    assert difference(expected, expected, in_order=True) is None
    assert difference(found, expected, in_order=True)
