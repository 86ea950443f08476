"""The reference ops are the kernels' oracle, so they are held to torch's own results."""

import math

import pytest
import torch

from anyzero.ops import AdamBuilder, AdamGroup, Chunk, NormBuilder, SegmentTable, StepControl


@pytest.mark.parametrize("torch_class", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.5)])
def test_adam_follows_torch(torch_class, betas):
    torch.manual_seed(0)
    master, mean, square = torch.randn(101), torch.zeros(101), torch.zeros(101)
    expected = master.clone()
    optimizer = torch_class([expected], lr=0.1, betas=betas, eps=1e-3, weight_decay=0.2)
    group = AdamGroup(0.1, *betas, 1e-3, 0.2, decoupled=torch_class is torch.optim.AdamW)
    for step in range(1, 6):
        gradient = torch.randn(101)
        control = StepControl(
            segments=SegmentTable([(0, 101, 0)]),
            steps=torch.tensor([step], dtype=torch.int32),
            scale=torch.tensor([0.5]),
            skip=torch.tensor([False]),
        )
        chunk = Chunk(master=master, gradient=gradient, state=(mean, square))
        AdamBuilder().load()(chunk, control, [group])
        expected.grad = gradient * 0.5
        optimizer.step()
    torch.testing.assert_close(master, expected)
    torch.testing.assert_close(square, optimizer.state[expected]["exp_avg_sq"])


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
