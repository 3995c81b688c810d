"""What a waiting loader shows: its warnings, and one line of progress on standard error."""

import sys
import time
import warnings

from ._errors import LoaderWarning

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1


def warn(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, LoaderWarning, stacklevel=3)


def is_watched() -> bool:
    """Whether standard error is a terminal or a notebook's cell, which both can redraw a line."""
    in_notebook = type(sys.stderr).__module__.partition(".")[0] in ("ipykernel", "marimo")
    try:
        return in_notebook or sys.stderr.isatty()
    except (AttributeError, ValueError):
        # A service may have closed it, or have none.
        return False


class Progress:
    """The native half calls this between the slices of a wait. `clear` ends the wait."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._due: float | None = None
        self._width = 0

    def __call__(
        self,
        stage: str,
        rows: int,
        seconds: float,
        built: tuple[float, float | None] | None,
        messages: list[str],
    ) -> None:
        """`built` is the share of the build's stage that is done, and the seconds left of it."""
        if messages:
            self.clear()
            warn(messages)
        now = time.monotonic()
        if self._due is None:
            self._due = now + _QUIET_SECONDS
        if self._enabled and stage and now >= self._due:
            self._due = now + _REDRAW_SECONDS
            counts = f", {rows:,} rows, {rows / max(seconds, 1e-3):,.0f} rows/s" if rows else ""
            if built:
                share, left = built
                counts += f", {int(100 * share)}% done"
                counts += "" if left is None else f", about {left:.0f} s left"
            self._draw(f"sql_loader: {stage}, {seconds:.0f} s{counts}")

    def clear(self) -> None:
        self._due = None
        if self._width:
            self._draw("", end="\r")

    def _draw(self, line: str, end: str = "") -> None:
        try:
            print("\r" + line.ljust(self._width), end=end, file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self._enabled = False
        self._width = len(line)
