"""What split modules run in place of their own `forward`, which each of these calls in turn.

Each lives in its module's own attributes, so the module keeps its class, hooks and parameters.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from anyzero._torch_private import in_backward, map_tensors, never_compiled, version
from anyzero.errors import AnyzeroError
from anyzero.parallel.communication import Communicator
from anyzero.parallel.randomness import RandomFork
from anyzero.parallel.tensor._torch_private import parameters_of, set_parameters
from anyzero.parallel.tensor.batches import BatchCheck
from anyzero.parallel.tensor.gathered import Division, Gathered, local_indices, plain
from anyzero.parallel.tensor.layers import Layer, Segment

Prepare = Callable[[Sequence[Any], dict[str, Any]], dict[str, Any]]
"""From a region's arguments to the keyword arguments that it is to run with."""


class TensorGroup:
    """The ranks that share a model's layers, and what those layers tell each other in a forward."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator, self.batches = communicator, BatchCheck(communicator)
        self.fork = RandomFork(communicator.rank)
        """The random stream of split activations."""
        self.depth = 0
        """How many of the modules that call split layers are running."""
        self.verdict: torch.Tensor | None = None
        """NaN if the ranks' batches differ, until some gradient has been made to take it up."""
        self._input: tuple[torch.Tensor, int, torch.Tensor] | None = None

    def __deepcopy__(self, memo: object) -> "TensorGroup":
        return self  # a copy of a model talks to the same ranks

    def copy_in(self, x: torch.Tensor) -> torch.Tensor:
        """As the communicator's. Layers that are given one tensor share one all-reduce.

        Only linear layers use the result, and their gradients for it are new tensors.
        """
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        if self._input is None or self._input[0] is not x or self._input[1] != version(x):
            self._input = x, version(x), self.communicator.copy_in(x, in_place=True)
        return self._input[2]

    def is_within_model(self, was_within: bool) -> bool:
        """Whether the model's own code is running. A recomputation counts as its forward did."""
        is_recomputing = in_backward() and torch.is_grad_enabled()
        return self.depth > 0 or (is_recomputing and was_within)

    def end_region(self) -> None:
        self._input = None
        self.fork.leave()

    def guard(self, output: torch.Tensor) -> torch.Tensor:
        """If the batches differ, make the gradient that comes back through this tensor NaN."""
        if self.verdict is not None and output.requires_grad:
            output.register_hook(self.verdict.add)
            self.verdict = None
        return output


class Forward:
    """The base of a module's replaced `forward`. To whatever inspects it, it is the method."""

    def __init__(self, module: nn.Module, group: TensorGroup) -> None:
        self._module, self._group = module, group
        self._replaced: Callable[..., Any] | None = vars(module).get("forward")
        vars(module)["forward"] = self

    @property
    def _inner(self) -> Callable[..., Any]:
        """Looked up each time, since libraries patch the class."""
        return self._replaced or type(self._module).forward.__get__(self._module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._inner)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__annotations__", "__self__"):
            raise AttributeError(name)
        return getattr(self._inner, name)


