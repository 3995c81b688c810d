"""Tables that a callable gives as a stream, each time that they are read."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ._errors import DataError, Misuse, SettingError, needs_pyarrow

if TYPE_CHECKING:
    import pyarrow


class Stream:
    """What `stream` gives."""

    def __init__(self, open: Callable[[], Any], version: str | None) -> None:
        self.open, self.version = open, version


def stream(open: Callable[[], Any], *, version: str | int | None = None) -> Stream:
    """Says more of a table than `tables={"name": open}` does.

    Args:
        open: Gives the same rows in the same order each time: an Arrow stream, or an iterable of
            batches or tables. It is called, and read, on any thread.
        version: What a cache and a state know the rows by. Change it whenever they change.
    """
    if not callable(open):
        raise SettingError(f"a stream must be callable, and this is a {type(open).__name__}")
    needs_pyarrow("a stream is read through pyarrow")
    return Stream(open, None if version is None else str(version))


class Source:
    """A stream as one native loader reads it."""

    def __init__(self, name: str, table: Stream) -> None:
        self._open = table.open
        try:
            self._schema, batches = _opened(self._open())
        except Misuse as cause:
            raise DataError(f"the table {name!r}: {cause.args[0]}\nhelp: {cause.args[1]}") from None
        # Opening may be costly, and may have taken a batch, so the first read goes on from here.
        self._unread = [batches]

    def schema(self) -> object:
        return self._schema.__arrow_c_schema__()

    def batches(self) -> Iterator[tuple[object, object]]:
        for batch in self._unread.pop() if self._unread else _opened(self._open(), self._schema)[1]:
            if not batch.schema.equals(self._schema):
                kinds = [
                    zip(it.names, map(str, it.types), strict=True)
                    for it in (batch.schema, self._schema)
                ]
                raise Misuse(
                    f"a batch has the columns {dict(kinds[0])}, and the first had {dict(kinds[1])}",
                    "give all batches one schema",
                )
            yield batch.__arrow_c_array__()


def _opened(
    rows: Any, known: "pyarrow.Schema | None" = None
) -> "tuple[pyarrow.Schema, Iterator[pyarrow.RecordBatch]]":
    if _is_arrow(rows):
        reader = _reader(rows)
        return reader.schema, iter(reader)
    readers = map(_reader, rows if isinstance(rows, Iterable) else [rows])
    if (first := next(readers, None)) is not None:
        return first.schema, itertools.chain(first, itertools.chain.from_iterable(readers))
    if known is None:
        raise Misuse("it gave no batch, so it has no columns", "give a RecordBatchReader")
    return known, iter(())


def _is_arrow(rows: Any) -> bool:
    return hasattr(type(rows), "__arrow_c_stream__")


def _reader(rows: Any) -> "pyarrow.RecordBatchReader":
    import pyarrow as pa

    if not _is_arrow(rows):
        raise Misuse(
            f"it gave a {type(rows).__name__}, which has no __arrow_c_stream__",
            "give a pyarrow RecordBatchReader, or yield batches, tables or DataFrames",
        )
    # Through the C interface, an exception of the caller's would become text.
    return (
        rows if isinstance(rows, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(rows)
    )
