"""Other libraries' optimizers match one process, and resume on another number of ranks."""

from functools import partial
from importlib.util import find_spec

import pytest

from tests.optim import jobs
from tests.support.ranks import run_ranks
from tests.support.scenarios import run_scenarios


def schedulefree(model):
    from schedulefree import AdamWScheduleFree

    return AdamWScheduleFree(jobs.in_groups(model), lr=0.02, eps=1e-3, warmup_steps=2)


def prodigyopt(model):
    from prodigyopt import Prodigy

    return Prodigy(jobs.in_groups(model), d0=1e-3, eps=1e-3)


def bitsandbytes(model):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(jobs.in_groups(model), lr=0.02, eps=1e-3)


def transformers(model):
    from transformers.optimization import Adafactor

    return Adafactor(jobs.in_groups(model), beta1=0.5)


def galore_torch(model):
    from galore_torch import GaLoreAdamW

    groups = jobs.in_groups(model, rank=3, update_proj_gap=100, scale=1.0, proj_type="std")
    return GaLoreAdamW(groups, lr=0.02, eps=1e-3, no_deprecation_warning=True)


def torchao(model):
    import torch
    from torchao.optim import AdamW8bit

    torch.compiler.set_stance("force_eager")  # compiling takes minutes
    return AdamW8bit(jobs.in_groups(model), lr=0.02, eps=1e-3)


def pytorch_optimizer(model):
    from pytorch_optimizer import SOAP

    return SOAP(jobs.in_groups(model), lr=0.02, eps=1e-2, max_precondition_dim=7)


LIBRARIES = [schedulefree, prodigyopt, bitsandbytes, transformers]
NOT_REQUIRED = [galore_torch, torchao, pytorch_optimizer]
# A sum in another order can move a value to the next of 256 levels, or turn a singular vector.
TOLERANCES = {bitsandbytes: 2e-3} | dict.fromkeys(NOT_REQUIRED, 2e-3)


def train_and_resume(subtests, folder, makers, stages, ranks, other_ranks):
    cases = {
        f"{make.__name__}-{stage}": (make, stage, TOLERANCES.get(make, 2e-4))
        for make in makers
        for stage in stages
    }

    def check(name, results):
        kept, said = [count for count, _ in results], results[0][1]
        if cases[name][0] is prodigyopt:
            assert len(said) == 1 and "Prodigy cannot step on flat shards" in said[0]
        else:
            assert said == [] and max(kept) < sum(kept)

    saving = {
        name: partial(jobs.train_and_save, make, stage, folder / name, tolerance)
        for name, (make, stage, tolerance) in cases.items()
    }
    run_scenarios(subtests, partial(run_ranks, ranks), saving, check, timeout=600)
    resuming = {
        f"{name} resumed": partial(jobs.resume, make, 1 + stage % 3, folder / name, tolerance)
        for name, (make, stage, tolerance) in cases.items()
    }
    run_scenarios(subtests, partial(run_ranks, other_ranks), resuming, timeout=600)


def test_schedule_free_prodigy_and_8_bit_adam(subtests, tmp_path):
    train_and_resume(subtests, tmp_path, [schedulefree, prodigyopt, bitsandbytes], [3], 2, 1)


@pytest.mark.sweep
@pytest.mark.parametrize(("ranks", "other_ranks"), [(2, 3), (3, 2)])
@pytest.mark.parametrize("make", LIBRARIES)
def test_a_library_at_every_stage(make, ranks, other_ranks, subtests, tmp_path):
    train_and_resume(subtests, tmp_path, [make], [1, 2, 3], ranks, other_ranks)


@pytest.mark.sweep
def test_more_libraries_where_they_are_installed(subtests, tmp_path):
    if not (makers := [make for make in NOT_REQUIRED if find_spec(make.__name__)]):
        pytest.skip("none of galore-torch, torchao and pytorch-optimizer is installed")
    train_and_resume(subtests, tmp_path, makers, [3], 2, 1)
