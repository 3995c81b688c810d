"""A loader as a PyTorch `DataLoader`, for trainers."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch

from . import _callers
from ._adapter import Adapter
from ._epochs import Batches, Epochs
from ._errors import SettingError
from ._keyed import Keyed
from ._loader import Loader
from ._shapes import Names
from ._tensors import Device, Form

_NO_WORKERS = "leave it out: the loader has threads of its own, which `threads` counts"
_NO_SAMPLER = "leave it out: the spec orders the rows, and each rank gets its share"
_TORCH_OPTIONS = {
    "batch_size": "pass batch",
    "shuffle": "end the query with ORDER BY random()",
    "drop_last": 'pass last="drop"',
    "generator": "pass seed",
    "pin_memory": "leave it out, or pass device, whose copies are pinned",
    "sampler": _NO_SAMPLER,
    "batch_sampler": _NO_SAMPLER,
    "num_workers": _NO_WORKERS,
    "persistent_workers": _NO_WORKERS,
    "prefetch_factor": _NO_WORKERS,
    "worker_init_fn": _NO_WORKERS,
}


class DataLoader(Adapter, torch.utils.data.DataLoader[Any]):
    """Whole batches, for a loop of your own or for Lightning, Accelerate or transformers.

    Each rank gets its share of the rows, each epoch has its own order, and a trainer's checkpoint
    resumes at the next batch. It takes the arguments of `sql_loader.torch.Dataset`, and:

    Args:
        collate_fn: Is called on each whole batch, and gives what the loop gets.
    """

    # Accelerate's `save_state` and `load_state` look for this.
    use_stateful_dataloader = True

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
        collate_fn: Callable[[Any], Any] | None = None,
        **arguments: Any,
    ) -> None:
        # Lightning makes a loader again from its public attributes, which are not our arguments.
        epochs = arguments.get("dataset")
        if not isinstance(epochs, Epochs):
            form = Form(device, nested, tensordict, features, label, keyed)
            epochs = Epochs(Loader(spec, framework="torch", **_ours(arguments)), form)
        super().__init__(epochs, batch_size=None, collate_fn=collate_fn or _unchanged)
        self.spec, self._epochs, self._loader = spec, epochs, epochs.loader
        self.sampler.set_epoch = epochs.set_count

    def __iter__(self) -> Iterator[Any]:
        return Batches(self._epochs, self.collate_fn)

    def __len__(self) -> int:
        """The batches of a whole epoch, on every rank, wherever a loaded state stands."""
        return len(self._epochs)

    def __getitems__(self, indices: list[int]) -> NoReturn:
        raise SettingError(
            "a sql_loader.torch.DataLoader gives whole batches, and is being used as a dataset\n"
            "help: loop over it directly; with transformers, use sql_loader.huggingface.Trainer"
        )

    @property
    def generator(self) -> torch.Generator:
        """For Accelerate's copies of this loader, which would draw from the one that dropout uses.

        It is not kept, since one cannot be sent to a spawned process.
        """
        return torch.Generator()

    @generator.setter
    def generator(self, _: object) -> None:
        pass

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks before it wraps a loader, and that is all that it tells one."""
        if (accelerator := _callers.accelerate("Accelerator")) is not None:
            caller = next(_callers.frames("accelerate."))
            self._prepare(accelerator, caller.f_locals.get("device_placement"))
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    def _prepare(
        self, accelerator: Any, moves: bool | None = None, model_parallel: int | None = None
    ) -> None:
        from . import _accelerate

        self._epochs.check_has_length("Accelerate")
        self.loader._take_place(_accelerate.place(accelerator, model_parallel))
        _accelerate.allow_uneven_batches(accelerator)
        moves = accelerator.device_placement if moves is None else moves
        self._epochs.is_prepared = True
        self._epochs.device = accelerator.device if moves else torch.device("cpu")

    @property
    def loader(self) -> Loader:
        """The `Loader` beneath, for its `tensors`, `describe` and `prepare`."""
        return self._loader

    def epochs(self) -> range:
        """The epochs still to run, of those that the settings `epoch` and `epochs` ask for."""
        return self.loader.epochs()

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass give `epoch`. A loaded state of that epoch keeps its place."""
        self._epochs.set_epoch(epoch)

    def seek(self, step: int) -> None:
        """Makes the next loop start at `step` of the current epoch, counted from 0."""
        self._epochs.seek(step)

    def state_dict(self) -> dict[str, Any]:
        """Where the run stands, after the last batch given. It is the same on every rank."""
        return self._epochs.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from `state`."""
        self._epochs.load_state_dict(state)


def _ours(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments.pop("framework", "torch") != "torch":
        raise SettingError("a DataLoader gives torch tensors\nhelp: use sql_loader.Loader")
    for name, cure in _TORCH_OPTIONS.items():
        is_ours = name == "shuffle" and isinstance(arguments.get(name), str)
        if not is_ours and arguments.pop(name, None) not in (None, 0):
            raise SettingError(
                f"sql_loader.torch.DataLoader does not take torch's {name}\nhelp: {cure}"
            )
    return arguments


def _unchanged(batch: Any) -> Any:
    return batch


DataLoader.__module__ = "sql_loader.torch"
