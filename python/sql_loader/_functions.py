"""The caller's functions, which a spec calls on pyarrow arrays."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ._errors import Misuse, SettingError, needs_pyarrow

if TYPE_CHECKING:
    import pyarrow

_STATE_IT = "state it, as in sql_loader.function(f, returns=pyarrow.list_(pyarrow.int32()))"

Capsules = tuple[object, object]


class Function:
    """What `function` gives."""

    def __init__(
        self, run: Callable[..., Any], returns: Any, late: bool, version: str | None
    ) -> None:
        self.run, self.returns, self.late, self.version = run, returns, late, version
        try:
            self._draws = "rng" in inspect.signature(run).parameters
        except ValueError:
            # Some functions that are written in C have no signature.
            self._draws = False
        if self._draws and not late:
            raise SettingError(
                "a function that takes rng draws anew in each epoch, so it must be late\n"
                "help: pass sql_loader.function(f, late=True), or give it random() in the spec"
            )

    def _type(self, empty: list[Capsules]) -> object:
        """That of the result: as it was stated, or else as it is for no rows."""
        import pyarrow as pa

        if self.returns is not None:
            return self.returns.__arrow_c_schema__()
        try:
            found = _as_array(self._call(empty, 0 if self._draws else None), None).type
        except Exception as cause:
            problem = f"its type is found by calling it on no rows, which raised {cause!r}"
            raise Misuse(problem, _STATE_IT) from cause
        if pa.types.is_null(_levels(found)[-1]):
            raise Misuse("its type is found by calling it on no rows, which gave none", _STATE_IT)
        return found.__arrow_c_schema__()

    def _run(self, arguments: list[Capsules], returns: object, seed: int | None) -> Capsules:
        import pyarrow as pa

        result = self._call(arguments, seed)
        wanted = pa.field(_Exported(returns, None)).type
        try:
            array = _as_array(result, wanted)
            if array.type != wanted and _may_cast(array.type, wanted):
                array = array.cast(wanted)
        except (pa.ArrowException, TypeError, OverflowError) as cause:
            raise Misuse(
                f"it gave a {type(result).__name__} that is no array of {wanted}: {cause}",
                "give a pyarrow or NumPy array, or a list, with a value for each row",
            ) from cause
        capsules: Capsules = array.__arrow_c_array__()
        return capsules

    def _call(self, arguments: list[Capsules], seed: int | None) -> Any:
        import pyarrow as pa

        arrays = [pa.array(_Exported(*capsules)) for capsules in arguments]
        return self.run(*arrays, **({} if seed is None else {"rng": np.random.default_rng(seed)}))


def function(
    run: Callable[..., Any],
    *,
    returns: "pyarrow.DataType | str | None" = None,
    late: bool = False,
    version: str | int | None = None,
) -> Function:
    """Says more of a function than `functions={"name": run}` does.

    Args:
        run: Takes a pyarrow array for each argument, and gives a value for each row: a pyarrow or
            NumPy array, or a list. If it has a parameter `rng`, that is a seeded NumPy generator.
        returns: The type of its values, or a name such as `"float32"`. Without it, `run` is called
            on no rows to find that.
        late: Runs it on each batch, in every epoch. Otherwise it runs once, and is stored.
        version: What a cache knows it by, beside its name. Change it whenever its results change.
    """
    if not callable(run):
        raise SettingError(f"a function must be callable, and this is a {type(run).__name__}")
    pa = needs_pyarrow("a function takes pyarrow arrays")
    if returns is not None and not isinstance(returns, pa.DataType):
        try:
            is_name = isinstance(returns, str)
            returns = pa.type_for_alias(returns) if is_name else pa.from_numpy_dtype(returns)
        except (ValueError, TypeError, NotImplementedError):
            raise SettingError(f"returns must be a pyarrow type, not {returns!r}") from None
    return Function(run, returns, bool(late), None if version is None else str(version))


def named_functions(functions: list[tuple[str, Any]]) -> list[tuple[str, Function]]:
    names = [name.lower() for name, _ in functions]
    for name in names:
        is_plain = re.fullmatch(r"[a-z][a-z0-9_]*", name)
        if not is_plain or name in ("pad", "ragged", "random", "columns", "unnest"):
            raise SettingError(f"a function cannot be named {name!r}")
        if names.count(name) > 1:
            raise SettingError(f"two functions are named {name!r}, since SQL ignores the case")
    return [(name, it if isinstance(it, Function) else function(it)) for name, it in functions]


class _Exported:
    """Capsules from Rust, in the form that pyarrow takes."""

    def __init__(self, schema: object, array: object) -> None:
        self._schema, self._array = schema, array

    def __arrow_c_schema__(self) -> object:
        return self._schema

    def __arrow_c_array__(self, requested_schema: object = None) -> Capsules:
        return self._schema, self._array


def _as_array(result: Any, wanted: "pyarrow.DataType | None") -> "pyarrow.Array":
    import pyarrow as pa

    if hasattr(type(result), "__arrow_c_stream__") and not isinstance(result, pa.RecordBatch):
        result = pa.chunked_array(result)
    if isinstance(result, pa.ChunkedArray):
        return result.combine_chunks()
    if isinstance(result, pa.RecordBatch):
        return result.to_struct_array()
    if isinstance(result, pa.Array):
        return result
    if isinstance(result, Mapping):
        return pa.RecordBatch.from_pydict(dict(result)).to_struct_array()
    if isinstance(result, list | tuple):
        # A stated type would cut 1.5 to 1 without a word, so numbers are cast afterwards.
        is_whole = wanted is not None and pa.types.is_integer(_levels(wanted)[-1])
        return pa.array(result, None if is_whole else wanted)
    if not hasattr(result, "__array__") or np.ndim(result) == 0:
        raise TypeError("it is not one value for each row")
    values = np.asanyarray(result)
    array = pa.array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _levels(data_type: "pyarrow.DataType") -> "list[pyarrow.DataType]":
    """Its lists from the outermost, and then what they hold."""
    import pyarrow as pa

    is_list = isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    is_list = is_list and not pa.types.is_map(data_type)
    return [data_type, *_levels(data_type.value_type)] if is_list else [data_type]


def _may_cast(found: "pyarrow.DataType", wanted: "pyarrow.DataType") -> bool:
    """Only within a kind of number, or from whole numbers. The cast checks that they fit."""
    import pyarrow as pa

    ours, theirs = _levels(found), _levels(wanted)
    if pa.types.is_null(ours[-1]):
        return len(ours) <= len(theirs)
    if len(ours) != len(theirs):
        return False
    if pa.types.is_struct(ours[-1]) and pa.types.is_struct(theirs[-1]):
        names = [[field.name for field in each[-1]] for each in (ours, theirs)]
        pairs = zip(ours[-1], theirs[-1], strict=False)
        return names[0] == names[1] and all(_may_cast(a.type, b.type) for a, b in pairs)
    is_whole, is_float = pa.types.is_integer, pa.types.is_floating
    return bool(
        ours[-1] == theirs[-1]
        or (is_whole(ours[-1]) and is_whole(theirs[-1]))
        or ((is_whole(ours[-1]) or is_float(ours[-1])) and is_float(theirs[-1]))
    )
