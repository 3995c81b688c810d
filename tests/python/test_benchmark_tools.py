"""The generators and the scorer that the benchmarks' figures rest on."""

import io
import json
import subprocess

import generate
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from common import ROOT
from dialogs import stand_in
from score import read_ids, score

ROWS, BATCH = 100_030, 100


def written(name, folder, scale):
    generate.write_table(name, folder / name, scale)
    return pq.read_table(folder / name)


@pytest.mark.parametrize("name", generate.ROWS)
def test_tables_are_seeded_and_numbered_across_files(name, tmp_path, monkeypatch):
    monkeypatch.setattr(generate, "ROWS_PER_FILE", 1500)
    monkeypatch.setattr(generate, "DOCUMENTS_PER_FILE", 1500)
    table = written(name, tmp_path / "a", 0.001)
    assert table.equals(written(name, tmp_path / "b", 0.001))
    assert table["id"].to_pylist() == list(range(generate.ROWS[name] // 1000))
    first, second, *_ = map(pq.read_table, sorted((tmp_path / "a" / name).iterdir()))
    assert len(first) == 1500
    assert first[1][:20] != second[1][:20]


def test_clicks(tmp_path):
    table = written("clicks", tmp_path, 0.002)
    assert table.schema.types == [pa.int64()] + [pa.int32()] * 14 + [pa.int64()] * 26
    assert pc.mean(table["label"]).as_py() == pytest.approx(0.25, abs=0.02)
    assert table["i6"].null_count / len(table) == pytest.approx(0.2, abs=0.02)
    assert set(table["c7"].to_pylist()) == set(range(1, 10))
    assert np.median(table["c5"]) == pytest.approx(1000, rel=0.2)


def test_sessions(tmp_path):
    table = written("sessions", tmp_path, 0.005)
    lengths = pc.list_value_length(table["items"]).to_numpy()
    assert np.array_equal(lengths, pc.list_value_length(table["dwell"]))
    assert (lengths.min(), lengths.max()) == (1, 200)
    assert lengths.mean() == pytest.approx(36.4, abs=1)


def test_every_event_has_a_user(tmp_path):
    events, users = (written(name, tmp_path, 0.0002) for name in ("events", "users"))
    assert set(events["user_id"].to_pylist()) == set(users["id"].to_pylist())
    assert users["embedding"].type == pa.list_(pa.float32(), 64)


def test_the_stand_in_dialogs_fit_their_spec(batches, pretrained, tmp_path):
    file = tmp_path / "dialogs.json"
    file.write_text(json.dumps(stand_in()))
    tokenizer = pretrained("google-bert/bert-base-uncased")
    params = [f"--param=data={file}", f"--param=tokenizer={tokenizer}"]
    [batch] = batches(ROOT / "queries/visual_dialog.sql", *params, "--batch=100")
    assert batch["options"].shape == (97, 10, 100, 20)
    assert np.count_nonzero(batch["options"], axis=-1).mean() == pytest.approx(4.7, abs=0.2)


def uniform(seed):
    return np.random.default_rng(seed).permutation(ROWS)


def scored(*orders):
    cuts = range(BATCH, ROWS, BATCH)
    return score((batch for order in orders for batch in np.split(order, cuts)), ROWS)


def test_a_uniform_shuffle_passes():
    found = scored(uniform(0), uniform(1))
    assert found.passes
    figures = [measure.figure for measure in found.measures]
    assert figures == pytest.approx([1, 1, 1, 1, 1, 1, 0], abs=0.25)


def blocks_shuffled(size):
    return np.argsort(uniform(0)[np.arange(ROWS) // size], kind="stable")


def shuffled_within(size):
    return np.lexsort((uniform(0), np.arange(ROWS) // size))


@pytest.mark.parametrize(
    ("orders", "failures"),
    [
        ([np.arange(ROWS)], ["spread", "variance", "adjacent"]),
        ([blocks_shuffled(2)], ["variance", "adjacent"]),
        ([shuffled_within(ROWS // 10)], ["spread", "variance", "adjacent"]),
        ([uniform(0), uniform(0)], ["excess"]),
    ],
    ids=["sorted", "blocks", "windows", "the same in each epoch"],
)
def test_a_poor_shuffle_fails(orders, failures):
    found = scored(*orders)
    assert found.is_complete and not found.passes
    assert [each.name.split()[2] for each in found.measures if not each.passes] == failures


@pytest.mark.parametrize(
    "orders",
    [
        [],
        [uniform(0)[1:]],
        [uniform(0).clip(1)],
        [uniform(0) - 1],
        [uniform(0) + 1],
        [uniform(0), uniform(1)[:500]],
    ],
    ids=["nothing", "lost", "repeated", "negative", "too large", "half an epoch"],
)
def test_each_row_must_come_once(orders):
    found = scored(*orders)
    assert not found.is_complete and not found.passes


def test_ids_are_read_from_the_program(program):
    def read(sql):
        command = [program, "-c", sql, "--batch", "2", "--out", "-"]
        output = subprocess.run(command, capture_output=True, check=True).stdout
        return [ids.tolist() for ids in read_ids(io.BytesIO(output))]

    assert read("SELECT value AS id FROM range(5)") == [[0, 1], [2, 3], [4]]
    with pytest.raises(ValueError, match="only the int64 tensor"):
        read("SELECT value AS id, 1 AS other FROM range(5)")
