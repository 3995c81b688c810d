"""A loader as a PyTorch `DataLoader`, and as an `IterableDataset`."""

import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from . import _callers, _fork
from ._adapter import Adapter
from ._data_loader import DataLoader
from ._errors import SettingError, StateError
from ._frameworks import Batch
from ._keyed import Keyed
from ._lightning import Fit
from ._loader import Loader
from ._pace import CURE, check_not_batched, check_not_dealt
from ._shapes import Names
from ._tensors import Device, Form, Former

__all__ = ["DataLoader", "Dataset"]

# Accelerate's wrappers, which are a batch ahead of the loop, and the passes that they have open.
_READ_AHEAD = ("DataLoaderDispatcher", "DataLoaderShard")
_read_ahead: "weakref.WeakKeyDictionary[_Batches, Dataset]" = weakref.WeakKeyDictionary()


class Dataset(Adapter, IterableDataset[Any]):
    """Whole batches, for torch's `DataLoader(dataset, batch_size=None)`.

    The loader has threads of its own, so it needs no workers. If there are any, the first reads and
    the rest stay idle: the batches, their order and the memory limit are as with none.

    Args:
        spec: As for `sql_loader.Loader`, like every keyword not named here.
        device: Where the tensors go. Copies to CUDA are pinned, on a stream of their own.
        nested: Gives each `ragged(x)` of one level as a jagged nested tensor `x`.
        tensordict: Gives a `TensorDict` of batch size `[B]` for each dict. It implies `nested`.
        features: A name gives that tensor, and a list of names a dict. By default, all but `label`.
        label: Makes each batch a pair `(features, label)`. It is a name or a list of names.
        keyed: `{"sparse": ["a", "b"]}` gives those columns, ragged or of one id a row, as a dict
            `sparse` of `keys`, `values` and `lengths`, for TorchRec's `KeyedJaggedTensor`.
    """

    def __init__(
        self,
        spec: str | os.PathLike[str],
        *,
        device: Device = None,
        nested: bool = False,
        tensordict: bool = False,
        features: Names = None,
        label: Names = None,
        keyed: Keyed = None,
        **arguments: Any,
    ) -> None:
        if arguments.pop("framework", "torch") != "torch":
            raise SettingError("a Dataset gives torch tensors\nhelp: use sql_loader.Loader")
        self._form = Form(device, nested, tensordict, features, label, keyed)
        self._loader = Loader(spec, framework="torch", **arguments)
        self._shared = _SharedEpoch(self._loader.epoch)

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self)

    def __len__(self) -> int:
        """The batches that the next pass gives, on every rank."""
        self._loader._pace.check_workers(self, self.epoch)
        return len(self.loader)

    @property
    def loader(self) -> Loader:
        """This process's loader, brought to the epoch that the workers have reached."""
        if self._loader.epoch != self.epoch:
            self._loader._go_to(self.epoch)
        return self._loader

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._shared.get()

    def epochs(self) -> range:
        """The epochs still to run, of those that the settings `epoch` and `epochs` ask for."""
        return self.loader.epochs()

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass give `epoch`, in workers too. A finished pass moves on by itself."""
        if _callers.accelerate(*_READ_AHEAD) is not None:
            check_not_dealt(self._loader._division()[0])
            check_not_batched(self._loader)
            if self._loader._pace.has_loaded and epoch < self.epoch:
                raise StateError(
                    f"the loaded state has reached epoch {self.epoch}, and Accelerate is going "
                    f"back to epoch {epoch}\n{CURE}"
                )
        self.loader.set_epoch(epoch)
        self._shared.set(epoch)

    def seek(self, step: int) -> None:
        """Makes the next pass start at `step` of the current epoch, counted from 0."""
        self.loader.seek(step)
        self._shared.set(self._loader.epoch, is_load=True)

    def state_dict(self) -> dict[str, Any]:
        """Where the run stands. With workers, ask torchdata's `StatefulDataLoader` instead."""
        is_ahead = any(each is self for each in _read_ahead.values())
        if is_ahead and _callers.accelerate(*_READ_AHEAD) is None:
            raise StateError(
                f"Accelerate has read a batch ahead, which this state would skip\n{CURE}"
            )
        return {} if _is_idle() else self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from `state`."""
        if not _is_idle():
            self._loader.load_state_dict(state)
            self._shared.set(self._loader.epoch, is_load=True)


class _Batches(Iterator[Any]):
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._batches: Iterator[Batch] | None = None
        # The last batch was given, but the loop has not ended.
        self._is_spent = _is_idle()

    def __next__(self) -> Any:
        dataset = self._dataset
        with dataset._loader._lock:
            if self._batches is None:
                self._batches = self._start()
            try:
                batch = next(self._batches)
            except StopIteration:
                _read_ahead.pop(self, None)
                raise
            finally:
                reached = dataset._loader.epoch
                if reached != self._epoch:
                    self._is_spent = True
                    dataset._shared.reach(self._request, reached)
        return self._former(batch)

    def _start(self) -> Iterator[Batch]:
        dataset = self._dataset
        fit = None if get_worker_info() else Fit.calling()
        if fit and fit.step > 0 and fit.is_over:
            dataset._loader._pace.note_epoch_over(fit.epoch)
            raise StopIteration
        # Lightning goes straight on to the next epoch, with the iterator of the last.
        if self._is_spent and not (fit and fit.step == 0):
            raise StopIteration
        dataset._shared.check_loads()
        self._is_spent, self._request = False, dataset._shared.request()
        self._former = Former(dataset._form)
        batches = iter(dataset.loader)
        self._epoch = dataset._loader.epoch
        if self._epoch != dataset.epoch:
            dataset._shared.reach(self._request, self._epoch)
        if _callers.accelerate(*_READ_AHEAD) is not None:
            _read_ahead[self] = dataset
        return batches

    # After the last batch, the loader's state is that of the next epoch. These two let a
    # StatefulDataLoader that was saved then finish its loop first.
    def state_dict(self) -> dict[str, bool]:
        return {"is_spent": self._is_spent}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        self._is_spent = state["is_spent"]


class _SharedEpoch:
    """The epoch, in memory that a trainer shares with its DataLoader's workers.

    A worker that reads ahead may finish a pass after the trainer has asked for another epoch, so
    each writes cells of its own, and what a pass reached counts only for the request it served.
    """

    REQUEST, ASKED, SERVED, REACHED, LOADS = range(5)

    def __init__(self, epoch: int) -> None:
        self.__setstate__((torch.tensor([1, epoch, 0, 0, 0], device="cpu"), None, 0))
        self._cells()

    def __getstate__(self) -> tuple[torch.Tensor, int | None, int]:
        self._cells()
        return self._tensor, None, self._loads_seen

    def __setstate__(self, state: tuple[torch.Tensor, int | None, int]) -> None:
        self._tensor, self._owner, self._loads_seen = state
        _fork.watch(self)

    def _cells(self) -> Any:
        # Any copy but a worker's, such as one that a spawned rank was given, goes its own way.
        if self._owner != os.getpid() and not get_worker_info():
            self._tensor = self._tensor.clone().share_memory_()
            self._owner = os.getpid()
        return self._tensor.numpy()

    def _before_fork(self) -> None:
        self._cells()

    def _after_fork(self, in_child: bool) -> None:
        pass

    def get(self) -> int:
        request, asked, served, reached, _ = self._cells().tolist()
        return int(reached if served == request else asked)

    def set(self, epoch: int, is_load: bool = False) -> None:
        cells = self._cells()
        cells[self.ASKED] = epoch
        cells[self.REQUEST] += 1
        if is_load:
            cells[self.LOADS] += not get_worker_info()
            self._loads_seen = int(cells[self.LOADS])

    def request(self) -> int:
        return int(self._cells()[self.REQUEST])

    def reach(self, request: int, epoch: int) -> None:
        cells = self._cells()
        cells[self.REACHED] = epoch
        cells[self.SERVED] = request

    def check_loads(self) -> None:
        if self._cells()[self.LOADS] != self._loads_seen:
            raise StateError(
                "a state was loaded after this persistent worker had started\n"
                "help: load it before the first loop, or use torchdata's StatefulDataLoader"
            )


def _is_idle() -> bool:
    worker = get_worker_info()
    return worker is not None and worker.id > 0
