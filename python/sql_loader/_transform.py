"""The training spec, applied to requests."""

import json
import os
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _native
from ._arguments import Arguments
from ._errors import DataError, SettingError
from ._frameworks import Batch, Framework, converters
from ._functions import Function
from ._progress import Progress, warn


class Transform:
    """Plans a spec once, and gives the tensors of training for the rows of each request.

    Many threads may call it. A pickled or forked copy plans again.

    Args:
        spec: The path of the training spec, or its SQL.
        fitted: The folder that training wrote with `save_fitted`. It also has the columns' types.
        input: The table, alias, view or parameter that requests stand in for. A spec that reads
            one table needs none.
        params: As for a `Loader`, and so are `tables`, `functions` and `framework`.
        settings: As in training. `tensors` picks the outputs, and with them the columns that a
            request needs. Those about epochs have no effect.
    """

    def __init__(
        self,
        spec: str | os.PathLike[str],
        fitted: str | os.PathLike[str] | None = None,
        input: str | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        tables: Mapping[str, Any] | None = None,
        functions: Mapping[str, Callable[..., Any] | Function] | None = None,
        framework: Framework = "numpy",
        **settings: Any,
    ) -> None:
        if not isinstance(input, str | None):
            raise SettingError(f"input is the name of a table, not a {type(input).__name__}")
        if isinstance(fitted, str | os.PathLike):
            fitted = os.path.abspath(fitted)
        params, tables, functions = ({} if it is None else it for it in (params, tables, functions))
        arguments = Arguments(spec, params, tables, functions, settings | {"fitted": fitted})
        self.__setstate__((arguments, input, framework))

    def __setstate__(self, state: tuple[Arguments, str | None, Framework]) -> None:
        self._state = arguments, input, framework = state
        native = _native.Transform(arguments.given({}), input, Progress(False))
        self._tensors = {info.pop("name"): info for info in json.loads(native.tensors())}
        self._converters = converters(framework, self._tensors)
        self._native, self._process = native, os.getpid()
        warn(native.take_warnings())

    def __getstate__(self) -> tuple[Arguments, str | None, Framework]:
        return self._state

    def __repr__(self) -> str:
        spec = textwrap.shorten(str(self._state[0].spec), 80, placeholder=" …")
        return f"<sql_loader.Transform {spec!r}>"

    def __call__(self, rows: Any) -> Batch:
        """One batch, in the order of `rows`.

        Args:
            rows: A list of dicts, one dict, a DataFrame, an Arrow table, or the path of a file.
        """
        native = self._current()
        batch = native.apply(_request(rows))
        if messages := native.take_warnings():
            warn(messages)
        for name, convert in self._converters.items():
            if name in batch:
                batch[name] = convert(batch[name])
        return batch

    @property
    def columns(self) -> dict[str, str]:
        """The columns that a request must have, with their types in training."""
        return dict(self._current().columns())

    @property
    def tensors(self) -> dict[str, dict[str, Any]]:
        """The `dtype` and `axes` of each tensor, by its name."""
        return self._tensors

    def _current(self) -> _native.Transform:
        # A forked child would share the parent's spill files.
        if self._process != os.getpid():
            self.__setstate__(self._state)
        return self._native


def _request(rows: Any) -> object:
    if isinstance(rows, list | str | os.PathLike):
        return rows
    if isinstance(rows, Mapping):
        return [rows]
    if hasattr(type(rows), "__arrow_c_stream__"):
        try:
            return _native.Table(rows.__arrow_c_stream__())
        except (TypeError, ValueError, NotImplementedError) as cause:
            raise DataError(f"cannot read the request: {cause}") from cause
    if isinstance(rows, Iterable) and not isinstance(rows, bytes):
        return list(rows)
    raise DataError(
        f"a request cannot be a {type(rows).__name__}\n"
        "help: pass a list of dicts, a DataFrame, an Arrow table or the path of a file"
    )
