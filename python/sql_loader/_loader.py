"""`Loader`, and one pass over it."""

import contextlib
import json
import operator
import os
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from . import _exit, _fork, _native, _ranks
from ._arguments import Arguments
from ._errors import ClosedError, Error, SettingError, StateError, needs_pyarrow
from ._frameworks import Batch, Convert, Framework, converters
from ._functions import Function
from ._lightning import Fit
from ._pace import Pace, check_not_dealt
from ._progress import Progress, is_watched, warn

if TYPE_CHECKING:
    import pyarrow

T = TypeVar("T")

# A trainer that waits for less than this share of its time is not held up.
_NOTABLE_WAIT = 0.05


class Loader:
    """Runs a spec, and gives each batch as a dict of writable tensors. Text comes as lists.

    Each finished pass moves on one epoch; a pass that was broken off starts its epoch again. A
    pickled or forked copy gives what the original's next pass would.

    Args:
        spec: The path of a spec, or its SQL.
        params: The values of the spec's `$parameters`.
        tables: What the spec reads by these names: pandas, Polars or pyarrow tables, paths, or
            callables that give an Arrow stream, which is read inside the memory limit.
        functions: What the spec calls by these names, on pyarrow arrays. See `function`.
        framework: Whose tensors to give.
        progress: Whether a long wait shows a line of progress. By default it does on rank 0, in a
            terminal or a notebook.
        settings: Any of those below. They win over the spec's own; `None` leaves one unset. `rank`
            and `world` default to torch.distributed's, or else to `RANK` and `WORLD_SIZE`.
    """

    def __init__(
        self,
        spec: str | os.PathLike[str],
        *,
        params: Mapping[str, Any] | None = None,
        tables: Mapping[str, Any] | None = None,
        functions: Mapping[str, Callable[..., Any] | Function] | None = None,
        framework: Framework = "numpy",
        progress: bool | None = None,
        **settings: Any,
    ) -> None:
        params, tables, functions = ({} if it is None else it for it in (params, tables, functions))
        arguments = Arguments(spec, params, tables, functions, settings)
        self.__setstate__((arguments, framework, progress, {}, None, None, Pace(0), None))
        self._pace.first_epoch = self.epoch

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._arguments: Arguments = state[0]
        self._framework: Framework = state[1]
        self._shows_progress: bool | None = state[2]
        # What the launcher said when this was last looked at, which a DataLoader's worker inherits.
        self._defaults: dict[str, int] = state[3]
        # Where the next pass starts, should the native loader have to be opened again.
        self._epoch: int | None = state[4]
        self._loaded_state: str | None = state[5]
        self._pace: Pace = state[6] if state[6:] else Pace(0)
        self._override: _ranks.Override | None = state[7] if state[7:] else None
        # An interleave's rows in later epochs also follow from the worlds that a state has had.
        self._interleave_state: str | None = state[8] if state[8:] else None
        self._native: _native.Loader | None = None
        self._opened_with: dict[str, int] | None = None
        self._converters: dict[str, Convert] = {}
        self._progress = Progress(False)
        self._is_closed = self._has_compared_files = False
        self._files_error: str | None = None
        self._pass_seconds = 0.0
        # Held while waiting for the loader's threads, so that no fork comes in between.
        self._lock = threading.RLock()
        _fork.watch(self)
        _exit.watch(self)

    def __getstate__(self) -> tuple[Any, ...]:
        self._note_place()
        made_from = (self._arguments, self._framework, self._shows_progress)
        place = (self._defaults, self._epoch, self._loaded_state, self._pace, self._override)
        return (*made_from, *place, self._interleave_state)

    def __iter__(self) -> Iterator[Batch]:
        with self._lock:
            if (epoch := self._pace.epoch_for_pass(self)) != self.epoch:
                self._go_to(epoch)
            return _Pass(self)

    def __len__(self) -> int:
        """The batches that the next pass gives, on every rank.

        This builds the snapshot, unless the shuffle is progressive and Parquet states the rows.
        """
        # Lightning takes the length once, for every epoch.
        return self._whole_steps(self.epoch) if Fit.calling() else self._steps_left()

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        spec = textwrap.shorten(str(self._arguments.spec), 80, placeholder=" …")
        return f"<sql_loader.Loader {spec!r}{', closed' if self._is_closed else ''}>"

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._latest().epochs()[0]

    @property
    def tensors(self) -> dict[str, dict[str, Any]]:
        """The `dtype` and `axes` of each tensor. Text is here as its bytes and offsets."""
        return {info.pop("name"): info for info in json.loads(self._latest().tensors())}

    def epochs(self) -> range:
        """The epochs still to run, of those that the settings `epoch` and `epochs` ask for."""
        return range(*self._latest().epochs())

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass give `epoch`. A loaded state of that epoch keeps its place."""
        self._go_to(epoch)
        self._pace.is_told = True

    def state_dict(self) -> dict[str, Any]:
        """Where the run stands, after the last batch given: the JSON of `loader --save-state`."""
        return dict(json.loads(self._latest().state()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from `state`, which may be of any rank of any world."""
        try:
            text = json.dumps(dict(state))
        except (TypeError, ValueError, RecursionError) as cause:
            raise StateError(
                f"this is not a loader's state: {cause}\nhelp: pass what state_dict() gave"
            ) from None
        self._wait(lambda native, show: native.resume(text, show))
        self._loaded_state, self._pace.has_loaded = text, True
        self._interleave_state = text if "interleave" in state else None

    def seek(self, step: int) -> None:
        """Makes the next pass start at `step` of the current epoch, counted from 0."""
        step = _count("step", step)
        self._wait(lambda native, show: native.seek(step, show))
        self._loaded_state, self._pace.has_loaded = self._current().state(), True

    def trace(self, step: int, epoch: int | None = None) -> "pyarrow.Table":
        """Which rows make this rank's batch at `step`, in its order. It needs pyarrow.

        `row` is a row's place in the query's unshuffled result, which `skip_rows` takes. A row-wise
        query also gives `file` and `file_row`; an interleave, `view`; `pack`, the `sequence` that a
        row is in; and a batch with `__real`, `real`. Steps and places count from 0.

        `epoch` is by default that of the next batch, which after a finished loop is the next one.
        """
        pyarrow = needs_pyarrow("trace gives a pyarrow Table")
        step, number = _count("step", step), _count("epoch", self.epoch if epoch is None else epoch)
        stream = self._wait(lambda native, show: native.trace(number, step, show))
        return pyarrow.ipc.open_stream(stream).read_all()

    def bad_rows(self) -> list[dict[str, Any]]:
        """The `file`, `file_row` and `reason` of each row that `on_error="skip"` has left out.

        Those that cannot be parsed are all here. Those that fail late are this rank's so far.
        """
        return list(json.loads(self._wait(_native.Loader.bad_rows)))

    def prepare(self) -> int:
        """Builds the snapshot, or opens it from the cache, and gives its number of rows."""
        return self._wait(_native.Loader.prepare)

    def describe(self) -> str:
        """The tensors, the plan and the memory budget. It does not run the query."""
        return self._wait(_native.Loader.describe)

    def vocabulary_sizes(self) -> dict[str, int]:
        """For each fitted vocabulary, by name, the rows that its embedding table needs."""
        return self._wait(_native.Loader.vocabulary_sizes)

    def stats(self) -> dict[str, Any]:
        """Counts, times and memory so far, as from `loader --stats`, and who waits for whom.

        `waited_share` is the part of the time in loops that was spent waiting for a batch.
        `waiting_on` is the stage that most of it went to, or `None` if the loader keeps up.
        """
        stats: dict[str, Any] = json.loads(self._latest().stats())
        waited, workers = stats["waited_seconds"], stats["worker_seconds"]
        seconds = sum(waited.values())
        stats["waited_share"] = seconds / max(self._pass_seconds, seconds, 1e-9)
        stage = max(waited, key=waited.get) if stats["waited_share"] >= _NOTABLE_WAIT else None
        stats["waiting_on"] = max(workers, key=workers.get) if stage == "making batches" else stage
        return stats

    def memory(self) -> dict[str, Any]:
        """Current and peak bytes by kind, and bytes spilled. `held` is the batches still alive."""
        return dict(self.stats()["memory"])

    def close(self) -> dict[str, int]:
        """Stops the threads and frees the snapshot. Batches stay valid; the result counts them."""
        self._is_closed = True
        if self._native is None:
            return {"held_batches": 0, "held_bytes": 0, "other_bytes": 0}
        return dict(json.loads(self._native.close()))

    def _go_to(self, epoch: int) -> None:
        epoch, native = _count("epoch", epoch), self._current()
        if epoch != self.epoch:
            self._loaded_state = None
        native.set_epoch(epoch)

    def _compare_files(self) -> None:
        """Once, and not before the loader is used, since a loaded state can change its files."""
        if not self._has_compared_files and _ranks.has_group():
            self._files_error = _ranks.compare_files(self._current().job_and_files())
            self._has_compared_files = True
        if self._files_error:
            raise StateError(self._files_error)

    def _steps_left(self) -> int:
        return _known(self._wait(_native.Loader.steps))

    def _whole_steps(self, epoch: int) -> int:
        return _known(self._wait(lambda native, show: native.whole_steps(epoch, show)))

    def _division(self) -> tuple[int, int]:
        """The settings `world` and `batch`."""
        return self._current().division()

    def _warn(self, name: str, message: str) -> None:
        native = self._current()
        native.warn(name, message)
        warn(native.take_warnings())

    def _take_place(self, place: _ranks.Place) -> None:
        """A trainer's rank and world win over the launcher's, for as long as those stay."""
        launched = _ranks.launched()
        self._override = None if place == (launched or (0, 1)) else (launched, place)

    def _latest(self) -> _native.Loader:
        """A native loader to ask for its position and counts, even if it was stopped."""
        return self._native or self._current()

    def _current(self) -> _native.Loader:
        """A native loader to work with: a new one after a fork, an interrupt or a new rank."""
        with self._lock:
            if self._is_closed:
                raise ClosedError("the loader is closed")
            if not _ranks.data_loader_worker() or self._epoch is None:
                self._defaults = _ranks.defaults(self._arguments.settings, self._override)
            if self._native is None or self._opened_with != self._defaults:
                self._note_place()
                self._native = self._open()
                self._opened_with, self._pass_seconds = self._defaults, 0.0
                self._converters = converters(self._framework, self.tensors)
                warn(self._native.take_warnings())
            return self._native

    def _open(self) -> _native.Loader:
        shows = self._shows_progress
        if shows is None:
            shows = is_watched() and not self._arguments.settings.get(
                "rank", self._defaults.get("rank")
            )
        self._progress = Progress(shows)
        native = self._arguments.open(self._defaults, self._progress)
        if self._loaded_state is not None:
            native.resume(self._loaded_state, self._progress)
        elif self._interleave_state is not None:
            native.resume(self._interleave_state, self._progress)
            # Only its history is wanted, and a state keeps its place within its own epoch.
            native.set_epoch(native.epochs()[0] + 1)
        if self._epoch is not None:
            native.set_epoch(self._epoch)
        return native

    def _wait(self, call: Callable[[_native.Loader, Progress], T]) -> T:
        with self._lock:
            native = self._current()
            try:
                outcome = call(native, self._progress)
            except BaseException as cause:
                if not isinstance(cause, Error):
                    # An interrupt has stopped this native loader for good.
                    self._opened_with = None
                raise
            finally:
                self._progress.clear()
            warn(native.take_warnings())
            return outcome

    def _note_place(self) -> None:
        if self._native is not None:
            self._epoch = self.epoch
        if not _ranks.data_loader_worker():
            self._defaults = _ranks.defaults(self._arguments.settings, self._override)

    def _before_exit(self) -> None:
        if self._arguments.calls_python and self._native is not None:
            self.close()

    def _before_fork(self) -> None:
        self._lock.acquire()
        if self._native is not None:
            self._native.pause()
        # The child meets a wrong environment itself, if it uses this loader.
        with contextlib.suppress(SettingError):
            self._note_place()

    def _after_fork(self, in_child: bool) -> None:
        if in_child:
            self._lock, self._native = threading.RLock(), None
        else:
            self._lock.release()


