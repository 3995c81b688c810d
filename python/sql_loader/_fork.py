"""Makes the process safe to fork while loaders are running.

A child gets its parent's locks but not the threads that hold or wait for them. So every loader's
threads are ended first; its passes go on where they stood at their next batch.
"""

import os
import threading
import weakref
from typing import Protocol


class Forkable(Protocol):
    def _before_fork(self) -> None: ...

    def _after_fork(self, in_child: bool) -> None: ...


_watched: "weakref.WeakSet[Forkable]" = weakref.WeakSet()
_prepared: list[Forkable] = []
_lock = threading.RLock()


def watch(item: Forkable) -> None:
    with _lock:
        _watched.add(item)


def _before() -> None:
    _lock.acquire()
    for item in list(_watched):
        _prepared.append(item)
        item._before_fork()


def _after(in_child: bool) -> None:
    global _lock
    while _prepared:
        _prepared.pop()._after_fork(in_child)
    if in_child:
        _lock = threading.RLock()
    else:
        _lock.release()


os.register_at_fork(
    before=_before, after_in_parent=lambda: _after(False), after_in_child=lambda: _after(True)
)
