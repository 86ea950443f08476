"""`zero_quantized_nontrainable_weights`: training equals one process on a rounded base."""

import copy
import json
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.config import parse_config
from anyzero.errors import AnyzeroError, AnyzeroWarning, ConfigError
from anyzero.hal.ops import BlockFormat
from anyzero.tools.plan.needs import needs_of
from anyzero.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from anyzero.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from anyzero.zero import GatheredParameters
from tests.bits.frozen_weights import (
    INT4,
    INT8,
    Adapted,
    assert_matches,
    assert_same,
    config_for,
    engine_for,
    is_quantised,
    round_base,
    rounded,
    sgd,
    tokens_for,
    train,
    train_plainly,
    weights_of,
)
from tests.support.scenarios import run_scenarios
from tests.support.setups import STAGES, run_on

FP12 = BlockFormat("fp12_e4m7", 32)
"""In bf16, its decoded values do not encode to the same codes again."""
FORMATS = [INT8, INT4, FP12, BlockFormat("fp8_e4m3"), BlockFormat("fp6_e3m2", 96)]


def trains_as_one_process(stage, format, **zero):
    engine = train(engine_for(Adapted(), config_for(stage, format, **zero)), range(3))
    assert_matches(engine.module, train_plainly(round_base(Adapted(), format), range(3)))


def trains_in_16_bits_as_on_a_rounded_base(stage, name, dtype):
    plain = round_base(Adapted().to(dtype), INT4)
    engines = (
        engine_for(Adapted().to(dtype), config_for(stage, INT4, name)),
        engine_for(plain, config_for(stage, None, name)),
    )
    assert_same(*(weights_of(train(engine, range(2)).module) for engine in engines))


def trains_from_zero_init():
    with anyzero.zero.Init():
        model = Adapted()
    train(engine_for(model, config_for(3, INT4)), range(2))
    assert_matches(model, train_plainly(round_base(Adapted(), INT4), range(2)))


def one_rank_runs_alone(stage):
    engine = train(engine_for(Adapted(), config_for(stage, INT4)), range(1))
    plain, tokens = train_plainly(round_base(Adapted(), INT4), range(1)), tokens_for(7, 0)
    if dist.get_rank() == 0:
        with torch.no_grad():
            torch.testing.assert_close(engine(tokens.to(engine.device)).cpu(), plain(tokens))
    dist.barrier()


def keeps_few_bytes(stage, format, limit):
    model, ranks = Adapted(width=256), dist.get_world_size()
    count = sum(p.numel() for p in filter(is_quantised, model.parameters()))
    others = 2 * (sum(p.numel() for p in model.parameters()) - count)
    config = config_for(stage, format, "bf16") | {"gradient_accumulation_steps": 1}
    planned = needs_of(model, config, 1, ranks, device_is_host=True).state.total()
    footprint = train(engine_for(model, config), range(1)).footprint()
    each = (footprint.weights * (ranks if stage == 3 else 1) - others) / count
    assert format.bits / 8 < each <= limit
    assert (footprint.model_state, footprint.gathered) == (planned, 0)
    return each


def writes_are_rounded_and_reads_change_nothing(stage):
    model = engine_for(Adapted(), config_for(stage, FP12, "bf16")).module
    before = weights_of(model)
    with GatheredParameters(model.parameters(), modifier_rank=0):
        pass
    up, down = model.blocks[0].up.weight, model.blocks[0].down.weight
    safe_set_full_fp32_param(up, safe_get_full_fp32_param(up))
    assert_same(weights_of(model), before)

    torch.manual_seed(5)
    new = torch.randn(before["blocks.0.up.weight"].shape).bfloat16()
    with GatheredParameters(up, modifier_rank=1):
        up.copy_(new * dist.get_rank())
    safe_set_full_fp32_param(down, new.T)
    before |= {"blocks.0.up.weight": rounded(new, FP12)}
    before |= {"blocks.0.down.weight": rounded(new.T, FP12)}
    assert_same(weights_of(model), before)
    (plain := Adapted().bfloat16()).load_state_dict(before, strict=False)
    with torch.no_grad():
        loss = model(tokens_for(0, 0).to(up.device))
        torch.testing.assert_close(loss.cpu(), plain(tokens_for(0, 0)), atol=1e-3, rtol=0)


