"""Which rank this process is, and its share of the machine's cores."""

import os
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

from . import _lightning, _native
from ._errors import SettingError

# A rank and its world.
Place: TypeAlias = tuple[int, int]
# What the launcher said, and the place that a trainer gave the process instead.
Override: TypeAlias = tuple[Place | None, Place]


def data_loader_worker() -> Any:
    """PyTorch's `WorkerInfo`, if this process is a worker of a `DataLoader`."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info and get_worker_info()


def defaults(settings: Mapping[str, Any], override: Override | None) -> dict[str, int]:
    """`rank`, `world` and `threads` as the launcher has them, for a caller that gave `settings`."""
    ranks_here = _number("LOCAL_WORLD_SIZE")
    chosen = {}
    is_placed = "world" in settings and ("rank" in settings or settings["world"] == 1)
    if not is_placed and (place := _place(override)):
        rank, world = place
        if settings.get("world", world) != world:
            raise SettingError(
                f"world is {settings['world']}, and this job has {world} processes\n"
                "help: pass rank too"
            )
        chosen = {"rank": rank, "world": world}
        if os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
            ranks_here = ranks_here or (launched() or place)[1]
    if ranks_here:
        chosen["threads"] = max(1, _native.cores() // ranks_here)
    return chosen


def _place(override: Override | None) -> Place | None:
    found = launched()
    return override[1] if override and override[0] == found else found


def launched() -> Place | None:
    # A process that has not imported torch has no process group, so torch is never imported here.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, world = _number("RANK"), _number("WORLD_SIZE")
    if rank is not None and world is not None:
        return rank, world
    if (rank or (world or 1) > 1) and not _lightning.is_launching():
        raise SettingError(
            "only one of RANK and WORLD_SIZE is set\nhelp: set both, or pass rank and world"
        )
    return None


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise SettingError(f"the environment's {name} must be a whole number, not {text!r}")
    return int(text) if text else None
