"""What a `Loader` or a `Dataset` does under a trainer, which was not made with it in mind."""

from typing import TYPE_CHECKING

from . import _callers, _ranks
from ._errors import SettingError, StateError
from ._lightning import Fit

if TYPE_CHECKING:
    from ._loader import Loader

CURE = (
    "help: give the trainer sql_loader.torch.DataLoader(spec, …) itself; "
    "with transformers, use sql_loader.huggingface.Trainer"
)


def check_not_dealt(world: int) -> None:
    """Accelerate deals an iterable's batches out among the ranks, which already have a share."""
    dealer = _callers.accelerate("DataLoaderDispatcher", "IterableDatasetShard")
    if dealer is not None and world > 1 and getattr(dealer, "state", dealer).num_processes > 1:
        raise SettingError(
            f"this rank has its share of the rows, one in {world}, and Accelerate is dealing "
            f"that share out again, which would lose the others\n{CURE}"
        )


def check_not_batched(loader: "Loader") -> None:
    """transformers' `Trainer` takes each batch for a row, and hands its collator several."""
    wrapper = _callers.accelerate("DataLoaderDispatcher", "DataLoaderShard")
    if wrapper is None or not any(_callers.frames("transformers.trainer")):
        return
    if (wrapper.batch_size or 1) > 1:
        loader._warn(
            "trainer_arguments",
            f"the Trainer gives its collator {wrapper.batch_size} batches at a time, so one that "
            "keeps only the first loses the rest: use sql_loader.huggingface.Trainer",
        )


class Pace:
    """Keeps a loader's epoch up with that of a trainer that does not call `set_epoch`."""

    def __init__(self, first_epoch: int) -> None:
        self.first_epoch = first_epoch
        # The caller has chosen the epoch of the next pass.
        self.is_told = False
        self.has_loaded = False
        # The trainer's epoch and the loader's, when the trainer last began a pass.
        self._last: tuple[int, int] | None = None

    def epoch_for_pass(self, loader: "Loader") -> int:
        """The epoch that the pass which is starting should give. It is never an earlier one."""
        is_told, self.is_told = self.is_told, False
        fit = None if _ranks.data_loader_worker() else Fit.calling()
        count = fit.epoch if fit else _callers.transformers_epoch()
        epoch = loader.epoch
        if count is None:
            return epoch
        is_midway = bool(loader.state_dict()["taken"])
        if fit and fit.is_fetching and fit.step > 0:
            if len(fit.loaders) > 1:
                return epoch
            if not is_midway:
                raise StateError(
                    f"Lightning is resuming at step {fit.step} of an epoch, and has loaded no "
                    f"state, so the epoch would start again\n{CURE}"
                )
        elif fit and not fit.is_fetching and loader._loaded_state is not None:
            # Lightning has yet to work out which epoch it is resuming.
            return epoch
        elif not is_told:
            epoch = max(epoch, self._epoch_due(count, epoch + (is_midway and bool(fit))))
        self._last = count, epoch
        return epoch

    def _epoch_due(self, count: int, after_state: int) -> int:
        if self._last is not None:
            return self._last[1] + count - self._last[0]
        return after_state if self.has_loaded and count > 0 else self.first_epoch + count

    def note_epoch_over(self, count: int) -> None:
        """Lightning has resumed an epoch that was over, and has counted it as the next one."""
        if self._last is None and not self.has_loaded:
            self._last = count, self.first_epoch + count - 1

    def check_workers(self, dataset: object, epoch: int) -> None:
        """Workers start their pass before this process hears of it, too late to move them."""
        fit = None if self.is_told else Fit.calling()
        for each in fit.loaders if fit else []:
            if fit and getattr(each, "dataset", None) is dataset and each.num_workers:
                # Lightning counts an epoch as over if `max_steps` stopped the run within it.
                may_lag = self.has_loaded or hasattr(each, "load_state_dict")
                if epoch + may_lag < self.first_epoch + fit.epoch:
                    raise StateError(
                        f"Lightning is in its epoch {fit.epoch}, and the workers are giving the "
                        f"rows of epoch {epoch} again\n{CURE}"
                    )
