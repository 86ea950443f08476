"""What a script that was written for DeepSpeed does, with `import anyzero as deepspeed`."""

import argparse
import copy
import io
import json
import logging
from functools import partial
from itertools import islice

import pytest
import torch
from torch import nn

import anyzero as deepspeed
from anyzero.errors import AnyzeroWarning, ConfigError
from anyzero.ops.adagrad import DeepSpeedCPUAdagrad
from anyzero.ops.adam import DeepSpeedCPUAdam, FusedAdam
from anyzero.ops.lamb import FusedLamb
from anyzero.ops.lion import DeepSpeedCPULion, FusedLion
from anyzero.optim import classes
from anyzero.optim.kinds import is_known
from tests.support.models import Block, LanguageModel, tokens_for
from tests.support.ranks import run_ranks
from tests.support.scenarios import for_each, run_scenarios

ADAM = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}
LION = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}
# DeepSpeed's class, and the plain optimizer that it must equal.
OPTIMIZERS = [
    (partial(FusedAdam, **ADAM), partial(torch.optim.AdamW, **ADAM)),
    (partial(FusedAdam, adam_w_mode=False, **ADAM), partial(torch.optim.Adam, **ADAM)),
    (partial(DeepSpeedCPUAdam, eps=1e-4), partial(torch.optim.Adam, eps=1e-4)),
    (partial(DeepSpeedCPUAdam, **ADAM), partial(torch.optim.AdamW, **ADAM)),
    (partial(DeepSpeedCPUAdam, adamw_mode=False, **ADAM), partial(torch.optim.Adam, **ADAM)),
    (partial(DeepSpeedCPUAdagrad, **ADAM), partial(torch.optim.Adagrad, **ADAM)),
    (partial(FusedLion, **LION), partial(classes.Lion, **LION)),
    (partial(DeepSpeedCPULion, **LION), partial(classes.Lion, **LION)),
    (partial(FusedLamb, min_coeff=2, **ADAM), partial(classes.Lamb, min_coeff=2, **ADAM)),
]
STAGE_3 = {"stage": 3, "stage3_param_persistence_threshold": 100}


def new_model():
    torch.manual_seed(0)
    return LanguageModel(depth=2)


def train_with_optimizer(index):
    new_optimizer, _ = OPTIMIZERS[index]
    with deepspeed.zero.Init():
        model = new_model()
    optimizer = new_optimizer(model.parameters())
    assert is_known(optimizer)
    config = {"train_batch_size": 6, "gradient_clipping": 0, "zero_optimization": STAGE_3}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in range(3):
        engine.backward(engine(tokens_for(step, 0, engine.global_rank)))
        engine.step()
    return engine._consolidated_16bit_state_dict()


def test_the_optimizer_classes_step_on_shards_as_the_plain_ones_do(subtests):
    def check(index, results):
        found, (_, plain) = results[0], OPTIMIZERS[index]
        optimizer = plain((model := new_model()).parameters())
        for step in range(3):
            model(torch.cat([tokens_for(step, 0, rank) for rank in range(2)])).backward()
            optimizer.step()
            optimizer.zero_grad()
        errors = [(found[name] - values).abs().max() for name, values in model.state_dict().items()]
        assert max(errors) < 2e-5, plain

    scenarios = for_each(range(len(OPTIMIZERS)), train_with_optimizer)
    run_scenarios(subtests, partial(run_ranks, 2), scenarios, check)


def test_an_optimizer_refuses_a_setting_that_it_would_ignore():
    weights = list(nn.Linear(1, 1).parameters())
    for kind in (FusedAdam, DeepSpeedCPUAdam, FusedLamb):
        with pytest.raises(ConfigError, match="amsgrad"):
            kind(weights, amsgrad=True)
    with pytest.raises(ConfigError, match="maximize"):
        DeepSpeedCPUAdam(torch.optim.AdamW(weights, maximize=True).param_groups)
    with pytest.raises(ConfigError, match="gradient_clipping"):
        FusedLamb(weights, max_grad_norm=1)


