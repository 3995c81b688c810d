"""A training-data loader: SQL in, shuffled and padded tensors out, inside a memory limit.

`Loader` serves any framework. The modules `torch`, `huggingface` and `keras` adapt it to trainers.
`Transform` applies the same spec to requests.
"""

import importlib
from types import ModuleType

from ._errors import (
    ClosedError,
    DataError,
    Error,
    InternalError,
    LoaderWarning,
    MemoryLimitError,
    SettingError,
    SpecError,
    StateError,
    StorageError,
)
from ._functions import function
from ._loader import Loader
from ._native import VERSION
from ._streams import stream
from ._transform import Transform

__version__ = VERSION
__all__ = [
    "ClosedError",
    "DataError",
    "Error",
    "InternalError",
    "Loader",
    "LoaderWarning",
    "MemoryLimitError",
    "SettingError",
    "SpecError",
    "StateError",
    "StorageError",
    "Transform",
    "function",
    "stream",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("huggingface", "keras", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
