"""Finds the trainer that is calling.

Trainers tell a loader little: not always the epoch, never the step, and not that they are about to
deal its batches out again. What they leave out is read from their frames, with nothing imported.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def frames(*prefixes: str) -> Iterator[FrameType]:
    """The callers whose modules' names begin with one of `prefixes`, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if module(frame).startswith(prefixes):
            yield frame
        frame = frame.f_back


def module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def accelerate(*classes: str) -> Any:
    """The innermost caller that is of one of these classes of Accelerate's, or `None`."""
    for frame in frames("accelerate."):
        caller = frame.f_locals.get("self")
        if any(base.__name__ in classes for base in type(caller).__mro__):
            return caller
    return None


def transformers_epoch() -> int | None:
    """The epoch of transformers' `Trainer`, if it is asking for batches to train on."""
    for frame in frames("transformers.trainer"):
        if frame.f_code.co_name in ("_run_epoch", "_inner_training_loop"):
            return frame.f_locals.get("epoch")
        if frame.f_code.co_name != "get_batch_samples":
            break
    return None
