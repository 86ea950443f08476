"""`PipelineModule`: a model that is written as a list of layers, and its specs of layers."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from anyzero.compat.logs import call_to_str
from anyzero.compat.pipe.partition import partition_balanced
from anyzero.compat.pipe.topology import (
    PipeDataParallelTopology,
    PipelineParallelGrid,
    ProcessTopology,
)
from anyzero.compat.scripts import partition_uniform, set_random_seed
from anyzero.config.pipeline_schema import Pipeline
from anyzero.engine import activations
from anyzero.engine.monitor.log import logger
from anyzero.errors import AnyzeroError, ConfigError
from anyzero.hal.accelerator import get_accelerator
from anyzero.mesh.generators import Generator, register_generator
from anyzero.mesh.param_spec import Box
from anyzero.parallel.pipeline.holdings import Users, ranks_using
from anyzero.parallel.pipeline.layers import LayerSequence
from anyzero.parallel.pipeline.stage import Placement
from anyzero.parallel.splitting import unsplit_shape
from anyzero.zero.init.context import Init
from anyzero.zero.owners import owner_of

_AXES = {"pipe": "pp", "data": "dp", "model": "tp"}


class LayerSpec:
    """A layer's class and arguments, so that only the rank that runs it makes its weights."""

    def __init__(self, typename: type[nn.Module], *module_args: Any, **module_kwargs: Any) -> None:
        if not (isinstance(typename, type) and issubclass(typename, nn.Module)):
            raise ConfigError(f"A LayerSpec takes a subclass of nn.Module, not {typename!r}.")
        self.typename, self.module_args, self.module_kwargs = typename, module_args, module_kwargs

    def build(self, log: bool = False) -> nn.Module:
        if log:
            logger.info("Building %r", self)
        return self.typename(*self.module_args, **self.module_kwargs)

    def __repr__(self) -> str:
        return call_to_str(self.typename.__name__, *self.module_args, **self.module_kwargs)


class TiedLayerSpec(LayerSpec):
    """A layer that all the specs with its key share. `forward_fn(module, inputs)` calls it.

    All its parameters are tied, whatever `tied_weight_attr` says, as they are within one stage.
    """

    def __init__(
        self,
        key: str,
        typename: type[nn.Module],
        *module_args: Any,
        forward_fn: Callable[[nn.Module, Any], Any] | None = None,
        tied_weight_attr: str | Sequence[str] = ("weight",),
        **module_kwargs: Any,
    ) -> None:
        super().__init__(typename, *module_args, **module_kwargs)
        self.key, self.forward_fn = key, forward_fn
        names = tied_weight_attr
        self.tied_weight_attr = [names] if isinstance(names, str) else list(names)


