"""The private torch names that compiling for inference relies on."""

from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from torch.utils._pytree import tree_leaves as leaves_of

__all__ = ["GRAPH_OPTIONS", "leaves_of", "running_eagerly_on_errors"]

GRAPH_OPTIONS = {"triton.cudagraphs": True, "triton.cudagraph_skip_dynamic_graphs": True}
"""Inductor's `reduce-overhead` mode, but with no new graph for each size that a length takes."""


def running_eagerly_on_errors() -> AbstractContextManager[Any]:
    """A function that fails to compile is logged, and runs as it is. None of it runs twice."""
    config = import_module("torch._dynamo.config")
    patch: AbstractContextManager[Any] = config.patch(suppress_errors=True)
    return patch
