"""Every private torch name that the core relies on."""

import operator
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch._C import _functorch
from torch.autograd.graph import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules import module as _modules
from torch.nn.modules.batchnorm import _NormBase as NormWithRunningStatistics
from torch.utils._pytree import tree_map_only

__all__ = [
    "CALL",
    "COMPILED_CALL",
    "COUNTS_STORAGE_USERS",
    "NormWithRunningStatistics",
    "add_each",
    "after_backward",
    "applies_to_own_state",
    "apply_to_tensors",
    "calling_frame",
    "clipping_call",
    "compile_callees_only",
    "copy_each",
    "forward_hooks",
    "has_own_dispatch",
    "in_backward",
    "in_custom_function",
    "in_dispatch_mode",
    "in_reverse_transform",
    "in_transform",
    "is_called_from",
    "is_foreign_operator",
    "is_viewed",
    "keeps_graph",
    "map_tensors",
    "multiply_each",
    "never_compiled",
    "next_node_number",
    "node_number",
    "outside_transforms",
    "running_node",
    "storage_users",
    "unwrapped",
    "version",
    "versions",
    "view_base",
    "without_subclass_dispatch",
    "zero_each",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])

CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"
"""The attributes through which calling a module runs its hooks and its forward."""
COUNTS_STORAGE_USERS = hasattr(torch._C, "_storage_Use_Count")  # old CPU builds do not

without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
_NOTHING = nullcontext()
_version_of = operator.attrgetter("_version")

# Each works in place on a list of tensors. A device that has the kernel launches it for them all.
add_each, multiply_each = torch._foreach_add_, torch._foreach_mul_
copy_each, zero_each = torch._foreach_copy_, torch._foreach_zero_


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that run before and after its forward, the global ones included."""
    before, after = module._forward_pre_hooks, module._forward_hooks
    all_before, all_after = _modules._global_forward_pre_hooks, _modules._global_forward_hooks
    if before or after or all_before or all_after:
        return [*before.values(), *after.values(), *all_before.values(), *all_after.values()]
    return []


def applies_to_own_state(module: nn.Module) -> bool:
    """Whether `Module.to` would change more of it than its parameters and buffers."""
    return type(module)._apply is not nn.Module._apply


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether its class runs torch's operators itself, as a wrapper of other tensors does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_foreign_operator(function: object) -> bool:
    """Whether it is one that a library has added to `torch.ops`, whose kernel may check nothing."""
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    is_operator = isinstance(function, torch._ops.OpOverloadPacket)
    return is_operator and not str(function).startswith(("aten.", "prim"))


def apply_to_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `Module.to` does, with any conversion."""
    module._apply(convert)


def never_compiled(function: _Function) -> _Function:
    """As `torch.compiler.disable`, but it imports the compiler only at the first call."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined,return-value]


def calling_frame(outside: str) -> FrameType:
    """The frame that called into the module `outside`, past the wrappers of `never_compiled`."""
    frame, skipped = sys._getframe(1), (outside, "torch._compile", "torch._dynamo.eval_frame")
    while frame.f_globals.get("__name__") in skipped and frame.f_back:
        frame = frame.f_back
    return frame


def is_called_from(packages: tuple[str, ...]) -> bool:
    """Whether code of any of those packages is on the stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith(packages):
        frame = frame.f_back
    return frame is not None


class ClippingCall(NamedTuple):
    """A call of one of the functions in `torch.nn.utils` that clip gradients."""

    parameters: Any
    max_norm: float | None
    """`None` if it clips by anything but the 2-norm that it measures itself."""


def clipping_call(frame: FrameType | None) -> ClippingCall | None:
    """The one that the frame is a part of, if any."""
    while frame and frame.f_globals.get("__name__") == "torch.nn.utils.clip_grad":
        name, arguments = frame.f_code.co_name, frame.f_locals
        if name == "clip_grad_norm_":
            max_norm = float(arguments["max_norm"])
            is_usual = float(arguments["norm_type"]) == 2 or max_norm == float("inf")
            return ClippingCall(arguments["parameters"], max_norm if is_usual else None)
        if name == "clip_grad_value_":
            return ClippingCall([], None)
        frame = frame.f_back
    return None


def compile_callees_only(function: Callable[..., Any]) -> None:
    """The compiler starts no graph at the function, but may still inline it into a caller's."""
    from torch._dynamo import eval_frame

    eval_frame.skip_code(function.__code__)


def keeps_graph() -> bool:
    """Whether the backward that is running has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def in_custom_function() -> bool:
    """Whether an autograd function's forward is running, as that of a reentrant checkpoint."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_backward() -> bool:
    return backward_number() != -1


def backward_number() -> int:
    """What tells the running backward from every other. It is -1 outside of any."""
    return torch._C._current_graph_task_id()


def in_dispatch_mode() -> bool:
    """Whether something sees every operator and may keep its result, as a selective checkpoint."""
    return torch._C._len_torch_dispatch_stack() > 0


def in_transform() -> bool:
    """Whether one of torch.func's transforms is running."""
    return _functorch.peek_interpreter_stack() is not None


def in_reverse_transform() -> bool:
    """Whether one is running that has a backward pass of its own, as `grad` and `jacrev` do."""
    levels = _functorch.get_interpreter_stack() or ()
    return any(level.key() == _functorch.TransformType.Grad for level in levels)


def outside_transforms() -> AbstractContextManager[None]:
    """A context in which operators act on plain tensors, as if no transform were running."""
    return torch._C._DisableFuncTorch() if in_transform() else _NOTHING


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside the wrappers that torch.func's transforms put around it."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the backward that is running ends, unless that raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Node | None:
    """The node that backward is in. At the end of a nested backward, the one that started it."""
    return torch._C._current_autograd_node()


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> Any:
    return tree_map_only(torch.Tensor, function, nested)


def next_node_number() -> int:
    """Autograd numbers a thread's nodes in order of creation, and runs the highest first."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def node_number(node: Node) -> int:
    return int(node._sequence_nr())


def storage_users(storage: torch.UntypedStorage) -> int:
    """It rises by one for each tensor that views the storage, if torch counts them."""
    return torch._C._storage_Use_Count(storage._cdata) if COUNTS_STORAGE_USERS else 0


def is_viewed(parameter: torch.Tensor) -> bool:
    """Whether any other tensor shares its memory."""
    if COUNTS_STORAGE_USERS:
        return storage_users(parameter.untyped_storage()) > 2  # itself, and the storage object
    # Without a count, let go of the memory and see whether it lives on.
    place = parameter.storage_offset(), parameter.shape, parameter.stride()
    memory = StorageWeakRef(parameter.untyped_storage())
    parameter.data = parameter.detach().clone()
    if (storage := torch.UntypedStorage._new_with_weak_ptr(memory.cdata)) is not None:
        parameter.data = parameter.new_empty(0).set_(storage, *place)
    return storage is not None


def version(tensor: torch.Tensor) -> int:
    """How many in-place writes the tensor has seen."""
    return tensor._version


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    return list(map(_version_of, tensors))


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base
