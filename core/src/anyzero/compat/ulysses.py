"""DeepSpeed's ways to set sequence parallelism up, for scripts that give each rank its slice."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from anyzero.comm.process_group import init_distributed
from anyzero.errors import ConfigError
from anyzero.mesh.coordinator import Coordinator
from anyzero.parallel.sequence.attention import SplitCall, attend_by_heads
from anyzero.parallel.sequence.groups import SequenceGroups, communicator_of
from anyzero.parallel.sequence.model import Convention
from anyzero.parallel.sequence.planning import plan_models
from anyzero.parallel.sequence.slices import Slices

_made: list[SequenceGroups] = []


class UlyssesSPAttentionHF(nn.Module):
    """One of transformers' attention functions, for ranks that each have a slice of the sequence.

    Sizes are read from the tensors, so the arguments that give them have no effect.
    """

    def __init__(
        self,
        attn: Callable[..., Any],
        batch_size: int,
        attn_head_count: int,
        attn_head_size: int,
        kv_head_count: int,
        num_hidden_layers: int,
        process_group: Any,
        seq_length_is_variable: bool = False,
        local_seq_length: int | None = None,
        global_seq_length: int | None = None,
        disable_in_eval: bool = False,
    ) -> None:
        super().__init__()
        self.attn, self.process_group, self.disable_in_eval = attn, process_group, disable_in_eval

    def forward(
        self,
        module: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The mask is `None`, or that of the whole sequence."""
        inputs: tuple[Any, ...] = (module, query, key, value, attention_mask, *args)
        if self.disable_in_eval and not module.training:
            return self.attn(*inputs, **kwargs)
        communicator = communicator_of(self.process_group)
        found = communicator.exchange_numbers([query.size(2)])
        slices = Slices(communicator, tuple(length for (length,) in found))
        call = SplitCall(slices, passed_on=frozenset(["shift_labels"]))
        return attend_by_heads(self.attn, call, *inputs, **kwargs)

    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str | None,
        sequence_parallel_size: int,
        micro_batch_size: int | None,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> SequenceGroups | None:
        """Make the groups, and return them for `initialize`'s `mpu=`. Every rank must call it.

        A model that is given here takes slices from now on, and so will any that `initialize` is
        given with the result. Each keeps its own attention function, and takes any batch size and
        length. With `disable_in_eval`, it takes whole sequences in evaluation.
        """
        if sequence_parallel_size == 1:
            return None
        init_distributed()
        convention = Convention.SLICES_IN_TRAINING if disable_in_eval else Convention.SLICES
        groups = SequenceGroups(sequence_parallel_size, convention)
        if isinstance(model_name_or_path, nn.Module):
            with Coordinator.of().failing_together():
                if not (plan := plan_models(model_name_or_path, convention)).models:
                    raise ConfigError(
                        f"{type(model_name_or_path).__name__} has no transformers model in it. "
                        "Wrap its attention in DistributedAttention."
                    )
            plan.apply_to(groups.group)
        _made[:] = [groups]
        return groups


# ---- `parallel_state_sp`, a module that is itself an `mpu` ---------------------------------------


def initialize_sequence_parallel(sequence_parallel_size: int) -> None:
    """Make groups of consecutive ranks, for a model that has its own exchanges. Collective."""
    init_distributed()
    _made[:] = [SequenceGroups(sequence_parallel_size)]


def get_sequence_parallel_group() -> Any:
    return _latest().get_sequence_parallel_group()


def get_sequence_parallel_world_size() -> int:
    return _latest().get_sequence_parallel_world_size()


def get_sequence_parallel_rank() -> int:
    return _latest().get_sequence_parallel_rank()


def get_sequence_data_parallel_group() -> Any:
    return _latest().get_sequence_data_parallel_group()


def get_sequence_data_parallel_world_size() -> int:
    return _latest().get_sequence_data_parallel_world_size()


def get_sequence_data_parallel_rank() -> int:
    return _latest().get_sequence_data_parallel_rank()


def _latest() -> SequenceGroups:
    if not _made:
        raise ConfigError("There are no groups yet. Call initialize_sequence_parallel first.")
    return _made[0]
