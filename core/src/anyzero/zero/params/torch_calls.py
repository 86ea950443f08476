"""What a call that reaches `__torch_function__` does with its tensors, judged by its name."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

# These give the same answer, or have the same effect, whether or not the weights are there.
INDIFFERENT = frozenset(
    "dtype device layout grad grad_fn requires_grad requires_grad_ is_leaf is_floating_point "
    "is_complex is_cpu is_meta is_nested is_quantized is_sparse element_size get_device "
    "new_empty new_full new_ones new_tensor new_zeros register_hook "
    "register_post_accumulate_grad_hook __hash__ _base _version".split()
)
ABOUT_SHAPE = frozenset("shape size ndim dim numel nelement".split())
# Libraries use these to move, list and print a model, and want no values from them.
WANT_NO_VALUES = frozenset(
    "data data= detach detach_ to cpu cuda float half bfloat16 double type type_as contiguous "
    "share_memory_ is_shared is_pinned pin_memory untyped_storage storage data_ptr storage_offset "
    "stride is_contiguous is_inference is_set_to is_conj is_neg is_mkldnn is_cuda is_xpu is_mps "
    "is_xla is_sparse_csr retains_grad nbytes itemsize names output_nr empty_like zeros_like "
    "ones_like full_like _has_compatible_shallow_copy_type __repr__ __format__ __dir__".split()
)
CONVERSIONS = frozenset(
    "data detach to cpu cuda float half bfloat16 double type type_as contiguous".split()
)
_ABOUT_MEMORY = (WANT_NO_VALUES - CONVERSIONS - {"__repr__", "__format__"}) | {"__len__"}
_WRITING_OPERATORS = frozenset(
    f"__{name}__" for name in "setitem iadd isub imul idiv itruediv ifloordiv imod ipow".split()
)
_RECEIVING = {dist.broadcast, dist.all_reduce, dist.reduce, dist.scatter, dist.recv, dist.irecv}
"""The collectives that write to their first argument."""


def name_of(func: Any) -> str:
    """A function's or an attribute's name. Assigning to `.data` is called `data=`."""
    name: str = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    attribute: str = getattr(func.__self__, "__name__", "")
    return "data=" if (attribute, name) == ("data", "__set__") else attribute


def needs_no_values(name: str) -> bool:
    """Whether the function of that name only asks about a tensor or its memory."""
    is_question = name.lstrip("_").startswith("is_") and name != "is_nonzero"
    return is_question or name in INDIFFERENT or name in ABOUT_SHAPE or name in _ABOUT_MEMORY


def written_by(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name == "data=":  # Module.to gives each parameter its own empty values back
        return args[0] if args[1].numel() else None
    in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if in_place or kwargs.get("inplace"):
        return args[0] if args else kwargs.get("tensor")  # how torch.nn.init passes it
    return kwargs.get("out")


def changed_by(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """As `written_by`, and also what a collective receives into."""
    return args[0] if func in _RECEIVING and args else written_by(name_of(func), args, kwargs)


def tensors_among(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_among(value)
