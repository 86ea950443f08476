"""Training with narrow master weights and optimizer state, on real ranks."""

import copy
from dataclasses import replace
from functools import partial
from itertools import product
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.checkpoint.format.reader import Reader
from anyzero.compat.configs import DeepSpeedConfig
from anyzero.compat.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from anyzero.config import parse_config
from anyzero.errors import ConfigError
from anyzero.hal.ops import NarrowStepBuilder
from anyzero.mesh.param_spec import ParamSpec
from anyzero.optim.classes import Lamb
from anyzero.optim.rules import chunks
from anyzero.tools.plan.needs import needs_of
from anyzero.utils import (
    safe_get_full_fp32_param,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_optimizer_state,
)
from anyzero.zero.offload import staging
from anyzero.zero.offload.places import Place
from tests.bits.narrow_jobs import (
    OPTIMIZERS,
    Job,
    assert_matches_one_process,
    assert_same,
    run_steps,
    train,
    values_of,
)
from tests.support import parity
from tests.support.models import LanguageModel, tokens_for
from tests.support.scenarios import run_scenarios
from tests.support.setups import STAGES, run_on

HOST = {"device": "cpu"}
WIDE = Job(state="fp32", narrow_masters=False)
SAMPLE = [
    Job(),
    Job(state="bf16", accumulation=2),
    Job(state="fp32", dtype="fp16", optimizer="momentum"),
    Job(narrow_masters=False, optimizer="lion"),
    Job(dtype=None, narrow_masters=False, optimizer="adagrad"),
    Job(optimizer="sgd"),
]
EVERY = [
    Job(state, dtype, masters, optimizer, accumulation)
    for (state, dtype, masters, optimizer), accumulation in zip(
        product(["fp32", "bf16", "fp8"], ["bf16", "fp16"], [True, False], OPTIMIZERS),
        [1, 2] * 30,
        strict=True,
    )
    if masters or state != "fp32"
]


def train_each(jobs):
    staging.CHUNK = 96  # so that an offloaded shard takes many turns of the ring
    return [train(job) for job in jobs]


def compare_layouts(subtests, setup, ranks, jobs, layouts):
    """Each job gives the same bits in every layout and on every rank, and one process's values."""

    def check(name, results):
        assert_matches_one_process(by_name[name], first := results[0][0])
        for values in (values for of_rank in results for values in of_rank):
            assert_same(values, first)

    by_name = {str(job): job for job in jobs}
    scenarios = {name: partial(train_each, layouts(job)) for name, job in by_name.items()}
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check, timeout=280)


def at_each_stage(job):
    return [job.at(stage) for stage in STAGES]


@pytest.mark.parametrize(("setup", "ranks", "job"), [("gloo", 2, SAMPLE[1]), ("shm", 3, SAMPLE[0])])
def test_each_stage_equals_one_process_that_rounds_alike(subtests, setup, ranks, job):
    compare_layouts(subtests, setup, ranks, [job], at_each_stage)


def test_other_optimizers_and_dtypes_do_too(subtests):
    compare_layouts(subtests, "shm", 2, SAMPLE[2:], lambda job: [job.at(SAMPLE.index(job) % 4)])


@pytest.mark.sweep
@pytest.mark.parametrize(("setup", "ranks"), [("gloo", 2), ("shm", 3)])
def test_every_mixture_equals_one_process_that_rounds_alike(subtests, setup, ranks):
    """Each optimizer has each mixture at one stage, and each mixture comes at every stage."""
    compare_layouts(subtests, setup, ranks, EVERY, lambda job: [job.at(EVERY.index(job) % 4)])


def test_offloaded_state_is_rounded_alike(subtests, tmp_path):
    files = {"device": "nvme", "nvme_path": str(tmp_path)}

    def layouts(job):
        return [
            job.at(1, offload_optimizer=HOST),
            job.at(2, offload_optimizer=HOST | {"ratio": 0.5}),
            job.at(3, offload_optimizer=files, offload_param=files),
            job.at(3, offload_param=HOST),
        ]

    compare_layouts(subtests, "sim", 2, SAMPLE[:2], layouts)


# ---- Scripts that read, write and move the state -------------------------------------------------


def a_backend_without_the_kernel_gives_the_same_bits():
    """As a released plugin does: its own fp32 op runs between torch's widening and rounding."""
    accelerator, wanted = anyzero.get_accelerator(), train(Job())
    create, builder = accelerator.create_op_builder, NarrowStepBuilder()
    builder.load_reference = Mock(wraps=builder.load_reference)
    accelerator.create_op_builder = lambda name: builder if "Narrow" in name else create(name)
    assert_same(train(Job()), wanted)
    builder.load_reference.assert_called()
    del accelerator.create_op_builder


