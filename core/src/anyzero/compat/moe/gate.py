"""The router of an `MoE` layer: which experts each token goes to, and which choices are dropped."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import nn

from anyzero.errors import AnyzeroError, warn

NOISES = (None, "None", "Jitter", "RSample")
_JITTER = 0.01


class Routing(NamedTuple):
    """What a gate has decided."""

    choices: torch.Tensor
    """Each token's experts. A choice that is dropped is one past the last expert."""
    weights: torch.Tensor
    balancing_loss: torch.Tensor
    counts: torch.Tensor
    """How many tokens chose each expert, dropped or not."""


class TopKGate(nn.Module):
    """A linear router that computes in fp32, on this rank's tokens, and never waits for the device.

    Its rules depend on `k`. They are those of Switch Transformer for 1, and of GShard for 2.
    """

    def __init__(
        self,
        width: int,
        experts: int,
        *,
        k: int,
        capacity_factor: float,
        eval_capacity_factor: float,
        min_capacity: int,
        noisy_gate_policy: str | None,
        drop_tokens: bool,
        use_rts: bool,
        top2_2nd_expert_sampling: bool,
    ) -> None:
        super().__init__()
        self.wg = nn.Linear(width, experts, bias=False)
        self.k, self.drop_tokens, self.min_capacity = k, drop_tokens, min_capacity
        self.capacity_factor, self.eval_capacity_factor = capacity_factor, eval_capacity_factor
        self.noisy_gate_policy, self.use_rts = noisy_gate_policy, use_rts
        self.top2_2nd_expert_sampling = top2_2nd_expert_sampling

    def forward(self, tokens: torch.Tensor, used_token: torch.Tensor | None = None) -> Routing:
        logits = self._logits(tokens)
        probabilities, experts = logits.softmax(1), logits.shape[1]
        choices = self._choose(logits.detach(), probabilities.detach())
        is_kept = self._are_used(choices, used_token)
        counts = _count(choices, is_kept, experts)

        # How often an expert is chosen has no gradient, so the loss lowers its probability instead.
        judged = _count(choices[:, :1], is_kept[:, :1], experts) if self.k == 2 else counts / self.k
        divisor = max(len(tokens), 1)
        loss = experts * (probabilities.sum(0) / divisor * (judged / divisor)).sum()

        weights = probabilities.gather(1, choices)
        if self.drop_tokens:
            is_kept = is_kept & self._have_room(choices, is_kept, weights.detach(), experts)
        weights = weights * is_kept
        if self.k > 1:
            least = torch.finfo(weights.dtype).eps
            weights = weights / weights.sum(1, keepdim=True).clamp(min=least)
        return Routing(choices.masked_fill(~is_kept, experts), weights, loss, counts)

    def _logits(self, tokens: torch.Tensor) -> torch.Tensor:
        x = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
        if self.training and self.noisy_gate_policy == "Jitter":
            x = x * (1 - _JITTER + 2 * _JITTER * torch.rand_like(x))
        has_autocast = torch.amp.is_autocast_available(x.device.type)
        with torch.autocast(x.device.type, enabled=False) if has_autocast else nullcontext():
            return nn.functional.linear(x, self.wg.weight.to(x.dtype))

    def _choose(self, logits: torch.Tensor, probabilities: torch.Tensor) -> torch.Tensor:
        if self.k > 2:
            return probabilities.topk(self.k, 1).indices
        if self.k == 1 and self.training and self.noisy_gate_policy == "RSample":
            return _with_gumbel_noise(logits).argmax(1, keepdim=True)
        first = probabilities.argmax(1, keepdim=True)
        if self.k == 1:
            return first
        scores = _with_gumbel_noise(logits) if self.top2_2nd_expert_sampling else logits
        return torch.cat([first, scores.scatter(1, first, -math.inf).argmax(1, keepdim=True)], 1)

    def _are_used(self, choices: torch.Tensor, used_token: torch.Tensor | None) -> torch.Tensor:
        if used_token is not None and self.k > 1:
            warn("MoE's used_token has no effect unless k is 1, as in DeepSpeed.")
        if used_token is None or self.k > 1:
            return torch.ones_like(choices, dtype=torch.bool)
        if used_token.numel() != len(choices):
            raise AnyzeroError(
                f"MoE was given {len(choices)} tokens, and a used_token of the shape "
                f"{list(used_token.shape)}. It must have a flag for each token."
            )
        return used_token.reshape(-1, 1).bool()

    def _have_room(
        self, choices: torch.Tensor, is_used: torch.Tensor, weights: torch.Tensor, experts: int
    ) -> torch.Tensor:
        """Whether each choice is among the strongest claims on its expert that fit its capacity."""
        count = len(choices)
        if self.k > 2:
            claims = weights
        elif self.k == 2:  # first choices before second ones, and then earlier tokens before later
            claims = torch.arange(2 * count, 0, -1, device=choices.device).view(2, count).T
        elif self.use_rts:
            claims = torch.rand(count, experts, device=choices.device).gather(1, choices)
        else:
            claims = torch.ones_like(choices)
        table = claims.new_zeros(count, experts).scatter_(1, choices, claims * is_used)
        strongest = table.topk(min(self._capacity(count, experts), count), 0).indices
        has_room = torch.zeros_like(table, dtype=torch.bool).scatter_(0, strongest, True)
        return has_room.gather(1, choices)

    def _capacity(self, tokens: int, experts: int) -> int:
        factor = self.k * (self.capacity_factor if self.training else self.eval_capacity_factor)
        # In fp32, as DeepSpeed's is. 10 times 1.1 is 11 there, and slightly more in Python.
        room = tokens / experts * torch.tensor(factor, dtype=torch.float32, device="cpu")
        return max(math.ceil(min(room.item(), tokens)), self.min_capacity)


def _count(choices: torch.Tensor, is_counted: torch.Tensor, experts: int) -> torch.Tensor:
    counts = choices.new_zeros(experts)
    return counts.scatter_add_(0, choices.flatten(), is_counted.flatten().long())


def _with_gumbel_noise(logits: torch.Tensor) -> torch.Tensor:
    """The largest of these is a sample from the softmax of the logits."""
    uniform = torch.rand_like(logits).clamp_(min=torch.finfo(logits.dtype).tiny)
    return logits - uniform.log_().neg_().log_()
