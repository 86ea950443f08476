"""The errors that LoCo feeds back: in checkpoints, in memory, and after gradients are dropped."""

import gc
import json
import shlex
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.hal.collectives.traffic import comms_logger
from anyzero.tools.plan.needs import needs_of
from anyzero.tools.plan.quantised_collectives import QuantisedCollectives
from anyzero.tools.plan.traffic import Payload
from anyzero.utils import safe_get_full_grad, safe_set_full_grad
from anyzero.zero.offload.places import Place
from tests.bits.zeropp import LOCO, Reference, Run, assert_same, run_steps
from tests.cli.commands import invoke
from tests.sim.support import synchronisations_in
from tests.support.models import LanguageModel
from tests.support.parity import weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import STAGES, run_on

FED_BACK = Run(loco=LOCO, dtype="bf16")
ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}, "gradient_clipping": 0.5}
NARROW = ADAM | {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}


def partly_frozen():
    model = LanguageModel(width=64, depth=2)
    model.blocks[0].requires_grad_(False)
    return model


def a_resume_is_bit_identical(run, folder, config=ADAM):
    """It is saved between two resets, and into an engine that has errors of its own."""
    engine, resumed = run.new_engine(**config), run.new_engine(**config)
    run_steps(engine, run, range(2))
    run_steps(resumed, run, [9])
    engine.save_checkpoint(folder)
    resumed.load_checkpoint(folder)
    for each in engine, resumed:
        run_steps(each, run, range(2, 5))
    assert_same(weights_of(resumed), weights_of(engine))


def save(run, folder):
    engine = run.new_engine()
    run_steps(engine, run, range(2))
    engine.save_checkpoint(folder)
    return weights_of(engine)


def another_job_starts_without_the_errors(run, folder, saved=None):
    """`saved` are the checkpoint's weights. Without them, it is made here."""
    saved = saved or save(FED_BACK if run.loco is None else replace(run, loco=None), folder)
    engine, reference = run.new_engine(), Reference(run, dist.get_world_size())
    run_steps(engine, run, [9])
    engine.load_checkpoint(folder)
    assert_same(weights_of(engine), saved)
    reference.masters.load_state_dict(saved, strict=False)
    for step in range(2):
        run_steps(engine, run, [step])
        reference.step(step)
    assert_same(weights_of(engine), reference.weights)


def dropped_gradients_leave_no_error():
    engine, reference = FED_BACK.new_engine(), Reference(FED_BACK, dist.get_world_size())
    for step in range(2):
        engine.backward(1e3 * engine(FED_BACK.batch(9, 0, 0).to(engine.device)))
        engine.zero_grad()
        run_steps(engine, FED_BACK, [step])
        reference.step(step)
    assert_same(weights_of(engine), reference.weights)


def a_mended_overflow_does_not_come_back():
    engine = FED_BACK.new_engine()
    engine.backward(torch.inf * engine(FED_BACK.batch(9, 0, 0).to(engine.device)))
    for parameter in engine.module.parameters():
        gradient = safe_get_full_grad(parameter)
        assert not gradient.isfinite().any()
        safe_set_full_grad(parameter, torch.zeros_like(gradient))
    engine.step()
    run_steps(engine, FED_BACK, range(1))
    assert (engine.global_steps, engine.skipped_steps) == (2, 0)


def a_change_to_the_parameters_keeps_exact_weights(stage):
    run = replace(FED_BACK, stage=stage)
    engine = run.new_engine()
    run_steps(engine, run, range(1))
    reference = Reference(run, dist.get_world_size())
    reference.masters.load_state_dict(weights_of(engine), strict=False)
    engine.module.norm.bias = torch.nn.Parameter(reference.weights["norm.bias"].clone())
    run_steps(engine, run, [1])
    reference.step(1)
    assert_same(weights_of(engine), reference.weights)


def the_host_waits_no_more_than_without():
    counts = []
    for run in Run(weights=False, gradients=False, dtype="bf16"), FED_BACK:
        engine = run.new_engine()
        run_steps(engine, run, range(3))
        counts.append(synchronisations_in(partial(run_steps, engine, run, [3])))
    assert counts[1] <= counts[0]


def wide_model():
    return LanguageModel(width=256, depth=3)


