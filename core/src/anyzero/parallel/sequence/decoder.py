"""Run a transformers decoder on this rank's slice, with the whole sequence's masks."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial, wraps
from typing import Any

import torch
from torch import nn

from anyzero.errors import AnyzeroError
from anyzero.parallel.randomness import RandomFork
from anyzero.parallel.sequence import survey
from anyzero.parallel.sequence._torch_private import without_function_modes
from anyzero.parallel.sequence.adapters import attach_call
from anyzero.parallel.sequence.attention import KEYWORD, SplitCall, following_splits
from anyzero.parallel.sequence.batches import Arguments, is_per_token, tokens_in
from anyzero.parallel.sequence.probe import SeenCall, require_no_mixing
from anyzero.parallel.sequence.slices import Slices

# The config of the decoder that is running on slices, and its call.
_running = ContextVar[tuple[object, SplitCall] | None]("running", default=None)


class SlicedDecoder:
    """What a decoder needs around it, in order to give a slice's part of the whole's result.

    transformers has no hook for attention or masks, so their functions are wrapped for the whole
    process. The wrappers pass on every call that does not come from `run`.
    """

    def __init__(self, decoder: nn.Module) -> None:
        self.module = decoder
        self._attention = survey.attention_modules(decoder)
        self._unproven = set(self._attention)
        self._rotations = list(filter(survey.has_length_dependent_rotation, decoder.children()))
        self._parameters = set(survey.arguments_of(decoder))
        self._drops_keywords = survey.drops_keywords(decoder)
        self._probed: set[tuple[nn.Module, bool]] = set()
        """Each module with its `training`, since it may run other code in each mode."""
        self._implementations: set[str] = set()
        self._wrap_functions()

    def run(self, forward: Callable[..., Any], arguments: Arguments, slices: Slices) -> Any:
        """The output for this rank's slice. Masks and positions are whole, and tokens may be."""
        self._wrap_functions()
        tokens, positions = tokens_in(arguments), arguments.get("position_ids")
        assert tokens is not None
        if positions is None:
            positions = torch.arange(slices.whole_length, device=tokens.device)[None]
        own: Arguments = {"position_ids": slices.cut(positions, -1), "use_cache": False}
        for name in self._parameters & arguments.keys() - {"attention_mask", "position_ids"}:
            value = arguments[name]
            if is_per_token(value, len(tokens), slices.whole_length):
                own[name] = slices.cut(value, 1)
            elif isinstance(value, list | tuple) and any(map(torch.is_tensor, value)):
                raise AnyzeroError(f"Sequence parallelism cannot tell how to cut {name}.")
        has_masks = isinstance(arguments.get("attention_mask"), dict)
        call = SplitCall(slices, positions, frozenset(arguments) - self._parameters, has_masks)
        arguments = arguments | own | {KEYWORD: call}
        if self._drops_keywords:
            attach_call(arguments["position_ids"], call)
        with self._watching(call, len(tokens)), _own_random_stream(slices):
            output = forward(**arguments)
            if self._needs_probe(self.module):
                seen = SeenCall(forward, (), arguments, len(tokens), slices.own_length)
                self._probe(self.module, seen)
            return output

    @cached_property
    def _outside_code(self) -> set[nn.Module]:
        """Found at the first call, since scripts patch their models until then."""
        outside = filter(survey.has_outside_code, self.module.modules())
        return {module for module in outside if not survey.is_rotary(module)}

    def _wrap_functions(self) -> None:
        """At each call, since the model may have been given another attention function."""
        config: Any = self.module.config
        if (implementation := config._attn_implementation) in self._implementations:
            return
        self._implementations.add(implementation)
        for names in map(survey.globals_of, self._attention):
            for name in filter(survey.is_attention_function, list(names)):
                names[name] = following_splits(names[name])
            if implementation in (registry := names[survey.REGISTRY]):
                registry[implementation] = following_splits(registry[implementation])
        names = survey.globals_of(self.module)
        for name in survey.mask_functions_of(self.module):
            names[name] = _for_the_whole_sequence(names[name])

    @contextmanager
    def _watching(self, call: SplitCall, samples: int) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(_running.reset, _running.set((self.module.config, call)))
            for module in self._unproven:
                stack.enter_context(module.register_forward_hook(partial(self._prove, call)))
            for module in filter(self._needs_probe, self._outside_code - {self.module}):
                probe = partial(self._probe_after, samples, call.slices.own_length)
                stack.enter_context(module.register_forward_hook(probe, with_kwargs=True))
            for module in self._rotations:
                before = partial(_add_highest_position, call)
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(_drop_last_position))
            yield

    def _prove(self, call: SplitCall, module: nn.Module, *_: object) -> None:
        """An attention module may have a branch of its own, or may not be handed the keyword."""
        if module not in call.attended:
            raise AnyzeroError(
                f"{type(module).__name__} has attended within one slice of the sequence: it did "
                "not pass the model's keywords to a function of transformers' AttentionInterface. "
                "Try another attn_implementation, or train it without sequence parallelism."
            )
        self._unproven.discard(module)

    def _needs_probe(self, module: nn.Module) -> bool:
        return module in self._outside_code and (module, module.training) not in self._probed

    def _probe_after(
        self,
        samples: int,
        length: int,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: Arguments,
        output: object,
    ) -> None:
        is_in_other_probe = _running.get() is None  # which has a context of its own
        if self._needs_probe(module) and not is_in_other_probe:
            self._probe(module, SeenCall(module.forward, args, kwargs, samples, length))

    def _probe(self, module: nn.Module, seen: SeenCall) -> None:
        require_no_mixing(module, seen)
        self._probed.add((module, module.training))


