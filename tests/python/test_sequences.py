"""bucket_by, max_tokens and pack: their fill, their order, and ranks, threads and resuming."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reference import joined

# Sizes at which these rows make many windows.
SMALL = "--tuning=run_bytes=65536,block_bytes=1024,partition_bytes=65536,resident_bytes=0"
SHUFFLED = "SELECT items FROM 'sessions.parquet' ORDER BY random()"
WAYS = {
    "bucket_by": ["--bucket-by=items", "--batch=32"],
    "max_tokens": ["--bucket-by=items", "--max-tokens=1024"],
    "pack": ["--pack=256", "--batch=4"],
}


@pytest.fixture
def sessions(tmp_path):
    """Writes lists with the lengths of the benchmarks' sessions. Each repeats its row's number."""

    def write(rows):
        lengths = np.clip(np.random.default_rng(0).lognormal(3.3, 0.8, rows), 1, 200).astype(int)
        offsets, values = np.r_[0, lengths.cumsum()], np.repeat(np.arange(rows), lengths)
        table = pa.table({"items": pa.ListArray.from_arrays(offsets, values)})
        pq.write_table(table, tmp_path / "sessions.parquet", row_group_size=rows // 4)
        return lengths

    return write


def rows_in(batch):
    """Each row's number and length."""
    numbers, lengths = np.unique(batch["items"][batch["items__mask"]], return_counts=True)
    return list(zip(numbers.tolist(), lengths.tolist(), strict=True))


def contents(batches):
    return [{name: tensor.tolist() for name, tensor in batch.items()} for batch in batches]


@pytest.mark.parametrize(
    ("flags", "least"),
    [
        (["--batch=1024"], 0.15),
        (["--bucket-by=items", "--batch=1024"], 0.9),
        (["--bucket-by=items", "--max-tokens=8192"], 0.9),
        (["--pack=1024", "--batch=32"], 0.98),
    ],
)
def test_real_tokens_fill_the_tensors(batches, sessions, tmp_path, flags, least):
    lengths = sessions(120_000)
    masks = batches("-c", SHUFFLED, "--tensors=items__mask", "--stats=stats", *flags)
    masks = [batch["items__mask"] for batch in masks]
    fill = lengths.sum() / sum(mask.size for mask in masks)
    print(f"\n{flags}: {fill:.1%}")
    assert sum(mask.sum() for mask in masks) == lengths.sum() and fill >= least
    assert json.loads((tmp_path / "stats").read_text())["padding_share"] == pytest.approx(1 - fill)


@pytest.mark.parametrize("way", ["bucket_by", "max_tokens"])
def test_batches_come_in_a_random_order_that_the_epoch_changes(batches, sessions, way):
    sessions(20_000)
    widths = [
        np.array([b["items"].shape[1] for b in batches("-c", SHUFFLED, *WAYS[way], "--epoch", n)])
        for n in (0, 1)
    ]
    first, second = (each[:600] for each in widths)
    for other in [np.arange(600), np.roll(first, 1), second]:
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.15


def test_max_tokens_counts_what_pad_adds(batches, sessions):
    sessions(2000)
    sql = "SELECT pad(items, multiple => 64) AS items FROM 'sessions.parquet'"
    sizes = [batch["items"].size for batch in batches("-c", sql, *WAYS["max_tokens"])]
    assert max(sizes) == 1024 and np.median(sizes) == 1024


@pytest.mark.parametrize("way", WAYS)
def test_ranks_share_the_rows_in_equal_steps(batches, sessions, way):
    lengths = sessions(3001)
    flags = ["-c", SHUFFLED, SMALL, *WAYS[way], "--world=3"]
    ranks = [batches(*flags, "--rank", rank) for rank in range(3)]
    assert len({len(rank) for rank in ranks}) == 1
    found = [row for rank in ranks for batch in rank for row in rows_in(batch)]
    assert sorted(found) == list(enumerate(lengths.tolist()))


@pytest.mark.parametrize("way", WAYS)
def test_threads_memory_the_cache_and_resuming_change_no_batch(batches, sessions, way):
    sessions(1500)
    flags = ["-c", SHUFFLED, SMALL, *WAYS[way], "--world=2", "--rank=1", "--epochs=2"]
    whole = contents(batches(*flags, "--threads=4"))
    assert contents(batches(*flags, "--threads=1", "--memory=128MiB")) == whole
    for steps in [1, len(whole) // 2, len(whole) - 3]:
        before = batches(*flags, "--cache=cache", "--steps", steps, "--save-state=state")
        assert contents(before + batches(*flags, "--resume=state")) == whole


@pytest.mark.parametrize("way", WAYS)
def test_resuming_on_another_world_loses_and_repeats_nothing(batches, sessions, way):
    lengths, flags = sessions(1500), ["-c", SHUFFLED, SMALL, *WAYS[way]]
    stopped = ["--world=2", "--steps=5", "--save-state=state"]
    before = [batches(*flags, *stopped, "--rank", rank) for rank in range(2)]
    after = [batches(*flags, "--world=3", "--resume=state", "--rank", rank) for rank in range(3)]
    assert len({len(rank) for rank in after}) == 1
    found = [row for rank in before + after for batch in rank for row in rows_in(batch)]
    assert sorted(found) == list(enumerate(lengths.tolist()))


@pytest.mark.parametrize("ending", ["", "ORDER BY random()"])
def test_pack_counts_the_rows_that_it_cuts(batches, reader, sessions, ending):
    lengths, sql = sessions(1000), f"SELECT items FROM 'sessions.parquet' {ending}"
    found = rows_in(joined(batches("-c", sql, "--pack=64")))
    assert found == list(enumerate(np.minimum(lengths, 64).tolist()))
    reader.run("-c", sql, "--pack=64")
    assert f"{(lengths > 64).sum()} rows truncated" in reader.messages
    assert "padding fills" in reader.messages


def test_show_draws_the_lengths_before_any_cut(reader, sessions):
    lengths = sessions(1000)
    page = reader.run("show", "-c", "SELECT pad(items, 10) FROM 'sessions.parquet'").decode()
    half, most, nearly_all = np.quantile(lengths, [0.5, 0.9, 0.99], method="inverted_cdf")
    assert f"50% fit in {half}, 90% in {most}, 99% in {nearly_all}, all in {lengths.max()}" in page
    bars = [line.split() for line in page.splitlines() if "█" in line]
    assert len(bars) > 4
    for start, _, end, _, share in bars:
        assert share == f"{((lengths >= int(start)) & (lengths <= int(end))).mean():.1%}"
