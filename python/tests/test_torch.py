import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pytest
import sql_loader.torch
import torch
from sql_loader import DataError, Loader, SettingError, StateError
from sql_loader.torch import Dataset
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

SHUFFLED = "SELECT value AS id FROM range(100) ORDER BY random()"
MIXED = """SELECT value AS y, ragged(range(value)) AS xs, 'row ' || value AS text,
                  CAST(value AS FLOAT) AS f
           FROM range(3)"""
SPARSE = """SELECT ragged(range(value)) AS a, CAST(value + 7 AS INT) AS one, value % 2 AS y,
                   ragged(range(10, 12 - value)) AS b, ragged(range(value)) AS other
            FROM range(3)"""
EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def ids(batches):
    return [id for batch in batches for id in batch["id"].tolist()]


@pytest.fixture(scope="module")
def epochs():
    loader = Loader(SHUFFLED, batch=16, rank=0, world=1)
    return [ids(loader) for _ in range(6)]


def test_tensors_share_the_batch_s_memory():
    loader = Loader(MIXED, framework="torch", float="bf16")
    batch = next(iter(loader))
    assert batch["f"].dtype == torch.bfloat16 and batch["f"].tolist() == [0, 1, 2]
    assert 0 < batch["xs__values"].data_ptr() - batch["y"].data_ptr() <= 128
    assert batch["y"].add_(1).tolist() == [1, 2, 3] and batch["text"][2] == "row 2"
    assert loader.memory()["held"]["current_bytes"] > 0
    del batch
    assert loader.memory()["held"]["current_bytes"] == 0


