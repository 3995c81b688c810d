"""Where a Lightning run stands. All that relies on Lightning's inner names is here."""

import os
import sys
from typing import Any

from ._callers import frames, module

_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")


def is_launching() -> bool:
    """Lightning's launcher sets no RANK, and makes its process group only once the run begins."""
    is_imported = "lightning" in sys.modules or "pytorch_lightning" in sys.modules
    return is_imported and "NODE_RANK" in os.environ and "RANK" not in os.environ


def place() -> tuple[int, int] | None:
    """The rank and world that Lightning would give a sampler, if one of its loops is calling."""
    for frame in frames(*(package + "loops." for package in _PACKAGES)):
        if trainer := getattr(frame.f_locals.get("self"), "trainer", None):
            shares = trainer.distributed_sampler_kwargs
            return (shares["rank"], shares["num_replicas"]) if shares else (0, 1)
    return None


class Fit:
    """The loop of `Trainer.fit`, at a moment when it is asking something of its training data."""

    def __init__(self, loop: Any, is_fetching: bool) -> None:
        self._loop = loop
        self.is_fetching = is_fetching

    @staticmethod
    def calling() -> "Fit | None":
        """`None` if the call comes from validation or from a hook, or not from Lightning."""
        callers = [frame for frame in frames(*_PACKAGES) if ".utilities." not in module(frame)]
        loop = next((frame for frame in callers if module(frame).endswith(".fit_loop")), None)
        if loop is None:
            return None
        fit, caller = loop.f_locals["self"], callers[0].f_locals.get("self")
        if caller is None or caller not in (fit, fit._data_fetcher):
            return None
        return Fit(fit, is_fetching=callers[0].f_code.co_name == "__next__")

    @property
    def epoch(self) -> int:
        is_overfitting = self._loop.trainer.overfit_batches > 0
        return 0 if is_overfitting else int(self._loop.epoch_progress.current.processed)

    @property
    def step(self) -> int:
        """The batches of this epoch that Lightning holds to be done. It is set when fetching."""
        return int(self._loop._data_fetcher.fetched)

    @property
    def is_over(self) -> bool:
        """Lightning asks for one more batch when it resumes an epoch that has had them all."""
        steps = self._loop._data_fetcher.length
        return steps is not None and self.step >= steps

    @property
    def loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    @property
    def takes_whole_epochs(self) -> bool:
        limit = self._loop.trainer.limit_train_batches
        return len(self.loaders) == 1 and isinstance(limit, float) and limit == 1

    def load_states(self) -> None:
        """Lightning forgets to, if `estimated_stepping_batches` has made it open its loaders."""
        self._loop._load_combined_loader_states()

    def set_length(self, steps: int) -> None:
        """Lightning takes the length once, and would cut a longer epoch short."""
        loop, trainer = self._loop, self._loop.trainer
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(1, int(steps * trainer.val_check_interval))
        loop.max_batches = loop._data_fetcher.length = steps