def a_merge_that_rounding_undoes_is_told():
    weight = engine_for(Adapted(), config_for(0, INT4)).module.blocks[0].up.weight
    told = pytest.warns(AnyzeroWarning, match="Much of a change to a quantised weight was lost")
    with told, GatheredParameters(weight, modifier_rank=0):
        weight.add_(1e-3 * torch.randn_like(weight))


def a_write_in_forward_is_refused():
    engine = engine_for(Adapted(), config_for(0))

    def double(layer, inputs):
        layer.weight.data.mul_(2)

    engine.module.blocks[1].up.register_forward_pre_hook(double)
    with pytest.raises(AnyzeroError, match=r"blocks\.1\.up\.weight is kept quantised"):
        engine(tokens_for(0, 0).to(engine.device))


def unfreezing_trains_from_the_rounded_values(stage):
    engine, plain = engine_for(Adapted(), config_for(stage, INT4)), round_base(Adapted(), INT4)
    optimizer = sgd(plain)
    for steps in range(1), range(1, 3):
        train(engine, steps)
        train_plainly(plain, steps, optimizer)
        for model in engine.module, plain:
            model.blocks[1].up.weight.requires_grad_()
    assert_matches(engine.module, plain)


def planning_again_keeps_the_codes():
    engine = engine_for(Adapted(), config_for(3, FP12, "bf16"))
    before = weights_of(engine.module)
    engine.module.blocks[0].up.bias.requires_grad_()
    after = weights_of(train(engine, range(1)).module)
    assert not torch.equal(after["blocks.0.up.bias"], before["blocks.0.up.bias"])
    frozen = [name for name, p in engine.module.named_parameters() if is_quantised(p)]
    assert_same({n: after[n] for n in frozen}, {n: before[n] for n in frozen})


def a_state_dict_below_stage_3_has_the_values(folder):
    engine = engine_for(Adapted(), config_for(2))
    state = engine.module.state_dict()
    writes = [
        lambda entry: entry.zero_(),
        lambda entry: entry.data.zero_(),
        lambda entry: entry[0].zero_(),
        lambda entry: entry.copy_(entry / 2),
        lambda entry: torch.mul(entry, 2, out=entry),
        lambda entry: torch.nn.functional.relu(entry, inplace=True),
        lambda entry: dist.broadcast(entry, 0),
    ]
    for write in writes:
        entry = engine.module.state_dict()["blocks.0.up.weight"]
        for _ in ("as its first use", "once it has been read"):
            with pytest.raises(AnyzeroError, match="a write to it would be lost"):
                write(entry)
    assert not entry.numpy().flags.writeable
    assert len(torch.cat(type("Entries", (list,), {})([entry, entry]))) == 2 * len(entry)
    if engine.device.type != "cpu":  # where `.cpu()` of the weight would be a copy too
        assert torch.equal(entry.detach().cpu().neg_(), -entry)
    engine.save_checkpoint(folder, client_state={"entry": entry})
    assert torch.equal(engine.load_checkpoint(folder)[1]["entry"], entry)
    for assign in False, True:
        other = Adapted()
        other.load_state_dict(engine.module.state_dict(), assign=assign)
        assert type(other.blocks[0].up.weight) is torch.nn.Parameter
        assert torch.equal(other.blocks[0].up.weight.detach().neg_(), -entry)
    for own in entry.clone(), copy.deepcopy(entry), pickle.loads(pickle.dumps(entry)):
        assert type(own) is torch.Tensor and torch.equal(own.neg_(), -entry)
    if dist.get_rank() == 0:
        copies = {name: value.detach().clone().cpu() for name, value in state.items()}
        assert_same(copies, round_base(Adapted(), INT8).state_dict())


def states_leave_the_device_and_come_back(stage):
    engine = train(engine_for(Adapted(width=128), config_for(stage)), range(1))
    allocated = anyzero.get_accelerator().memory_allocated
    before, weights = allocated(), engine.footprint().weights
    engine.offload_states(include=["lp_params"])
    assert before - allocated() >= weights
    engine.reload_states()
    plain = train_plainly(round_base(Adapted(width=128), INT8), range(2))
    assert_matches(train(engine, range(1, 2)).module, plain, tolerance=1e-4)


