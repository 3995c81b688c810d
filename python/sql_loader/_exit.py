"""Ends the threads that call Python before the interpreter shuts down under them."""

import atexit
import os
import weakref
from typing import Protocol

from . import _native


class Exiting(Protocol):
    def _before_exit(self) -> None: ...


_watched: "weakref.WeakSet[Exiting]" = weakref.WeakSet()


def watch(item: Exiting) -> None:
    _watched.add(item)


@atexit.register
def _end_all() -> None:
    try:
        for item in list(_watched):
            item._before_exit()
    finally:
        _native.end_callbacks()


os.register_at_fork(after_in_child=_native.forget_callbacks)
