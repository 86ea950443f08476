"""How gradients travel: together on a device, each reduction behind the last, to the right sum."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import anyzero
from anyzero.hal.collectives import Collectives
from tests.support.parity import Recipe, assert_matches_reference, run_steps, train_each
from tests.support.scenarios import run_scenarios
from tests.support.setups import STAGES, run_on

WIDTH = 240
NO_KERNEL = ("empty", "new_empty", "detach", "set_", "_has_compatible", "record_", "_record_")


class Cat(torch.autograd.Function):
    """`torch.cat`, with a backward that launches nothing: its gradients view one tensor."""

    @staticmethod
    def forward(context, *pieces):
        context.count = len(pieces)
        return torch.cat(pieces)

    @staticmethod
    def backward(context, gradient):
        return gradient.chunk(context.count)


class Pieces(nn.Module):
    """A block whose own launches do not depend on how many parameters its weights are cut into."""

    def __init__(self, count):
        super().__init__()
        self.used = nn.ParameterList(torch.rand(WIDTH // count) for _ in range(count))
        self.unused = nn.ParameterList(torch.rand(WIDTH // count) for _ in range(count))

    def forward(self, x):
        return x * Cat.apply(*self.used)


class Launches(TorchDispatchMode):
    """Counts operators as CUDA launches them: a list is one launch only if its tensors match."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if not (operator.is_view or name.startswith(NO_KERNEL)):
            is_a_loop = name.startswith("_foreach") and not _is_one_kernel(name, args)
            self.counts[name] += len(args[0]) if is_a_loop else 1
        return operator(*args, **(kwargs or {}))


def _is_one_kernel(name, args):
    lists = [each for each in args if isinstance(each, list)]
    dtypes = [{tensor.dtype for tensor in each} for each in lists]
    if name != "_foreach_copy_":  # which alone converts
        dtypes = [set().union(*dtypes)]
    strides = {tuple(tensor.stride() for tensor in each) for each in lists}
    return len(strides) == 1 and all(len(each) == 1 for each in dtypes)


def launches_in_a_step(stage, accumulation, sent_in, pieces):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "communication_data_type": sent_in,
        "optimizer": {"type": "SGD", "params": {"lr": 0.01}},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
    }
    # Below stage 3, a bucket is a sixteenth of the model. So at any stage a flat is one block.
    model = nn.Sequential(*(Pieces(pieces) for _ in range(16)))
    engine = anyzero.initialize(model=model, config=config)[0]
    x = torch.ones(WIDTH, dtype=torch.bfloat16, device=engine.device)
    launches = Launches()
    for counting in (nullcontext(), launches):
        with counting:
            for _ in range(accumulation):
                engine.backward(engine(x).float().square().sum())
                engine.step()
    engine.destroy()
    return launches.counts


def few_and_many(*settings):
    return [launches_in_a_step(*settings, pieces) for pieces in (2, 6)]


def test_launches_do_not_grow_with_the_parameters_in_a_flat(subtests):
    def check(name, results):
        for few, many in results:
            assert few["_foreach_copy_"] >= 16
            assert many == few

    cases = [(0, 1, "bf16"), (1, 3, "bf16"), (2, 1, "fp32"), (3, 1, "bf16"), (3, 2, "bf16")]
    scenarios = {case: partial(few_and_many, *case) for case in cases}
    run_scenarios(subtests, partial(run_on, "sim", 2), scenarios, check)


def most_gradients_held(stage):
    """No flat gets all of its gradients, as when a batch passes over one expert in each block."""
    model, gradients, counts = nn.Sequential(*(Pieces(1) for _ in range(16))), [], []

    def count(parameter):
        gradients.append(StorageWeakRef(parameter.grad.untyped_storage()))
        counts.append(sum(not each.expired() for each in gradients))

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(count)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "SGD", "params": {"lr": 0.01}},
        "zero_optimization": {"stage": stage},
    }
    engine = anyzero.initialize(model=model, config=config)[0]
    engine.backward(engine(torch.ones(WIDTH, device=engine.device)).sum())
    return max(counts)


def test_whole_gradients_are_not_held_twice_while_flats_wait_for_unused_parameters():
    assert run_on("sim", 1, most_gradients_held, 1) == [4]  # three flats', and the new one


class Aliases(nn.Module):
    """Autograd gives its parameters views of one tensor, which goes on to the block before."""

    def __init__(self, shaped):
        super().__init__()
        self.shaped = shaped
        self.first, self.second, self.scale = (nn.Parameter(torch.rand(3 * 5)) for _ in range(3))

    def forward(self, x):
        return (
            x * self.shaped(self.scale) + self.shaped(self.first) + self.shaped(self.second)
        ).tanh()


def viewed(parameter):
    return parameter.view(3, 5)


def copied(parameter):
    """For the oracle, since plain PyTorch adds to a shared `.grad` once for each that shares it."""
    return (parameter * 1).view(3, 5)


class Aliased(nn.Module):
    def __init__(self, shaped=viewed):
        super().__init__()
        self.blocks = nn.ModuleList(Aliases(shaped) for _ in range(16))

    def forward(self, x):
        x = x.to(self.blocks[0].scale.dtype).requires_grad_()
        for block in self.blocks:
            x = x + block(x)
            # A reentrant checkpoint gives each parameter a second gradient in the same backward.
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True) - x / 2
        return x.float().square().mean()


def noise(step, micro_step, rank):
    return torch.randn(
        3, 5, generator=torch.Generator().manual_seed(step * 99 + micro_step * 9 + rank)
    )


def test_gradients_that_share_memory_or_come_twice_add_up(subtests):
    recipe = Recipe(model=Aliased, batch=noise, accumulation=3, steps=2)
    oracle = replace(recipe, model=partial(Aliased, copied))
    for setup in ("sim", "shm"):
        with subtests.test(setup):
            assert_matches_reference(oracle, run_on(setup, 2, train_each, recipe, STAGES))


def reductions_under_way_as_each_starts():
    engine, under_way, counts = Recipe().new_engine(3), [], []

    def reduce_scatter(*args, start=Collectives.reduce_scatter):
        counts.append(len(under_way))
        under_way.append(handle := start(*args))
        return SimpleNamespace(wait=lambda: (under_way.remove(handle), handle.wait()))

    run_steps(engine, [0])
    with patch.object(Collectives, "reduce_scatter", reduce_scatter):
        run_steps(engine, [1])
    return counts


def test_on_gloo_each_reduction_queues_behind_the_last_and_no_other():
    for first, *later in run_on("gloo", 2, reductions_under_way_as_each_starts):
        assert (first, set(later)) == (0, {1})
