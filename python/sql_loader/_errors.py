"""One exception for each way to fail. The messages are the `loader` program's."""

from typing import Any


class Error(Exception):
    """The base of everything that a loader raises."""


class SpecError(Error, ValueError):
    """The spec is wrong: its syntax, a name, a type, a parameter, or a path with no files."""


class SettingError(Error, ValueError):
    """A setting or an argument of a call is wrong."""


class DataError(Error):
    """The data is wrong: a damaged file, a null, a value that does not fit its type."""


class MemoryLimitError(Error, MemoryError):
    """Something that cannot spill does not fit in the memory limit."""


class StorageError(Error, OSError):
    """Reading or writing failed, or the spill disk is full."""


class StateError(Error):
    """Stored state is damaged, or belongs to another spec, other parameters or other files."""


class ClosedError(Error):
    """The loader was closed, or the pass was interrupted."""


class InternalError(Error):
    """A fault in this package."""


class LoaderWarning(UserWarning):
    """Something that the `loader` program would warn of."""


class Misuse(Exception):
    """A problem and its cure, for the native loader, which says where in the spec it is."""


def needs_pyarrow(why: str) -> Any:
    try:
        import pyarrow
    except ImportError as cause:
        raise ImportError(f"{why}\nhelp: pip install pyarrow") from cause
    return pyarrow


# Tracebacks and pickles name them as users import them.
for _class in (Error, *Error.__subclasses__(), LoaderWarning):
    _class.__module__ = "sql_loader"
