"""Make a split model's `state_dict` and `load_state_dict` those of the unsplit model.

Scripts take a state dict on one rank just for its keys, so taking one sends nothing. An entry of a
split tensor gathers its values when they are first used, if every rank uses them, and else raises.
"""

import re
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from traceback import walk_stack
from typing import Any, NoReturn

import torch
from torch import nn

from anyzero._torch_private import map_tensors, without_subclass_dispatch
from anyzero.checkpoint._torch_private import remove_state_dict_hooks
from anyzero.errors import AnyzeroError
from anyzero.zero.gathered_parameters import GatheredParameters
from anyzero.zero.model import ShardedModel
from anyzero.zero.params.boxes import Boxes
from anyzero.zero.params.joined import is_unsplit
from anyzero.zero.params.torch_calls import name_of
from anyzero.zero.sharded_param import boxes_by_tensor

PATIENCE_SECONDS = 60.0
"""How long a rank that uses an entry waits for the others, which may never come."""

_NOT_THE_VALUES = frozenset(
    "shape size ndim dim numel nelement __len__ dtype device layout element_size itemsize nbytes "
    "requires_grad grad grad_fn is_leaf is_floating_point is_complex is_cpu is_cuda is_meta "
    "is_nested is_quantized is_sparse __hash__".split()
)
_IN_PLACE = re.compile(r"data=|__setitem__|__i(add|sub|mul|div|truediv|pow)__|.*[^_]_")
_HOW_TO_SAVE = (
    "Use the state dict on every rank, or call engine.save_16bit_model or engine.save_checkpoint "
    "on every rank. Or have every rank enter "
    "`with anyzero.zero.GatheredParameters(model.parameters()):`, and save on one inside it."
)


class UnsplitStateDicts:
    """The hooks on the modules of one engine's model. They stay for as long as it is split."""

    def __init__(self, sharded: ShardedModel) -> None:
        self._sharded = weakref.ref(sharded)
        self._left_out_at: int | None = None
        found = boxes_by_tensor(sharded)
        for module in sharded.module.modules():
            remove_state_dict_hooks(module, (_SavingHook, _LoadingHook))  # an earlier engine's
            if boxes := {name: found[t] for name, t in _own_tensors(module).items() if t in found}:
                module.register_state_dict_post_hook(_SavingHook(boxes, self._is_bystander))
                module.register_load_state_dict_pre_hook(_LoadingHook(boxes))

    def note_left_out(self) -> None:
        """Rank 0 has been given the whole state dict, and this rank `None`."""
        sharded = self._sharded()
        self._left_out_at = sharded.updates_begun if sharded else None

    def _is_bystander(self) -> bool:
        """Whether this rank has handed that `None` to `save_pretrained`, as Accelerate advises.

        It then goes through a state dict of its own without rank 0, and writes nothing.
        """
        if not (sharded := self._sharded()) or self._left_out_at != sharded.updates_begun:
            return False
        frames = (frame for frame, _ in walk_stack(sys._getframe()))
        saves = (frame for frame in frames if frame.f_code.co_name == "save_pretrained")
        return any(not frame.f_locals.get("is_main_process", True) for frame in saves)


class _Source:
    """The unsplit values of one tensor, which its entries in one state dict share."""

    def __init__(self, tensor: torch.Tensor, boxes: Boxes, key: str) -> None:
        self.key, self._tensor, self._boxes = key, tensor, boxes
        self._thread = threading.get_ident()
        self._values: torch.Tensor | None = None

    def values(self, keep: bool = True) -> torch.Tensor:
        """In host memory, since a device may have no room for the unsplit model."""
        values = self._gather() if self._values is None else self._values
        if keep:
            self._values = values
        return values

    def _gather(self) -> torch.Tensor:
        call = f"a use of {self.key} in a state dict"
        coordinator = self._boxes.transport.coordinator
        # Another thread's collectives would race with this one's training.
        if self._thread != threading.get_ident():
            raise AnyzeroError(
                f"{self.key} is split between ranks, so only the thread that took the state dict "
                "can gather it. Copy the state dict there first, on every rank."
            )
        if not coordinator.muster(call, PATIENCE_SECONDS):
            raise AnyzeroError(
                f"{self.key} is split between ranks, and rank {coordinator.rank} has only a part "
                f"of it. It waited in vain for the others to use it too. {_HOW_TO_SAVE}"
            )
        return unsplit_copy(self._tensor, self._boxes, call).cpu()


