import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from ranks import (
    BUDGET,
    BUDGETED,
    EARLY,
    ON_CPU,
    ORDERED,
    PROGRESSIVE,
    ROW,
    ROWS,
    SETTINGS,
    SHUFFLED,
    STREAM,
    WORLD,
    all_ids,
    assert_same_weights,
    epochs,
    first_steps,
    joined,
)
from sql_loader import Loader, SettingError, StateError
from sql_loader.torch import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::sql_loader.LoaderWarning")
ACCELERATOR = "cpu" if ON_CPU else "cuda"
STEPS = {1: 11, 2: 6}[WORLD]


class Model(lightning.LightningModule):
    def __init__(self, estimates_steps=False):
        super().__init__()
        torch.manual_seed(0)
        self.line, self.estimates_steps = torch.nn.Linear(2, 1), estimates_steps
        self.seen, self.validated = [], []

    def training_step(self, batch):
        if isinstance(batch, list):
            self.seen.append([part["id"].tolist() for part in batch])
            batch = batch[0]
        else:
            self.seen.append(batch["id"].tolist())
        return (self.line(batch["x"])[:, 0] - batch["labels"]).square().mean()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch):
        self.validated[-1].append(batch["id"].tolist())
        self.log("sum", batch["id"].float().sum(), reduce_fx="sum", sync_dist=True)

    def predict_step(self, batch):
        return batch["id"].tolist()

    def configure_optimizers(self):
        if self.estimates_steps:
            assert self.trainer.estimated_stepping_batches == 3 * STEPS
        return torch.optim.Adam(self.parameters(), lr=0.01)


def trainer(*callbacks, devices=WORLD, **options):
    return lightning.Trainer(
        accelerator=ACCELERATOR,
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
        **{"max_epochs": 3} | options,
    )


def fit(loader, *callbacks, validates=False, checkpoint=None, model=None, **options):
    model = model or Model()
    validation = DataLoader(ORDERED, **SETTINGS) if validates else None
    trainer(*callbacks, **options).fit(model, loader, validation, ckpt_path=checkpoint)
    return model


def ours(spec=SHUFFLED, settings=SETTINGS):
    return DataLoader(spec, **settings)


def plain(**options):
    return torch.utils.data.DataLoader(Dataset(SHUFFLED, **SETTINGS), batch_size=None, **options)


def stateful():
    return StatefulDataLoader(Dataset(SHUFFLED, **SETTINGS), batch_size=None)


def bare():
    return Loader(SHUFFLED, framework="torch", **SETTINGS)


def saver(**when):
    return ModelCheckpoint(".", "{step}", save_top_k=-1, **when)


def check_resumes(make, when, picks=None, **options):
    """Every checkpoint of a run, or those at `picks`, leads to the same batches and weights."""
    model, done = Model(), {}

    def note(trainer, *_):
        done[trainer.global_step] = len(model.seen)

    whole = fit(
        make(), saver(**when), LambdaCallback(on_save_checkpoint=note), model=model, **options
    )
    steps = sorted(done)
    assert len(steps) > 1
    for step in picks or steps:
        resumed = fit(make(), checkpoint=f"step={step}.ckpt", **options)
        assert resumed.seen == whole.seen[done[step] :], step
        assert_same_weights(resumed, whole)
    return whole


def test_every_row_comes_once_in_training_and_in_validation():
    model = fit(ours(), validates=True)
    assert model.seen == joined(epochs(3)) and model.seen[:STEPS] != model.seen[STEPS : 2 * STEPS]
    assert all_ids(model.seen[STEPS : 2 * STEPS]) == list(range(ROWS))
    # The first is the check of two batches that Lightning makes before it trains.
    assert [all_ids(batches) for batches in model.validated[1:]] == [list(range(ROWS))] * 3
    (metrics,) = trainer().validate(model, ours(ORDERED), verbose=False)
    assert metrics["sum"] == sum(range(ROWS))


