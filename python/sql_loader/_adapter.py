"""The calls that a class around a `Loader` only passes on."""

from typing import Any, TypeVar

from ._loader import Loader

A = TypeVar("A", bound="Adapter")


class Adapter:
    _loader: Loader

    def __bool__(self) -> bool:
        return True

    def __enter__(self: A) -> A:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def vocabulary_sizes(self) -> dict[str, int]:
        """For each fitted vocabulary, by name, the rows that its embedding table needs."""
        return self._loader.vocabulary_sizes()

    def stats(self) -> dict[str, Any]:
        """`Loader.stats` for this process, which does not cover workers."""
        return self._loader.stats()

    def memory(self) -> dict[str, Any]:
        """`Loader.memory` for this process, which does not cover workers."""
        return self._loader.memory()

    def close(self) -> dict[str, int]:
        """Closes this process's loader."""
        return self._loader.close()
