"""DeepSpeed trains and saves split models. Imported, each trains on as one process would."""

import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.compat.moe.layer import MoE
from anyzero.compat.moe.utils import split_params_into_different_moe_groups_for_optimizer
from anyzero.compat.pipe import module as pipe
from anyzero.utils import safe_get_full_optimizer_state, zero_to_fp32
from tests.checkpoint.deepspeed_split_job import (
    BATCH,
    CASES,
    STEPS,
    WithMoE,
    as_pipeline,
    batch,
    groups_of,
    new_model,
)
from tests.checkpoint.models import ADAMW, decay
from tests.cli.commands import invoke
from tests.support.parity import weights_of
from tests.support.peer import run_deepspeed
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on

pytestmark = pytest.mark.peer
SPLITS = {
    "autotp": {"tensor_parallel": {"autotp_size": 2}},
    "autoep": {"expert_parallel": {"enabled": True, "autoep_size": 2}},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    run_deepspeed("tests.checkpoint.deepspeed_split_job", 4, folder)
    return folder


def optimizer_for(case, model, are_experts_apart=False):
    groups = [{"params": list(model.parameters())}] if case.has_one_group else groups_of(model)
    if are_experts_apart:
        groups = split_params_into_different_moe_groups_for_optimizer(groups)
    return torch.optim.AdamW(groups, **ADAMW)


def reference(case, steps):
    model = new_model(case.model, MoE)
    scheduler = decay(optimizer := optimizer_for(case, model))
    if case.is_rounded:
        model.to(torch.bfloat16 if "bf16" in case.config else torch.float16).float()
        # At stage 0 in 16 bits, DeepSpeed makes the optimizer take a step on zeros first.
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        optimizer.step()
    for step in range(steps):
        optimizer.zero_grad()
        model(input_ids=batch(step), labels=batch(step)).loss.backward()
        optimizer.step()
        scheduler.step()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return model, {name: optimizer.state[p]["exp_avg"] for name, p in trained.items()}


def train_on(name, folder):
    case = CASES[name]
    model = WithMoE(MoE, 2) if case.model == "moe" else new_model(case.model, seed=1)
    for tensor in model.state_dict().values():
        tensor.zero_()
    if is_pipeline := case.model == "layers":
        model = as_pipeline(model, pipe)
    zero = {"stage": (case.stage + 2) % 4}
    engine, *_ = anyzero.initialize(
        model=model,
        optimizer=optimizer_for(case, model, are_experts_apart=name == "moe-2"),
        lr_scheduler=decay,
        config={"train_batch_size": BATCH, "gradient_clipping": 0, "zero_optimization": zero}
        | SPLITS.get(name.partition("-")[0], {}),
    )
    assert engine.load_checkpoint(folder / name)[1] == {"epoch": 7}
    assert engine.global_steps == STEPS
    tokens = batch(STEPS, engine.dp_rank, engine.dp_world_size)
    if is_pipeline:
        engine.train_batch(iter([(tokens, tokens)]))
    else:
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
    trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
    moments = {n: safe_get_full_optimizer_state(p, "exp_avg") for n, p in trained.items()}
    result = weights_of(engine), moments
    engine.destroy()
    return result if dist.get_rank() == 0 else None


def assert_near(found, expected, start, tolerance):
    """Each tensor is judged by how far it has moved."""
    assert found.keys() == expected.keys()
    moved = {name: (value - start.get(name, 0)).norm() for name, value in expected.items()}
    for name, value in expected.items():
        scale = max(moved[name], 0.05 * max(moved.values()))
        assert (found[name] - value).norm() < tolerance * scale, name


def test_each_trains_on_as_one_process(saved, subtests, tmp_path):
    imported = []
    for name, case in CASES.items():
        with subtests.test(f"importing {name}"):
            done = invoke("checkpoint", "import", saved / name, tmp_path / name, *case.options)
            assert done.exit_code == 0, done.output
            assert "left out" not in done.output
            imported.append(name)

    def check(name, results):
        case, (weights, moments) = CASES[name], results[0]
        tolerance = 0.1 if case.is_rounded else 1e-3
        model, expected = reference(case, STEPS + 1)
        start = dict(new_model(case.model, MoE).named_parameters())
        assert_near(weights, dict(model.named_parameters()), start, tolerance)
        assert_near(moments, expected, {}, tolerance)

    scenarios = for_each(imported, train_on, tmp_path)
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios, check, timeout=400)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("mpu-2", [], "*.fused.weight"),
        ("mpu-2", ["--split=*=whole"], "1.fused.weight should be the same"),
        ("mpu-2", ["--split=*=1"], "not cut along dimension 1"),
        ("pipeline-0", [], "tied_modules.embed.weight"),
        ("pipeline-0-fp16", [], "--tied 0=KEY"),
    ],
)
def test_what_the_files_do_not_say_is_asked_for(saved, tmp_path, name, options, expected):
    done = invoke("checkpoint", "import", saved / name, tmp_path / "ours", *options)
    assert done.exit_code == 1
    assert expected in " ".join(done.output.split())
    assert not (tmp_path / "ours").exists()


@pytest.mark.parametrize("name", ["moe-2", "moe-0", "autoep-mixtral-1", "autotp-qwen2-3"])
def test_no_file_may_be_missing(saved, tmp_path, name):
    folder = shutil.copytree(saved / name, tmp_path / "theirs")
    for path in sorted(folder.glob("*/*.pt")):
        hidden = path.rename(tmp_path / "hidden")
        done = invoke("checkpoint", "import", folder, tmp_path / "ours")
        assert done.exit_code == 1, path.name
        hidden.rename(path)


def test_the_experts_of_autoep_in_each_layout(saved, tmp_path):
    def imported(*options):
        invoke("checkpoint", "import", saved / "autoep-mixtral-1", tmp_path, *options)
        return zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path)

    prefix = "model.layers.1.mlp.experts."
    stacked = imported("--weights-only")
    transposed, listed = imported("--experts=transposed"), imported("--experts=listed")
    for name in (f"{prefix}gate_up_proj", f"{prefix}down_proj"):
        assert torch.equal(transposed[name], stacked[name].mT)
    gate, up, down = (listed[f"{prefix}3.{name}_proj.weight"] for name in ("gate", "up", "down"))
    assert torch.equal(torch.cat([gate, up]), stacked[f"{prefix}gate_up_proj"][3])
    assert torch.equal(down, stacked[f"{prefix}down_proj"][3])
