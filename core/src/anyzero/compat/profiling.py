"""DeepSpeed's flops profiler, on torch's counter."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.module_tracker import ModuleTracker

from anyzero.engine.monitor.flops import describe_modules, new_counter, parameters_in
from anyzero.hal.accelerator import get_accelerator
from anyzero.zero.owners import shape_of

__all__ = [
    "FlopsProfiler",
    "duration_to_string",
    "flops_to_string",
    "get_model_profile",
    "macs_to_string",
    "number_to_string",
    "params_to_string",
]

_PREFIXES = {"u": 1e-6, "m": 1e-3, "": 1, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}


class FlopsProfiler:
    """What counts and times a model's forward passes, between `start_profile` and `stop_profile`.

    It counts matrix products, convolutions and attention. A multiply and an add are one MAC, and
    two floating-point operations.
    """

    def __init__(
        self, model: nn.Module, ds_engine: Any = None, recompute_fwd_factor: float = 0.0
    ) -> None:
        self.model, self.started = model, False
        self._counter, self._counted = new_counter(), 0
        self._watching = ExitStack()
        self._ignored: Collection[type] = ()
        self._running: list[tuple[nn.Module, float]] = []
        """The modules in forward, outermost first, each with the time at which it began."""
        self._own_flops = Counter[nn.Module]()
        """Each module's operations, without those of the modules that it calls."""
        self._seconds = defaultdict[nn.Module, float](float)

    def start_profile(self, ignore_list: Collection[type] | None = None) -> None:
        """Start from zero. What modules of the classes in `ignore_list` do is not counted."""
        self.stop_profile()
        self.reset_profile()
        self._ignored, self._running, self.started = ignore_list or (), [], True
        for module in self.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                self._watching.enter_context(module.register_forward_pre_hook(self._enter))
                hook = module.register_forward_hook(self._leave, always_call=True)
                self._watching.enter_context(hook)
        self._counter, self._counted = self._watching.enter_context(new_counter()), 0

    def stop_profile(self) -> None:
        """Leave the model as it was. The figures stay."""
        self._watching.close()

    def reset_profile(self) -> None:
        self._own_flops.clear()
        self._seconds.clear()

    def end_profile(self) -> None:
        self.stop_profile()
        self.started = False

    def get_total_flops(self, as_string: bool = False) -> int | str:
        flops = self._flops_of(self.model)
        return number_to_string(flops) if as_string else flops

    def get_total_macs(self, as_string: bool = False) -> int | str:
        macs = self._flops_of(self.model) // 2
        return macs_to_string(macs) if as_string else macs

    def get_total_params(self, as_string: bool = False) -> int | str:
        """The whole model's, at any stage."""
        parameters = parameters_in(self.model)
        return params_to_string(parameters) if as_string else parameters

    def get_total_duration(self, as_string: bool = False) -> float | str:
        """The seconds spent in forward, which counting has slowed down."""
        seconds = self._seconds_of(self.model)
        return duration_to_string(seconds) if as_string else seconds

    def print_model_profile(
        self,
        profile_step: int = 1,
        module_depth: int = -1,
        top_modules: int = 1,
        detailed: bool = True,
        output_file: str | Path | None = None,
    ) -> None:
        """Print the totals and each module's share, or write them to `output_file`."""
        if not self.started:
            return
        lines = [
            f"Floating-point operations of forward, at step {profile_step}",
            f"  parameters  {self.get_total_params():,}",
            f"  forward     {self.get_total_flops():,} ({self.get_total_macs(as_string=True)})",
            f"  time        {self.get_total_duration(as_string=True)}, while counting",
            *self._describe(module_depth, top_modules, detailed),
        ]
        if output_file:
            Path(output_file).parent.mkdir(parents=True, exist_ok=True)
            Path(output_file).write_text("\n".join([*lines, ""]), encoding="utf-8")
        else:
            print(*lines, sep="\n")

    def print_model_aggregated_profile(self, module_depth: int = -1, top_modules: int = 1) -> None:
        """Print the costliest modules at each depth."""
        print(*self._describe(module_depth, top_modules, detailed=False), sep="\n")

    def _describe(self, depth: int, top_modules: int, detailed: bool) -> list[str]:
        named = self.model.named_modules(prefix=type(self.model).__name__, remove_duplicate=False)
        flops = {name: self._flops_of(module) for name, module in named}
        total = self._flops_of(self.model)
        return list(describe_modules(self.model, flops, total, depth, top_modules, detailed))

    def _flops_of(self, module: nn.Module) -> int:
        return sum(self._own_flops[inner] for inner in module.modules())

    def _seconds_of(self, module: nn.Module) -> float:
        """A module that was never called, such as a list, took as long as its children."""
        return self._seconds.get(module) or sum(map(self._seconds_of, module.children()))

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if not _is_recomputing():
            self._charge(self._newly_counted())
            self._running.append((module, _now()))

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._running and self._running[-1][0] is module:
            flops = self._newly_counted()
            if isinstance(module, nn.RNNBase) and output is not None:
                flops = _recurrent_flops(module, output[0])
            self._charge(flops)
            self._seconds[module] += _now() - self._running.pop()[1]

    def _newly_counted(self) -> int:
        before, self._counted = self._counted, self._counter.get_total_flops()
        return self._counted - before

    def _charge(self, flops: int) -> None:
        """To the innermost module that is running. Work outside the model is nobody's."""
        if self._running and not any(type(m) in self._ignored for m, _ in self._running):
            self._own_flops[self._running[-1][0]] += flops