def resumes_exactly(folder, stage, **zero):
    config, folder = config_for(stage, FP12, "bf16", **zero), folder / f"{stage}{len(zero)}"
    engine = train(engine_for(Adapted(), config), range(2))
    engine.save_checkpoint(folder)
    resumed = engine_for(Adapted(seed=1), config)
    resumed.load_checkpoint(folder)
    assert_same(*(weights_of(train(each, range(2, 4)).module) for each in (engine, resumed)))


def saves_records(folder):
    config = config_for(3, FP12, "bf16") | {"checkpoint": {"background": True}}
    engine = train(engine_for(Adapted(), config), range(1))
    engine.save_checkpoint(folder / "narrow", tag="saved")
    engine_for(Adapted(), config_for(3, None)).save_checkpoint(folder / "wide")
    engine.wait_for_checkpoint()
    return weights_of(engine.module)


def loads_in_any_form(folder, saved):
    for stage, format, dtype in (
        (1, FP12, "bf16"),
        (3, FP12, "bf16"),
        (3, None, None),
        (3, INT4, "bf16"),
    ):
        engine = engine_for(Adapted(seed=1), config_for(stage, format, dtype))
        engine.load_checkpoint(folder / "narrow")
        found = weights_of(engine.module)
        for name, _ in filter(lambda named: is_quantised(named[1]), Adapted().named_parameters()):
            expected = rounded(saved[name], INT4) if format is INT4 else saved[name]
            assert torch.equal(found[name].float(), expected.float()), (name, stage, format)
    engine = engine_for(Adapted(seed=1), config_for(3, INT4))
    engine.load_checkpoint(folder / "wide")
    assert_matches(engine.module, round_base(Adapted(), INT4))


def large_weights_change_their_form(folder):
    """No stored chunk ends where a block of 96 does."""
    odd, expected = BlockFormat("int8", 96), torch.nn.Linear(2051, 4099, bias=False)
    dist.broadcast(expected.weight.data, 0)
    values = expected.weight.detach().clone()
    engine_for(expected.requires_grad_(False), config_for(3, None)).save_checkpoint(folder)
    for format in odd, odd, None:
        layer = torch.nn.Linear(2051, 4099, bias=False).requires_grad_(False)
        (engine := engine_for(layer, config_for(3, format))).load_checkpoint(folder)
        assert torch.equal(weights_of(layer)["weight"], rounded(values, odd))
        engine.save_checkpoint(folder)


def quantised_gathers_round_nothing_twice():
    engine, seen = engine_for(Adapted(), config_for(3, FP12, zero_quantized_weights=True)), []
    layer = engine.module.blocks[1].up
    layer.register_forward_pre_hook(lambda up, _: seen.append(up.weight.to("cpu", copy=True)))
    train(engine, range(1))
    assert torch.equal(seen[0], rounded(Adapted().blocks[1].up.weight, FP12))


def a_key_that_finds_nothing_is_told():
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        engine_for(Adapted().requires_grad_(), config_for(3))
    assert any("finds no frozen matrix" in str(w.message) for w in told) or dist.get_rank()


def offloads(folder):
    return {"cpu": {"device": "cpu"}, "nvme": {"device": "nvme", "nvme_path": str(folder)}}


