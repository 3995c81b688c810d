"""The calls that a class around a `Loader` only passes on."""

from typing import TYPE_CHECKING, Any, TypeVar

from ._loader import Loader

if TYPE_CHECKING:
    import pyarrow

A = TypeVar("A", bound="Adapter")


class Adapter:
    _loader: Loader

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._loader.epoch

    def __bool__(self) -> bool:
        return True

    def __enter__(self: A) -> A:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def vocabulary_sizes(self) -> dict[str, int]:
        """For each fitted vocabulary, by name, the rows that its embedding table needs."""
        return self._loader.vocabulary_sizes()

    def trace(self, step: int, epoch: int | None = None) -> "pyarrow.Table":
        """`Loader.trace`: which rows make this rank's batch at `step`."""
        return self._loader.trace(step, self.epoch if epoch is None else epoch)

    def bad_rows(self) -> list[dict[str, Any]]:
        """`Loader.bad_rows` for this process, which does not cover workers."""
        return self._loader.bad_rows()

    def stats(self) -> dict[str, Any]:
        """`Loader.stats` for this process, which does not cover workers."""
        return self._loader.stats()

    def memory(self) -> dict[str, Any]:
        """`Loader.memory` for this process, which does not cover workers."""
        return self._loader.memory()

    def close(self) -> dict[str, int]:
        """Closes this process's loader."""
        return self._loader.close()
