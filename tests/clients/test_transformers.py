"""transformers and peft, started by the `deepspeed` command."""

from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from anyzero.lr_schedules import WarmupDecayLR
from anyzero.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from tests.cli.commands import invoke
from tests.clients.support import ADAM, RESUME_AT, STEPS, assert_same_weights, train_plainly

pytestmark = pytest.mark.clients

EXACT = ["stage-2", "stage-3", "stage-2-offload", "stage-3-offload", "stage-3-nvme", "lora"]
EXACT += ["planned"]


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 24, "intermediate_size": 41, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=37, num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture(scope="module")
def command(base):
    script = Path(__file__).with_name("trainer_job.py")
    return "deepspeed", "--num_gpus", 2, "--master_port", "{port}", script, base


@pytest.fixture(scope="module")
def run(run_job, command):
    return run_job(*command, cases=[*EXACT, "stage-3-bf16", "narrow", "evaluate-only"])


def load(base, case, folder):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    if case == "lora":
        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@cache
def reference(base, case):
    from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

    from tests.clients.trainer_job import CONFIGS, HELD_OUT, continuation, with_lora

    model = AutoModelForCausalLM.from_pretrained(base)
    before = model(HELD_OUT, labels=HELD_OUT).loss.item()
    model = with_lora(model) if case == "lora" else model
    trained = [p for p in model.parameters() if p.requires_grad]
    decayed = [p for p in trained if p.ndim > 1 or "optimizer" in CONFIGS[case]]
    spared = [p for p in trained if not any(p is other for other in decayed)]
    groups = [{"params": decayed}, {"params": spared, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, **ADAM)
    if "scheduler" in CONFIGS[case]:
        scheduler = WarmupDecayLR(optimizer, STEPS, 0, ADAM["lr"], 2)
    else:
        scheduler = get_linear_schedule_with_warmup(optimizer, 2, STEPS)
    losses, norms = train_plainly(model, lambda x: model(x, labels=x).loss, optimizer, scheduler)
    return SimpleNamespace(
        weights=model.state_dict(),
        losses=losses,
        norms=norms,
        untrained_eval_loss=before,
        eval_loss=model(HELD_OUT, labels=HELD_OUT).loss.item(),
        generated=[continuation(model, rank) for rank in range(2)],
    )


@pytest.mark.parametrize("case", [*EXACT, "stage-3-bf16"])
def test_it_trains_and_evaluates_as_plain_pytorch_does(run, base, case):
    found, expected = run.result(case), reference(base, case)
    tolerance = 1e-4 if case in EXACT else 2e-2
    for key in ("losses", "norms", "eval_loss"):
        assert found[key] == pytest.approx(getattr(expected, key), rel=tolerance), key


def test_narrow_state_learns_as_plain_pytorch_does(run, base):
    found, expected = run.result("narrow"), reference(base, "narrow")
    for key in ("losses", "eval_loss"):
        assert found[key] == pytest.approx(getattr(expected, key), rel=2e-2), key


@pytest.mark.parametrize("case", EXACT)
def test_it_generates_to_different_lengths_on_each_rank(run, base, case):
    found = [run.result(case, rank)["generated"][0] for rank in range(2)]
    for tokens, (expected,) in zip(found, reference(base, case).generated, strict=True):
        assert tokens == expected


@pytest.mark.parametrize("case", EXACT)
def test_the_exported_weights_load_and_are_the_references(run, base, case):
    run.result(case)
    exported = load(base, case, run.folder / case / "exported")
    assert_same_weights(exported.state_dict(), reference(base, case).weights)


@pytest.mark.parametrize("case", [*EXACT, "stage-3-bf16", "narrow"])
def test_resuming_ends_with_the_same_bits(run, base, case):
    run.result(case)
    assert not (run.folder / case / "second" / f"checkpoint-{RESUME_AT}").exists()
    first, second = (load(base, case, run.folder / case / x) for x in ("exported", "resumed"))
    assert_same_weights(second.state_dict(), first.state_dict(), tolerance=0)


def test_zero_to_fp32_reads_the_trainers_checkpoint(run, base):
    run.result("stage-3")
    folder = run.folder / "stage-3" / "first" / f"checkpoint-{STEPS}"
    weights = get_fp32_state_dict_from_zero_checkpoint(folder)
    assert_same_weights(weights, reference(base, "stage-3").weights)


@pytest.mark.parametrize(
    ("case", "flags"), [("stage-3", []), ("lora", []), ("lora", ["--merge"])], ids=str
)
def test_the_export_of_a_trainers_output_loads(run, base, case, flags, tmp_path):
    from tests.clients.trainer_job import HELD_OUT

    run.result(case)
    done = invoke("export", run.folder / case / "first", tmp_path, *flags)
    assert done.exit_code == 0, done.output
    exported = load(base, "merged" if flags else case, tmp_path)
    loss = exported(HELD_OUT, labels=HELD_OUT).loss.item()
    assert loss == pytest.approx(reference(base, case).eval_loss, rel=1e-4)


@pytest.mark.sweep
def test_with_quantised_collectives_it_saves_exact_weights_and_resumes(run_job, command, base):
    cases = ["stage-2-zeropp", "stage-3-zeropp"]
    run = run_job(*command, cases=cases)
    for case in cases:
        losses, exact_losses = run.result(case)["losses"], reference(base, case).losses
        assert losses == pytest.approx(exact_losses, rel=0.05)
        assert losses != pytest.approx(exact_losses, rel=1e-4)
        checkpoint = run.folder / case / "first" / f"checkpoint-{STEPS}"
        exact = get_fp32_state_dict_from_zero_checkpoint(checkpoint)
        for name in "exported", "resumed":
            saved = load(base, case, run.folder / case / name).state_dict()
            assert_same_weights(saved, exact, tolerance=0)


def test_it_evaluates_without_training(run, base):
    expected = reference(base, "stage-3").untrained_eval_loss
    assert run.result("evaluate-only")["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_it_ends_cleanly_and_draws_no_warning(run):
    assert run.status == 0, run.output[-8000:]
    assert "AnyzeroWarning" not in run.output and "before `optimizer.step()`" not in run.output
