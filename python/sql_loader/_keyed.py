"""Several columns as the arguments of one of TorchRec's `KeyedJaggedTensor`s."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from ._errors import DataError, SettingError
from ._frameworks import Batch

Keyed: TypeAlias = Mapping[str, Sequence[str]] | None
Groups: TypeAlias = Mapping[str, tuple[str, ...]]

_EXAMPLE = 'help: pass, for instance, keyed={"sparse": ["a", "b"]}'


def checked_groups(keyed: Keyed) -> Groups:
    """A copy that can be pickled, and that the caller's later changes do not reach."""
    if keyed is None:
        return {}
    if not isinstance(keyed, Mapping) or not all(isinstance(name, str) for name in keyed):
        raise SettingError(f"keyed must be a dict of names to lists, not {keyed!r}\n{_EXAMPLE}")
    for name, keys in keyed.items():
        is_list = isinstance(keys, Sequence) and not isinstance(keys, str)
        if not (is_list and keys and all(isinstance(key, str) for key in keys)):
            raise SettingError(
                f"keyed[{name!r}] must be a list of one or more columns, not {keys!r}\n{_EXAMPLE}"
            )
        for key in keys:
            if keys.count(key) > 1:
                raise SettingError(
                    f"keyed[{name!r}] has {key!r} twice\n"
                    "help: list it once, or select it again under another name"
                )
    return {name: tuple(keys) for name, keys in keyed.items()}


def join_keyed(batch: Batch, groups: Groups, asked: Sequence[str]) -> Batch:
    """Puts each group in place of its columns, except those that are `asked` for by name."""
    joined = {name: _join(batch, name, keys) for name, keys in groups.items()}
    kept = set(asked) - set(groups)
    used = {
        tensor
        for keys in groups.values()
        for key in keys
        for tensor in _tensors(batch, key)
        if key not in kept and tensor not in kept
    }
    rest = {name: each for name, each in batch.items() if name not in used}
    for name in joined:
        if name in rest or f"{name}__values" in rest:
            raise SettingError(
                f"keyed[{name!r}] has the name of a column that is in the batch too\n"
                "help: give the group another name"
            )
    return rest | joined


def _tensors(batch: Batch, key: str) -> list[str]:
    return [key] if key in batch else [f"{key}__values", f"{key}__offsets"]


def _join(batch: Batch, name: str, keys: Sequence[str]) -> dict[str, Any]:
    where = f"keyed[{name!r}]"
    values, lengths = {}, []
    for key in keys:
        if problem := _problem(batch, key):
            raise SettingError(f"{where}: {problem}")
        if key in batch:
            values[key] = batch[key]
            lengths.append(torch.ones_like(batch[key], dtype=torch.int64))
        else:
            values[key] = batch[f"{key}__values"]
            lengths.append(batch[f"{key}__offsets"].diff())
    # Key by key, then row by row: lengths[k * B + i] is of row i under key k.
    return {"keys": list(keys), "values": _concat(where, values), "lengths": torch.cat(lengths)}


def _problem(batch: Batch, key: str) -> str | None:
    """Why `key` is neither a flat ragged column nor one of a number a row."""
    tensors = _tensors(batch, key)
    if not all(tensor in batch for tensor in tensors):
        columns = dict.fromkeys(name.removesuffix("__values") for name in batch)
        usable = [name for name in columns if _is_column(batch, name) and not _problem(batch, name)]
        cure = f"choose from: {', '.join(usable)}" if usable else "select it in the spec"
        return f"the batch has no column {key!r}\nhelp: {cure}"
    values = batch[tensors[0]]
    if isinstance(values, list):
        return f"{key!r} is text\nhelp: make ids of it in the spec, with categorify or hash_bucket"
    if values.ndim > (2 if key in batch else 1) or f"{key}__offsets2" in batch:
        return f"{key!r} is a list of lists\nhelp: select ragged(flatten({key})) AS {key}"
    if f"{key}__mask" in batch and values.ndim == 2:
        return f"{key!r} is padded\nhelp: select ragged({key}) AS {key}, with no pad"
    if values.ndim == 2:
        return (
            f"{key!r} is a list of fixed size\nhelp: select ragged({key}::BIGINT[]) AS {key}, "
            "or with another type for its elements"
        )
    return None


def _is_column(batch: Batch, name: str) -> bool:
    """Whether it is worth suggesting, which the tensors that describe another are not."""
    _, joint, suffix = name.rpartition("__")
    is_part = joint and suffix.rstrip("0123456789") in ("offsets", "lengths", "mask", "valid")
    return not (is_part or name.startswith("__")) and all(t in batch for t in _tensors(batch, name))


def _concat(where: str, values: Mapping[str, torch.Tensor]) -> torch.Tensor:
    floats = [key for key, each in values.items() if each.is_floating_point()]
    integers = [key for key in values if key not in floats]
    if floats and integers:
        raise SettingError(
            f"{where}: {integers[0]!r} holds integers and {floats[0]!r} floats, and a group has "
            "one type\nhelp: put them in separate groups, or cast one in the spec"
        )
    if floats or all(each.dtype == torch.int32 for each in values.values()):
        return torch.cat(list(values.values()))
    # Embeddings take int32 and int64 alone.
    widened = {key: each.to(torch.int64) for key, each in values.items()}
    for key, each in widened.items():
        if values[key].dtype == torch.uint64 and (each < 0).any():
            raise DataError(
                f"{where}: {key!r} holds {int(each.min()) + 2**64}, which does not fit in int64\n"
                "help: make it smaller in the spec, for instance with hash_bucket"
            )
    return torch.cat(list(widened.values()))