class _Pass(Iterator[Batch]):
    """Not a generator, whose frame would keep the last batch alive."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        with loader._lock:
            self._native = loader._current()
            check_not_dealt(self._native.division()[0])
            loader._compare_files()
            self._epoch: _native.Epoch | None = self._native.start()
        self._process = os.getpid()
        # The rows of the last batch, how many of them are no padding, and which are skipped.
        self.rows: tuple[int, int, list[int]] = 0, 0, []
        self._is_finished = False
        self._since = time.perf_counter()
        worker = _ranks.data_loader_worker()
        if worker and worker.id > 0 and "rank" not in loader._arguments.settings:
            loader._warn(
                "repeated_rows",
                "each worker of this DataLoader gives the same rows: use sql_loader.torch.Dataset",
            )

    def __next__(self) -> Batch:
        with self._loader._lock:
            batch = self._take()
        for name, convert in self._loader._converters.items():
            if name in batch:
                batch[name] = convert(batch[name])
        return batch

    def _take(self) -> Batch:
        loader = self._loader
        if self._is_finished:
            raise StopIteration
        if self._epoch is None:
            raise ClosedError("this pass ended with an error or an interrupt; start a new loop")
        try:
            if self._native is not loader._native and self._process == os.getpid():
                raise ClosedError(
                    "the loader was opened again since this pass began, for a new rank or after "
                    "an interrupt\nhelp: start a new loop"
                )
            batch = self._epoch.next(loader._progress)
            self.rows = self._epoch.rows()
        except BaseException:
            # A traceback may keep this object for long, and the work must stop now.
            self._epoch = None
            raise
        finally:
            loader._progress.clear()
        now = time.perf_counter()
        loader._pass_seconds += now - self._since
        self._since, loader._loaded_state = now, None
        if messages := self._native.take_warnings():
            warn(messages)
        if batch is None:
            self._epoch, self._is_finished = None, True
            raise StopIteration
        return batch


def _count(name: str, number: int) -> int:
    number = operator.index(number)
    if not 0 <= number < 1 << 48:
        raise SettingError(f"{name} must be a whole number from 0 to 2^48, not {number}")
    return number


def _known(steps: int | None) -> int:
    if steps is None:
        raise TypeError("the streaming shuffle has no length without steps_per_epoch")
    return steps


if Loader.__doc__:
    Loader.__doc__ += "\n    Settings:\n" + "".join(
        f"        {name}: {about} Default: {default}.\n"
        for name, default, about in _native.settings()
    )