@contextmanager
def _own_random_stream(slices: Slices) -> Iterator[None]:
    """Ranks that are seeded alike would otherwise drop the same elements of every slice."""
    fork = RandomFork(slices.communicator.rank)
    fork.enter()
    try:
        yield
    finally:
        with without_function_modes():  # a pipeline would take the draw for a step of the model's
            fork.leave()


def _for_the_whole_sequence(create_mask: Callable[..., Any]) -> Callable[..., Any]:
    if getattr(create_mask, "follows_splits", False):
        return create_mask
    names = list(inspect.signature(create_mask).parameters)

    @wraps(create_mask)
    def create(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (running := _running.get()) is None:
            return create_mask(*args, **kwargs)
        config, call = running
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if arguments.get("config") is config:
            call.has_masks = True
            arguments = {name: _widened(name, value, call) for name, value in arguments.items()}
        return create_mask(**arguments)

    vars(create)["follows_splits"] = True
    return create


def _widened(name: str, value: Any, call: SplitCall) -> Any:
    """An argument of a function that makes a mask, as it would be for the whole sequence."""
    if value is None:
        return None
    if name in ("inputs_embeds", "input_embeds"):  # of which only the shape and the kind are read
        return value.detach()[:, :1].expand(-1, call.slices.whole_length, *value.shape[2:])
    if name == "cache_position":
        return torch.arange(call.slices.whole_length, device=value.device)
    if name == "block_sequence_ids":
        raise AnyzeroError("Sequence parallelism cannot join blocks that were numbered by slice.")
    return call.whole_positions(value) if name == "position_ids" else value


def _add_highest_position(
    call: SplitCall, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """So that a rotary embedding picks the frequencies that the whole sequence calls for."""
    arguments = dict(zip(survey.arguments_of(module), args, strict=False)) | kwargs
    own = arguments["position_ids"]
    assert call.position_ids is not None
    highest = call.position_ids.max().to(own.dtype).expand(*own.shape[:-1], 1)
    return (), arguments | {"position_ids": torch.cat([own, highest], -1)}


def _drop_last_position(module: nn.Module, args: object, output: Any) -> Any:
    if torch.is_tensor(output):
        return output[..., :-1, :]
    return tuple(part[..., :-1, :] for part in output)