class PipelineModule(LayerSequence):
    """Layers that are divided among stages. Each is a module, a spec or a function of one value.

    Every rank must make it. Each has every layer under its index, but the other ranks' are empty.
    Micro-batches may always differ in shape, so `dynamic_shape` has no effect.
    """

    _stages_per_rank = 1

    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int | None = None,
        topology: ProcessTopology | None = None,
        loss_fn: Callable[..., Any] | None = None,
        seed_layers: bool = False,
        seed_fn: Callable[[int], object] | None = None,
        base_seed: int = 1234,
        partition_method: str = "parameters",
        activation_checkpoint_interval: int = 0,
        activation_checkpoint_func: Callable[..., Any] = activations.checkpoint,
        checkpointable_layers: list[str] | None = None,
        dynamic_shape: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(checkpointable_layers, list | None):
            raise ConfigError("checkpointable_layers= must be a list of the names of classes.")
        self.loss_fn, self.dynamic_shape = loss_fn, dynamic_shape
        self.seed_layers, self.seed_fn, self.base_seed = seed_layers, seed_fn, base_seed
        self.activation_checkpoint_func = activation_checkpoint_func
        self.checkpointable_layers = checkpointable_layers
        self.set_checkpoint_interval(activation_checkpoint_interval)

        self._topo = _topology(topology, num_stages)
        self._grid = grid = PipelineParallelGrid(self._topo)
        self.global_rank, self.world_size = grid.global_rank, grid.world_size
        self.mesh_sizes = {_AXES[axis]: self._topo.get_dim(axis) for axis in self._topo.axes}
        rounds = self._stages_per_rank
        self.placement = Placement(grid.pipe_parallel_size, rounds, turns_back=rounds > 1)
        self.num_stages, self.stage_id = self.placement.stages, grid.stage_id

        self._layer_specs = list(layers)
        self.parts = self._partition(partition_method)
        self.tied_modules = nn.ModuleDict()
        self.tied_weight_attrs: dict[str, list[str]] = {}
        # Under zero.Init all ranks build all layers together, and initialize cuts them.
        self.has_cut_values = self.placement.ranks > 1 and not any(Init._active)
        self._layers = [self._build(index) for index in range(len(self._layer_specs))]
        self._shapes = {name: unsplit_shape(tensor) for name, tensor in _named_tensors(self)}
        if self.has_cut_values:
            self._empty_other_ranks_tensors()
        self.to(get_accelerator().current_device_name())
        self._stage, self._calls = self.stage_id, Counter[int]()
        if seed_layers:
            register_generator("layer_seeds", _saving(self._calls, self.num_stages), self)

    # ---- Running ---------------------------------------------------------------------------------

    @property
    def forward_funcs(self) -> list[Callable[[Any], Any]]:
        """The layers of this rank's stage."""
        return self._layers[self.parts[self._stage] : self.parts[self._stage + 1]]

    def forward(self, forward_input: Any) -> Any:
        """Run this rank's stage."""
        self._calls[self._stage] += 1
        first_seed = self.base_seed * (self._calls[self._stage] + 1)
        layers = range(self.parts[self._stage], self.parts[self._stage + 1])
        interval, value = self.activation_checkpoint_interval, forward_input
        if not interval:
            return self._run(layers, first_seed, value)
        for start in range(0, len(layers), interval):
            some = layers[start : start + interval]
            run = partial(self._run_on_arguments, some, first_seed)
            arguments = value if isinstance(value, tuple) else (value,)
            if not self._is_checkpointable([self._layers[index] for index in some]):
                value = run(*arguments)
            elif any(torch.is_tensor(item) and item.requires_grad for item in arguments):
                value = self.activation_checkpoint_func(run, *arguments)
            else:  # a reentrant checkpoint would give these layers no gradients
                value = activations.checkpoint(run, *arguments)
        return value

    def set_checkpoint_interval(self, interval: int) -> None:
        if interval < 0:
            raise ConfigError(f"The checkpoint interval is {interval}. Give 0 or more.")
        self.activation_checkpoint_interval = interval

    def compile(self, *args: Any, **kwargs: Any) -> None:
        for index, layer in enumerate(self._layers):
            if isinstance(layer, nn.Module):
                layer.compile(*args, **kwargs)
            else:
                self._layers[index] = torch.compile(layer, *args, **kwargs)

    def _run(self, layers: range, first_seed: int, value: Any) -> Any:
        for index in layers:
            self._seed(first_seed + index)
            value = self._layers[index](value)
        return value

    def _run_on_arguments(self, layers: range, first_seed: int, *args: Any) -> Any:
        return self._run(layers, first_seed, args[0] if len(args) == 1 else args)

    def _seed(self, seed: int) -> None:
        if self.seed_layers:
            (self.seed_fn or set_random_seed)(seed % 2**32)

    def _is_checkpointable(self, funcs: Sequence[Any]) -> bool:
        names = self.checkpointable_layers
        if type(self).__name__ in ("GPTModelPipe", "GPT2ModelPipe"):  # Megatron-DeepSpeed's
            names = [*(names or []), "ParallelTransformerLayerPipe"]
        if names is not None:
            return all(type(layer).__name__ in names for layer in funcs)
        return any(True for f in funcs if isinstance(f, nn.Module) for _ in f.parameters())

    # ---- The layout ------------------------------------------------------------------------------

    def partitions(self) -> list[int]:
        return self.parts

    def stage_owner(self, layer_idx: int) -> int:
        """The rank along the pipeline that runs the layer."""
        if not 0 <= layer_idx < self.parts[-1]:
            raise IndexError(f"There is no layer {layer_idx} among {self.parts[-1]}.")
        return self.placement.rank_of(bisect_right(self.parts, layer_idx) - 1)

    def topology(self) -> ProcessTopology:
        return self._topo

    @property
    def mpu(self) -> PipelineParallelGrid:
        """The grid. Scripts write `module.mpu()` and `engine.mpu`, so it may also be called."""
        return self._grid

    def num_pipeline_stages(self) -> int:
        return self.placement.ranks

    def _partition(self, method: str) -> list[int]:
        specs, kind = self._layer_specs, method.lower()
        if len(specs) < self.num_stages:
            raise ConfigError(
                f"{type(self).__name__} has {len(specs)} layers for {self.num_stages} stages. "
                "Use fewer stages."
            )
        if kind == "uniform":
            return partition_uniform(len(specs), self.num_stages)
        if kind == "parameters":
            return partition_balanced(list(map(_trainable_size, specs)), self.num_stages)
        if not kind.startswith("type:"):
            raise ConfigError(
                f'partition_method is {method!r}. Use "parameters", "uniform" or "type:REGEX".'
            )
        pattern, names = re.compile(method[len("type:") :], re.IGNORECASE), map(_name_of, specs)
        if not any(matches := [int(bool(name and pattern.search(name))) for name in names]):
            raise ConfigError(f"partition_method is {method!r}, which matches no layer's class.")
        return partition_balanced(matches, self.num_stages)

    # ---- Building --------------------------------------------------------------------------------

    def _build(self, index: int) -> Any:
        layer = self._layer_specs[index]
        is_own = self.stage_owner(index) == self.stage_id or not self.has_cut_values
        if isinstance(layer, PipelineModule) or not (
            isinstance(layer, LayerSpec) or callable(layer)
        ):
            raise ConfigError(
                f"Layer {index} is a {type(layer).__name__}. Give a spec, a function, or a module "
                "that is not a pipeline itself."
            )
        if is_own:
            self._seed(self.base_seed + index)
        if isinstance(layer, TiedLayerSpec):
            if layer.key not in self.tied_modules:
                # Its buffers may stay on every rank, so they need values.
                needs_values = is_own or any(True for _ in _outline(layer).buffers())
                self.tied_modules[layer.key] = layer.build() if needs_values else _outline(layer)
                self.tied_weight_attrs[layer.key] = layer.tied_weight_attr
            module = self.tied_modules[layer.key]
            return partial(layer.forward_fn, module) if layer.forward_fn else module
        if isinstance(layer, LayerSpec):
            layer = layer.build() if is_own else _outline(layer)
        if isinstance(layer, nn.Module):
            self.add_module(str(index), layer)
        return layer

    def _empty_other_ranks_tensors(self) -> None:
        for tensor, stages in self._tensors()[0].items():
            owner, *others = ranks_using(stages, self.placement)
            if owner == self.stage_id or (others and not isinstance(tensor, nn.Parameter)):
                continue
            if owner_of(tensor):
                raise ConfigError(
                    "A layer is sharded already. Make the PipelineModule inside zero.Init too."
                )
            vars(tensor).pop("partition_sizes", None)  # Megatron's, which no longer add up
            empty = torch.empty(Box.nothing(tensor.shape).sizes, dtype=tensor.dtype, device="cpu")
            if not tensor.is_meta:
                tensor.data = empty
                continue
            # A meta tensor's `.data` cannot be given another device.
            if isinstance(tensor, nn.Parameter):
                empty = nn.Parameter(empty, tensor.requires_grad)
            empty.__class__ = type(tensor)
            vars(empty).update(vars(tensor))
            torch.utils.swap_tensors(tensor, empty)

    # ---- For the engine --------------------------------------------------------------------------

    def _tensors(self) -> tuple[Users, Mapping[torch.Tensor, Sequence[int]]]:
        shapes = {
            tensor: self._shapes.get(name, unsplit_shape(tensor))
            for name, tensor in _named_tensors(self)
        }
        users: dict[torch.Tensor, set[int]] = {tensor: set() for tensor in shapes}
        for stage, bounds in enumerate(pairwise(self.parts)):
            for index in range(*bounds):
                spec = self._layer_specs[index]
                is_tied = isinstance(spec, TiedLayerSpec)
                module = self.tied_modules[spec.key] if is_tied else getattr(self, str(index), None)
                for _, tensor in _named_tensors(module) if module is not None else ():
                    users[tensor].add(stage)
        if isinstance(self.loss_fn, nn.Module):
            for _, tensor in _named_tensors(self.loss_fn):
                users[tensor].add(self.num_stages - 1)
        # What a subclass has added may be used anywhere.
        return {t: stages or range(self.num_stages) for t, stages in users.items()}, shapes

    def _configure(self, section: Pipeline) -> None:
        self.set_checkpoint_interval(
            section.activation_checkpoint_interval or self.activation_checkpoint_interval
        )
        if section.use_reentrant is False:
            self.activation_checkpoint_func = activations.checkpoint

    def _run_stage(self, stage: int, inputs: Any) -> Any:
        self._stage = stage
        return self(inputs)


