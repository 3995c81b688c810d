"""The position of a `DataLoader`, kept in step with that of its trainer."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from . import _callers, _lightning
from ._errors import SettingError
from ._frameworks import Batch
from ._lightning import Fit
from ._loader import Loader, _Pass
from ._tensors import Form, Former


class Epochs(IterableDataset[Any]):
    """A `DataLoader`'s `dataset`. Trainers copy the one and keep the other, so the state is here.

    A trainer has its own number for an epoch, its count. That is ours less an offset, which a
    state keeps, since trainers do not all count on from where they stopped.
    """

    def __init__(self, loader: Loader, form: Form) -> None:
        self.loader, self.form = loader, form
        self.first_epoch = self.offset = loader.epoch
        self.count: int | None = None
        # Accelerate has prepared the loader, and wants its tensors on this device.
        self.is_prepared, self.device = False, torch.device("cpu")
        # A loaded state. It is kept until a loop is under way, so that a look at one batch does
        # not use it up.
        self._start: dict[str, Any] | None = None
        self._has_left_start = False
        self._is_start_counted = False
        self._is_start_from_fit = False

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info():
            raise SettingError(
                "each worker would give the same rows\nhelp: use sql_loader.torch.Dataset"
            )
        if (skipper := _callers.accelerate("SkipDataLoader")) is not None:
            # It has no `set_epoch` to pass on, and would skip again what a state has skipped.
            if (count := _callers.transformers_epoch()) is not None:
                self.set_count(count)
            skipper.skip_batches -= min(skipper.skip_batches, _steps(self._start))
        return Batches(self, None)

    def __len__(self) -> int:
        self._follow_lightning()
        return self.whole_steps(self.loader.epoch)

    def whole_steps(self, epoch: int) -> int:
        return self.loader._whole_steps(epoch)

    def steps_left(self) -> int:
        """The batches that the next pass gives."""
        replayed = self._return_to_start()
        return self.loader._steps_left() - replayed

    def check_has_length(self, trainer: str) -> None:
        if self.loader.state_dict()["order"].get("shuffle") == "streaming":
            try:
                len(self.loader)
            except TypeError:
                raise SettingError(
                    f"{trainer} must know where an epoch ends, and the streaming shuffle does not\n"
                    "help: set steps_per_epoch"
                ) from None

    def set_epoch(self, epoch: int) -> None:
        if self._start is not None and self._start["epoch"] == epoch:
            return
        self.loader.set_epoch(epoch)
        self._start = None

    def set_count(self, count: int) -> None:
        """Goes to the trainer's epoch `count`. The first after a load is that of the state."""
        if fit := Fit.calling():
            fit.load_states()
            count = fit.epoch
        if self._start is not None and self._is_start_from_fit:
            return
        if self._start is not None and not self._is_start_counted:
            self.offset, self._is_start_counted = self._start["epoch"] - count, True
        self.count = count
        self.set_epoch(max(0, count + self.offset))

    def state_dict(self) -> dict[str, Any]:
        if self._start is not None and not self._has_left_start:
            return copy.deepcopy(self._start)
        state = self.loader.state_dict()
        if _is_replayed(state):
            # The same on every rank, and of none of them, so that a plain loader refuses it.
            cursor = {"step": _steps(state), "piece": 0, "row": 0}
            state["stream"] = [state["taken"][-1]["world"], cursor]
        if self.count is not None:
            state["trainer"] = {"count": self.count, "offset": self.offset}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load(state)
        self._start, self._has_left_start = copy.deepcopy(dict(state)), False
        self._is_start_counted = False
        self._is_start_from_fit = "trainer" in state and Fit.calling() is not None

    def seek(self, step: int) -> None:
        self._return_to_start()
        self.loader.seek(step)
        self.load_state_dict(self.loader.state_dict())

    def start(self) -> _Pass | None:
        """Begins a pass, or gives `None` if the trainer has had all of this epoch."""
        self._follow_lightning()
        replayed: int | None = self._return_to_start()
        if fit := Fit.calling():
            self.check_has_length("Lightning")
            replayed = self._join(fit, replayed or 0)
        if replayed is None:
            return None
        batches = _Pass(self.loader)
        for _ in itertools.islice(batches, replayed):
            pass
        return batches

    def note_batches(self, count: int) -> None:
        if self._start is not None:
            self._has_left_start = True
            if count > 1 or self.loader.epoch != self._start["epoch"]:
                self._start = None

    def _follow_lightning(self) -> None:
        if place := _lightning.place():
            self.loader._take_place(place)

    def _load(self, state: Mapping[str, Any]) -> None:
        # Each rank of the streaming shuffle has a place of its own, and trainers save only one.
        if _is_replayed(state) and state["taken"][-1]["world"] == self.loader._division()[0]:
            state = {**state, "taken": [], "stream": None}
        self.loader.load_state_dict(state)

    def _return_to_start(self) -> int:
        """Undoes a look since a state was loaded, and gives the batches to make and drop."""
        if self._start is None:
            return 0
        if self._has_left_start:
            self._load(self._start)
            self._has_left_start = False
        return _steps(self._start) if _is_replayed(self._start) else 0

    def _restart(self, epoch: int) -> None:
        # A loaded state keeps its place unless another epoch is asked for.
        self.loader.set_epoch(epoch + 1)
        self.loader.set_epoch(epoch)

    def _join(self, fit: Fit, replayed: int) -> int | None:
        """Goes to where Lightning stands. Gives the batches to drop, or `None` at the end."""
        state, self._start = self._start, None
        is_over = fit.is_over and not fit.takes_whole_epochs
        if state is not None and self._is_start_from_fit:
            saved = state["trainer"]
            epoch = saved["count"] + saved["offset"]
            if fit.step == 0:
                epoch += fit.epoch != saved["count"]
                self._restart(epoch)
                replayed = 0
            elif len(fit.loaders) == 1:
                has_ended = not state["taken"] and state["epoch"] != epoch
                given = self.whole_steps(epoch) if has_ended else _steps(state)
                if given == fit.step + 1:
                    replayed = self._step_back(state, given)
                else:
                    is_over = is_over or has_ended
            self.count, self.offset = fit.epoch, epoch - fit.epoch
        elif state is None and len(fit.loaders) == 1:
            # Any steps are those of a checkpoint that was made with another kind of loader.
            replayed, is_over = fit.step, fit.is_over and fit.step > 0
        if is_over:
            return None
        if fit.takes_whole_epochs:
            fit.set_length(fit.step + self.loader._steps_left() - replayed)
        return replayed

    def _step_back(self, state: dict[str, Any], given: int) -> int:
        """For a checkpoint made within a step, as on an exception, which Lightning takes again."""
        if state["taken"] and "stream" not in state:
            state["taken"][-1]["steps"] -= 1
            self.loader.load_state_dict(state)
            return 0
        self._restart(state["epoch"] - (not state["taken"]))
        return given - 1