@pytest.mark.parametrize(
    "workers",
    [
        {},
        {"num_workers": 3, "multiprocessing_context": "fork"},
        {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
)
def test_workers_change_nothing(epochs, workers):
    dataset = Dataset(SHUFFLED, batch=16)
    at_work = iter(Loader("SELECT * FROM range(100000) ORDER BY random()", batch=1))
    next(at_work)
    next(iter(dataset))
    batches = DataLoader(dataset, batch_size=None, **workers)
    assert len(batches) == 7
    assert [ids(batches), ids(batches)] == epochs[:2]
    assert ids(islice(batches, 1)) == epochs[2][:16] and dataset.epoch == 2
    # The worker reads ahead to the end of this pass, which must not undo set_epoch.
    assert ids(islice(batches, 6)) == epochs[2][:96]
    dataset.set_epoch(5)
    assert ids(batches) == epochs[5]
    assert sum(1 for _ in islice(at_work, 1000)) == 1000


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [0, 3, 7, None])
def test_a_stateful_data_loader_resumes(epochs, workers, steps):
    def make():
        dataset = Dataset(SHUFFLED, batch=16)
        return StatefulDataLoader(dataset, batch_size=None, num_workers=workers)

    stopped, resumed = make(), make()
    assert ids(stopped) == epochs[0]
    seen = ids(islice(iter(stopped), steps))
    resumed.load_state_dict(pickle.loads(pickle.dumps(stopped.state_dict())))
    if steps is not None:
        seen += ids(resumed)
    assert [seen, ids(resumed), ids(resumed)] == epochs[1:4]


def test_a_loaded_state_reaches_new_workers_and_is_refused_by_old_ones(epochs):
    stopped, dataset = Dataset(SHUFFLED, batch=16), Dataset(SHUFFLED, batch=16)
    seen = ids(islice(stopped, 2))
    dataset.load_state_dict(stopped.state_dict())
    batches = DataLoader(dataset, batch_size=None, num_workers=1, persistent_workers=True)
    assert [seen + ids(batches), ids(batches)] == epochs[:2]
    dataset.load_state_dict(stopped.state_dict())
    with pytest.raises(StateError, match="persistent worker"):
        ids(batches)
    # The traceback leaves it to the cycle collector, where torch waits five seconds for the worker.
    batches._iterator._shutdown_workers()


def test_a_pickle_goes_its_own_way():
    dataset = Dataset(
        "SELECT id FROM t ORDER BY random()", tables={"t": pa.table({"id": range(50)})}
    )
    ids(dataset)
    copy = pickle.loads(pickle.dumps(dataset))
    second = ids(copy)
    assert (copy.epoch, dataset.epoch) == (2, 1) and ids(dataset) == second


@pytest.mark.parametrize("workers", [0, 1])
def test_pairs_nested_tensors_and_tensordicts(workers):
    def only(**options):
        (batch,) = DataLoader(Dataset(MIXED, **options), batch_size=None, num_workers=workers)
        return batch

    features, label = only(label="y", nested=True)
    assert set(features) == {"xs", "text", "f"} and label.tolist() == [0, 1, 2]
    assert [row.tolist() for row in features["xs"].unbind()] == [[], [0], [0, 1]]
    features, labels = only(features="f", label=["y"])
    assert (features.tolist(), list(labels)) == ([0, 1, 2], ["y"])
    batch = only(tensordict=True)
    assert batch.batch_size == (3,) and batch["xs"].layout == torch.jagged
    assert (batch[2]["text"], batch[2]["xs"].tolist()) == ("row 2", [0, 1])


def test_devices():
    batch = next(iter(Dataset(MIXED, device="meta", nested=True)))
    assert batch["y"].is_meta and batch["xs"].is_meta and batch["text"][0] == "row 0"
    for device in ("cuda:99", "abacus"):
        with pytest.raises(SettingError, match="is not available"):
            Dataset(MIXED, device=device)
    with pytest.raises(SettingError, match="num_workers=0"):
        list(DataLoader(Dataset(MIXED, device="meta"), batch_size=None, num_workers=1))


@pytest.mark.parametrize("make", [Dataset, sql_loader.torch.DataLoader])
def test_cuda_is_the_device_that_is_current_when_a_pass_starts(make, monkeypatch):
    current, used = [0], []
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr("torch.cuda.current_device", lambda: current[0])
    monkeypatch.setattr(
        "sql_loader._tensors.Former._to_cuda", lambda self, _: used.append(str(self._device)) or {}
    )
    anywhere, fixed = (make(SHUFFLED, batch=50, device=name) for name in ("cuda", "cuda:1"))
    for current[0] in (2, 3):
        for _ in anywhere:
            current[0] = 0
    next(iter(fixed))
    assert used == ["cuda:2", "cuda:2", "cuda:3", "cuda:3", "cuda:1"]


@pytest.mark.parametrize("make", [Dataset, sql_loader.torch.DataLoader])
def test_threads_and_stray_looks_leave_a_pass_alone(make, epochs):
    loader, resumed = make(SHUFFLED, batch=16), make(SHUFFLED, batch=16)
    loop = iter(loader)
    seen = ids(islice(loop, 3))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert seen + ids(resumed) == seen + ids(loop) == epochs[0]
    with ThreadPoolExecutor(8) as threads:
        parts = list(threads.map(ids, [iter(loader)] * 8))
    assert sorted(id for part in parts for id in part) == list(range(100)) and loader.epoch == 2


@pytest.mark.parametrize("steps", [0, 3, 6, 7])
def test_our_data_loader_resumes_and_keeps_its_length(epochs, steps):
    stopped, resumed = (sql_loader.torch.DataLoader(SHUFFLED, batch=16, epochs=3) for _ in "ab")
    assert isinstance(stopped, DataLoader)
    seen = ids(stopped) + ids(islice(stopped, steps))
    resumed.load_state_dict(stopped.state_dict())
    resumed = pickle.loads(pickle.dumps(resumed))
    assert len(resumed) == 7
    if steps != 6:
        next(iter(resumed))
    for epoch in resumed.epochs():
        resumed.set_epoch(epoch)
        seen += ids(resumed)
    assert seen == epochs[0] + epochs[1] + epochs[2]


def test_our_data_loader_can_be_sent_to_a_spawned_rank():
    loader = sql_loader.torch.DataLoader(SHUFFLED)
    rank = torch.multiprocessing.get_context("spawn").Process(target=list, args=[loader])
    rank.start()
    rank.join()
    assert rank.exitcode == 0


def test_our_data_loader_takes_a_dataset_s_options_and_explains_torch_s():
    loader = sql_loader.torch.DataLoader(
        MIXED, label="y", nested=True, num_workers=0, collate_fn=lambda pair: pair[::-1]
    )
    ((label, features),) = loader
    assert label.tolist() == [0, 1, 2] and features["xs"].layout == torch.jagged
    for option, cure in [("batch_size", "pass batch"), ("num_workers", "threads")]:
        with pytest.raises(SettingError, match=cure):
            sql_loader.torch.DataLoader(MIXED, **{option: 2})
    for state in ({}, 5, {"stream": [1], "taken": [{"world": "x"}]}):
        with pytest.raises(StateError):
            loader.load_state_dict(state)


def test_wrong_options_say_why():
    with pytest.raises(SettingError, match="no tensor 'z'"):
        list(Dataset(MIXED, label="z"))
    with pytest.raises(SettingError, match="several levels"):
        list(Dataset("SELECT ragged([[1]]) AS x", tensordict=True))


@pytest.mark.parametrize("workers", [0, 1, None])
def test_keyed_columns_come_key_by_key(workers):
    options = {"keyed": {"sparse": ["b", "one", "a"]}, "label": "y", "nested": True, "batch": 2}
    make = sql_loader.torch.DataLoader if workers is None else Dataset
    loader = pickle.loads(pickle.dumps(make(SPARSE, **options)))
    if workers is not None:
        loader = DataLoader(loader, batch_size=None, num_workers=workers)
    (first, label), (last, _) = loader
    assert set(first) == {"sparse", "other"} and first["other"].is_nested
    assert label.tolist() == [0, 1] and list(first["sparse"]) == ["keys", "values", "lengths"]
    keys, values, lengths = first["sparse"].values()
    assert keys == ["b", "one", "a"] and values.dtype == lengths.dtype == torch.int64
    assert (values.tolist(), lengths.tolist()) == ([10, 11, 10, 7, 8, 0], [2, 1, 1, 1, 0, 1])
    _, values, lengths = last["sparse"].values()
    assert (values.tolist(), lengths.tolist()) == ([9, 0, 1], [0, 1, 2])


def test_keyed_groups_move_and_leave_the_columns_that_are_asked_for():
    keyed = {"a": ["a", "one"], "narrow": ["one", "b"]}
    ((group, labels),) = Dataset(
        SPARSE, keyed=keyed, features="narrow", label=["one", "b"], nested=True, device="meta"
    )
    assert group["values"].is_meta and group["lengths"].is_meta and group["keys"] == ["one", "b"]
    assert labels["one"].is_meta and labels["b"].is_nested
    (group,) = Dataset(SPARSE, keyed={"a": ["a"]}, features="a")
    assert group["values"].tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("types", "dtype"),
    [
        (("Int32", "Int32"), torch.int32),
        (("Int8", "Int8"), torch.int64),
        (("UInt64", "Int32"), torch.int64),
        (("Float32", "Float64"), torch.float64),
    ],
)
def test_keyed_values_have_a_type_that_embeddings_take(types, dtype):
    spec = "SELECT ragged([arrow_cast(1, '{}')]) AS a, arrow_cast(2, '{}') AS b".format(*types)
    (batch,) = Dataset(spec, keyed={"s": ["a", "b"]})
    assert batch["s"]["values"].dtype == dtype and batch["s"]["values"].tolist() == [1, 2]