class CallerForward(Forward):
    """That of a module which calls split layers. It starts and ends on whole activations."""

    def __init__(self, module: nn.Module, group: TensorGroup, layers: Mapping[str, str]) -> None:
        """`layers` has its split layers' full names, by their names within it."""
        super().__init__(module, group)
        self._layers = [(name, path, self._identity_of(path)) for path, name in layers.items()]
        self.preparations: list[Prepare] = []
        self.head_counts: list[int] | None = None
        """If it is an attention, how many query heads each rank has."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        depth, was_forked = self._group.depth, self._group.fork.is_entered
        try:
            return self._finish(depth, kwargs, self._inner(*args, **self._start(args, kwargs)))
        finally:
            self._end(depth, was_forked)

    @never_compiled
    def _start(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        for name, path, identity in self._layers:
            if self._identity_of(path) != identity:
                raise AnyzeroError(
                    f"{name} was replaced, or its adapters were changed, after it had been split. "
                    "Add adapters before initialize. To merge them, save them and load them whole."
                )
        if self._group.depth == 0:  # a checkpoint may have replayed only the start of a region
            self._group.fork.forget()
        self._group.fork.leave()
        self._group.depth += 1
        for prepare in self.preparations:
            kwargs = prepare(args, kwargs)
        return kwargs

    @never_compiled
    def _finish(self, depth: int, kwargs: Mapping[str, Any], output: Any) -> Any:
        """An attention's weights are for this rank's heads, unless they have been asked for."""
        if not self.head_counts or type(output) is not tuple:
            return output
        is_configured = getattr(vars(self._module).get("config"), "output_attentions", False)
        if not kwargs.get("output_attentions", is_configured):
            return output
        counts, communicator = self.head_counts, self._group.communicator

        def of_all_heads(x: Any) -> Any:
            is_weights = isinstance(x, torch.Tensor) and x.dim() == 4
            is_own = is_weights and x.size(1) == counts[communicator.rank]
            return communicator.gather(x, 1, counts) if is_own else x

        return output[0], *map(of_all_heads, output[1:])

    @never_compiled
    def _end(self, depth: int, was_forked: bool) -> None:
        self._group.depth = depth
        self._group.end_region()
        if was_forked and depth:
            self._group.fork.enter()

    def _identity_of(self, path: str) -> tuple[nn.Module, int]:
        layer = self._module.get_submodule(path)
        return layer, len(getattr(layer, "lora_A", ()))


class ModelForward(CallerForward):
    """That of the model, or of a part that can be run by itself. It checks the batch."""

    def __init__(
        self, module: nn.Module, group: TensorGroup, layers: Mapping[str, str], *, gathers: bool
    ) -> None:
        """With `gathers`, it returns plain logits, which one rank may then read alone."""
        super().__init__(module, group, layers)
        self._gathers = gathers

    @never_compiled
    def _start(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        if self._group.depth == 0:
            self._group.verdict = self._group.batches.compare(args, kwargs)
        return super()._start(args, kwargs)

    @never_compiled
    def _finish(self, depth: int, kwargs: Mapping[str, Any], output: Any) -> Any:
        return plain(output) if self._gathers and depth == 0 else output


class _WholeToOthers(dict[str, Any]):
    """A split layer's table of parameters. To the rest of the model, they look whole.

    A fused kernel, or a trainer's fused loss, reads a layer's weight and never calls the layer.
    """

    group: TensorGroup
    divisions: Mapping[str, Division]
    is_own_call = False
    _looked_whole = False

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        if self.is_own_call or name not in self.divisions:
            return parameter
        return self._as_others_see(parameter, name)

    @never_compiled
    def _as_others_see(self, parameter: torch.Tensor, name: str) -> torch.Tensor:
        if not self.group.is_within_model(self._looked_whole):
            return parameter
        self._looked_whole = True
        # Taking the view makes ZeRO gather it.
        return Gathered.of(parameter.view(parameter.shape), self.divisions[name])


class _LayerForward(Forward):
    """The base of a split layer's `forward`."""

    def __init__(
        self,
        module: nn.Module,
        base: nn.Module,
        group: TensorGroup,
        dims: Mapping[str, int],
        segments: Sequence[Segment],
    ) -> None:
        super().__init__(module, group)
        self._features = Division(group.communicator, -1, segments)
        self._table = table = _WholeToOthers(parameters_of(base))
        table.group = group
        table.divisions = {name: self._features._replace(dim=dim) for name, dim in dims.items()}
        set_parameters(base, table)

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not args:
            args = (kwargs.pop(next(iter(self.__signature__.parameters))),)
        self._table.is_own_call = True
        try:
            return self._run(
                args[0], lambda x: self._group.guard(self._inner(x, *args[1:], **kwargs))
            )
        finally:
            self._table.is_own_call = False

    def _run(self, x: torch.Tensor, layer: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """`layer` is the module's own forward."""
        raise NotImplementedError


class _LinearForward(_LayerForward):
    """The base of a split linear layer's `forward`."""

    def __init__(self, layer: Layer, group: TensorGroup, segments: Sequence[Segment]) -> None:
        super().__init__(layer.module, layer.base, group, layer.own_dims, segments)
        self._has_adapter = layer.module is not layer.base
        if layer.is_column and "nf" in vars(layer.base):  # GPT-2's layer shapes its output by it
            layer.base.nf = sum(map(len, self._features.own))


class ColumnForward(_LinearForward):
    """From a whole input to the features that this rank goes on with."""

    def _run(self, x: torch.Tensor, layer: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        group, segments = self._group, self._features.segments
        if self._has_adapter:  # whose dropout is on the whole input
            group.fork.leave()
        output = layer(group.copy_in(x))
        if self._module.training:
            group.fork.enter()
        if all(segment.used == segment.held for segment in segments):
            return output
        parts = output.split(list(map(len, self._features.own)), -1)
        return torch.cat([self._used(*pair) for pair in zip(parts, segments, strict=True)], -1)

    def _used(self, held: torch.Tensor, segment: Segment) -> torch.Tensor:
        if segment.used == segment.held:
            return held
        communicator = self._group.communicator
        whole = communicator.gather(held, -1, segment.sizes, sums_gradients=True)
        own = segment.used[communicator.rank]
        return whole[..., own.start : own.stop]


class GatheredColumnForward(_LinearForward):
    """From a whole input to a whole output."""

    def _run(self, x: torch.Tensor, layer: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return self._features.gather(layer(self._group.copy_in(x)))


class HeadForward(_LinearForward):
    """From a whole input to logits, which stay split for as long as the model's code allows."""

    _was_within_model = False

    def _run(self, x: torch.Tensor, layer: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        x = self._group.communicator.copy_in(x, in_place=True)
        logits = Gathered.of(layer(x), self._features)
        self._was_within_model = self._group.is_within_model(self._was_within_model)
        return logits if self._was_within_model else logits.whole()


class RowForward(_LinearForward):
    """From this rank's features to a whole output."""

    def __init__(self, layer: Layer, group: TensorGroup, segments: Sequence[Segment]) -> None:
        self._is_patched = "forward" in vars(layer.module)
        for module in layer.output_biases():
            PartialForward(module, group, ["bias"])
        super().__init__(layer, group, segments)

    def _run(self, x: torch.Tensor, layer: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        output = layer(x)
        self._group.end_region()
        # A hook on a layer within peft's wrapper, or another library's forward, may have kept it.
        is_only_ours = not (self._has_adapter or self._is_patched)
        return self._group.communicator.sum(output, in_place=is_only_ours)


class ScatteredRowForward(RowForward):
    """From a whole input to a whole output."""

    def _run(self, x: torch.Tensor, layer: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        own = self._group.communicator.scatter(x, -1, self._features.segments[0].sizes)
        if self._has_adapter and self._module.training:
            self._group.fork.enter()
        return super()._run(own, layer)


class VocabularyForward(_LayerForward):
    """That of an embedding of which each rank has some tokens."""

    def __init__(self, module: nn.Embedding, group: TensorGroup, segment: Segment) -> None:
        super().__init__(module, module, group, {"weight": 0}, [segment])
        self._own, self._size = segment.held[group.communicator.rank], segment.size
        if (padding := module.padding_idx) is not None:
            module.padding_idx = self._own.index(padding) if padding in self._own else None

    def _run(self, x: torch.Tensor, layer: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        is_here, indices = local_indices(x, self._own, self._size)
        return self._group.communicator.sum(layer(indices).where(is_here[..., None], 0))


class FeaturesForward(_LayerForward):
    """That of an embedding of which each rank has some of every token's features."""

    def __init__(self, module: nn.Embedding, group: TensorGroup, segment: Segment) -> None:
        super().__init__(module, module, group, {"weight": 1}, [segment])

    def _run(self, x: torch.Tensor, layer: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return self._features.gather(layer(x))


class LatentForward(Forward):
    """That of latent attention's whole projection. Every head uses the end of its output."""

    def __init__(self, module: nn.Module, group: TensorGroup, sizes: tuple[int, int]) -> None:
        super().__init__(module, group)
        self._sizes = list(sizes)

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        latent, rotary = self._inner(*args, **kwargs).split(self._sizes, -1)
        return torch.cat([latent, self._group.communicator.copy_in(rotary)], -1)


class PartialForward(Forward):
    """That of a module whose result is one term of a sum over the ranks, so its biases count once.

    On all ranks but the first, a bias is zero, and yet gets its gradient.
    """

    def __init__(self, module: nn.Module, group: TensorGroup, biases: Sequence[str]) -> None:
        super().__init__(module, group)
        self._biases = biases if group.communicator.rank else ()

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        attributes = vars(self._module)
        try:
            for name in self._biases:
                bias = getattr(self._module, name).clone()
                attributes[name] = bias - bias.detach()
            return self._inner(*args, **kwargs)
        finally:
            for name in self._biases:
                attributes.pop(name, None)


class ExpertsForward(Forward):
    """That of stacked experts, of which each rank has some of every expert's hidden features."""

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        communicator = self._group.communicator
        args, kwargs = map_tensors(communicator.copy_in, (args, kwargs))
        if self._module.training:
            self._group.fork.enter()
        try:
            output = self._inner(*args, **kwargs)
        finally:
            self._group.end_region()
        return communicator.sum(output)