def test_prediction_keeps_the_loader_s_settings():
    class Data(lightning.LightningDataModule):
        def predict_dataloader(self):
            return ours(ORDERED)

    assert trainer().predict(Model(), ours(ORDERED)) == epochs(1, ORDERED)[0]
    assert trainer().predict(Model(), datamodule=Data()) == epochs(1, ORDERED)[0]


def test_one_device_of_a_job_gets_every_row():
    batches = trainer(devices=1).predict(Model(), ours(ORDERED))
    assert joined(batches) == list(range(ROWS))


EVERY_STEP = {"every_n_train_steps": 1}
SOME = [1, STEPS - 1, STEPS, STEPS + 3, 2 * STEPS]


@pytest.mark.parametrize(
    ("when", "picks", "options"),
    [
        (EVERY_STEP, SOME, {}),
        (EVERY_STEP, SOME, {"validates": True}),
        (EVERY_STEP, None, {"accumulate_grad_batches": 4}),
        (EVERY_STEP, None, {"limit_train_batches": 3}),
        ({}, None, {}),
        ({}, None, {"limit_train_batches": 3}),
        ({}, None, {"max_steps": 3 * STEPS, "max_epochs": -1}),
        ({}, None, {"max_steps": 3 * STEPS, "max_epochs": -1, "validates": True}),
        ({}, None, {"max_steps": 9, "max_epochs": -1, "limit_train_batches": 3}),
        ({}, None, {"validates": True, "val_check_interval": 0.5}),
        ({"save_on_train_epoch_end": False}, None, {"validates": True}),
    ],
)
def test_a_run_resumes_from_its_checkpoints(when, picks, options):
    whole = check_resumes(ours, when, picks, **options)
    limit = options.get("limit_train_batches")
    assert whole.seen == joined(epoch[:limit] for epoch in epochs(3))


@pytest.mark.parametrize("make", [ours, stateful])
@pytest.mark.parametrize("stops", [[4], [STEPS], [2, STEPS + 1]])
def test_a_run_that_max_steps_stopped_goes_on(make, stops):
    seen, checkpoint = [], None
    for stop in [*stops, 3 * STEPS]:
        model, run = Model(), trainer(max_steps=stop, max_epochs=-1)
        run.fit(model, make(), ckpt_path=checkpoint)
        run.save_checkpoint(checkpoint := f"{stop}.ckpt")
        seen += model.seen
    assert seen == joined(epochs(3))


@pytest.mark.parametrize("step", [0, 2, STEPS - 1])
def test_a_checkpoint_made_within_a_step_takes_that_step_again(step):
    def save(trainer, model, batch, index):
        if (trainer.current_epoch, index) == (1, step):
            trainer.save_checkpoint("within.ckpt")

    whole = fit(ours(), LambdaCallback(on_train_batch_start=save))
    assert fit(ours(), checkpoint="within.ckpt").seen == whole.seen[STEPS + step :]


def test_a_state_is_loaded_although_the_steps_were_estimated():
    whole = fit(ours(), saver(every_n_train_steps=STEPS + 2))
    resumed = fit(ours(), checkpoint=f"step={STEPS + 2}.ckpt", model=Model(estimates_steps=True))
    assert resumed.seen == whole.seen[STEPS + 2 :]


def test_a_look_at_the_loader_from_a_hook_changes_nothing():
    def look(trainer, *_):
        next(iter(trainer.train_dataloader))

    hooks = LambdaCallback(on_train_epoch_start=look, on_before_backward=look)
    whole = fit(ours(), hooks, saver(every_n_train_steps=STEPS + 2))
    resumed = fit(ours(), hooks, checkpoint=f"step={STEPS + 2}.ckpt")
    assert whole.seen == joined(epochs(3)) and resumed.seen == whole.seen[STEPS + 2 :]