def _is_recomputing() -> bool:
    return bool(ModuleTracker().is_bw)


def _now() -> float:
    get_accelerator().synchronize()
    return perf_counter()


def _recurrent_flops(layer: nn.RNNBase, output: torch.Tensor | PackedSequence) -> int:
    """torch's counter cannot see into fused recurrent kernels. A token meets each matrix once."""
    tokens = math.prod(output.data.shape[:-1])
    return 2 * tokens * sum(s.numel() for s in map(shape_of, layer.parameters()) if len(s) == 2)


def get_model_profile(
    model: nn.Module,
    input_shape: Sequence[int] | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    print_profile: bool = True,
    detailed: bool = True,
    module_depth: int = -1,
    top_modules: int = 1,
    warm_up: int = 1,
    as_string: bool = True,
    output_file: str | Path | None = None,
    ignore_modules: Collection[type] | None = None,
    mode: str = "forward",
) -> tuple[int | str, int | str, int | str]:
    """The operations and the MACs of one call in evaluation mode, and the model's parameters.

    The call is of `forward` or of `generate`, with `args` and `kwargs` or with a tensor of zeros.
    """
    if mode not in ("forward", "generate"):
        raise ValueError(f"mode must be 'forward' or 'generate', not {mode!r}.")
    if input_shape is not None:
        like = next(model.parameters(), torch.empty(0))
        args = [torch.zeros(*input_shape, dtype=like.dtype, device=like.device)]
    if not args and not kwargs:
        raise ValueError("The model needs an input. Give input_shape, args or kwargs.")
    call: Any = model if mode == "forward" else model.generate
    profiler, modes = FlopsProfiler(model), {m: m.training for m in model.modules()}
    try:
        model.eval()
        for _ in range(warm_up):
            call(*args, **kwargs or {})
        profiler.start_profile(ignore_modules)
        call(*args, **kwargs or {})
    finally:
        profiler.stop_profile()
        for module, was_training in modes.items():
            module.training = was_training
    if print_profile:
        profiler.print_model_profile(warm_up, module_depth, top_modules, detailed, output_file)
    return (
        profiler.get_total_flops(as_string),
        profiler.get_total_macs(as_string),
        profiler.get_total_params(as_string),
    )


def number_to_string(num: float, units: str | None = None, precision: int = 2) -> str:
    """As in `1.5 M`. By default, `units` is the largest prefix that the number reaches."""
    if units is None:
        reached = [prefix for prefix, size in _PREFIXES.items() if num >= size]
        units = reached[-1] if reached else "u" if num else ""
    return f"{round(num / _PREFIXES.get(units, 1), precision):g} {units}"


def flops_to_string(flops: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(flops, units, precision) + "FLOPS"


def macs_to_string(macs: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(macs, units, precision) + "MACs"


def duration_to_string(duration: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(duration, units, precision) + "s"


def params_to_string(params_num: float, units: str | None = None, precision: int = 2) -> str:
    """Parameters come in billions, so `B` takes the place of `G`."""
    text = number_to_string(params_num, "G" if units == "B" else units, precision)
    return text.replace("G", "B").strip()