def the_plan_and_the_footprint_count_it(stage):
    run, accelerator = replace(FED_BACK, stage=stage, model=wide_model), anyzero.get_accelerator()
    with torch.device("meta"):
        needs = needs_of(wide_model(), run.config() | ADAM, 2, dist.get_world_size())
    gc.collect()
    before = accelerator.memory_allocated()
    engine = run.new_engine(**ADAM)
    for step in range(2):
        accelerator.reset_peak_memory_stats()
        engine.backward(engine(run.batch(step, 0, 0)[:1, :2].to(engine.device)))
        engine.step()
    held = engine.footprint().device
    assert held == needs.state[Place.DEVICE]
    assert held == pytest.approx(accelerator.memory_allocated() - before, rel=0.02)
    peak = accelerator.max_memory_allocated() - before
    assert needs.device == pytest.approx(peak, rel=0.1), (needs.device, peak)


def the_bytes_are_those_of_the_plan():
    sent = []
    for run in Run(weights=False, gradients=False), Run():
        engine = replace(run, dtype="bf16", model=wide_model).new_engine()
        comms_logger.tallies.clear()
        comms_logger.enabled = True
        engine.backward(engine(run.batch(0, 0, 0).to(engine.device)))
        comms_logger.enabled = False
        tallies = [(name, size * t.count) for (name, size), t in comms_logger.tallies.items()]
        gathered = sum(nbytes for name, nbytes in tallies if "all_gather" in name)
        sent.append((gathered, sum(nbytes for _, nbytes in tallies) - gathered))
    planned = QuantisedCollectives(True, True).sent(Payload(1, 1, 1, 1), itemsize=2)
    gathers, reductions = (quantised / exact for exact, quantised in zip(*sent, strict=True))
    assert gathers <= 0.52 and reductions <= 0.27
    assert (gathers, reductions) == pytest.approx((planned.weights, planned.gradients), rel=0.01)


def test_the_errors_on_a_device(subtests, tmp_path):
    resumes = {
        "stage 0": replace(FED_BACK, stage=0),
        "stage 2 in fp32": replace(FED_BACK, stage=2, dtype="fp32"),
        "stage 3 in fp16": replace(FED_BACK, dtype="fp16", overflows=(3,)),
    }
    frozen = {"zero_quantized_nontrainable_weights": True}
    beside_others = replace(FED_BACK, stage=2, model=partly_frozen, zero=frozen)
    others = {"switched on": FED_BACK, "switched off": Run(1, False, False, dtype="bf16")}
    scenarios = {
        **{n: partial(a_resume_is_bit_identical, run, tmp_path / n) for n, run in resumes.items()},
        **{
            name: partial(another_job_starts_without_the_errors, run, tmp_path / name)
            for name, run in others.items()
        },
        **{f"plan {s}": partial(the_plan_and_the_footprint_count_it, s) for s in STAGES},
        **{
            f"change {s}": partial(a_change_to_the_parameters_keeps_exact_weights, s)
            for s in (2, 3)
        },
        "narrow": partial(a_resume_is_bit_identical, beside_others, tmp_path / "narrow", NARROW),
        "dropped": dropped_gradients_leave_no_error,
        "mended": a_mended_overflow_does_not_come_back,
        "host waits": the_host_waits_no_more_than_without,
        "bytes": the_bytes_are_those_of_the_plan,
    }
    run_scenarios(subtests, partial(run_on, "sim", 2), scenarios)


def resume_in_groups_and_save(folder):
    a_resume_is_bit_identical(replace(FED_BACK, hpz=2), folder / "groups")
    return save(replace(FED_BACK, hpz=2), folder)


@pytest.mark.sweep
def test_groups_resume_exactly_and_other_ranks_soundly(tmp_path):
    saved, *_ = run_on("shm", 4, resume_in_groups_and_save, tmp_path)
    run_on("shm", 3, another_job_starts_without_the_errors, FED_BACK, tmp_path, saved)


def test_the_plan_writes_the_keys(tmp_path):
    options = "plan 100M --ranks 4 --device-memory 1GB --host-memory 64GiB --dtype bf16 --loco"
    options = [*shlex.split(options), "--output", output := tmp_path / "config.json"]
    assert "--loco needs --quantised-reductions" in invoke(*options).output
    done = invoke(*options, "--quantised-gathers", "--quantised-reductions")
    assert "8-bit gathers, 4-bit reductions, LoCo" in done.output
    zero = json.loads(output.read_text())["zero_optimization"]
    assert zero.pop("zero_quantized_weights") and zero.pop("zero_quantized_gradients")
    assert zero.pop("allow_rounded_parameters", False) == (zero["stage"] < 3)
    assert zero.keys() == {"stage", "zeropp_loco_param"}
