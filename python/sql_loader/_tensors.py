"""The form in which PyTorch gets a batch: its device, its nested tensors, and its pairs."""

from typing import Any, TypeAlias

import torch
from torch.utils.data import get_worker_info

from ._errors import SettingError
from ._frameworks import Batch
from ._keyed import Groups, Keyed, checked_groups, join_keyed
from ._shapes import Names, join_ragged, listed, split

Device: TypeAlias = str | int | torch.device | None


class Form:
    # For a pickle from a release without this option.
    keyed: Groups | None = None

    def __init__(
        self,
        device: Device,
        nested: bool,
        tensordict: bool,
        features: Names,
        label: Names,
        keyed: Keyed,
    ) -> None:
        self.device = _usable(device)
        self.nested, self.tensordict = nested or tensordict, tensordict
        self.features, self.label = features, label
        self.keyed = checked_groups(keyed)
        if self.keyed and tensordict:
            raise SettingError(
                "keyed cannot be used with tensordict, since a group has no axis of rows\n"
                "help: leave out tensordict; nested=True still joins the other ragged columns"
            )


class Former:
    """Forms the batches of one pass, on the device that is current when it is made."""

    def __init__(self, form: Form, default_device: torch.device | None = None) -> None:
        self._form = form
        self._device = _current(form.device or default_device)
        self._stream: Any = None

    def __call__(self, batch: Batch) -> Any:
        form = self._form
        if form.keyed:
            # Before the move, so that a group takes two copies however many keys it has.
            batch = join_keyed(batch, form.keyed, [*listed(form.features), *listed(form.label)])
        moved = self._move(batch)
        if form.nested:
            on_cpu = {id(moved[name]): batch[name] for name in batch}
            moved = join_ragged(
                moved, lambda values, levels: _nest(values, levels[0], on_cpu), max_levels=1
            )
        group = self._as_tensordict if form.tensordict else dict
        return split(moved, form.features, form.label, group)

    def _move(self, batch: Batch) -> Batch:
        if self._device is None:
            return batch
        if get_worker_info():
            raise SettingError(
                f"a worker cannot send tensors on {self._device}\n"
                "help: use num_workers=0, or leave out device and pass pin_memory=True"
            )
        groups = {name: self._move(each) for name, each in batch.items() if isinstance(each, dict)}
        tensors = {name: each for name, each in batch.items() if isinstance(each, torch.Tensor)}
        batch = batch | groups
        if self._device.type == "cuda":
            return batch | self._to_cuda(tensors)
        return batch | {name: tensor.to(self._device) for name, tensor in tensors.items()}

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

    def _as_tensordict(self, batch: Batch) -> Any:
        from ._tensordict import as_tensordict

        return as_tensordict(batch, self._device)


def _nest(
    values: torch.Tensor, offsets: torch.Tensor, on_cpu: dict[int, torch.Tensor]
) -> torch.Tensor:
    # Given the shortest and longest, attention kernels need not wait for the device to tell.
    lengths = on_cpu[id(offsets)].diff()
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, min_seqlen=int(lengths.min()), max_seqlen=int(lengths.max())
    )


def _usable(device: Device) -> torch.device | None:
    if device is None:
        return None
    try:
        asked = torch.device(device)
        # Trying a GPU would take memory on it from every rank, and forbid a later fork.
        if asked.type != "cuda":
            torch.empty(0, device=asked)
        elif (asked.index or 0) >= torch.cuda.device_count():
            raise RuntimeError(f"torch finds {torch.cuda.device_count()} CUDA devices")
    except (AssertionError, ImportError, RuntimeError, TypeError) as cause:
        reason = str(cause).partition("\n")[0]
        raise SettingError(
            f"the device {device!r} is not available: {reason}\n"
            "help: leave out device to keep the tensors on the CPU"
        ) from cause
    return asked


def _current(device: torch.device | None) -> torch.device | None:
    """`None` for the CPU, where the tensors already are."""
    if device is None or device.type == "cpu":
        return None
    if device.index is not None or get_worker_info():
        return device
    if device.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.empty(0, device=device).device