def test_it_warns_when_accelerate_turns_sgd_into_adam(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    with pytest.warns(AnyzeroWarning, match="zero_force_ds_cpu_optimizer"):
        DeepSpeedCPUAdam(torch.optim.SGD(nn.Linear(1, 1).parameters()).param_groups)


def tutorial(config_file):
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", config_file])
    model = new_model()
    with pytest.raises(ConfigError, match="mpu="):
        deepspeed.initialize(args=args, model=model, mpu=object())
    engine, _, loader, _ = deepspeed.initialize(
        args=args,
        model=model,
        model_parameters=filter(lambda p: p.requires_grad, model.parameters()),
        training_data=tokens_for(0, 0, 0).repeat(4, 1).tolist(),
        collate_fn=torch.tensor,
    )
    updates = []
    for batch in islice(deepspeed.utils.RepeatingLoader(loader), 4):
        engine.backward(engine(batch.to(engine.device)))
        is_boundary = engine.is_gradient_accumulation_boundary()
        engine.step()
        updates.append((is_boundary, engine.was_step_applied()))
    assert args.deepspeed and len(loader) == 3 and isinstance(engine, deepspeed.DeepSpeedEngine)
    assert updates == [(False, False), (True, True)] * 2
    assert (engine.global_steps, engine.micro_steps, engine.skipped_steps) == (2, 4, 0)
    assert engine.global_rank == engine.local_rank == deepspeed.comm.get_rank()
    assert (engine.world_size, engine.get_lr(), engine.zero_optimization_stage()) == (2, [0.01], 3)
    assert (engine.fp16_enabled(), engine.bfloat16_enabled()) == (False, True)
    engine.set_train_batch_size(12)
    assert (engine.train_batch_size(), engine.gradient_accumulation_steps()) == (12, 3)
    assert engine.train_micro_batch_size_per_gpu() == 2

    assert {bool(p.numel()) for p in model.parameters()} == {True, False}
    assert len({p.ds_id for p in model.parameters()}) == len(list(model.parameters()))
    for p, plain in zip(model.parameters(), new_model().parameters(), strict=True):
        assert (p.ds_shape, p.ds_numel) == (plain.shape, plain.numel())
        assert p.ds_tensor.numel() == p.partition_numel() == (plain.numel() + 1) // 2
        assert p.ds_status.name == ("AVAILABLE" if p.numel() else "NOT_AVAILABLE")
    with pytest.raises(AttributeError, match="GatheredParameters"):
        p.ds_tensor.mul_(2)
    with deepspeed.zero.GatheredParameters(p):
        torch.save(p, io.BytesIO())
        assert copy.deepcopy(p.ds_tensor) == p.ds_tensor


def test_a_script_in_the_style_of_the_tutorials(tmp_path):
    config = {
        "train_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "Adam", "params": {"lr": 0.01}},
        "bf16": {"enabled": True},
        "zero_optimization": STAGE_3,
    }
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    run_ranks(2, tutorial, str(file))


def weight_norm_under_init():
    def build():
        torch.manual_seed(0)
        return nn.utils.parametrizations.weight_norm(nn.Conv1d(12, 12, 3), dim=2)

    plain, inputs = build(), torch.ones(1, 12, 3)
    with deepspeed.zero.Init():
        model = build()
        for part in model.parametrizations.parameters():
            deepspeed.zero.register_external_parameter(model, part)
    assert model.bias.numel() == 0
    if deepspeed.comm.get_rank() == 0:  # as transformers does when it initialises a speech model
        assert model.weight.equal(plain.weight)
    config = {"train_batch_size": 2, "zero_optimization": STAGE_3}
    engine, *_ = deepspeed.initialize(model=model, config=config)
    assert model.parametrizations.weight.original1.numel() == 0
    torch.testing.assert_close(engine(inputs), plain(inputs))


def test_a_declared_normalised_weight_can_be_read_before_initialize():
    run_ranks(2, weight_norm_under_init)


def logged():
    deepspeed.logger.addHandler(logging.StreamHandler(text := io.StringIO()))
    for message, ranks in {"nobody": None, "second": [1], "all": [-1]}.items():
        deepspeed.utils.log_dist(message, ranks)
    deepspeed.runtime.utils.see_memory_usage("unforced")
    deepspeed.runtime.utils.see_memory_usage("forced", force=True)
    return [line.partition(":")[0] for line in text.getvalue().splitlines()]


def test_logging_is_on_the_ranks_that_were_asked_for():
    assert run_ranks(2, logged) == [
        ["[Rank 0] all", "[Rank 0] forced"],
        ["[Rank 1] second", "[Rank 1] all"],
    ]


def test_leaf_modules_are_found_by_class_or_by_name():
    model, utils = new_model(), deepspeed.utils
    for kind in (Block, "Block", "tests.support.models.Block"):
        assert utils.set_z3_leaf_modules(model, [kind]) == list(model.blocks)
        assert utils.get_z3_leaf_modules(model) == list(model.blocks)
        utils.unset_z3_leaf_modules(model, [kind])
        assert utils.get_z3_leaf_modules(model) == []
    with pytest.raises(ValueError, match="Conv1d"):
        utils.set_z3_leaf_modules(model, [nn.Conv1d])


def test_clones_leave_their_buffer_behind():
    view = torch.arange(100.0)[:3]
    clones = deepspeed.checkpoint.utils.clone_tensors_for_torch_save({"a": [view], "b": "text"})
    assert clones["b"] == "text" and clones["a"][0].equal(view)
    assert clones["a"][0].untyped_storage().nbytes() == 12


def test_the_helpers_for_tensors_and_seeds():
    utils, partition = deepspeed.runtime.utils, deepspeed.runtime.zero.partition_parameters
    moved = utils.move_to_device((torch.ones(1), torch.arange(1)), "meta", torch.is_floating_point)
    assert [tensor.is_meta for tensor in moved] == [True, False]
    ones = partition.zero_wrapper_for_fp_tensor_constructor(torch.ones, torch.half, "meta")(1)
    assert (ones.dtype, ones.is_meta) == (torch.half, True)
    utils.set_random_seed(7)
    assert torch.initial_seed() == 7
