from itertools import islice

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from ranks import (
    ON_CPU,
    ORDERED,
    ROWS,
    SETTINGS,
    SHUFFLED,
    STREAM,
    WORLD,
    all_ids,
    assert_same_weights,
    epochs,
    joined,
)
from sql_loader import SettingError, StateError
from sql_loader.torch import DataLoader, Dataset


class Run:
    """Three epochs, with dropout, an optimizer that has state, and updates every fourth batch."""

    def __init__(self, settings=SETTINGS):
        torch.manual_seed(0)
        self.accelerator = Accelerator(cpu=ON_CPU, gradient_accumulation_steps=4)
        model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(2, 1))
        self.model, self.optimizer, self.loader = self.accelerator.prepare(
            model, torch.optim.Adam(model.parameters()), DataLoader(SHUFFLED, epochs=3, **settings)
        )
        self.seen, self.updates = [], []

    def train(self, first=None, saves=False):
        for epoch in self.loader.epochs():
            for batch in first or self.loader:
                with self.accelerator.accumulate(self.model):
                    loss = (self.model(batch["x"])[:, 0] - batch["labels"]).square().mean()
                    self.accelerator.backward(loss)
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                self.seen.append(batch["id"].tolist())
                if self.accelerator.sync_gradients:
                    self.updates.append(len(self.seen))
                    if saves:
                        self.save(f"step-{len(self.seen)}")
            first = None
            if saves:
                self.save(f"epoch-{epoch}")
        return self

    def save(self, name):
        self.accelerator.save_state(name)
        self.accelerator.wait_for_everyone()


def test_every_row_comes_once_and_an_epoch_ends_with_an_update():
    run = Run().train()
    steps = len(run.loader)
    assert run.seen == joined(epochs(3)) and run.seen[:steps] != run.seen[steps : 2 * steps]
    assert all_ids(run.seen[steps : 2 * steps]) == list(range(ROWS))
    in_epoch = [*range(4, steps, 4), steps]
    assert steps % 4 and run.updates == [e * steps + step for e in range(3) for step in in_epoch]


@pytest.mark.parametrize("settings", [SETTINGS, STREAM], ids=["global", "streaming"])
def test_a_run_resumes_from_every_saved_state(settings):
    whole = Run(settings).train(saves=True)
    steps = len(whole.loader)
    saved = {f"step-{step}": step for step in whole.updates} | {"epoch-1": 2 * steps}
    for name, step in saved.items():
        # Accelerate's own examples skip the batches that were done, which a state has done too.
        for skips in (False, True):
            run = Run(settings)
            run.accelerator.load_state(name)
            assert len(run.loader) == steps
            run.train(
                run.accelerator.skip_first_batches(run.loader, step % steps) if skips else None
            )
            assert run.seen == whole.seen[step:]
            assert_same_weights(run.model, whole.model)


def test_batches_can_be_skipped_with_no_state():
    accelerator = Accelerator(cpu=ON_CPU)
    loader = accelerator.prepare(DataLoader(SHUFFLED, **SETTINGS))
    loader.set_epoch(2)
    rest = [batch["id"].tolist() for batch in accelerator.skip_first_batches(loader, 3)]
    assert rest == epochs(3)[2][3:]


@pytest.mark.parametrize(
    "settings", [{"batch": 4}, {"batch": 4, "last": "pad"}, {"batch": 1, "last": "pad"}]
)
def test_evaluation_gathers_each_row_once(settings):
    accelerator = Accelerator(cpu=ON_CPU)
    loader = accelerator.prepare(DataLoader(ORDERED, tensors="id, x", **settings))
    ids, xs, names = [], [], []
    for batch in loader:
        gathered = accelerator.gather_for_metrics((batch["id"], {"x": batch["x"]}))
        ids, xs = ids + gathered[0].tolist(), [*xs, gathered[1]["x"]]
        names += accelerator.gather_for_metrics([f"row {id}" for id in batch["id"].tolist()])
        assert accelerator.gather_for_metrics(torch.tensor(1)).sum() == WORLD
    assert ids == list(range(ROWS)) and names == [f"row {id}" for id in ids]
    assert torch.cat(xs)[:, 1].tolist() == [id % 3 for id in ids]


def test_a_loop_that_is_broken_off_leaves_the_outer_one_active():
    accelerator = Accelerator(cpu=ON_CPU)
    outer, inner = accelerator.prepare(*(DataLoader(SHUFFLED, **SETTINGS) for _ in range(2)))
    ends = []
    for _ in outer:
        list(islice(inner, 2))
        ends.append(accelerator.gradient_state.end_of_dataloader)
    assert ends == [False] * (len(outer) - 1) + [True]
    assert not accelerator.gradient_state.in_dataloader


def test_batches_go_to_the_accelerator_s_device(monkeypatch):
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))

    def device(accelerator, loader=None, **options):
        loader = accelerator.prepare(loader or DataLoader(ORDERED), **options)
        return next(iter(loader))["x"].device.type

    assert device(Accelerator(cpu=ON_CPU)) == "meta"
    assert device(Accelerator(cpu=ON_CPU), device_placement=[False]) == "cpu"
    assert device(Accelerator(cpu=ON_CPU, device_placement=False)) == "cpu"
    assert device(Accelerator(cpu=ON_CPU), DataLoader(ORDERED, device="cpu")) == "cpu"


def test_an_epoch_of_unknown_length_is_refused():
    with pytest.raises(SettingError, match="steps_per_epoch"):
        Accelerator(cpu=ON_CPU).prepare(DataLoader(SHUFFLED, shuffle="streaming", world=1))


def prepared(dataset, batch_size=None, **config):
    accelerator = Accelerator(cpu=ON_CPU, dataloader_config=DataLoaderConfiguration(**config))
    return accelerator.prepare(torch.utils.data.DataLoader(dataset, batch_size=batch_size))


@pytest.mark.parametrize("options", [{}, {"batch_size": 1, "dispatch_batches": False}])
def test_a_dataset_is_not_shared_out_twice(options):
    spec = "SELECT value AS id FROM range(400) ORDER BY random()"

    def ids(**settings):
        batches = prepared(Dataset(spec, batch=10, **settings), **options)
        return all_ids([batch["id"].flatten().tolist() for batch in batches])

    assert ids(world=1) == list(range(400))
    if WORLD == 1:
        assert ids() == list(range(400))
    else:
        with pytest.raises(SettingError, match=r"sql_loader\.torch\.DataLoader"):
            ids()


def test_a_dataset_s_state_is_not_lost_to_accelerate_s_wrapper():
    dataset = Dataset(SHUFFLED, world=1, **SETTINGS)
    batches = iter(prepared(dataset, batch_size=1, dispatch_batches=False, even_batches=False))
    next(batches)
    with pytest.raises(StateError, match="read a batch ahead"):
        dataset.state_dict()
    del batches
    dataset.load_state_dict(Dataset(SHUFFLED, world=1, epoch=2, **SETTINGS).state_dict())
    with pytest.raises(StateError, match="going back to epoch 0"):
        next(iter(prepared(dataset)))
