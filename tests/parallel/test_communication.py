"""The differentiable collectives, against one process that computes for every rank."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from anyzero import get_accelerator
from anyzero.mesh.mesh import RankGroup
from anyzero.parallel.communication import Communicator
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

RANKS = 3
ROWS = [[2, 0, 1], [3, 1, 0], [0, 0, 0]]  # what each rank sends to each; the last has no rows


def communicator():
    return Communicator(RankGroup(("tp",), tuple(range(RANKS)), dist.get_rank(), None))


def numbers(seed, *shape):
    """Whole numbers, which are not contiguous."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-9, 9, (*shape, 2), generator=generator).float()[..., 0]


def check(call, inputs, outputs, shared_input=False, shared_output=False):
    """`outputs` makes every rank's result from every rank's input, in plain PyTorch."""
    rank, device = dist.get_rank(), get_accelerator().current_device_name()
    leaves = [each.detach().requires_grad_() for each in inputs]
    leaves = leaves[:1] * RANKS if shared_input else leaves
    expected = outputs(leaves)
    seeds = [numbers(0 if shared_output else r, *y.shape) for r, y in enumerate(expected)]
    counted = 1 if shared_output else RANKS
    loss = sum((y * y * seed).sum() for y, seed in zip(expected[:counted], seeds, strict=False))
    (gradient,) = torch.autograd.grad(loss, leaves[rank])

    def squared(x):
        with torch.autocast("cpu", torch.bfloat16):
            y = call(x)
        return y * y

    for reentrant in (None, False, True):
        x = leaves[rank].detach().to(device).requires_grad_()
        y = squared(x) if reentrant is None else checkpoint(squared, x, use_reentrant=reentrant)
        y.backward(seeds[rank].to(device))
        assert torch.equal(y.cpu(), expected[rank] ** 2)
        assert torch.equal(x.grad.cpu(), gradient)
    with torch.inference_mode():
        assert torch.equal(call(x.clone()).cpu(), expected[rank])


def copying_in_and_summing():
    group = communicator()
    for shape in [(), (0, 2), (4, 3)]:
        inputs = [numbers(rank, *shape) for rank in range(RANKS)]
        check(group.copy_in, inputs, list, shared_input=True)
        check(group.sum, inputs, lambda xs: [sum(xs)] * RANKS, shared_output=True)


def check_parts(dim, sizes):
    group, rest = communicator(), (3, 2)
    shapes = [(size, *rest) if dim == 0 else (rest[0], size, rest[1]) for size in sizes]
    parts = [numbers(rank, *shape) for rank, shape in enumerate(shapes)]
    wholes = [numbers(rank, *torch.cat(parts, dim).shape) for rank in range(RANKS)]
    for sums in (False, True):
        gather = partial(group.gather, dim=dim, sizes=sizes, sums_gradients=sums)
        check(gather, parts, lambda xs: [torch.cat(xs, dim)] * RANKS, shared_output=not sums)
    scatter = partial(group.scatter, dim=dim, sizes=sizes)
    check(scatter, wholes, lambda xs: xs[0].split(sizes, dim), shared_input=True)
    sum_scatter = partial(group.sum_scatter, dim=dim, sizes=sizes)
    check(sum_scatter, wholes, lambda xs: sum(xs).split(sizes, dim))


def gathering_and_scattering():
    for dim in (0, -2):
        for sizes in ([2, 2, 2], [3, 0, 1], [0, 0, 0]):
            check_parts(dim, sizes)


def gathering_in_several_rounds():
    group, sizes = communicator(), [50_001, 50_000, 7]
    whole = numbers(0, 3, 5, sum(sizes))
    own = whole.split(sizes, -1)[group.rank].to(get_accelerator().current_device_name())
    assert torch.equal(group.gather(own, -1, sizes).cpu(), whole)


def exchanging():
    group = communicator()
    sizes = ROWS[group.rank], [row[group.rank] for row in ROWS]
    inputs = [numbers(rank, sum(row), 4) for rank, row in enumerate(ROWS)]

    def outputs(xs):
        parts = [x.split(row) for x, row in zip(xs, ROWS, strict=True)]
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    check(lambda x: group.exchange(x, *sizes), inputs, outputs)
    check(lambda x: group.start_exchange(x, *sizes)(), inputs, outputs)


def recomputation_that_stops_before_the_wait():
    group, device = communicator(), get_accelerator().current_device_name()

    def overlapped(x):
        wait = group.start_exchange(x * 2, [1] * RANKS, [1] * RANKS)
        return x * x + wait()

    x = torch.full((RANKS, 2), float(group.rank), device=device, requires_grad=True)
    y = checkpoint(overlapped, x, use_reentrant=False)
    y.sum().backward()
    assert y[:, 0].tolist() == [group.rank**2 + 2 * sender for sender in range(RANKS)]
    assert x.grad.cpu().unique().tolist() == [2 * group.rank + 2]


def what_others_still_need_is_unchanged():
    group, device = communicator(), get_accelerator().current_device_name()
    a, b = (torch.ones(4, device=device, requires_grad=True) for _ in range(2))
    seed = torch.ones(4, device=device)
    (b * 1 + group.copy_in(a)).backward(seed)  # both terms get the one tensor
    assert (a.grad[0].item(), b.grad[0].item(), seed[0].item()) == (RANKS, 1, 1)
    group.sum(a).mul_(2)
    assert a.tolist() == [1] * 4


def a_group_of_one_and_bad_sizes():
    alone = [dist.new_group([rank]) for rank in range(RANKS)][dist.get_rank()]
    group, x = Communicator(RankGroup(("tp",), (dist.get_rank(),), 0, alone)), torch.ones(2)
    assert copy.deepcopy(group) is group
    assert group.sum(x) is group.gather(x, 0, [2]) is group.start_exchange(x, [2], [2])() is x
    with pytest.raises(ValueError, match=r"sizes \[1, 1, 1\] do not fit"):
        communicator().scatter(x, 0, [1, 1, 1])
    with pytest.raises(ValueError, match="input_sizes must divide"):
        communicator().exchange(x, [1, 1, 1], [1, 1, 1])


@pytest.mark.parametrize(
    ("setup", "env"),
    [("shm", {}), ("gloo", {}), ("sim", {}), ("sim", {"ANYZERO_SIM_WITHOUT": "collectives"})],
    ids=["shm", "gloo", "sim", "staged"],
)
def test_values_and_gradients_are_those_of_one_process(subtests, setup, env):
    scenarios = [
        copying_in_and_summing,
        gathering_and_scattering,
        gathering_in_several_rounds,
        exchanging,
        recomputation_that_stops_before_the_wait,
        what_others_still_need_is_unchanged,
        a_group_of_one_and_bad_sizes,
    ]
    run_scenarios(subtests, partial(run_on, setup, RANKS), scenarios, env=env, timeout=60)
