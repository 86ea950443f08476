"""Configs from public projects: each is refused by name, or passes the check and trains."""

import os
import warnings

import torch

import anyzero
from anyzero.config import read_config
from anyzero.config.section import is_auto
from tests.cli.commands import invoke
from tests.parallel import support as parallel
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import adamw, weights_of
from tests.support.ranks import run_ranks

REFUSED = {
    "deepspeed_zero1_1b177d2": "OneBitAdam",
    "deepspeed_zero2_4d22350": "OneBitAdam",
    "adam_zero3_fp16": "ZeroOneAdam",
    "deepspeed_bsz64k_lamb_config_seq128": "sparse attention",
    "zf_config": "ZenFlow",
    "adam_zero1_amp": "apex amp",
}
CLIENTS_VALUES = {
    "train_micro_batch_size_per_gpu": 3,
    "gradient_accumulation_steps": 2,
    "lr": 1e-2,
    "betas": [0.9, 0.99],
    "eps": 1e-8,
    "weight_decay": 0.01,
    "warmup_min_lr": 1e-3,
    "warmup_max_lr": 1e-2,
    "warmup_num_steps": 2,
    "total_num_steps": 10,
}


def feature_refused_in(file):
    return REFUSED.get(file.stem.rpartition("__")[2])


def test_the_check_passes_55_and_refuses_6_by_name(shared):
    statuses = []
    for file in (shared / "configs").glob("*.json"):
        result, feature = invoke("config", "check", file), feature_refused_in(file)
        assert result.exit_code == bool(feature), f"{file.name}: {result.output}"
        assert not feature or feature in result.output.partition("Error:")[2]
        statuses.append(result.exit_code)
    assert sorted(statuses) == [0] * 55 + [1] * 6


def test_a_syntax_error_is_placed_and_an_unfilled_template_is_named(shared):
    broken, template = sorted((shared / "configs" / "invalid").glob("*.json"))
    for file, expected in (broken, "line 43, column 1"), (template, "zero_optimization.stage is"):
        result = invoke("config", "check", file)
        assert result.exit_code == 1
        assert expected in result.output


def filled(section):
    """As a client would fill it in, and with its folders inside the working one."""
    result = {}
    for key, value in section.items():
        if isinstance(value, dict):
            result[key] = filled(value)
        elif key in ("nvme_path", "output_path", "output_file"):
            result[key] = key
        else:
            result[key] = CLIENTS_VALUES.get(key, value) if is_auto(value) else value
    return result


def splits_the_model(file):
    return file.stem.endswith(("autotp_config", "autosp_config"))


def apply_two_steps(files, folder):
    os.chdir(folder)
    warnings.simplefilter("ignore")
    for file in files:
        config = filled(read_config(file))
        torch.manual_seed(0)
        model = parallel.tiny_model() if splits_the_model(file) else LanguageModel(depth=2)
        optimizer = None if "optimizer" in config else adamw(model)
        engine = anyzero.initialize(model=model, optimizer=optimizer, config=config)[0]
        before = weights_of(engine)
        # In bf16 masters, a small update moves a weight of 1 only now and then.
        steps = 30 if config.get("bf16", {}).get("bf16_master_weights_and_grads") else 2
        while engine.global_steps - engine.skipped_steps < steps:  # fp16 first finds its scale
            assert engine.skipped_steps < 40, file.name
            if splits_the_model(file):
                tokens = parallel.tokens_for(engine.micro_steps, 0, engine.dp_rank)
                engine.backward(parallel.causal_loss(engine, tokens))
            else:
                engine.backward(engine(tokens_for(engine.micro_steps, 0, engine.global_rank)))
            engine.step()
        after = weights_of(engine)
        assert all(weights.isfinite().all() for weights in after.values()), file.name
        assert not any(torch.equal(after[name], before[name]) for name in before), file.name
        engine.destroy()
    return len(files)


def test_each_that_passes_applies_two_steps(shared, tmp_path):
    files = [f for f in sorted((shared / "configs").glob("*.json")) if not feature_refused_in(f)]
    alone = [
        file
        for file in files
        if read_config(file).get("train_batch_size") == 1 and not splits_the_model(file)
    ]
    together = [file for file in files if file not in alone]
    done = run_ranks(1, apply_two_steps, alone, tmp_path)[0]
    done += run_ranks(2, apply_two_steps, together, tmp_path, timeout=600)[0]
    assert done == 55
