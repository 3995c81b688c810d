"""A loader as the data of Keras's `fit`, `evaluate` and `predict`, on any backend."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from ._errors import SettingError
from ._frameworks import Batch, fit_for_jax
from ._loader import Loader
from ._shapes import Names, join_ragged, split

__all__ = ["dataset"]


def dataset(loader: Loader, *, features: Names = None, label: Names = None) -> Any:
    """The batches of a NumPy `loader`, in the form that this backend's `fit` takes.

    Each of Keras's epochs is one pass. A `ragged(x)` becomes one input `x`: a `tf.RaggedTensor` on
    TensorFlow, and on the other backends, which have no such type, an array padded with 0.

    Args:
        features: A name gives that tensor, and a list of names a dict. By default, all but `label`.
        label: The name, or the names, of the targets. Leave it out for `predict`.
    """
    if loader._framework != "numpy":
        raise SettingError("Keras converts batches itself\nhelp: leave out the loader's framework")
    if keras.backend.backend() == "tensorflow":
        return _tf_dataset(loader, features, label)
    return _Batches(loader, features, label)


def _length(loader: Loader) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _tf_dataset(loader: Loader, features: Names, label: Names) -> Any:
    """Not a `PyDataset`, whose shapes Keras would guess from the first two batches."""
    import tensorflow as tf

    def join(values: Any, levels: list[Any]) -> Any:
        return tf.RaggedTensor.from_nested_row_splits(values, levels, validate=False)

    def with_text(batch: Batch) -> Batch:
        texts = {name: each for name, each in batch.items() if isinstance(each, list)}
        return batch | {name: tf.ragged.constant(each, tf.string) for name, each in texts.items()}

    def spec(name: str, tensor: Any) -> Any:
        if isinstance(tensor, tf.RaggedTensor):
            return tf.RaggedTensorSpec([None] * tensor.shape.rank, tensor.dtype)
        axes = loader.tensors[name]["axes"] if name in loader.tensors else ["B"]
        return tf.TensorSpec(
            [int(axis) if axis.isdecimal() else None for axis in axes], tensor.dtype
        )

    # The first batch tells which columns are text.
    state, steps = loader.state_dict(), _length(loader)
    first = next(iter(loader), None)
    loader.load_state_dict(state)
    if first is None:
        raise SettingError("the loader has no batches to give Keras")
    signature = {name: spec(name, tensor) for name, tensor in with_text(first).items()}
    batches = tf.data.Dataset.from_generator(
        lambda: map(with_text, loader), output_signature=signature
    )
    epochs_are_alike = not state["taken"] and "max_tokens" not in state["order"]
    if steps is not None and epochs_are_alike:
        batches = batches.apply(tf.data.experimental.assert_cardinality(steps))
    split(join_ragged(first, join), features, label)
    return batches.map(
        tf.autograph.experimental.do_not_convert(
            lambda batch: split(join_ragged(batch, join), features, label)
        )
    )


class _Batches(keras.utils.PyDataset):
    """Gives the loader's next batch whatever the index, since the spec decides the order."""

    def __init__(self, loader: Loader, features: Names, label: Names) -> None:
        super().__init__()
        self._loader, self._features, self._label = loader, features, label
        self._batches: Iterator[Batch] = iter(())
        self._start: dict[str, Any] | None = None

    @property
    def num_batches(self) -> int | None:
        return _length(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def on_epoch_begin(self) -> None:
        # Keras looks at a batch or two to build the model, which must not use up a loaded state.
        if self._start is not None and self._start["epoch"] == self._loader.epoch:
            self._loader.load_state_dict(self._start)
        self._batches, self._start = iter(()), None

    def on_epoch_end(self) -> None:
        # Keras never asks for a batch past the last. A pass left open would keep its memory, and
        # a batch that the caller takes next would count as a look from inside it.
        self._batches = iter(())

    def __getitem__(self, index: int) -> Any:
        batch = next(self._batches, None)
        if batch is None:
            self._start, self._batches = self._loader.state_dict(), iter(self._loader)
            batch = next(self._batches)
        batch = join_ragged(batch, _padded)
        if keras.backend.backend() == "jax":
            arrays = {name: each for name, each in batch.items() if isinstance(each, np.ndarray)}
            batch |= {name: fit_for_jax(name, array) for name, array in arrays.items()}
        given = split(batch, self._features, self._label)
        return (given,) if self._label is None else given


def _padded(values: Any, levels: list[Any]) -> Any:
    for offsets in reversed(levels):
        lengths = np.diff(offsets)
        mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
        padded = np.zeros(mask.shape + values.shape[1:], values.dtype)
        padded[mask] = values
        values = padded
    return values
