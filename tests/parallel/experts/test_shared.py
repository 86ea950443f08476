"""Shared experts that have run early give what the block's own call would."""

import pytest
import torch
from torch import nn

from anyzero.parallel.experts.shared import SharedExperts
from tests.parallel.experts.models import WIDTH, mlp


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Block(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.shared, self.call, self.meanwhile = mlp(), call, lambda: None

    def forward(self, x):
        self.meanwhile()
        return self.call(self.shared, x).view(x.shape) + x


def plainly(shared, x):
    return shared(x)


def flattened(shared, x):
    return shared(x.flatten(0, 1))


def with_another_gradient(shared, x):
    return shared(ReverseGradient.apply(x))


def after_an_edit(shared, x):
    x.detach().add_(1)
    return shared(x)


@pytest.mark.parametrize(
    ("call", "runs"),
    [
        (plainly, 1),
        (flattened, 1),
        (with_another_gradient, 2),
        (after_an_edit, 2),
        (torch.no_grad()(plainly), 2),
        (torch.autocast("cpu", torch.bfloat16)(plainly), 2),
    ],
)
def test_the_early_result_is_used_only_if_it_is_the_same(call, runs):
    def results():
        x = start.clone().requires_grad_()
        output = block(x)
        return output, torch.autograd.grad(output.square().sum(), x)

    block, start, calls = Block(call), torch.randn(2, 3, WIDTH), []
    expected = results()
    block.meanwhile = SharedExperts(block, block.shared).run_early
    block.shared[0].register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(results(), expected)
    assert len(calls) == runs
