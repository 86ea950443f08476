"""Follow each parameter's values through the operators that an optimizer runs."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch

from anyzero.optim._torch_private import Operator, TorchDispatchMode, describe, tensors_in

_COPIES = "copy_ _foreach_copy_ _to_copy clone fill_ zero_ _foreach_zero_ masked_fill masked_fill_"
_FUSED = "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_"
_FILLS = "empty_like zeros_like ones_like full_like"
_ELEMENTWISE = frozenset(f"{_COPIES} {_FUSED} {_FILLS} where detach alias".split())
_ONLY_THE_TYPE = frozenset("new_empty new_zeros new_ones new_full".split())
_describe = cache(describe)


@dataclass
class Origin:
    """Where the values of a tensor, and of its views, have come from."""

    parameters: set[Hashable] = field(default_factory=set)
    mixed_by: str | None = None
    """An operator that made some element depend on other elements than its counterparts."""
    is_written: bool = False


class Trace(TorchDispatchMode):
    """A record of how values have flowed, in the operators that ran inside `with trace:`.

    It follows the tensors that are given to `follow`, and all that are computed from them. It
    cannot follow a number that Python has read, but it notes that one was.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.mixed_by: str | None = None
        """The first operator that was not element-wise, whatever became of its result."""
        self.has_read = self.has_written_since = False
        """Whether Python has read a parameter's values, and one's tensor was written afterwards."""
        self.is_random = self.communicates = self._is_paused = False
        self._origins = WeakKeyDictionary[torch.UntypedStorage, dict[int, Origin]]()
        self._followed: list[tuple[Hashable, Origin]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A step under `torch.compile` stays compiled."""
        return True

    def follow(self, parameter: Hashable, tensors: Iterable[torch.Tensor]) -> None:
        """These are the parameter's weights, gradient or state."""
        for tensor in tensors:
            origin = self._origin_of(tensor) or self._register(tensor, Origin())
            origin.parameters.add(parameter)
            self._followed.append((parameter, origin))

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def follows(self, tensor: torch.Tensor) -> bool:
        return self._origin_of(tensor) is not None

    def has_written(self, tensor: torch.Tensor) -> bool:
        origin = self._origin_of(tensor)
        return bool(origin and origin.is_written)

    @property
    def has_coupled(self) -> bool:
        """Whether one parameter's values have reached another's tensors."""
        return any(origin.parameters != {parameter} for parameter, origin in self._followed)

    @property
    def mixed_into_tensors_by(self) -> str | None:
        """An operator that is not element-wise, and whose result reached a parameter's tensors."""
        return next((origin.mixed_by for _, origin in self._followed if origin.mixed_by), None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._is_paused or not hasattr(func, "tags"):  # without tags, it only wraps others
            return result
        operator = _describe(func)
        self.is_random |= torch.Tag.nondeterministic_seeded in func.tags
        self.communicates |= "c10d" in operator.namespace
        if operator.name not in _ONLY_THE_TYPE:
            given = operator.bind(args, kwargs or {})
            if operator.name.startswith(("_foreach_", "_fused_")):
                for index in range(max(len(a) for a in args if isinstance(a, Sequence))):
                    row = {name: _member(value, index) for name, value in given.items()}
                    self._note(operator, row, _member(result, index))
            else:
                self._note(operator, given, result)
        return result

    def _note(self, operator: Operator, given: Mapping[str, Any], result: Any) -> None:
        inputs = list(filter(None, map(self._origin_of, tensors_in(list(given.values())))))
        if not inputs:
            return
        is_elementwise = operator.is_pointwise or operator.name in _ELEMENTWISE
        if isinstance(result, bool | int | float | complex):
            self.has_read, is_elementwise = True, False
        if not is_elementwise:
            self.mixed_by = self.mixed_by or operator.name
        if operator.is_view:
            for view in tensors_in(result):
                self._register(view, inputs[0])
            return
        parameters = set[Hashable]().union(*(origin.parameters for origin in inputs))
        mixed_by = next((origin.mixed_by for origin in inputs if origin.mixed_by), None)
        # A library's own operator may declare that it writes to a table that all parameters share.
        written = [given.get(name) for name in operator.written if operator.namespace == "aten"]
        self.has_written_since |= self.has_read and bool(operator.written)
        for tensor in tensors_in([written, result]):
            origin = self._origin_of(tensor) or self._register(tensor, Origin())
            origin.parameters |= parameters
            origin.is_written = True
            origin.mixed_by = origin.mixed_by or (mixed_by if is_elementwise else operator.name)

    def _origin_of(self, tensor: torch.Tensor) -> Origin | None:
        if tensor.layout != torch.strided:
            return None
        return self._origins.get(tensor.untyped_storage(), {}).get(int(tensor.storage_offset()))

    def _register(self, tensor: torch.Tensor, origin: Origin) -> Origin:
        """Many parameters lie in one storage, so a tensor is known by where it starts in that."""
        if tensor.layout == torch.strided:
            starts = self._origins.setdefault(tensor.untyped_storage(), {})
            starts.setdefault(int(tensor.storage_offset()), origin)
        return origin


def _member(value: Any, index: int) -> Any:
    """What an operator on lists uses for its `index`-th tensor."""
    return value[index : index + 1] if isinstance(value, Sequence) and value else value
