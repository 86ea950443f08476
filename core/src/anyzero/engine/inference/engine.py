"""The engine that `init_inference` returns."""

import time
from typing import Any

from torch import nn

from anyzero.config.inference_schema import InferenceConfig, check_keys
from anyzero.engine.inference.compiling import CompiledForward, why_it_cannot_compile
from anyzero.engine.inference.placement import place_sharded, place_split, place_whole
from anyzero.engine.inference.splitting import model_split
from anyzero.errors import AnyzeroError, ConfigError, warn
from anyzero.hal.accelerator import get_accelerator
from anyzero.hal.plugins.selection import refuse_accidental_host, selected_backend
from anyzero.zero.format_mark import marked_format
from anyzero.zero.gather.compiling import compile_blocks
from anyzero.zero.plan.policy import Policy
from anyzero.zero.sharded_param import sharded_param_of


class InferenceEngine(nn.Module):
    """A model that is ready to run. Unknown attributes, such as `generate`, are the model's.

    All of the work is done on the model itself, so a caller may keep only `module`.
    """

    def __init__(self, model: nn.Module, config: InferenceConfig) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise ConfigError(
                f"init_inference needs a torch.nn.Module, not a {type(model).__name__}. "
                "For a pipeline, pass the model inside it."
            )
        check_keys(config)
        refuse_accidental_host(selected_backend())
        split = model_split(model, config)
        self._is_split = split is not None
        if split:
            place_split(model, config, split)
        else:
            (place_sharded if config.zero.stage == 3 else place_whole)(model, config)
        self.module, self._config = model, config
        self.config = getattr(model, "config", None) if config.config is None else config.config
        self.is_compiled = False
        self._stopwatch: _ForwardTimes | None = None
        self.eval()
        if config.replace_with_kernel_inject or config.enable_cuda_graph:
            self._compile_if_possible()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.module(*inputs, **kwargs)

    def compile(self, backend: Any = None, compile_kwargs: dict[str, Any] | None = None) -> None:
        """Compile the model with `torch.compile`. A second call does nothing."""
        if self.is_compiled:
            return
        backend = backend or get_accelerator().get_compile_backend()
        options = {"dynamic": True, **(compile_kwargs or {}), "backend": backend}
        if policy := self._sharding():
            compile_blocks(self.module, policy, **options)
        else:
            CompiledForward(self.module, options).install()
        self.is_compiled = True

    def profile_model_time(self, use_cuda_events: bool = True) -> None:
        """From now on, time each call of the model. That waits for the device around each."""
        self._stopwatch = self._stopwatch or _ForwardTimes(self.module)

    def model_times(self) -> list[float]:
        """The milliseconds that each call has taken, since this was last asked."""
        if self._stopwatch is None:
            raise AnyzeroError("No call has been timed. Call profile_model_time() first.")
        return self._stopwatch.take()

    def destroy(self) -> None:
        """Give back the device's cached memory. The model keeps its weights, and still runs."""
        get_accelerator().empty_cache()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def _compile_if_possible(self) -> None:
        """These keys ask only for speed, so whatever stands in its way draws only a warning."""
        accelerator, wants_graphs = get_accelerator(), self._config.enable_cuda_graph
        key = "enable_cuda_graph" if wants_graphs else "replace_with_kernel_inject"
        backend = accelerator.get_compile_backend()
        if any(map(marked_format, self.module.parameters())) or self._config.quantises_weights:
            warn(f"{key} has no effect on quantised weights, each of which would break the graph.")
        elif self._sharding():
            warn(
                f"{key} has no effect at stage 3, where the time goes to moving the weights. "
                "engine.compile() compiles the blocks all the same."
            )
        elif reason := why_it_cannot_compile(backend, self._device_of_weights()):
            warn(f"{key} has no effect, because torch.compile does not work here: {reason}")
        else:
            can_replay = accelerator.is_graph_capture_supported() and backend == "inductor"
            options = {"backend": backend, "dynamic": True}
            replays = wants_graphs and can_replay and not self._is_split
            CompiledForward(self.module, options, is_optional=True, replays=replays).install()
            self.is_compiled = True

    def _device_of_weights(self) -> str:
        on_host = self._config.keep_module_on_host
        return "cpu" if on_host else get_accelerator().current_device_name()

    def _sharding(self) -> Policy | None:
        owners = filter(None, map(sharded_param_of, self.module.parameters()))
        return next((owner.model.policy for owner in owners if owner.is_sharded), None)


class _ForwardTimes:
    """The times of a module's calls, which hooks take, so that those of `generate` count too."""

    def __init__(self, module: nn.Module) -> None:
        self._milliseconds: list[float] = []
        self._began = 0.0
        module.register_forward_pre_hook(self._begin)
        module.register_forward_hook(self._end)

    def take(self) -> list[float]:
        taken, self._milliseconds = self._milliseconds, []
        return taken

    def _begin(self, *call: object) -> None:
        get_accelerator().synchronize()
        self._began = time.perf_counter()

    def _end(self, *call: object) -> None:
        get_accelerator().synchronize()
        self._milliseconds.append(1e3 * (time.perf_counter() - self._began))
