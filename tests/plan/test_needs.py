"""A plan is within 10% of what the engine then holds, by counts that share nothing with it."""

import gc
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

import anyzero
from anyzero.tools.plan.needs import needs_of
from anyzero.tools.plan.setups import Setup, Training, fastest_first
from anyzero.zero.offload import staging
from anyzero.zero.offload.places import Place
from tests.support.models import LanguageModel
from tests.support.setups import run_on

RANKS = 2


def tied_model():
    model = LanguageModel(width=192, depth=4)
    model.embed, model.head = nn.Embedding(256, 192), nn.Linear(192, 256)
    model.head.weight = model.embed.weight
    return model


def swap_bytes(folder):
    """The files have no names, so they are found among the open ones."""
    sizes = {}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if descriptor.readlink().is_relative_to(folder):
                sizes[descriptor.stat().st_ino] = descriptor.stat().st_size
    return sum(sizes.values())


def staging_bytes():
    return sum(each.nbytes for each in gc.get_objects() if type(each) is staging.Staging)


def planned_and_found(training, setup, folder, zero):
    accelerator, config = anyzero.get_accelerator(), training.config(setup, folder)
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 1000
    config["zero_optimization"] |= zero
    with torch.device("meta"):
        needs = needs_of(tied_model(), config, training.state_tensors, RANKS, has_kernels=False)
    gc.collect()
    device, disk, buffers = accelerator.memory_allocated(), swap_bytes(folder), staging_bytes()
    engine, *_ = anyzero.initialize(model=tied_model(), config=config)
    tokens = torch.ones(1, 2, dtype=torch.int64).to(engine.device)
    for _ in range(2):  # the second step prefetches
        accelerator.reset_peak_memory_stats()
        for _ in range(training.accumulation):
            engine.backward(engine(tokens))
            engine.step()
    footprint, state = engine.footprint(), needs.state[Place.DEVICE]
    return {
        "footprint on the device": (state, footprint.device),
        "footprint on the host": (needs.state[Place.HOST], footprint.host),
        "footprint on disk": (needs.disk, footprint.disk),
        "allocated between steps": (state, accelerator.memory_allocated() - device),
        "allocated at the peak": (needs.device, accelerator.max_memory_allocated() - device),
        "host": (needs.host, footprint.host + staging_bytes() - buffers),
        "swap files": (needs.disk, swap_bytes(folder) - disk),
    }


def misses_in(setups, training, folder, zero):
    staging.CHUNK = 1 << 15  # so that, as in a real model, a shard is more than one chunk
    gc.freeze()  # which makes the searches for buffers quick
    return [
        f"{setup}, {what}: planned {planned:,}, found {found:,}"
        for setup in setups
        for what, (planned, found) in planned_and_found(training, setup, folder, zero).items()
        if abs(planned - found) > 0.1 * found
    ]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="finds swap files through /proc")
@pytest.mark.parametrize(
    ("training", "setups", "zero"),
    [
        (Training(), fastest_first(), {}),
        (Training("bf16", "Lion", 2), fastest_first()[::3], {}),
        (Training("fp32", "SGD"), fastest_first()[2::3], {}),
        (Training(), [Setup(3, Place.HOST)], {"keep_gathered_bytes": 700_000}),
    ],
    ids=["bf16", "accumulating", "fp32", "kept units"],
)
def test_each_stage_and_tier_is_within_a_tenth(training, setups, zero, tmp_path):
    options = {"env": {"ANYZERO_SIM_WITHOUT": "kernels"}, "timeout": 300}
    for misses in run_on("sim", RANKS, misses_in, setups, training, tmp_path, zero, **options):
        assert not misses, "\n".join(misses)


def planned_and_held_on_the_cpu(folder):
    training, pairs = Training("fp32"), []
    for setup in fastest_first(device_is_host=True):
        config = training.config(setup, folder)
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 1000
        needs = needs_of(tied_model(), config, 2, 1, device_is_host=True, overlaps=False)
        held = anyzero.initialize(model=tied_model(), config=config)[0].footprint()
        pairs.append(
            (
                [needs.state[Place.DEVICE], needs.host, needs.disk],
                [held.device, held.host, held.disk],
            )
        )
    return pairs


def test_on_the_cpu_all_memory_is_the_devices(tmp_path):
    for planned, held in run_on("shm", 1, planned_and_held_on_the_cpu, tmp_path)[0]:
        assert planned == pytest.approx(held, rel=0.1)