def state_is_read_and_written(job):
    engine = job.new_engine()
    run_steps(engine, [0])
    parameter, optimizer = engine.module.blocks[1].p0, engine.optimizer
    before = values_of(job, engine)
    given = (torch.arange(37 * 19) % 8 * 2.0**-40).view(37, 19)
    for values in (torch.full_like(given, torch.nan), given):
        safe_set_full_optimizer_state(parameter, values, "exp_avg_sq")
    optimizer.state[parameter]["exp_avg"].mul_(-4)
    safe_set_full_fp32_param(parameter, given + 1)
    before["blocks.1.p0"], before["blocks.1.p0/exp_avg_sq"] = torch.ones_like(given), given
    before["blocks.1.p0/exp_avg"] *= -4
    assert_same(values_of(job, engine), before)
    assert safe_get_full_fp32_param(parameter).dtype == torch.float32
    del optimizer.state[parameter]
    run_steps(engine, [1])
    mean, square = (safe_get_full_optimizer_state(parameter, key).cpu() for key in job.keys)
    torch.testing.assert_close(square.float(), mean.float() ** 2 / 10, rtol=0.7, atol=0)
    engine.destroy()


def long_writes_are_rounded_in_pieces():
    engine = Job().at(0).new_engine()
    run_steps(engine, [0])
    parameter = engine.module.blocks[0].p0
    given = (torch.arange(37 * 19) % 13.0).view(37, 19)
    with (
        patch.object(staging, "CHUNK", 96),
        patch.object(chunks, "encode_state", wraps=chunks.encode_state) as encode,
    ):
        safe_set_full_optimizer_state(parameter, given, "exp_avg")
    assert max(len(call.args[0]) for call in encode.call_args_list) == 96
    assert_same(safe_get_full_optimizer_state(parameter, "exp_avg").float().cpu(), given)
    engine.destroy()


def moving_the_state_changes_nothing(job):
    engine = job.new_engine()
    run_steps(engine, [0, 1])
    held = engine.footprint().device
    engine.offload_states(["optim_states"])
    assert engine.footprint().device < held
    engine.reload_states()
    saved = copy.deepcopy(engine.optimizer.state_dict())
    engine.optimizer.state.clear()
    engine.optimizer.load_state_dict(saved)
    run_steps(engine, [2, 3])
    engine.module.spare = torch.nn.Linear(3, 5)  # so the flats are made again
    engine.optimizer.add_param_group({"params": list(engine.module.spare.parameters())})
    run_steps(engine, [4])
    engine.module.named_parameters = partial(_without_spare, engine.module.named_parameters)
    values = values_of(job, engine)
    del engine.module.named_parameters
    engine.destroy()
    assert_same(values, train(job))


def _without_spare(named_parameters, *args, **kwargs):
    return [(n, p) for n, p in named_parameters(*args, **kwargs) if "spare" not in n]


def bytes_are_as_planned(job, most):
    config, ranks = job.config(), dist.get_world_size()
    with torch.device("meta"):
        needs = needs_of(LanguageModel(width=128, depth=2), config, 2, ranks)
    model = LanguageModel(width=128, depth=2)
    count = sum(parameter.numel() for parameter in model.parameters())
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = anyzero.initialize(model=model, optimizer=optimizer, config=config)
    for micro_step in range(job.accumulation):
        engine.backward(engine(tokens_for(0, micro_step, 0).to(engine.device)))
        held = engine.footprint()
        engine.step()
    assert (held.device, held.host) == (needs.state[Place.DEVICE], needs.state[Place.HOST])
    shards = ranks if job.stage else 1
    assert held.model_state * shards / count == pytest.approx(most, rel=0.01)
    engine.destroy()


def test_scripts_use_the_state(subtests):
    jobs = [Job(), Job(state="bf16").at(1), Job().at(2, offload_optimizer=HOST)]
    sizes = [
        (WIDE.at(0), 16),
        (Job(state="fp32").at(0), 12),
        (Job(state="bf16").at(0), 8),
        (Job(state="bf16", accumulation=2).at(0), 8),
        (Job(accumulation=2).at(3, stage3_param_persistence_threshold=0), 6.25),
        (Job().at(3, stage3_param_persistence_threshold=0, offload_optimizer=HOST), 8.25),
    ]
    scenarios = {
        "no kernel": a_backend_without_the_kernel_gives_the_same_bits,
        "long writes": long_writes_are_rounded_in_pieces,
        **{f"edits, {job}": partial(state_is_read_and_written, job) for job in jobs},
        **{f"moves, {job}": partial(moving_the_state_changes_nothing, job) for job in jobs[:2]},
        **{f"bytes, {job}": partial(bytes_are_as_planned, job, most) for job, most in sizes},
    }
    run_scenarios(subtests, partial(run_on, "sim", 2), scenarios)


