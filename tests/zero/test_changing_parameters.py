"""Parameters may be unfrozen, added, resized and replaced after `initialize`."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyzero
from anyzero.compat.standing_in import stand_in_here
from anyzero.errors import AnyzeroError, AnyzeroWarning, CommunicationError, ConfigError
from anyzero.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from anyzero.zero import GatheredParameters
from tests.support.models import VOCABULARY, tokens_for
from tests.support.scenarios import run_scenarios
from tests.support.scripts import PLAIN, assert_as_plain, loss_of, mlp, rows, start, weights
from tests.support.setups import SETUPS, STAGES, run_on

# With eps as large as the gradients, Adam does not hide a wrongly scaled one.
ADAM = partial(torch.optim.AdamW, lr=0.03, eps=1e-2)
WITH_NO_OP = partial(torch.optim.NAdam, lr=0.03, eps=1e-2)


def be_impatient():
    anyzero.zero.model.PATIENCE_SECONDS = 0.3


def be_patient():
    anyzero.zero.model.PATIENCE_SECONDS = 100


def begin(stage, optimizer=ADAM, **options):
    """The first layer is frozen, and the second is also left out of the optimizer."""
    be_patient()
    model = mlp()
    model[:3].requires_grad_(False)
    given = optimizer([*model[0].parameters(), *model[4].parameters()])
    return start(model, stage, given, **options), model, given


def unfreeze(engine, model, optimizer):
    model[0].requires_grad_(True)


def add_group(engine, model, optimizer):
    optimizer.add_param_group({"params": model[2].requires_grad_().parameters(), "lr": 0.01})


def add_layer(engine, model, optimizer):
    torch.manual_seed(5)
    model.append(nn.Linear(7, 7).to(rows(0, engine)))
    engine.optimizer.add_param_group({"params": model[-1].parameters(), "weight_decay": 0.5})


def widen(engine, model, optimizer):
    """By two hidden units. Plain PyTorch would keep state of the old shape, and raise."""
    with GatheredParameters(model.parameters(), modifier_rank=0):
        for parameter, axis in ((model[2].weight, 0), (model[2].bias, 0), (model[4].weight, 1)):
            parameter.data = torch.cat([parameter.data, parameter.data.narrow(axis, 0, 2)], axis)
            if not isinstance(engine, anyzero.Engine):
                optimizer.state.pop(parameter, None)


def replace(engine, model, optimizer):
    """The weight changes its shape, so it starts afresh, and the bias takes over its state."""
    torch.manual_seed(6)
    old, like = model[4], rows(0, engine)
    model[2], model[4] = nn.Linear(13, 5).requires_grad_(False).to(like), nn.Linear(5, 7).to(like)
    if not isinstance(engine, anyzero.Engine):
        optimizer.param_groups[0]["params"][2:] = model[4].parameters()
        optimizer.state[model[4].bias] = optimizer.state.pop(old.bias)
        model[4].bias.grad = old.bias.grad


CHANGES = [unfreeze, widen, replace, add_group, add_layer]


def train(engine, steps, through=None, by_hand=False):
    for step in steps:
        inputs = rows(step, engine)
        loss = ((through or engine)(inputs) - inputs).float().square().mean()
        if by_hand and isinstance(engine, anyzero.Engine):
            engine.scale(loss).backward()
            engine.step()
            engine.zero_grad()  # which must not lose the gradients of an accumulation
        else:
            engine.backward(loss)
            engine.step()


def changing(stage, changes, every=1, direct=False, **options):
    """`every` micro-batches come between two changes."""
    engine, model, optimizer = begin(stage, **options)
    run = partial(train, engine, through=model if direct else None, by_hand=direct)
    run(range(every))
    for index, change in enumerate(changes, 1):
        change(engine, model, optimizer)
        run(range(index * every, (index + 1) * every))
    run(range(50, 52))
    assert stage != 3 or not any(p.numel() for p in model.parameters())
    return weights(model)


def every_change_trains_as_in_plain_pytorch():
    for stage in STAGES:
        assert_as_plain(changing, stage, CHANGES)
    assert_as_plain(changing, 0, CHANGES, optimizer=WITH_NO_OP)
    assert_as_plain(changing, 3, CHANGES, optimizer=WITH_NO_OP, ranks_may_diverge=False)
    assert_as_plain(changing, 2, CHANGES, optimizer=torch.optim.Adafactor)  # of whole tensors


def a_change_may_come_in_the_middle_of_an_accumulation():
    for stage in STAGES:
        assert_as_plain(changing, stage, [unfreeze, add_group, add_layer], accumulation=4)


def the_script_may_call_the_model_itself():
    for stage in (1, 3):
        assert_as_plain(changing, stage, CHANGES, every=2, direct=True, accumulation=2)


def changing_late(stage, change):
    """Between two forwards of one loss, where the flats cannot be made again."""
    engine, model, optimizer = begin(stage)
    train(engine, [0])
    first = loss_of(engine, 1)
    change(engine, model, optimizer)
    engine.backward(first + loss_of(engine, 2))
    engine.step()
    train(engine, [3])
    return weights(model)


def adding_after_backward(stage):
    engine, model, optimizer = begin(stage)
    model[2].requires_grad_(True)
    engine.backward(loss_of(engine, 0))
    add_group(engine, model, optimizer)
    engine.step()
    return weights(model)


def a_change_may_come_at_any_point_of_a_step():
    for stage in (0, 3):
        for change in (unfreeze, add_group, add_layer):
            assert_as_plain(changing_late, stage, change)
        assert_as_plain(adding_after_backward, stage)


def warns_on_rank_zero(words):
    return nullcontext() if dist.get_rank() else pytest.warns(AnyzeroWarning, match=words)


def a_gradient_that_is_gone_draws_a_warning():
    engine, model, optimizer = begin(2)
    engine.backward(loss_of(engine, 0))
    widen(engine, model, optimizer)
    with warns_on_rank_zero(r"4\.weight was resized"):
        engine.step()
    model = mlp()
    engine = start(model, 3, optimizer := ADAM(model[0].parameters()))
    engine.backward(loss_of(engine, 0))
    optimizer.add_param_group({"params": [model[2].weight]})
    with warns_on_rank_zero(r"2\.weight was resized or added"):
        engine.step()


def exact_state(engine):
    bias = engine.module[4].bias
    return {
        "masters": safe_get_full_fp32_param(engine.module[4].weight)[:, :11].cpu(),
        "moments": [
            safe_get_full_optimizer_state(bias, k).cpu() for k in ("exp_avg", "exp_avg_sq")
        ],
        "counts": (engine.global_steps, engine.micro_steps, engine.optimizer.loss_scale),
        "rate": engine.get_lr()[0],
    }


def the_rest_is_kept_exactly_and_checkpoints_work(folder):
    files = {"device": "nvme", "nvme_path": str(folder)}
    for stage, zero in (
        (1, {"offload_optimizer": {"device": "cpu"}}),
        (3, {}),
        (3, {"offload_optimizer": files, "offload_param": files}),
    ):
        options = {
            "fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2},
            "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4}},
            "zero": zero,
        }
        engine, model, optimizer = begin(stage, **options)
        train(engine, range(3))
        before = exact_state(engine)
        for change in (unfreeze, widen, add_group):
            change(engine, model, optimizer)
        engine.save_checkpoint(folder, "changed")
        torch.testing.assert_close(exact_state(engine), before, rtol=0, atol=0)
        train(engine, range(3, 6))
        assert engine.get_lr() == [0.03, 0.01]

        resumed, other, optimizer = begin(stage, **options)
        for change in (unfreeze, widen, add_group):
            change(resumed, other, optimizer)
        resumed.load_checkpoint(folder, "changed")
        train(resumed, range(3, 6))
        torch.testing.assert_close(weights(other), weights(model), rtol=0, atol=0)


def a_new_parameter_gets_rank_zeros_values_and_the_models_dtype():
    engine, model, _ = begin(3, bf16={"enabled": True})
    torch.manual_seed(dist.get_rank())
    model[4] = nn.Linear(11, 7)
    torch.manual_seed(0)
    loss_of(engine, 0)
    assert model[4].weight.dtype == torch.bfloat16
    assert torch.equal(safe_get_full_fp32_param(model[4].weight).cpu(), nn.Linear(11, 7).weight)


def the_model_is_never_whole():
    """Nor are its gradients, and an old loss keeps none of the old flats."""
    be_patient()
    model = nn.Sequential(*(mlp(seed) for seed in range(4)))
    model[:3].requires_grad_(False)
    engine = start(model, 3)
    engine.backward(old_loss := loss_of(engine, 0))
    engine.step()
    old_flats = list(map(weakref.ref, engine._sharded.flats))
    model.requires_grad_(True)
    gc.disable()
    loss = model(rows(1, engine)).sum()
    gc.enable()
    assert old_loss.grad_fn and not any(flat() for flat in old_flats)
    engine.backward(loss)
    assert not engine._sharded.changes.gradients


def alone_after_a_change(stage):
    engine, model, optimizer = begin(stage)
    unfreeze(engine, model, optimizer)
    be_impatient()
    if dist.get_rank() == 0:
        loss_of(engine, 9)
    dist.barrier()
    train(engine, range(2))
    return weights(model)


def one_rank_may_run_a_forward_alone():
    for stage in (2, 3):
        assert_as_plain(alone_after_a_change, stage)


def a_change_on_one_rank_is_an_error_on_all():
    for stage, diverges in ((0, True), (3, True), (1, False)):
        engine, model, optimizer = begin(stage, ranks_may_diverge=diverges)
        be_impatient()
        if dist.get_rank() == 1:
            unfreeze(engine, model, optimizer)
        with pytest.raises(CommunicationError, match=r"0\.weight trains|change the parameters"):
            train(engine, [0])
    engine, model, optimizer = begin(3)
    with (
        pytest.raises(CommunicationError, match=r"resizing of 4\.bias to \(9,\)"),
        GatheredParameters(model[4].bias, modifier_rank=0),
    ):
        if dist.get_rank() == 0:
            model[4].bias.data = model[4].bias.new_zeros(9)
    optimizer.add_param_group({"params": model[2].parameters(), "lr": dist.get_rank() / 10})
    with pytest.raises(ConfigError, match="The ranks differ"):
        train(engine, [0])
    optimizer.param_groups[1]["lr"] = 0.1
    train(engine, [0])


def an_old_loss_is_refused(folder):
    engine, model, optimizer = begin(3)
    loss = loss_of(engine, 0)
    unfreeze(engine, model, optimizer)
    engine.save_checkpoint(folder, "between")
    with pytest.raises(AnyzeroError, match="Run the forward again"):
        engine.backward(loss)


def changing_inside_init(stage):
    with anyzero.zero.Init(enabled=stage is not PLAIN):
        engine, model, optimizer = begin(stage)
        train(engine, [0])
        torch.manual_seed(5)
        model.append(nn.Linear(7, 7))
        optimizer.add_param_group({"params": model[-1].parameters()})
        train(engine, [1, 2])
    return weights(model)


def starting_again(stage):
    engine, model, optimizer = begin(stage)
    train(engine, [0])
    widen(engine, model, optimizer)
    train(start(model, stage), [1])
    return weights(model)


def refreezing(stage):
    """What is frozen while others change keeps its state, and what has left may come back."""
    engine, model, optimizer = begin(stage)
    train(engine, [0])
    model[4].requires_grad_(False)
    unfreeze(engine, model, optimizer)
    torch.manual_seed(7)
    away, model[2] = model[2], nn.Linear(13, 11).requires_grad_(False)
    train(engine, [1])
    model[4].requires_grad_(True)
    model[2] = away
    train(engine, [2, 3])
    return weights(model)


def changes_mix_with_the_rest_of_a_script():
    for stage in (1, 3):
        for script in (changing_inside_init, starting_again, refreezing):
            assert_as_plain(script, stage)


def weights_may_be_replicated():
    assert_as_plain(changing, 3, CHANGES, zero={"zero_hpz_partition_size": 2})


def test_changes_with_sharding_within_groups():
    run_on("gloo", 4, weights_may_be_replicated, timeout=400)


def resizing_embeddings(stage, is_tied, is_told=True):
    """transformers gathers the weights itself if it `is_told` of stage 3."""
    import transformers as hf  # only once it can find a `deepspeed`

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    sizes |= {"vocab_size": VOCABULARY, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=is_tied))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    engine = start(model, stage, optimizer)
    config = {"zero_optimization": {"stage": 3 if is_told and stage == 3 else 0}}
    told = hf.integrations.HfDeepSpeedConfig(config)
    for step, size in enumerate([VOCABULARY, VOCABULARY + 5, VOCABULARY + 5]):
        ends = [model.model.embed_tokens.weight, model.lm_head.weight]
        if step:  # the second time, the size stays
            with GatheredParameters(ends, modifier_rank=0, enabled=not is_told):
                model.resize_token_embeddings(size)
        if stage is PLAIN and step == 1:
            optimizer.param_groups[0]["params"] = list(model.parameters())
            optimizer.state.pop(ends[0])
        tokens = tokens_for(step, 0, 0) + size - VOCABULARY
        engine.backward((model if stage is PLAIN else engine)(tokens, labels=tokens).loss)
        engine.step()
    assert told and (stage != 3 or model.lm_head.weight.ds_shape == (size, 8))
    return weights(model)


def transformers_resizes_embeddings():
    stand_in_here()
    be_patient()
    for is_tied in (True, False):
        for stage in STAGES:
            assert_as_plain(resizing_embeddings, stage, is_tied)
        assert_as_plain(resizing_embeddings, 3, is_tied, is_told=False)


def test_transformers_resizes_embeddings():
    run_on("shm", 2, transformers_resizes_embeddings, timeout=400)


def test_changes_on_two_ranks(subtests, tmp_path):
    scenarios = [
        the_script_may_call_the_model_itself,
        a_change_may_come_at_any_point_of_a_step,
        a_gradient_that_is_gone_draws_a_warning,
        the_model_is_never_whole,
        changes_mix_with_the_rest_of_a_script,
        one_rank_may_run_a_forward_alone,
        a_change_on_one_rank_is_an_error_on_all,
        partial(an_old_loss_is_refused, tmp_path),
    ]
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios, timeout=400)


@pytest.mark.parametrize("setup", SETUPS)
def test_changes_keep_the_rest(setup, subtests, tmp_path):
    scenarios = [
        every_change_trains_as_in_plain_pytorch,
        a_change_may_come_in_the_middle_of_an_accumulation,
        partial(the_rest_is_kept_exactly_and_checkpoints_work, tmp_path),
        a_new_parameter_gets_rank_zeros_values_and_the_models_dtype,
    ]
    run_scenarios(
        subtests, partial(run_on, setup, 3 if setup == "shm" else 2), scenarios, timeout=400
    )
