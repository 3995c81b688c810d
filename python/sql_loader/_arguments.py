"""A loader's arguments, in a form that pickles and can be opened again in another process."""

import datetime
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from . import _native
from ._errors import DataError, SettingError
from ._functions import Function, named_functions
from ._progress import Progress
from ._streams import Source, Stream, stream

_STARTS_AS_SQL = re.compile(r"\s*(--|/\*|\(|(select|with|set|create|from|values)[\s(*'])", re.I)


class Arguments:
    # For one that an earlier release pickled.
    functions: Sequence[tuple[str, Function]] = ()

    def __init__(
        self,
        spec: str | os.PathLike[str],
        params: Mapping[str, Any],
        tables: Mapping[str, Any],
        functions: Mapping[str, Any],
        settings: Mapping[str, Any],
    ) -> None:
        if not isinstance(spec, str | os.PathLike):
            raise SettingError(f"a spec is a path or SQL text, not {type(spec).__name__}")
        self.spec = spec if isinstance(spec, str) and not _is_path(spec) else Path(spec)
        self.folder = Path.cwd()
        self.params = _named("params", params)
        self.tables = [(name, _table(name, table)) for name, table in _named("tables", tables)]
        self.settings = {name: value for name, value in settings.items() if value is not None}
        self.functions = named_functions(_named("functions", functions))
        for name in sorted({"transform", "transforms", "map"} & set(self.settings)):
            raise SettingError(
                f"a loader takes no {name}: its spec calls your function on columns\n"
                'help: pass functions={"f": f}, and write SELECT f(x) AS x; f takes and gives '
                "pyarrow arrays, and sql_loader.function(f, late=True) runs it anew on each batch"
            )
        for name, table in self.tables if "cache" in self.settings else ():
            if isinstance(table, Stream) and table.version is None:
                raise SettingError(
                    f"the cache could not tell when the rows of the table {name!r} change\n"
                    'help: pass sql_loader.stream(open, version="1"), and change that with them'
                )
        if isinstance(as_of := self.settings.get("as_of"), datetime.datetime):
            # To Python, one with no zone is local time.
            self.settings["as_of"] = as_of.astimezone(datetime.timezone.utc)
        if isinstance(shares := self.settings.get("shares"), Mapping):
            self.settings["shares"] = {str(step): each for step, each in shares.items()}
        if "skip_rows" in self.settings:
            self.settings["skip_rows"] = _places(self.settings["skip_rows"], self.folder)

    @property
    def calls_python(self) -> bool:
        return bool(self.functions) or any(isinstance(it, Stream) for _, it in self.tables)

    def given(self, defaults: Mapping[str, int]) -> tuple[Any, ...]:
        """As the native half takes them."""
        spec = self.spec
        if isinstance(spec, Path) and Path.cwd() != self.folder:
            spec = self.folder / spec
        settings = list(self.settings.items())
        tables = [
            (name, (Source(name, it), it.version or "none") if isinstance(it, Stream) else it)
            for name, it in self.tables
        ]
        return spec, self.params, settings, list(defaults.items()), tables, list(self.functions)

    def open(self, defaults: Mapping[str, int], progress: Progress) -> _native.Loader:
        try:
            return _native.Loader(self.given(defaults), progress)
        finally:
            progress.clear()


def _is_path(spec: str) -> bool:
    if os.path.isfile(spec):
        return True
    return not _STARTS_AS_SQL.match(spec) and re.fullmatch(r"\S+|.*\.sql", spec, re.I) is not None


def _is_trace(table: Any) -> bool:
    return "row" in getattr(table, "column_names", getattr(table, "columns", ()))


def _places(places: Any, folder: Path) -> Any:
    """Traces, a column or any collection as a list, and a path as one that survives `chdir`."""
    if isinstance(places, list | tuple) and places and all(map(_is_trace, places)):
        return [place for trace in places for place in _places(trace, folder)]
    if _is_trace(places):
        places = places["row"]
    if hasattr(places, "to_pylist"):
        return places.to_pylist()
    if hasattr(places, "to_list"):
        return places.to_list()
    if isinstance(places, str | os.PathLike) and os.path.isfile(folder / places):
        return folder / places
    return list(places) if isinstance(places, Set | range | Iterator) else places


def _named(argument: str, items: Mapping[str, Any]) -> list[tuple[str, Any]]:
    if not isinstance(items, Mapping) or not all(isinstance(name, str) for name in items):
        raise SettingError(f"{argument} must be a dict whose keys are names")
    return list(items.items())


def _table(name: str, table: Any) -> _native.Table | Stream | str:
    if isinstance(table, Stream):
        return table
    if isinstance(table, str | os.PathLike):
        path = os.fspath(table)
        return path if "://" in path else os.path.abspath(os.path.expanduser(path))
    if not hasattr(type(table), "__arrow_c_stream__"):
        if callable(table):
            return stream(table)
        raise SettingError(
            f"the table {name!r} is a {type(table).__name__}, which has no __arrow_c_stream__\n"
            "help: pass a pandas or Polars DataFrame, a pyarrow Table, a path, or a function that "
            "gives a stream of batches"
        )
    try:
        return _native.Table(table.__arrow_c_stream__())
    except (DataError, TypeError, ValueError, NotImplementedError) as cause:
        raise DataError(f"cannot read the table {name!r}: {cause}") from cause