# ---- Checkpoints ---------------------------------------------------------------------------------


def saved(job, folder):
    """The values when it saved, and at the end."""
    engine = job.new_engine()
    run_steps(engine, range(4))
    engine.save_checkpoint(folder)
    values = values_of(job, engine)
    run_steps(engine, range(4, 7))
    return values, values_of(job, engine)


def resumed(job, folder, saves_to=None):
    engine = job.new_engine()
    run_steps(engine, [9])
    engine.load_checkpoint(folder)
    values = values_of(job, engine)
    if saves_to:
        engine.save_checkpoint(saves_to)
    run_steps(engine, range(4, 7))
    return values, values_of(job, engine)


def save_and_resume(job, folder):
    wanted = saved(job, folder)
    assert_same(resumed(job, folder), wanted)
    return wanted


def resume_elsewhere(job, folder):
    files = {"device": "nvme", "nvme_path": str(folder / "swap")}
    wide = replace(job, state="fp32", narrow_masters=False).at(2)
    results = [resumed(job.at(0), folder), resumed(job.at(2, offload_optimizer=files), folder)]
    as_wide, _ = resumed(wide, folder, saves_to=folder / "wide")
    and_back, _ = resumed(job.at(1), folder / "wide")
    return results, [as_wide, and_back]


def test_checkpoints_stay_narrow_and_resume_anywhere(subtests, tmp_path):
    jobs = {"fp8": Job(), "bf16": Job(state="bf16"), "sgd": Job(dtype="fp16", optimizer="sgd")}
    wanted = {}

    def check_saved(name, results):
        wanted[name], reader = results[0], Reader.open(tmp_path / name)
        pieces = [piece for file in reader.manifest.files.values() for piece in file.pieces]
        nbytes = sum(reader.manifest.bytes_of(p) for p in pieces if "/blocks.0.p0" in p.tensor)
        assert nbytes == 37 * 19 * 2 + {"fp8": 2 * 22 * 36, "bf16": 37 * 19 * 4, "sgd": 0}[name]
        exported = get_fp32_state_dict_from_zero_checkpoint(tmp_path / name)
        assert_same(dict(exported), {n: v for n, v in wanted[name][0].items() if "/" not in n})

    def check_resumed(name, results):
        whole_runs, only_loaded = results[0]
        assert_same(whole_runs, [wanted[name]] * 2)
        assert_same(only_loaded, [wanted[name][0]] * 2)

    for ranks, run, check in (
        (2, save_and_resume, check_saved),
        (3, resume_elsewhere, check_resumed),
    ):
        scenarios = {name: partial(run, job, tmp_path / name) for name, job in jobs.items()}
        run_scenarios(subtests, partial(run_on, "shm", ranks), scenarios, check)


def split_engine(job, mesh):
    """One matrix of the model is split by columns, so its blocks are not the unsplit one's."""
    model, specs = job.new_model()[0], {}
    if mesh:
        part, start = model.blocks[0], 10 * dist.get_rank()
        part.p0 = torch.nn.Parameter(part.p0.data[:, start : start + 10].clone())
        specs[part.p0] = ParamSpec(split_over=["tp"], shape=[37, 19], offsets=[0, start])
    optimizer = OPTIMIZERS[job.optimizer][0](model.parameters())
    arguments = {"optimizer": optimizer, "mesh": mesh, "param_specs": specs}
    return anyzero.initialize(model=model, config=job.config(), **arguments)[0]


def state_moves_between_meshes(folder):
    job = Job().at(1)
    wanted, _ = saved(job, folder / "0")
    for index, mesh in enumerate([{"tp": 2}, None]):
        engine = split_engine(job, mesh)
        engine.load_checkpoint(folder / str(index))
        for name, values in values_of(job, engine).items():
            # A value that is tiny beside its new block's largest may lose digits.
            floor = 2**-16 * wanted[name].abs().max().item() * ("/" in name)
            torch.testing.assert_close(values, wanted[name], rtol=0, atol=floor)
        run_steps(engine, [4])
        wanted = values_of(job, engine)
        engine.save_checkpoint(folder / str(index + 1))
        engine.destroy()
        if mesh:  # what is not split is rounded alike along tp
            everyone = [None, None]
            dist.all_gather_object(everyone, wanted)
            assert_same(*everyone)


