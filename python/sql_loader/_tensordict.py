"""A batch as a `TensorDict`."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict
from torch.utils.data import default_convert

from ._errors import SettingError
from ._frameworks import Batch


class BatchDict(TensorDict):
    """A `TensorDict` that passes through a `DataLoader` with no `collate_fn`."""

    def __iter__(self) -> Iterator[Any]:
        # default_convert copies a mapping, and then iterates it for keys to convert. A TensorDict
        # would give it rows, and fail; its entries are tensors already.
        if sys._getframe(1).f_code is default_convert.__code__:
            return iter(())
        rows: Iterator[Any] = super().__iter__()
        return rows


def as_tensordict(batch: Batch, device: torch.device | None) -> BatchDict:
    for name in batch:
        if name.endswith("__offsets2"):
            raise SettingError(
                f"{name.removesuffix('__offsets2')!r} is ragged on several levels, which a "
                "TensorDict cannot hold\nhelp: select it without ragged(), to have it padded"
            )
    sizes = [len(each) if isinstance(each, list) else each.size(0) for each in batch.values()]
    entries = {
        name: NonTensorStack(*each) if isinstance(each, list) else each
        for name, each in batch.items()
    }
    # Tensors about a whole batch, such as __cu_seqlens, leave no axis that all share.
    shared = sizes[:1] if len(set(sizes)) == 1 else []
    return BatchDict(entries, batch_size=shared, device=device)
