"""Vocabularies that grow from day to day, and a save that is killed."""

import json
import shutil
import signal
import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sql_loader
from reference import joined
from test_fitted import SAMPLE, TINY

SPEC = """SELECT item, categorify(item, min_count => 2) AS id, label_encode(item % 50) AS label,
    standardize(item) AS z FROM day ORDER BY random()"""


def train(items, folder, **settings):
    settings |= {"fitted": folder, "grow_fitted": True} if folder.exists() else {}
    tables = {"day": pa.table({"item": items})}
    with sql_loader.Loader(SPEC, tables=tables, save_fitted=folder, **settings) as loader:
        return joined(list(loader)), loader.vocabulary_sizes()


def test_no_id_changes_in_thirty_days(tmp_path):
    rng, ids, labels, folder = np.random.default_rng(0), {}, {}, tmp_path / "fitted"
    for day in range(30):
        # The commonest items change each day, and the first days' fall out of use.
        items = rng.permutation(40)[(40 ** rng.random(200)).astype(int)] + day * 9
        settings = [{}, {"cache": tmp_path / "cache"}, {"tuning": TINY.split("=", 1)[1]}][day % 3]
        found, sizes = train(items, folder, **settings)
        counts = Counter(items.tolist())
        for item in sorted(counts, key=lambda item: (-counts[item], item)):
            if counts[item] >= 2:
                ids.setdefault(item, len(ids) + 3)
        for label in sorted(set(items % 50)):
            labels.setdefault(label, len(labels))
        assert found["id"].tolist() == [ids.get(item, 2) for item in found["item"]]
        assert found["label"].tolist() == [labels[item % 50] for item in found["item"]]
        assert sizes == {"id": len(ids) + 3, "label": len(labels)}
        if day == 0:
            mean, deviation = items.mean(), items.std()
        np.testing.assert_allclose(found["z"], (found["item"] - mean) / deviation)
    assert len(ids) > 200
    assert len(list(folder.iterdir())) <= 5


def test_a_day_that_runs_again_changes_no_id(tmp_path):
    train([1, 1, 2, 2], tmp_path / "f")
    runs = [train([2, 3, 3, 4], tmp_path / "f", cache=tmp_path / "c") for _ in range(3)]
    assert all(dict(zip(it["item"], it["id"], strict=True)) == {2: 4, 3: 5, 4: 2} for it, _ in runs)


def grown(items, folder, **settings):
    settings |= {"fitted": folder, "grow_fitted": True} if folder.exists() else {}
    sql = f"SELECT {items} FROM range(200)"
    return joined(list(sql_loader.Loader(sql, save_fitted=folder, **settings)))


def test_a_growing_run_s_target_encoding_never_sees_a_row_s_own_label(tmp_path):
    item = "target_encode(value, value % 2, fold => value // 2, smoothing => 0) AS rate"
    for _ in range(2):
        assert set(grown(item, tmp_path / "f")["rate"]) == {0.5}


def test_a_spec_may_gain_and_lose_features_as_it_grows(tmp_path):
    folder = tmp_path / "f"
    a, b = "categorify(value % 2 + {}, min_count => {}) AS a", "standardize(value) AS b"
    grown(a.format(0, 1), folder)
    assert set(grown(f"{a.format(1, 2)}, {b}", folder)["a"]) == {4, 5}
    grown(b, folder)
    assert set(grown(a.format(2, 1), folder)["a"]) == {5, 6}
    with pytest.raises(sql_loader.Error, match="name => 'a'"):
        grown("categorify(value) AS renamed", folder)


def test_a_growing_run_resumes_after_it_has_saved(batches, tmp_path):
    sql = "SELECT categorify(value * $step) AS id FROM range(100) ORDER BY random()"
    batches("-c", sql, "--param=step=2", "--save-fitted=f")
    shutil.copytree(tmp_path / "f", tmp_path / "g")
    grow = ["-c", sql, "--param=step=3", "--batch=10", "--grow-fitted"]
    whole = joined(batches(*grow, "--fitted=g"))
    grow += ["--fitted=f", "--save-fitted=f"]
    parts = batches(*grow, "--steps=4", "--save-state=s") + batches(*grow, "--resume=s")
    assert joined(parts)["id"].tolist() == whole["id"].tolist()


def test_a_version_1_folder_grows(batches, tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "f")
    sql = "SELECT categorify(city) AS city FROM (VALUES ('Rome'), ('Lima')) t(city)"
    for flags in [["--grow-fitted", "--save-fitted=f"], []]:
        [found] = batches("-c", sql, "--fitted=f", *flags)
        assert found["city"].tolist() == [6, 5]


def test_a_kill_while_saving_leaves_a_whole_state(batches, reader, tmp_path):
    items = ", ".join(f"categorify(value + {n}) AS c{n}" for n in range(6))
    sql, folder = f"SELECT {items} FROM range($rows)", tmp_path / "f"
    reader.run("-c", sql, "--param=rows=10", "--save-fitted=f")
    seen = set()
    for files in [1, 3, 5]:
        before = set(folder.iterdir())
        child = reader.start(
            "-c",
            sql,
            f"--param=rows={20_000 + files}",
            "--fitted=f",
            "--grow-fitted",
            "--save-fitted=f",
        )
        while len(set(folder.iterdir()) - before) < files and child.poll() is None:
            time.sleep(0.0005)
        child.send_signal(signal.SIGKILL)
        reader.finish(child)
        states = json.loads((folder / "fitted.json").read_text())["states"].values()
        [size] = {state["size"] for state in states}
        assert all(pq.read_metadata(folder / it["file"]).num_rows == size - 3 for it in states)
        [found] = batches("-c", sql, "--param=rows=11", "--fitted=f")
        assert all(
            ids.tolist() == [*range(3, 13), 2 if size == 13 else 13] for ids in found.values()
        )
        seen.add(size)
    assert 13 in seen


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "pass --fitted"),
        (["--fitted", SAMPLE, "--shuffle=streaming"], "must first see every row"),
    ],
)
def test_what_cannot_grow_is_refused(reader, flags, words):
    sql = "SELECT categorify('a') AS city ORDER BY random()"
    assert words in reader.error(sql, "--grow-fitted", *flags)
