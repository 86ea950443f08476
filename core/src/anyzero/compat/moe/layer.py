"""`MoE`, for a model that is written with DeepSpeed's own mixture of experts."""

import copy

import torch
from torch import nn

from anyzero.compat.moe.gate import NOISES, TopKGate
from anyzero.errors import AnyzeroError, ConfigError
from anyzero.parallel.experts.routed import ExpertList

_SPLIT_MARKS = (
    "tensor_model_parallel model_parallel partition_dim partition_stride partition_sizes "
    "sequence_parallel"
).split()


class MoE(nn.Module):
    """A router, and `num_experts` copies of `expert`, of which each token goes through `k`.

    It is built with all its experts, and works in one process. `initialize` then leaves each of
    `ep_size` ranks a share. `use_tutel` changes nothing, and nor does
    `enable_expert_tensor_parallelism`: an expert's own marks say whether it splits its tensors.
    """

    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 4,
        use_residual: bool = False,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        use_tutel: bool = False,
        enable_expert_tensor_parallelism: bool = False,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        _check(expert, num_experts, ep_size, k, noisy_gate_policy)
        self.num_experts, self.ep_size, self.use_residual = num_experts, ep_size, use_residual
        self.enable_expert_tensor_parallelism = enable_expert_tensor_parallelism
        self.expert_group_name = f"ep_size_{ep_size}"
        experts = Experts(expert, num_experts, ep_size, self.expert_group_name)
        gate = TopKGate(
            hidden_size,
            num_experts,
            k=k,
            capacity_factor=capacity_factor,
            eval_capacity_factor=eval_capacity_factor,
            min_capacity=min_capacity,
            noisy_gate_policy=noisy_gate_policy,
            drop_tokens=drop_tokens,
            use_rts=use_rts,
            top2_2nd_expert_sampling=top2_2nd_expert_sampling,
        )
        self.deepspeed_moe = Mixture(gate, experts)
        if use_residual:
            self.mlp, self.coefficient = expert, nn.Linear(hidden_size, 2)

    @property
    def num_local_experts(self) -> int:
        """How many experts this rank has now."""
        return len(self.deepspeed_moe.experts.own)

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        """There is nothing to do, since `initialize` makes the groups."""

    def forward(
        self, hidden_states: torch.Tensor, used_token: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The output, a balancing loss for the caller to add, and each expert's count of tokens.

        With `k=1`, a token that is false in `used_token` goes to no expert.
        """
        mixture = self.deepspeed_moe
        output = mixture(hidden_states, used_token)
        if self.use_residual:
            shares = self.coefficient(hidden_states).softmax(-1)
            output = output * shares[..., :1] + _first(self.mlp(hidden_states)) * shares[..., 1:]
        return output, mixture.l_aux, mixture.exp_counts


class Experts(ExpertList):
    """Copies of one module, under DeepSpeed's names and with its marks."""

    def __init__(self, expert: nn.Module, count: int, ranks: int, group_name: str) -> None:
        super().__init__((copy.deepcopy(expert) for _ in range(count)), ranks, "deepspeed_experts")
        marks = {"allreduce": False, "group_name": group_name}
        for original, *copies in zip(
            expert.parameters(), *(each.parameters() for each in self.members), strict=True
        ):
            # A copy loses the attributes by which Megatron's layers say how they are split.
            kept = {key: vars(original)[key] for key in _SPLIT_MARKS if key in vars(original)}
            for parameter in copies:
                vars(parameter).update(kept | marks)

    def call_expert(self, expert: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        """DeepSpeed's experts are given four dimensions, so they may count on that."""
        return _first(expert(rows[None, None])).flatten(0, -2)


class Mixture(nn.Module):
    """A gate and its experts. It keeps the last call's balancing loss and counts."""

    l_aux: torch.Tensor
    exp_counts: torch.Tensor

    def __init__(self, gate: TopKGate, experts: Experts) -> None:
        super().__init__()
        self.gate, self.experts = gate, experts

    def forward(self, x: torch.Tensor, used_token: torch.Tensor | None = None) -> torch.Tensor:
        if x.shape[-1:] != (width := self.gate.wg.in_features,):
            raise AnyzeroError(f"MoE's hidden_size is {width}, but its input is {list(x.shape)}.")
        tokens = x.reshape(-1, width)
        choices, weights, self.l_aux, self.exp_counts = self.gate(tokens, used_token)
        output: torch.Tensor = self.experts(tokens, choices, weights)
        return output.view(x.shape)


def _first(result: torch.Tensor | tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Megatron's layers return their bias too, which DeepSpeed leaves out."""
    return result[0] if isinstance(result, tuple) else result


def _check(expert: object, experts: int, ranks: int, k: int, noise: str | None) -> None:
    if not isinstance(expert, nn.Module):
        raise ConfigError(f"MoE's expert must be a torch.nn.Module, not {type(expert).__name__}.")
    for name, count in ("num_experts", experts), ("ep_size", ranks), ("k", k):
        if not isinstance(count, int) or count < 1:
            raise ConfigError(f"MoE's {name} is {count!r}. Give a whole number, of 1 or more.")
    if k > experts:
        raise ConfigError(f"MoE's k is {k}, which is more than its {experts} experts.")
    if noise not in NOISES:
        raise ConfigError(f"MoE's noisy_gate_policy is {noise!r}. Give one of {NOISES}.")