def wide_state_is_rounded_to_the_nearest(folder):
    wide, _ = saved(WIDE, folder)
    narrow, _ = resumed(Job().at(1), folder)
    for name, values in wide.items():
        if "/" in name:
            assert ((narrow[name] - values).abs() <= values.abs() / 7 + values.max() / 2**16).all()
        else:
            assert_same(narrow[name], values if "kept" in name else values.bfloat16().float())


# ---- A real model --------------------------------------------------------------------------------


def recipe_of(job, **zero):
    config = job.config()
    keys = {key: config[key] for key in ("bf16", "data_types")}
    keys["zero_optimization"] = config["zero_optimization"] | zero
    return parity.Recipe(optimizer=parity.adamw, bf16=True, clipping=1.0, extra_config=keys)


def a_real_model_resumes_bit_for_bit(recipe, folder):
    engine = recipe.new_engine(None)
    parity.run_steps(engine, range(2))
    engine.save_checkpoint(folder)
    parity.run_steps(engine, range(2, 4))
    other = recipe.new_engine(None)
    other.load_checkpoint(folder)
    parity.run_steps(other, range(2, 4))
    assert_same(parity.weights_of(other), weights := parity.weights_of(engine))
    exact = parity.train_reference(replace(recipe, steps=4), dist.get_world_size())[0]
    start = dict(recipe.new_model().named_parameters())
    error, moved = (
        torch.cat([(each[name] - exact[name]).flatten() for name in exact]).norm()
        for each in (weights, start)
    )
    assert error < 0.35 * moved


def other_optimizers_are_refused_by_name():
    for make in (Lamb, torch.optim.RMSprop, partial(torch.optim.Adam, amsgrad=True)):
        model = LanguageModel()
        optimizer, before = make(model.parameters()), copy.deepcopy(model.state_dict())
        names = f"{type(optimizer).__name__}, so switch off bf16.bf16_master_weights_and_grads and"
        with pytest.raises(ConfigError, match=names):
            anyzero.initialize(model=model, optimizer=optimizer, config=Job().config())
        assert_same(model.state_dict(), before)


def test_with_the_rest_of_the_engine(subtests, tmp_path):
    zeropp = {"zero_quantized_weights": True, "zero_quantized_gradients": True}
    zeropp |= {"allow_rounded_parameters": True}
    recipes = {"plain": recipe_of(Job()), "ZeRO++": recipe_of(Job().at(2), **zeropp)}
    scenarios = {
        name: partial(a_real_model_resumes_bit_for_bit, recipe, tmp_path / name)
        for name, recipe in recipes.items()
    }
    scenarios["from wide"] = partial(wide_state_is_rounded_to_the_nearest, tmp_path / "wide")
    scenarios["meshes"] = partial(state_moves_between_meshes, tmp_path / "meshes")
    scenarios["refusals"] = other_optimizers_are_refused_by_name
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_keys_that_are_false_change_nothing(dtype):
    keys = [f"{dtype}_master_weights_and_grads", *["bf16_optimizer_states"] * (dtype == "bf16")]
    config = parse_config({dtype: {"enabled": True, **dict.fromkeys(keys, False)}})
    assert not config.narrow_keys
    assert (config.grad_accum_dtype, config.optimizer_state_dtype) == ("fp32", "fp32")


def test_the_keys_must_agree_and_gradients_follow_the_masters():
    section = {"enabled": True, "bf16_master_weights_and_grads": True}
    assert parse_config({"bf16": section}).grad_accum_dtype == "bf16"
    shown = DeepSpeedConfig({"bf16": section, "train_batch_size": 1})
    assert shown.grad_accum_dtype == "bf16"
    wide_sums = {"bf16": section, "data_types": {"grad_accum_dtype": "fp32"}}
    assert parse_config(wide_sums).grad_accum_dtype == "fp32"
    assert not parse_config({"bf16": section | {"enabled": False}}).narrow_keys
    both = {"bf16": section | {"bf16_optimizer_states": True}}
    with pytest.raises(ConfigError, match="Remove one of them"):
        parse_config(both | {"data_types": {"optimizer_state_dtype": "fp8"}})
    with pytest.raises(ConfigError, match="'fp32', 'bf16' or 'fp8'"):
        parse_config({"data_types": {"optimizer_state_dtype": "fp16"}})