class Batches(Iterator[Any]):
    """One pass. It starts at its first batch, since Lightning names the epoch after `iter`."""

    def __init__(self, epochs: Epochs, collate: Callable[[Any], Any] | None) -> None:
        self._epochs, self._collate = epochs, collate
        self._is_started = False
        self._pass: _Pass | None = None
        self._step: Any = None
        self._given = 0

    def __next__(self) -> Any:
        try:
            with self._epochs.loader._lock:
                batch = self._take()
            batch = self._former(batch)
            return batch if self._collate is None else self._collate(batch)
        except BaseException:
            if self._step is not None:
                self._step.end()
            raise

    def _take(self) -> Batch:
        if not self._is_started:
            self._start()
        if self._pass is None:
            raise StopIteration
        try:
            batch = next(self._pass)
            self._given += 1
        finally:
            self._epochs.note_batches(self._given)
        if self._step is not None:
            self._step.rows, unpadded, skipped = self._pass.rows
            self._step.real = (
                sorted({*range(unpadded)} - {*skipped}) if skipped else range(unpadded)
            )
            self._step.end_of_dataloader = self._given == self._steps
        return batch

    def _start(self) -> None:
        epochs = self._epochs
        self._former = Former(epochs.form, epochs.device)
        if epochs.is_prepared:
            from ._accelerate import Step

            self._steps, self._step = epochs.steps_left(), Step(self)
        self._pass, self._is_started = epochs.start(), True


def _steps(state: Mapping[str, Any] | None) -> int:
    return sum(stint["steps"] for stint in state["taken"]) if state else 0


def _is_replayed(state: Mapping[str, Any]) -> bool:
    try:
        return bool(state["stream"] and state["taken"][-1]["world"] > 1)
    except (LookupError, TypeError):
        # The loader says what is wrong with such a state.
        return False