_sources = weakref.WeakValueDictionary[tuple[int, int], _Source]()
"""By the ids of a state dict and a tensor. Libraries find tied weights by their shared memory."""


class _Entry(torch.Tensor):
    """A split tensor in a state dict. It has the unsplit shape, and stands for its `source`."""

    source: _Source

    @staticmethod
    def of(source: _Source, shape: tuple[int, ...], dtype: torch.dtype) -> "_Entry":
        blank = torch.full((), torch.nan if dtype.is_floating_point else 0, device="cpu").to(dtype)
        entry = blank.expand(shape).as_subclass(_Entry)
        entry.source = source
        return entry

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in ("data", "detach"):
            return args[0]
        if name in _NOT_THE_VALUES:
            with without_subclass_dispatch():
                return func(*args, **kwargs)
        is_in_place = _IN_PLACE.fullmatch(name)
        map_tensors(_refuse_write, [args[:1] if is_in_place else None, kwargs.get("out")])
        keep = not kwargs.get("copy")  # or a copy of a state dict would take twice the memory

        def values_of(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.source.values(keep) if isinstance(tensor, _Entry) else tensor

        args, kwargs = map_tensors(values_of, (args, kwargs))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.source.values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if id(self.source) not in memo:
            memo[id(self.source)] = self.source.values(keep=False).clone()
        copy: torch.Tensor = memo[id(self.source)]
        return copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a tensor of shape {tuple(self.shape)} that is split between ranks>"


class _Hook:
    """A hook that knows the boxes of one module's own tensors."""

    def __init__(self, boxes: Mapping[str, Boxes]) -> None:
        self._boxes = boxes

    def _split(self, module: nn.Module) -> list[tuple[str, torch.Tensor, Boxes]]:
        tensors = _own_tensors(module).items()
        return [
            (n, t, self._boxes[n]) for n, t in tensors if n in self._boxes and not is_unsplit(t)
        ]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Hook":
        return self  # a copy of the model is split in the same way

    def __reduce__(self) -> NoReturn:
        raise AnyzeroError(
            "This model is split between ranks, so a pickle of it would have only this rank's "
            f"part. Save its state dict instead. {_HOW_TO_SAVE}"
        )


class _SavingHook(_Hook):
    """The one that puts entries in a state dict."""

    def __init__(self, boxes: Mapping[str, Boxes], is_bystander: Callable[[], bool]) -> None:
        super().__init__(boxes)
        self._is_bystander = is_bystander

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        for name, tensor, boxes in self._split(module):
            key, shape = prefix + name, boxes.split.shape
            if state.get(key, tensor) is tensor:  # it is left out, or `keep_vars` asks for this one
                continue
            if self._is_bystander():
                state[key] = torch.empty(shape, dtype=tensor.dtype, device="meta")
                continue
            source = _sources.get((id(state), id(tensor)))
            if source is None or getattr(state.get(source.key), "source", None) is not source:
                source = _sources[id(state), id(tensor)] = _Source(tensor, boxes, key)
            assert source is not None
            state[key] = _Entry.of(source, shape, tensor.dtype)


class _LoadingHook(_Hook):
    """The one that cuts what a state dict has."""

    adapts_to_shapes = False  # so a checkpoint's buffers are still checked before they are loaded

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        """Of an unsplit tensor, the module takes its box. torch has copied the caller's dict."""
        for name, _tensor, boxes in self._split(module):
            values = state.get(prefix + name)
            if isinstance(values, _Entry):  # even a rank that wants none of it helps to gather it
                values = values.source.values()
            if isinstance(values, torch.Tensor) and values.shape == boxes.split.shape:
                state[prefix + name] = boxes.own(values.detach())


@torch.no_grad()
def unsplit_copy(tensor: torch.Tensor, boxes: Boxes, call: str) -> torch.Tensor:
    """A split parameter's or buffer's unsplit values, in memory of their own. Collective."""
    was_unsplit = is_unsplit(tensor)
    with GatheredParameters(tensor):
        values, is_done = alias_of(tensor), is_unsplit(tensor)
    if is_done:
        return values.clone() if was_unsplit else values
    with boxes.transport.together(call):
        return boxes.join(values)


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """A write through `detach()` would count as an edit of the parameter, ever after."""
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)])


def _refuse_write(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, _Entry):
        raise AnyzeroError(
            f"{tensor.source.key} is split between ranks, so its entry in a state dict is a copy, "
            "and a write would not reach the model. Write to a clone, and use load_state_dict."
        )
    return tensor
