"""A batch as the keywords of a transformers model, which is a collator's job elsewhere."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._errors import SettingError
from ._frameworks import Batch

_IGNORED_LABEL = -100
# Models take these through **kwargs, so no signature names them.
UNDECLARED = {
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
    "seq_idx",
    "shift_labels",
}


def model_inputs(batch: Any, is_wanted: Callable[[str], bool]) -> Batch:
    """Keeps the wanted tensors, once the masks of the ids and the labels have been put to use."""
    if not isinstance(batch, Mapping):
        raise SettingError(
            f"the Trainer needs each batch as a dict, and got a {type(batch).__name__}\n"
            "help: leave out label and features, and name the tensors as the model does"
        )
    inputs = dict(batch.items())
    if "__positions" in inputs and not is_wanted("__positions"):
        raise SettingError(
            "the batch is packed, and the model would not be told where its rows begin\n"
            "help: name the model's inputs with the setting tensors, as queries/chat.sql does"
        )
    if "label" in inputs and "labels" not in inputs and is_wanted("labels"):
        inputs["labels"] = inputs.pop("label")
        inputs |= {"labels__mask": inputs["label__mask"]} if "label__mask" in inputs else {}
    if "input_ids__mask" in inputs and "attention_mask" not in inputs:
        inputs["attention_mask"] = inputs["input_ids__mask"].long()
    mask = inputs.get("labels__mask")
    if mask is not None and not inputs["labels"].is_floating_point():
        inputs["labels"] = inputs["labels"].long().masked_fill(~mask, _IGNORED_LABEL)
    kept = {name: each for name, each in inputs.items() if is_wanted(name)}
    if not kept:
        raise SettingError(
            f"the model takes none of the batch's tensors: {', '.join(inputs)}\n"
            "help: name them as the model does, with AS or the setting tensors"
        )
    return kept


def take_rows(rows: Any, kept: Sequence[int]) -> Any:
    """Of a tensor, an array, a list or a tuple."""
    if isinstance(kept, range):
        return rows[: len(kept)]
    return type(rows)(rows[row] for row in kept) if isinstance(rows, list | tuple) else rows[kept]


def without_copies(inputs: Batch, rows: int, real: Sequence[int]) -> Batch:
    """A batch of `rows` whose loss leaves out all but its `real` ones."""
    if all(isinstance(each, list) or getattr(each, "ndim", 0) for each in inputs.values()):
        if all(len(each) == rows for each in inputs.values()):
            return {name: take_rows(each, real) for name, each in inputs.items()}
    # Offsets into the whole batch, as a packed one has, forbid cutting it.
    labels = inputs.get("labels")
    if labels is None or labels.is_floating_point() or len(labels) != rows:
        return inputs
    labels = labels.long().clone()
    labels[sorted(set(range(rows)) - set(real))] = _IGNORED_LABEL
    return inputs | {"labels": labels}