def test_a_pickle_from_before_keyed_loads():
    dataset = Dataset(SHUFFLED)
    del dataset._form.keyed
    assert len(ids(pickle.loads(pickle.dumps(dataset)))) == 100


@pytest.mark.parametrize(
    ("column", "kind", "words"),
    [
        ("[1] AS z", SettingError, "no column 'x'\nhelp: choose from: a$"),
        ("[1] AS x", SettingError, "'x' is padded\nhelp: select ragged"),
        ("ragged([[1]]) AS x", SettingError, "'x' is a list of lists"),
        ("[[1]] AS x", SettingError, "'x' is a list of lists"),
        ("arrow_cast([1], 'FixedSizeList(1, Int64)') AS x", SettingError, "of fixed size"),
        ("ragged(['word']) AS x", SettingError, "'x' is text"),
        ("ragged([0.5]) AS x", SettingError, "'a' holds integers and 'x' floats"),
        ("1 AS x, 2 AS s", SettingError, "another name"),
        (f"arrow_cast('{2**63}', 'UInt64') AS x", DataError, f"'x' holds {2**63}"),
    ],
)
def test_a_column_that_cannot_be_a_key_says_why(column, kind, words):
    with pytest.raises(kind, match=rf"(?s)keyed\['s'\].*{words}"):
        list(Dataset(f"SELECT ragged([1]) AS a, {column}", keyed={"s": ["a", "x"]}))


def test_a_wrong_keyed_is_refused_at_once():
    for keyed in (["a"], {1: ["a"]}, {"s": "a"}, {"s": []}, {"s": {"a"}}, {"s": ["a", "a"]}):
        with pytest.raises(SettingError, match=r"keyed.*\nhelp"):
            Dataset(SPARSE, keyed=keyed)
    with pytest.raises(SettingError, match="leave out tensordict"):
        Dataset(SPARSE, keyed={"s": ["a"]}, tensordict=True)


def test_ddp_runs_to_its_end_over_uneven_files(python):
    output = python(EXAMPLES / "ddp.py")
    lines = [line.split() for line in output.splitlines()]
    # Of 3,000 + 11 + 0 + 700 ids, the filter leaves those that 7 does not divide.
    kept = [id for id in range(3711) if id % 7]
    assert [line[2:7] for line in lines] == [
        [str(len(kept)), "rows", "(ids", "sum", f"{sum(kept)}),"]
    ] * 3
    assert float(lines[-1][-1]) < 0.3 < float(lines[0][-1])
