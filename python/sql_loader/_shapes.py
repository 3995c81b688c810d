"""What the adapters for trainers share: ragged columns, and `(features, label)` pairs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ._errors import SettingError
from ._frameworks import Batch

Names: TypeAlias = str | Sequence[str] | None


def join_ragged(batch: Batch, join: Callable[[Any, list[Any]], Any], max_levels: int = 64) -> Batch:
    """Puts `x = join(x__values, [x__offsets, x__offsets2, …])` in place of those tensors."""
    joined = dict(batch)
    for key in batch:
        name = key.removesuffix("__values")
        levels: list[str] = []
        while (level := f"{name}__offsets{len(levels) + 1 if levels else ''}") in batch:
            levels.append(level)
        if name != key and name not in batch and 1 <= len(levels) <= max_levels:
            joined[name] = join(joined.pop(key), [joined.pop(level) for level in levels])
    return joined


def split(batch: Batch, features: Names, label: Names, group: Callable[[Batch], Any] = dict) -> Any:
    """The features, or with `label` a pair. One name gives its tensor; a list gives a `group`."""
    if features is None:
        labels = listed(label)
        features = [name for name in batch if name not in labels]
    for name in (*listed(features), *listed(label)):
        if name not in batch:
            raise SettingError(
                f"the batch has no tensor {name!r}\nhelp: choose from: {', '.join(batch)}"
            )

    def pick(names: str | Sequence[str]) -> Any:
        return batch[names] if isinstance(names, str) else group({n: batch[n] for n in names})

    return pick(features) if label is None else (pick(features), pick(label))


def listed(names: Names) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or []
