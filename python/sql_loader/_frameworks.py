"""Turns a batch's NumPy arrays into each framework's tensors, over the same memory.

The native half gives bfloat16 as its bits, in an int16 array.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from ._errors import DataError, SettingError

Batch: TypeAlias = dict[str, Any]
Framework: TypeAlias = Literal["numpy", "torch", "jax", "tensorflow", "paddle"]
Convert: TypeAlias = Callable[[NDArray[Any]], Any]


def converters(framework: str, tensors: Mapping[str, Mapping[str, Any]]) -> dict[str, Convert]:
    """A function for each tensor that needs one."""
    if framework not in _ADAPTERS:
        raise SettingError(f"framework must be one of {', '.join(_ADAPTERS)}, not {framework!r}")
    found = {name: _ADAPTERS[framework](name, info["dtype"]) for name, info in tensors.items()}
    return {name: convert for name, convert in found.items() if convert}


def checked_cast(name: str, array: NDArray[Any], dtype: str, cure: str) -> NDArray[Any]:
    """`array` as other integers, which must hold every value."""
    limits = np.iinfo(dtype)
    for value in (int(array.min(initial=0)), int(array.max(initial=0))):
        if not limits.min <= value <= limits.max:
            raise DataError(f'"{name}" holds {value}, which does not fit in {dtype}\nhelp: {cure}')
    return array.astype(dtype)


def fit_for_jax(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """Outside its 64-bit mode, JAX would keep the low 32 bits of an integer and say nothing."""
    import jax

    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype or dtype.kind not in "iu":
        return array
    cure = 'call jax.config.update("jax_enable_x64", True), or make it smaller in the spec'
    return checked_cast(name, array, dtype.name, cure)


def _numpy(name: str, dtype: str) -> Convert | None:
    if dtype != "bfloat16":
        return None
    try:
        from ml_dtypes import bfloat16
    except ImportError:
        raise SettingError(
            f'"{name}" is bfloat16, which NumPy lacks\n'
            "help: install ml_dtypes, or choose another framework or float"
        ) from None
    return lambda array: array.view(bfloat16)


def _torch(name: str, dtype: str) -> Convert:
    import torch

    if dtype == "bfloat16":
        return lambda array: torch.from_numpy(array).view(torch.bfloat16)
    return cast(Convert, torch.from_numpy)


def _jax(name: str, dtype: str) -> Convert:
    import jax

    if dtype == "bfloat16":
        return lambda array: jax.device_put(array.view(jax.dtypes.bfloat16))
    return lambda array: jax.device_put(fit_for_jax(name, array))


def _tensorflow(name: str, dtype: str) -> Convert:
    import tensorflow as tf

    def shared(array: NDArray[Any]) -> Any:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())

    if dtype == "bfloat16":
        return lambda array: tf.bitcast(shared(array), tf.bfloat16)
    return shared


def _paddle(name: str, dtype: str) -> Convert:
    import paddle

    def shared(array: NDArray[Any]) -> Any:
        return paddle.utils.dlpack.from_dlpack(array.__dlpack__())

    if dtype == "bfloat16":
        return lambda array: shared(array).view("bfloat16")
    # Paddle computes with no unsigned type but uint8, and takes uint16 for bfloat16.
    if signed := {"uint16": "int32", "uint32": "int64", "uint64": "int64"}.get(dtype):
        cure = "make it smaller in the spec, for instance with hash_bucket"
        return lambda array: shared(checked_cast(name, array, signed, cure))
    return shared


_ADAPTERS: dict[str, Callable[[str, str], Convert | None]] = {
    "numpy": _numpy,
    "torch": _torch,
    "jax": _jax,
    "tensorflow": _tensorflow,
    "paddle": _paddle,
}
