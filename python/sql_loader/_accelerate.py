"""What Accelerate's own wrapper does for a loader, for one that shares out its rows itself."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.state import GradientState
from accelerate.utils import gather, recursively_apply

from ._model_inputs import take_rows


class Step:
    """The batch in hand. To `GradientState`, which `accumulate` asks, it is the active loader."""

    # Accelerate would cut the last gathered batch down to this, were it above 0.
    remainder = 0

    def __init__(self, batches: object) -> None:
        self.end_of_dataloader = False
        self.rows = 0
        # Those that are no copies, made by `last="pad"` or for `skip_rows`.
        self.real: Sequence[int] = ()
        state = GradientState()
        state._add_dataloader(self)
        # A loop that is broken off must not stay the active one.
        self.end = weakref.finalize(batches, state._remove_dataloader, self)
        self.end.atexit = False

    @property
    def real_rows(self) -> int:
        return len(self.real)

    @staticmethod
    def active() -> "Step | None":
        step = GradientState().active_dataloader
        return step if isinstance(step, Step) else None


def place(accelerator: Any, model_parallel: int | None = None) -> tuple[int, int]:
    """The rank and world for data. Neighbours that hold parts of one model need the same batch."""
    if model_parallel is None:
        mesh = accelerator._prepare_device_mesh()
        parts = [name for name in ("tp", "cp") if mesh and name in mesh.mesh_dim_names]
        model_parallel = int(np.prod([mesh[name].size() for name in parts]))
    return accelerator.process_index // model_parallel, accelerator.num_processes // model_parallel


def allow_uneven_batches(accelerator: Any) -> None:
    """Accelerate gathers only equal shapes, which it gets by repeating rows. We repeat none."""
    accelerator.gather = _gather
    accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)


def _gather(tensor: Any) -> Any:
    return recursively_apply(_gather_rows, tensor, error_on_other_type=True)


def _gather_rows(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim == 0:
        return gather(tensor)
    counts = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
    most = max(counts)
    if most == 0:
        return tensor
    if min(counts) == most:
        return gather(tensor)
    filled = torch.cat([tensor, tensor.new_zeros(most - len(tensor), *tensor.shape[1:])])
    parts = gather(filled).split(most)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    # Decided first, since a list that loses all its rows would pass for tensors on that rank.
    use_gather_object = use_gather_object or not _is_tensors(input_data)
    if (step := Step.active()) and step.real_rows < step.rows:
        input_data = _without_copies(input_data, step, use_gather_object)
    return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)


def _is_tensors(data: Any) -> bool:
    if isinstance(data, Mapping | list | tuple):
        return all(map(_is_tensors, data.values() if isinstance(data, Mapping) else data))
    return isinstance(data, torch.Tensor)


def _without_copies(data: Any, step: Step, is_objects: bool) -> Any:
    def cut(rows: Any) -> Any:
        has_rows = isinstance(rows, list | tuple) or getattr(rows, "ndim", 0) > 0
        return take_rows(rows, step.real) if has_rows and len(rows) == step.rows else rows

    return cut(data) if is_objects else recursively_apply(cut, data)
