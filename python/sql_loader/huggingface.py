"""transformers' `Trainer`, on `sql_loader.torch.DataLoader`s."""

import copy
import dataclasses
import inspect
import json
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from ._accelerate import Step
from ._errors import DataError, SettingError, StateError
from ._frameworks import Batch
from ._loader import Loader
from ._model_inputs import UNDECLARED, model_inputs, without_copies
from .torch import DataLoader, Dataset

__all__ = ["Trainer", "TrainerMixin"]

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError(
        f"sql_loader.huggingface needs transformers 5.27 or later, not {transformers.__version__}"
    )

_STATE_FILE = "sql_loader.json"
# Arguments that shape the batches which a Trainer makes, and where the same is said to a loader.
_UNUSED = {
    "auto_find_batch_size": "batch",
    "completion_only_loss": "tokenize_chat's train_on",
    "data_collator": "the loader's collate_fn",
    "data_seed": "seed",
    "dataloader_drop_last": 'last="drop"',
    "formatting_func": "the query",
    "max_length": "pad or pack",
    "packing": "pack",
    "padding_free": "pack",
    "train_sampling_strategy": "bucket_by, or the query's ORDER BY",
}

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class TrainerMixin(_Base):
    """Lets a subclass of transformers' `Trainer` take `sql_loader.torch.DataLoader`s as datasets.

    It comes first among the bases: `class SFT(TrainerMixin, trl.SFTTrainer)`. The loader makes the
    batches, so the trainer neither tokenizes nor collates them. Other datasets work as before.
    """

    _position: "_Position | None" = None
    _stand_in: Any = None
    _loss_comes_next = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = _bind(type(self), args, kwargs)
        loader = given.get("train_dataset")
        if not isinstance(loader, DataLoader):
            super().__init__(*args, **kwargs)
            return
        if hasattr(super(), "_prepare_dataset"):
            # TRL insists on a dataset of its own kind, and looks at the first row.
            import datasets

            self._stand_in = datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
            args = tuple(self._stand_in if each is loader else each for each in args)
            kwargs |= {"train_dataset": self._stand_in} if "train_dataset" in kwargs else {}
        super().__init__(*args, **kwargs)
        self.train_dataset = loader
        self._warn_of_unused(given, loader)

    def _warn_of_unused(self, given: Mapping[str, Any], loader: DataLoader) -> None:
        warn = partial(loader.loader._warn, "trainer_arguments")
        defaults = {field.name: field.default for field in dataclasses.fields(self.args)}
        for name, ours in _UNUSED.items():
            value = given.get(name, getattr(self.args, name, None))
            if value is not None and value is not False and value != defaults.get(name):
                warn(f"{name} has no effect, since the loader makes the batches: use {ours}")
        asked, batch = self.args.per_device_train_batch_size, loader.loader._division()[1]
        if asked not in (batch, defaults["per_device_train_batch_size"]):
            warn(f"per_device_train_batch_size is {asked}, and the loader's batch, {batch}, wins")
        # Logs and DeepSpeed go by these.
        self.args.per_device_train_batch_size = self._train_batch_size = batch

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, DataLoader) or dataset is self._stand_in:
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _reject_skip_prepare_without_labels(self, datasets: Mapping[str, Any], *args: Any) -> None:
        others = {name: each for name, each in datasets.items() if not isinstance(each, DataLoader)}
        super()._reject_skip_prepare_without_labels(others, *args)

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, Dataset | Loader):
            raise SettingError(
                f"the Trainer would take each batch of a {type(dataset).__name__} for one row\n"
                "help: pass sql_loader.torch.DataLoader, which has the same arguments"
            )
        if not isinstance(dataset, DataLoader):
            return super()._get_dataloader(dataset, *args, **kwargs)
        if self.get_sp_size() > 1:
            raise SettingError(
                "a loader cannot be used with sequence parallelism\nhelp: use context parallelism"
            )
        is_training = kwargs.get("is_training", False)
        dataset._prepare(self.accelerator, model_parallel=self.get_tp_size() * self.get_cp_size())

        def collate(batch: Any) -> Batch:
            inputs = model_inputs(dataset.collate_fn(batch), self._is_wanted)
            step = Step.active()
            if is_training or step is None or not 0 < step.real_rows < step.rows:
                return inputs
            return without_copies(inputs, step.rows, step.real)

        view = copy.copy(dataset)
        view.collate_fn = collate
        if is_training:
            view.set_epoch = dataset._epochs.set_count  # type: ignore[assignment,method-assign]
        else:
            # Every evaluation is of the same batches, so that their metrics can be compared.
            dataset._epochs.set_epoch(dataset._epochs.first_epoch)
        return view

    def _is_wanted(self, name: str) -> bool:
        if not self.args.remove_unused_columns:
            return True
        if hasattr(super(), "_prepare_dataset"):
            # TRL lists the columns that go into its collator, not those that come out.
            return "__" not in name
        self._set_signature_columns_if_needed()
        return name in self._signature_columns or name in UNDECLARED

    def num_examples(self, dataloader: Any) -> int:
        if not isinstance(dataloader, DataLoader):
            return int(super().num_examples(dataloader))
        order = dataloader.loader.state_dict()["order"]
        most = len(dataloader) * math.prod(dataloader.loader._division())
        # In training the count is only reported, which is not worth a wait for the whole build.
        is_training = dataloader.loader is getattr(self.train_dataset, "loader", None)
        shuffle = order.get("shuffle")
        if shuffle == "streaming" or (shuffle == "progressive" and is_training):
            return most
        # The snapshot's rows are then not those of an epoch.
        if (
            order.keys() & {"pack_mode", "sample_by", "steps_per_epoch"}
            and "max_tokens" not in order
        ):
            return most
        rows = dataloader.loader.prepare()
        return rows if "max_tokens" in order else min(rows, most)

    def _inner_training_loop(self, batch_size: int | None = None, **kwargs: Any) -> Any:
        if not isinstance(self.train_dataset, DataLoader):
            self._position = None
            return super()._inner_training_loop(batch_size, **kwargs)
        checkpoint = None if self.args.ignore_data_skip else kwargs.get("resume_from_checkpoint")
        self._position = _Position(self.train_dataset, checkpoint)
        self.add_callback(self._position)
        try:
            return super()._inner_training_loop(batch_size, **kwargs)
        finally:
            self.remove_callback(self._position)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        if self._position is not None and len(dataloader) == 0:
            raise DataError(
                "the training loader has no batches\n"
                'help: check the query\'s filter, and with last="drop" lower batch'
            )
        epochs, updates, *rest, max_steps = super().set_initial_training_values(args, dataloader)
        if self._position is not None:
            epochs, max_steps = self._position.plan(args)
        return epochs, updates, *rest, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        epoch, batches = super()._init_training_state(*args, **kwargs)
        if self._position is not None and self._position.saved is not None:
            return self._position.count, self._position.batches_done
        return epoch, batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._position is not None and self._position.saved is not None:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _run_epoch(self, **kwargs: Any) -> Any:
        if self._position is not None:
            # Epochs differ in length under `max_tokens` or `split`, or on another world.
            steps = self._position.begin(kwargs["epoch"])
            updates = math.ceil(steps / self.args.gradient_accumulation_steps)
            kwargs |= {"steps_in_epoch": steps, "num_update_steps_per_epoch": updates}
        return super()._run_epoch(**kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._position is not None and self.args.should_save:
            # First, so that a checkpoint that is whole otherwise never lacks it.
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _STATE_FILE).write_text(json.dumps(self._position.state))
        super()._save_checkpoint(model, trial)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, DataLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self.gather_function, self._rows_evaluated = self._gather_evaluated, 0
        # Each rank's loss must be the mean of its own batch, to be weighed by its own rows.
        averages = self.args.average_tokens_across_devices
        if self.get_tp_size() * self.get_cp_size() == 1:
            self.args.average_tokens_across_devices = False
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = averages
            self.gather_function = self.accelerator.gather_for_metrics
        rows = self.accelerator.gather(torch.tensor(self._rows_evaluated, device=self.args.device))
        return output._replace(num_samples=int(rows.sum()))

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().prediction_step(*args, **kwargs)
        if self.gather_function == self._gather_evaluated and (step := Step.active()):
            self._rows_evaluated += step.real_rows
            self._loss_comes_next = outputs[0] is not None
        return outputs

    def _gather_evaluated(self, values: Any) -> Any:
        # The Trainer repeats a batch's loss by its own batch size, which no batch of ours follows.
        if self._loss_comes_next and (step := Step.active()):
            values, self._loss_comes_next = values[:1].repeat(step.real_rows), False
        return self.accelerator.gather_for_metrics(values, self.args.eval_use_gather_object)


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' `Trainer`, whose datasets may be `sql_loader.torch.DataLoader`s.

    Each checkpoint holds the training loader's state, as `sql_loader.json`.
    """


class _Position(transformers.TrainerCallback):
    """Where one call of `train` starts in its loader, and where its last update left it."""

    def __init__(self, loader: DataLoader, checkpoint: str | None) -> None:
        self._epochs = loader._epochs
        self.saved, self._updates_saved = _read_checkpoint(checkpoint)
        # The Trainer's first epoch, the batches that it holds to be done, and those that are left.
        self.count = self.batches_done = self._batches_left = 0
        self.state: dict[str, Any] = {}

    def plan(self, args: Any) -> tuple[int, int]:
        """The epochs and the updates of the whole run, those before its checkpoint too."""
        epochs, per_update = self._epochs, int(args.gradient_accumulation_steps)
        self._go_to_start()
        self.state, self._batches_left = epochs.state_dict(), epochs.steps_left()
        whole = len(epochs)

        def updates_in(count: int) -> int:
            varies = _length_varies(self.state["order"])
            steps = epochs.whole_steps(count + epochs.offset) if varies else whole
            return math.ceil(steps / per_update)

        done = max(0, updates_in(self.count) - math.ceil(self._batches_left / per_update))
        self.batches_done = done * per_update if self.saved else 0
        updates = self._updates_saved - done
        count = self.count
        if args.max_steps > 0:
            while updates < args.max_steps:
                updates, count = updates + updates_in(count), count + 1
            return count, args.max_steps
        while count < args.num_train_epochs:
            share = min(1, args.num_train_epochs - count)
            updates, count = updates + math.ceil(round(share * updates_in(count), 6)), count + 1
        return count, max(updates, self._updates_saved)

    def begin(self, count: int) -> int:
        """Goes to an epoch, and gives its length as the Trainer must count it."""
        if count != self.count:
            self._epochs.set_count(count)
            return self._epochs.steps_left()
        # An evaluation since the plan may have used the same loader.
        self._go_to_start()
        return self.batches_done + self._batches_left

    def _go_to_start(self) -> None:
        if self.saved is not None:
            try:
                self._epochs.load_state_dict(self.saved)
            except StateError as error:
                raise StateError(f"{error}, or pass ignore_data_skip=True") from None
            offset = self.saved.get("trainer", {}).get("offset", self._epochs.first_epoch)
            self.count = self.saved["epoch"] - offset
        self._epochs.set_count(self.count)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.state = self._epochs.state_dict()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A callback has cut the epoch short, so a checkpoint made now must go on with the next.
        if self.state["taken"] and not control.should_training_stop:
            self.state = self.state | {
                "epoch": self.state["epoch"] + 1,
                "taken": [],
                "stream": None,
            }


def _length_varies(order: Mapping[str, str]) -> bool:
    """Whether epochs can differ in their steps, with these settings of a state."""
    is_packed_anew = order.get("pack_mode") == "split" or {"pack_mode", "sample_by"} <= set(order)
    return "max_tokens" in order or is_packed_anew


def _read_checkpoint(checkpoint: str | None) -> tuple[dict[str, Any] | None, int]:
    """The loader's state and the updates so far. Another Trainer's checkpoint has no state."""
    if checkpoint is None or not (path := Path(checkpoint, _STATE_FILE)).exists():
        return None, 0
    try:
        state = json.loads(path.read_text())
    except ValueError as cause:
        raise StateError(
            f"{path} is damaged: {cause}\nhelp: use another checkpoint, or ignore_data_skip=True"
        ) from None
    return state, json.loads(Path(checkpoint, "trainer_state.json").read_text())["global_step"]


def _bind(trainer: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the constructor that follows the mixin's, by name."""
    following = trainer.__mro__[trainer.__mro__.index(TrainerMixin) + 1]
    names = list(inspect.signature(following).parameters)
    return dict(zip(names, args, strict=False)) | kwargs