def test_epochs_of_different_lengths_are_whole():
    expected = epochs(4, BUDGETED, BUDGET)
    assert max(map(len, expected)) > len(expected[0])
    picks = [len(expected[0]) + 2]
    options = {"validates": True, "max_epochs": 4}
    whole = check_resumes(lambda: ours(BUDGETED, BUDGET), EVERY_STEP, picks, **options)
    assert whole.seen == joined(expected) and len(whole.validated) == 1 + 4


def test_the_streaming_shuffle_resumes_on_every_rank():
    whole = check_resumes(lambda: ours(settings=STREAM), EVERY_STEP, [2, 5, 8])
    assert whole.seen == joined(epochs(3, settings=STREAM))
    with pytest.raises(SettingError, match="steps_per_epoch"):
        fit(DataLoader(SHUFFLED, shuffle="streaming", world=1))


def test_two_loaders_of_which_one_cycles():
    def make():
        return [ours(), ours(settings=SETTINGS | {"batch": 8, "seed": 1})]

    whole = check_resumes(make, EVERY_STEP, SOME)
    assert [first for first, _ in whole.seen] == joined(epochs(3))


def test_a_run_resumes_on_fewer_ranks():
    before = fit(ours(), saver(every_n_train_steps=4), max_steps=4).seen
    after = fit(ours(), checkpoint="step=4.ckpt", devices=1, max_epochs=2).seen
    assert sorted(all_ids(before) + joined(after)) == sorted([*range(ROWS)] * 2)


def test_overfitting_repeats_its_batches_and_a_first_epoch_shifts_the_rest():
    assert fit(ours(), overfit_batches=2).seen == epochs(1)[0][:2] * 3
    assert fit(ours(settings=SETTINGS | {"epoch": 2}), max_epochs=2).seen == joined(epochs(4)[2:])


def test_fabric_counts_on_from_a_loaded_state():
    stopped, loader = ours(settings=SETTINGS | {"epoch": 1}), ours()
    next(iter(stopped))
    loader.load_state_dict(stopped.state_dict())
    fabric = lightning.Fabric(
        accelerator=ACCELERATOR, strategy="ddp" if WORLD > 1 else "auto", devices=WORLD
    )
    fabric.launch()
    batches = fabric.setup_dataloaders(loader)
    seen = [batch["id"].tolist() for _ in range(2) for batch in batches]
    assert seen == joined(epochs(3)[1:])[1:]


@pytest.mark.parametrize("make", [plain, stateful, bare])
@pytest.mark.parametrize("limit", [None, 3])
def test_a_dataset_follows_lightning_s_epochs(make, limit):
    whole = check_resumes(make, {}, limit_train_batches=limit)
    assert whole.seen == joined(epoch[:limit] for epoch in epochs(3))


@pytest.mark.parametrize("make", [stateful, bare])
def test_a_dataset_resumed_within_an_epoch_has_whole_epochs_after_it(make):
    assert check_resumes(make, EVERY_STEP, SOME).seen == joined(epochs(3))


def test_a_dataset_that_cannot_follow_names_the_data_loader():
    whole = fit(plain(num_workers=1, persistent_workers=True), saver(every_n_train_steps=4))
    assert whole.seen == joined(epochs(3))
    with pytest.raises(StateError, match=r"(?s)step 4.*sql_loader\.torch\.DataLoader"):
        fit(plain(), checkpoint="step=4.ckpt")
    long = Dataset(f"{ROW} FROM range(1000) ORDER BY random()", **SETTINGS)
    workers = torch.utils.data.DataLoader(long, batch_size=None, num_workers=1)
    with pytest.raises(StateError, match=r"(?s)epoch 0 again.*sql_loader\.torch\.DataLoader"):
        fit(workers, limit_train_batches=3)


def test_the_progressive_shuffle_starts_before_its_build_ends():
    assert fit(ours(EARLY, PROGRESSIVE), max_steps=3).seen == first_steps(3)
