"""A loader as a PyTorch `IterableDataset`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from . import _fork
from ._errors import SettingError, StateError
from ._frameworks import Batch
from ._loader import Loader
from ._shapes import Names, join_ragged, split

__all__ = ["Dataset"]


class Dataset(IterableDataset[Any]):
    """Whole batches, for `DataLoader(dataset, batch_size=None)`.

    The loader has threads of its own, so it needs no workers. If there are any, the first reads and
    the rest stay idle: the batches, their order and the memory limit are as with none.

    Args:
        spec: As for `sql_loader.Loader`, like every keyword not named here.
        device: Where the tensors go. Copies to CUDA are pinned, on a stream of their own.
        nested: Gives each `ragged(x)` of one level as a jagged nested tensor `x`.
        tensordict: Gives a `TensorDict` of batch size `[B]` for each dict. It implies `nested`.
        features: A name gives that tensor, and a list of names a dict. By default, all but `label`.
        label: Makes each batch a pair `(features, label)`. It is a name or a list of names.
    """

    def __init__(
        self,
        spec: str | os.PathLike[str],
        *,
        device: str | int | torch.device | None = None,
        nested: bool = False,
        tensordict: bool = False,
        features: Names = None,
        label: Names = None,
        **arguments: Any,
    ) -> None:
        if arguments.pop("framework", "torch") != "torch":
            raise SettingError("a Dataset gives torch tensors\nhelp: use sql_loader.Loader")
        self._device = _usable(device)
        self._nested, self._tensordict = nested or tensordict, tensordict
        self._features, self._label = features, label
        self._loader = Loader(spec, framework="torch", **arguments)
        self._shared = _SharedEpoch(self._loader.epoch)

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self)

    def __len__(self) -> int:
        """The batches that the next pass gives, on every rank."""
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> "Dataset":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def loader(self) -> Loader:
        """This process's loader, brought to the epoch that the workers have reached."""
        if self._loader.epoch != self.epoch:
            self._loader.set_epoch(self.epoch)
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
        self.loader.set_epoch(epoch)
        self._shared.set(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the run stands. With workers, ask torchdata's `StatefulDataLoader` instead."""
        return {} if _is_idle() else self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from `state`."""
        if not _is_idle():
            self._loader.load_state_dict(state)
            self._shared.set(self._loader.epoch, is_load=True)

    def vocabulary_sizes(self) -> dict[str, int]:
        """For each fitted vocabulary, by name, the rows that its embedding table needs."""
        return self._loader.vocabulary_sizes()

    def stats(self) -> dict[str, Any]:
        """`Loader.stats` for this process, which does not cover workers."""
        return self._loader.stats()

    def memory(self) -> dict[str, Any]:
        """`Loader.memory` for this process, which does not cover workers."""
        return self._loader.memory()

    def close(self) -> dict[str, int]:
        """Closes this process's loader."""
        return self._loader.close()


class _Batches(Iterator[Any]):
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._batches: Iterator[Batch] | None = None
        # The last batch was given, but the loop has not ended.
        self._is_spent = _is_idle()
        self._epoch = dataset.epoch
        self._request = dataset._shared.request()
        self._mover = _Mover(dataset._device)

    def __next__(self) -> Any:
        dataset = self._dataset
        if self._batches is None:
            if self._is_spent:
                raise StopIteration
            dataset._shared.check_loads()
            self._batches = iter(dataset.loader)
        try:
            batch = next(self._batches)
        finally:
            reached = dataset._loader.epoch
            if reached != self._epoch:
                self._is_spent = True
                dataset._shared.reach(self._request, reached)
        batch = self._mover.move(batch)
        if dataset._nested:
            batch = join_ragged(batch, self._mover.nest, max_levels=1)
        group = self._as_tensordict if dataset._tensordict else dict
        return split(batch, dataset._features, dataset._label, group)

    # After the last batch, the loader's state is that of the next epoch. These two let a
    # StatefulDataLoader that was saved then finish its loop first.
    def state_dict(self) -> dict[str, bool]:
        return {"is_spent": self._is_spent}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        self._is_spent = state["is_spent"]

    def _as_tensordict(self, batch: Batch) -> Any:
        from ._tensordict import as_tensordict

        return as_tensordict(batch, self._dataset._device)


class _Mover:
    """Moves batches to a device."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._stream: Any = None
        # The offsets of this batch as they were on the CPU, by the `id` of their copies.
        self._originals: dict[int, torch.Tensor] = {}

    def move(self, batch: Batch) -> Batch:
        if self._device is None:
            return batch
        if get_worker_info():
            raise SettingError(
                f"a worker cannot send tensors on {self._device}\n"
                "help: use num_workers=0, or leave out device and pass pin_memory=True"
            )
        tensors = {name: each for name, each in batch.items() if isinstance(each, torch.Tensor)}
        if self._device.type == "cuda":
            moved = self._to_cuda(tensors)
        else:
            moved = {name: tensor.to(self._device) for name, tensor in tensors.items()}
        self._originals = {
            id(moved[name]): tensors[name].clone() for name in moved if name.endswith("__offsets")
        }
        return batch | moved

    def _to_cuda(self, tensors: Batch) -> Batch:
        """The copies overlap the kernels that the trainer has queued, and block no thread."""
        trainer = torch.cuda.current_stream(self._device)
        if self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
        with torch.cuda.stream(self._stream):
            moved = {
                name: tensor.pin_memory().to(self._device, non_blocking=True)
                for name, tensor in tensors.items()
            }
        trainer.wait_stream(self._stream)
        for tensor in moved.values():
            tensor.record_stream(trainer)
        return moved

    def nest(self, values: torch.Tensor, levels: list[torch.Tensor]) -> torch.Tensor:
        # Given the shortest and longest, attention kernels need not wait for the device to tell.
        lengths = self._originals.get(id(levels[0]), levels[0]).diff()
        return torch.nested.nested_tensor_from_jagged(
            values, levels[0], min_seqlen=int(lengths.min()), max_seqlen=int(lengths.max())
        )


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


def _usable(device: str | int | torch.device | None) -> torch.device | None:
    """`None` for the CPU, where the tensors already are."""
    if device is None:
        return None
    try:
        found = torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as cause:
        reason = str(cause).partition("\n")[0]
        raise SettingError(
            f"the device {device!r} is not available: {reason}\n"
            "help: leave out device to keep the tensors on the CPU"
        ) from cause
    return None if found.type == "cpu" else found