class DualPipeVModule(PipelineModule):
    """A `PipelineModule` with two stages on each rank, in a V: rank 0 has the first and last."""

    _stages_per_rank = 2


def _topology(given: ProcessTopology | None, stages: int | None) -> ProcessTopology:
    if not dist.is_initialized():
        raise AnyzeroError("A PipelineModule needs the ranks. Call init_distributed first.")
    if given is not None:
        if "pipe" not in given.axes or not set(given.axes) <= set(_AXES):
            raise ConfigError(
                f"The topology's axes are {given.axes}. Give it pipe, and any of data and model."
            )
        return given
    if stages is None:
        raise ConfigError("Give a PipelineModule num_stages= or topology=.")
    if stages < 1 or (ranks := dist.get_world_size()) % stages:
        raise ConfigError(f"num_stages is {stages}. It must divide the number of ranks.")
    return PipeDataParallelTopology(stages, ranks // stages)


def _saving(calls: Counter[int], stages: int) -> Generator:
    """The layers' seeds follow from the count of micro-batches, which is alike on all stages."""

    def restore(count: int) -> None:
        for stage in range(stages):
            calls[stage] = count

    return Generator(lambda: max(calls.values(), default=0), restore)


def _outline(spec: LayerSpec) -> nn.Module:
    """The layer with no values, if it can be built so. It draws no random numbers."""
    with torch.random.fork_rng(devices=[]):
        with suppress(RuntimeError, TypeError), torch.device("meta"):  # it reads its own values
            return spec.build()
        return spec.build()


def _trainable_size(layer: Any) -> int:
    module = _outline(layer) if isinstance(layer, LayerSpec) else layer
    parameters = module.parameters() if isinstance(module, nn.Module) else ()
    return sum(torch.Size(unsplit_shape(p)).numel() for p in parameters if p.requires_grad)


def _name_of(layer: Any) -> str:
    if isinstance(layer, LayerSpec):
        return layer.typename.__name__
    return type(layer).__name__ if isinstance(layer, nn.Module) else getattr(layer, "__name__", "")


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()
