"""A small decoder in plain PyTorch, with a `tp_plan` and sizes that divide by little."""

from functools import partial
from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional

from tests.parallel.support import Job

VOCABULARY, WIDTH, HIDDEN, HEAD_SIZE = 61, 10, 21, 4


def job_for(size=2, section=None, **settings):
    config = {"tensor_parallel": {"autotp_size": size, **(section or {})}}
    return Job(model=partial(Decoder, **settings), config=config, loss=own_loss)


def own_loss(model, tokens):
    return model(tokens)


class Attention(nn.Module):
    """Its projections are fused, its heads are grouped, and it has a norm for each head."""

    def __init__(self, heads, key_heads):
        super().__init__()
        self.n_heads, self.n_kv_heads = heads, key_heads
        self.qkv = nn.Linear(WIDTH, (heads + 2 * key_heads) * HEAD_SIZE)
        self.norm, self.out = nn.LayerNorm(HEAD_SIZE), nn.Linear(heads * HEAD_SIZE, WIDTH)

    def forward(self, x):
        by_head = self.qkv(x).unflatten(-1, (self.n_heads + 2 * self.n_kv_heads, -1))
        counts = [self.n_heads, self.n_kv_heads, self.n_kv_heads]
        query, *others = by_head.transpose(1, 2).split(counts, 1)
        key, value = (
            each[:, :, None].expand(-1, -1, counts[0] // counts[1], -1, -1) for each in others
        )
        result = functional.scaled_dot_product_attention(
            self.norm(query), key.flatten(1, 2), value.flatten(1, 2), is_causal=True
        )
        return self.out(result.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN, bias=False)
        self.inner_dropout, self.down = nn.Dropout(dropout), nn.Linear(HIDDEN, WIDTH)
        self.outer_dropout = nn.Dropout(dropout)

    def forward(self, x):
        hidden = self.inner_dropout(functional.silu(self.gate(x)) * self.up(x))
        return self.outer_dropout(self.down(hidden))


class Block(nn.Module):
    def __init__(self, heads, key_heads, dropout):
        super().__init__()
        self.attention, self.mlp = Attention(heads, key_heads), Mlp(dropout)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(self.norm(x))


class FusedLogits(torch.autograd.Function):
    """As a fused kernel, it takes the weight itself, and never calls the layer."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.flatten(0, 1).T @ x.flatten(0, 1)


class Experts(nn.Module):
    """Stacked as transformers' are, but nothing says that the gates lie between the features."""

    def __init__(self):
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(3, 2 * HIDDEN, WIDTH) / 3)
        self.down = nn.Parameter(torch.randn(3, WIDTH, HIDDEN) / 5)

    def forward(self, x, choices, weights):
        both = torch.einsum("tw,tkhw->tkh", x, self.gate_up[choices])
        hidden = functional.silu(both[..., ::2]) * both[..., 1::2]
        return (torch.einsum("tkh,tkwh->tkw", hidden, self.down[choices]) * weights[..., None]).sum(
            1
        )


class Mixture(nn.Module):
    def __init__(self, experts=Experts):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 3), experts()

    def forward(self, x):
        weights, choices = self.router(rows := x.flatten(0, 1)).softmax(-1).topk(2)
        return self.experts(rows, choices, weights).view_as(x)


def mixture_of(experts=Experts, style="moe_tp_experts"):
    model = Decoder()
    model.blocks[1].mlp = Mixture(experts)
    model.tp_plan = Decoder.tp_plan | {
        "blocks.*.mlp.experts.gate_up": "packed_colwise",
        "blocks.*.mlp.experts.down": "rowwise",
        "blocks.*.mlp.experts": style,
    }
    return model


class Decoder(nn.Module):
    """Its head is tied to its embedding."""

    tp_plan: ClassVar = {
        "blocks.*.attention.qkv": "colwise",
        "blocks.*.attention.out": "rowwise",
        "blocks.*.mlp.gate": "colwise",
        "blocks.*.mlp.up": "colwise",
        "blocks.*.mlp.down": "rowwise",
        "lm_head": "colwise_gather_output",
    }

    def __init__(self, heads=6, key_heads=3, dropout=0.0, call=None):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH, padding_idx=40)
        self.blocks = nn.ModuleList(Block(heads, key_heads, dropout) for _ in range(2))
        self.lm_head, self.call = nn.Linear(WIDTH, VOCABULARY), call
        self.lm_head.weight = nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, tokens, then=None, reads_weights=False):
        """The loss, or what `then` makes of the logits."""
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = self.call(block, x) if self.call else block(x)
        if reads_weights:
            logits = FusedLogits.apply(x, self.lm_head.weight) + self.lm_head.bias
        else:
            logits = self.lm_head(x)
        if then:
            return then(logits)
        return functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
