"""One checkpointed call, which is replayed with the random numbers that it first had."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from anyzero.engine.activations.host_inputs import inputs_on_host
from anyzero.engine.activations.tracker import TRACKER
from anyzero.hal.accelerator import Accelerator, get_accelerator

_States = tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]
"""Of the host's generator, the device's, and the tracker's streams."""


def run_region(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], on_host: bool
) -> Any:
    """Call the function under torch's checkpoint. With `on_host`, its inputs wait on the host."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    # torch saves only positional inputs, and would take some keywords as its own.
    count, keywords, inputs = len(args), list(kwargs), (*args, *kwargs.values())

    def call(*inputs: Any) -> Any:
        return function(*inputs[:count], **dict(zip(keywords, inputs[count:], strict=True)))

    if torch.compiler.is_compiling():  # the compiler plans the recompute and its randomness
        return checkpoint(call, *inputs, use_reentrant=False)
    accelerator = get_accelerator()
    # torch restores autocast only for the devices of the inputs, so one of them is always there.
    marker = torch.empty(0, device=accelerator.current_device_name())
    repeatable = _Repeatable(call, accelerator)
    with ExitStack() as stack:
        if on_host and not marker.is_cpu:
            stack.enter_context(inputs_on_host(accelerator))
        return checkpoint(
            repeatable, marker, *inputs, use_reentrant=False, preserve_rng_state=False
        )


class _Repeatable:
    """A function whose every call draws the random numbers that its first call drew.

    torch's own `preserve_rng_state` skips some devices.
    """

    def __init__(self, function: Callable[..., Any], accelerator: Accelerator) -> None:
        self._function, self._accelerator = function, accelerator
        self._device = accelerator.current_device()
        self._first_states: _States | None = None

    def __call__(self, marker: torch.Tensor, *inputs: Any) -> Any:
        if self._first_states is None:
            self._first_states = self._states()
            return self._function(*inputs)
        with self._rewound_to(self._first_states):
            return self._function(*inputs)

    @contextmanager
    def _rewound_to(self, states: _States) -> Iterator[None]:
        present = self._states()
        self._restore(states)
        try:
            yield
        finally:  # torch ends a replay with an exception, as soon as it has what it needs
            self._restore(present)

    def _states(self) -> _States:
        device = self._accelerator.get_rng_state(self._device)
        return torch.get_rng_state(), device, TRACKER.get_states()

    def _restore(self, states: _States) -> None:
        host, device, streams = states
        TRACKER.set_states(streams)
        torch.set_rng_state(host)
        self._accelerator.set_rng_state(device, self._device)
