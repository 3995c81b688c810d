"""Which rank this process is, and its share of the machine's cores."""

import os
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

from . import _lightning, _native
from ._errors import SettingError

# A rank and its world.
Place: TypeAlias = tuple[int, int]
# What the launcher said, and the place that a trainer gave the process instead.
Override: TypeAlias = tuple[Place | None, Place]

# How many loaders of each job this process has compared.
_compared: Counter[int] = Counter()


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


def _distributed() -> Any:
    # A process that has not imported torch has no process group, so torch is never imported here.
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def has_group() -> bool:
    """A worker must not speak through the connection that it has inherited."""
    return _distributed() is not None and not data_loader_worker()


def compare_files(job_and_files: tuple[int, int] | None) -> str | None:
    """What is wrong, if another rank sees other files.

    It goes through the group's store and no collective, so a rank with no loader holds up none.
    """
    if job_and_files is None:
        return None
    (job, files), distributed = job_and_files, _distributed()
    _compared[job] += 1
    key, rank = f"sql_loader/{job}/{_compared[job]}", distributed.get_rank()
    store = distributed.distributed_c10d._get_default_store()
    first, theirs = store.compare_set(key, "", f"{rank} {files}").decode().split()
    if theirs == str(files):
        return None
    return (
        f"ranks {first} and {rank} see different files, so they would share some rows and miss "
        "others\nhelp: give every rank the same as_of, a time before the job started"
    )


def launched() -> Place | None:
    if distributed := _distributed():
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
