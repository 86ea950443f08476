"""The reference ops are the kernels' oracle, so they are held to torch's own results."""

import math

import pytest
import torch

from anyzero import ops
from anyzero.ops import AdamBuilder, NormBuilder, SegmentTable


class PaperLion(torch.optim.Optimizer):
    def __init__(self, params, **settings):
        super().__init__(params, settings)

    def step(self):
        (group,) = self.param_groups
        (weight,), (beta1, beta2) = group["params"], group["betas"]
        mean = self.state[weight].get("exp_avg", 0)
        direction = torch.sign(beta1 * mean + (1 - beta1) * weight.grad)
        weight -= group["lr"] * (direction + group["weight_decay"] * weight)
        self.state[weight]["exp_avg"] = beta2 * mean + (1 - beta2) * weight.grad


def adam(torch_class, betas):
    group = ops.AdamGroup(0.1, *betas, 1e-3, 0.2, decoupled=torch_class is torch.optim.AdamW)
    return ops.AdamBuilder, group, torch_class, {"betas": betas, "eps": 1e-3, "weight_decay": 0.2}


def adagrad(**settings):
    return ops.AdagradBuilder, ops.AdagradGroup(0.1, **settings), torch.optim.Adagrad, settings


def sgd(**settings):
    return ops.SgdBuilder, ops.SgdGroup(0.1, **settings), torch.optim.SGD, settings


def control_for(step, length):
    return ops.StepControl(
        segments=SegmentTable([(0, length, 0)]),
        steps=torch.tensor([step], dtype=torch.int32),
        scale=torch.tensor([0.5]),
        skip=torch.tensor([False]),
    )


@pytest.mark.parametrize(
    ("builder", "group", "torch_class", "settings"),
    [
        adam(torch.optim.Adam, (0.9, 0.999)),
        adam(torch.optim.Adam, (0.0, 0.5)),
        adam(torch.optim.AdamW, (0.9, 0.999)),
        adam(torch.optim.AdamW, (0.0, 0.5)),
        (
            ops.LionBuilder,
            ops.LionGroup(0.1, 0.5, 0.8, 0.2),
            PaperLion,
            {"betas": (0.5, 0.8), "weight_decay": 0.2},
        ),
        adagrad(),
        adagrad(lr_decay=0.3, eps=1e-2, weight_decay=0.2),
        sgd(),
        sgd(dampening=0.5, weight_decay=0.2),
        sgd(momentum=0.9, dampening=0.3),
        sgd(momentum=0.8, weight_decay=0.2, nesterov=True),
    ],
)
def test_a_step_follows_torch(builder, group, torch_class, settings):
    torch.manual_seed(0)
    op, master = builder().load(), torch.randn(101)
    state = {name: torch.zeros(101) for name in op.state_names if op.needs_state([group])}
    expected = master.clone()
    optimizer = torch_class([expected], lr=0.1, **settings)
    for step in range(1, 6):
        gradient = torch.randn(101)
        chunk = ops.Chunk(master=master, gradient=gradient, state=list(state.values()))
        op(chunk, control_for(step, 101), [group])
        expected.grad = gradient * 0.5
        optimizer.step()
    torch.testing.assert_close(master, expected)
    torch.testing.assert_close(state, {name: optimizer.state[expected][name] for name in state})


def test_momentum_without_a_buffer_is_refused():
    chunk = ops.Chunk(master=torch.zeros(3), gradient=torch.ones(3), state=())
    with pytest.raises(ValueError, match="momentum_buffer"):
        ops.SgdBuilder().load()(chunk, control_for(1, 3), [ops.SgdGroup(0.1, momentum=0.9)])


def test_norm_adds_squares_and_counts_non_finite_calls():
    totals = torch.tensor([1.0, 0.0])
    NormBuilder().load()(torch.tensor([3.0, 4.0], dtype=torch.bfloat16), totals)
    assert totals.tolist() == [26, 0]
    NormBuilder().load()(torch.tensor([math.inf, math.inf]), totals)
    assert totals.tolist() == [math.inf, 1]


def test_a_builder_without_a_kernel_says_so():
    assert not AdamBuilder().is_compatible()
    assert "no kernel" in AdamBuilder().incompatibility()


@pytest.mark.parametrize("rows", [[(3, 2, 0)], [(0, 4, 0), (3, 5, 0)], [(-1, 2, 0)], [(0, 2, -1)]])
def test_a_bad_segment_table_is_refused(rows):
    with pytest.raises(ValueError, match="segment"):
        SegmentTable(rows)