def scenarios_for(setup, tmp_path):
    scenarios = {
        f"stage {stage}, {format.element}": partial(trains_as_one_process, stage, format)
        for stage, format in zip([*STAGES, 3], FORMATS, strict=True)
    }
    for name, section in offloads(tmp_path).items():
        scenarios[name] = partial(trains_as_one_process, 3, INT4, offload_param=section)
    for stage in 1, 3:
        scenarios |= {
            f"{check.__name__}, stage {stage}": partial(check, stage)
            for check in (
                one_rank_runs_alone,
                writes_are_rounded_and_reads_change_nothing,
                unfreezing_trains_from_the_rounded_values,
                *[states_leave_the_device_and_come_back] * (setup == "sim"),
            )
        }
    scenarios |= {
        "groups of one": partial(trains_as_one_process, 3, INT8, mics_shard_size=1),
        "kept gathered": partial(trains_as_one_process, 3, INT8, keep_gathered_bytes=1e9),
        "overlapping": partial(trains_as_one_process, 2, INT8, overlap_param_gather=True),
        "bf16": partial(trains_in_16_bits_as_on_a_rounded_base, 3, "bf16", torch.bfloat16),
        "fp16": partial(trains_in_16_bits_as_on_a_rounded_base, 2, "fp16", torch.float16),
        "8 bits": partial(keeps_few_bytes, 3, INT8, 1.05),
        "4 bits": partial(keeps_few_bytes, 3, INT4, 0.57),
        "4 bits, whole": partial(keeps_few_bytes, 2, INT4, 0.57),
        "resume at stage 0": partial(resumes_exactly, tmp_path, 0),
        "resume at stage 2": partial(resumes_exactly, tmp_path, 2),
        "resume at stage 3": partial(resumes_exactly, tmp_path, 3),
        "resume in files": partial(
            resumes_exactly, tmp_path, 3, offload_param=offloads(tmp_path)["nvme"]
        ),
        "a state dict": partial(a_state_dict_below_stage_3_has_the_values, tmp_path / "entries"),
    }
    plain = [
        trains_from_zero_init,
        quantised_gathers_round_nothing_twice,
        planning_again_keeps_the_codes,
        a_merge_that_rounding_undoes_is_told,
        a_key_that_finds_nothing_is_told,
        a_write_in_forward_is_refused,
    ]
    return scenarios | {check.__name__: check for check in plain}


@pytest.mark.parametrize(
    ("setup", "ranks", "third"), [("shm", 2, 0), ("gloo", 3, 1), ("sim", 2, 2)]
)
def test_a_sample_on_each_transport(subtests, tmp_path, setup, ranks, third):
    chosen = list(scenarios_for("shm", tmp_path))[third::3]
    scenarios = scenarios_for(setup, tmp_path).items()
    sample = {name: run for name, run in scenarios if name in chosen or "device" in name}
    run_scenarios(subtests, partial(run_on, setup, ranks), sample)


@pytest.mark.sweep
@pytest.mark.parametrize(("setup", "ranks"), [("shm", 3), ("gloo", 2), ("sim", 2)])
def test_everything_on_each_transport(subtests, tmp_path, setup, ranks):
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios_for(setup, tmp_path))


@pytest.mark.sweep
def test_weights_of_many_chunks_change_their_form(tmp_path):
    run_on("shm", 2, large_weights_change_their_form, tmp_path)


@pytest.mark.sweep
def test_groups_each_keep_the_records(subtests, tmp_path):
    scenarios = [
        partial(trains_as_one_process, 3, INT4, zero_hpz_partition_size=2),
        partial(resumes_exactly, tmp_path, 3, zero_hpz_partition_size=2),
    ]
    run_scenarios(subtests, partial(run_on, "gloo", 4), scenarios)


@pytest.mark.sweep
@pytest.mark.parametrize(("setup", "ranks"), [("shm", 2), ("gloo", 3)])
def test_each_format_at_each_stage(subtests, setup, ranks):
    scenarios = {
        (stage, format.element): partial(trains_as_one_process, stage, format)
        for stage in STAGES
        for format in FORMATS
    }
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios)


def test_a_checkpoint_stays_narrow_and_loads_anywhere(tmp_path):
    saved = run_on("shm", 2, saves_records, tmp_path)[0]
    manifest = json.loads((tmp_path / "narrow/saved/anyzero-manifest.json").read_text())
    pieces = [piece for file in manifest["files"].values() for piece in file["pieces"]]
    stored = sum(p["stop"] - p["start"] for p in pieces if p["tensor"] == "weights/embed.weight")
    assert (manifest["version"], stored) == (2, FP12.nbytes(saved["embed.weight"].numel()))
    exported = get_fp32_state_dict_from_zero_checkpoint(tmp_path / "narrow")
    assert torch.equal(exported["head.weight"], saved["embed.weight"].float())
    run_on("gloo", 3, loads_in_any_form, tmp_path, saved)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"nontrainable_weights_format": "int4"}, "needs .*zero_quantized_nontrainable_weights"),
        ({"nontrainable_weights_format": "sign"}, "'int8', 'int4'"),
        ({"nontrainable_weights_block_size": 100}, "multiple of 32"),
    ],
)
def test_bad_keys_are_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        parse_config({"zero_optimization": keys})
