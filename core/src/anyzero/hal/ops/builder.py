"""The op builder interface."""

from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

from anyzero.hal.ops.contracts import Op

OpT = TypeVar("OpT", bound=Op)


class OpBuilder(Generic[OpT]):
    """Loads an op: its native version where that is usable, and otherwise its torch reference.

    It never compiles. A backend subclasses an op's builder and overrides `load_native`.
    """

    name: ClassVar[str]
    load_reference: Callable[[], OpT]

    def load_native(self) -> OpT:
        """Return the native op, or raise ImportError, NotImplementedError or OSError with why."""
        raise NotImplementedError("the backend has no kernel for it")

    def incompatibility(self) -> str | None:
        """Why the native version is not usable, or `None` if it is."""
        return self._native if isinstance(self._native, str) else None

    def is_compatible(self, verbose: bool = False) -> bool:
        """Whether the native version is usable. `load` works either way."""
        return self.incompatibility() is None

    def load(self, verbose: bool = False) -> OpT:
        return self.load_reference() if isinstance(self._native, str) else self._native

    @cached_property
    def _native(self) -> OpT | str:
        try:
            return self.load_native()
        except (ImportError, NotImplementedError, OSError) as error:
            return str(error)
