"""What OpenRLHF, DeepSpeed-Chat, ms-swift and TRL ask of DeepSpeed outside the training loop."""

from functools import partial, reduce
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyzero as deepspeed
from anyzero.zero import GatheredParameters
from tests.support.parity import Recipe, adamw, assert_matches_reference, run_steps, weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

pytestmark = pytest.mark.clients

# OpenRLHF sends all of these, whatever its options.
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0.0,
    "data_types": {"grad_accum_dtype": None},
    "checkpoint": {"load_universal": False},
    "compile": {"deepcompile": False},
    "tensor_parallel": {"autotp_size": 1},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "none", "pin_memory": True},
        "stage3_max_live_parameters": "auto",
        "stage3_param_persistence_threshold": 0,
        "zero_quantized_weights": False,
    },
}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=37, num_hidden_layers=2, **sizes))


def start(model, trains=True):
    return deepspeed.initialize(
        model=model,
        optimizer=adamw(model) if trains else None,
        config=CONFIG,
        args={"local_rank": dist.get_rank()},
        dist_init_required=True,
    )[0]


def loss_of(model, step, ranks):
    ids = torch.randint(37, (2, 8), generator=torch.Generator().manual_seed(step))[ranks]
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def train(engine, step):
    engine.backward(loss_of(engine, step, [dist.get_rank()]))
    engine.step()


def assert_trained(state, steps):
    optimizer = adamw(model := llama())
    for step in range(steps):
        loss_of(model, step, [0, 1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(dict(state), dict(model.state_dict()), rtol=0, atol=1e-6)


def the_whole_state_dict_goes_to_rank_0():
    train(engine := start(llama()), 0)
    assert engine.was_step_applied() and engine.get_global_grad_norm() > 0
    state = engine._consolidated_16bit_state_dict()
    if dist.get_rank() == 0:
        assert_trained(state, 1)


def the_reference_model_generates():
    engine, prompt = start(llama(), trains=False).eval(), torch.tensor([[3, 4, dist.get_rank()]])
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 9}
    expected = llama().eval().generate(prompt, **options)
    assert engine.module.generate(prompt, synced_gpus=True, **options).equal(expected)


def weights_for_a_server_outlast_the_next_step():
    engine, sent = start(llama()), {}
    train(engine, 0)
    for name, parameter in engine.module.named_parameters():
        with GatheredParameters([parameter]):
            sent[name] = parameter.data.cpu()
        assert sent[name].shape == parameter.ds_shape
    train(engine, 1)
    assert_trained(sent, 1)


def the_members_that_they_read_are_there():
    engine = start(llama())
    assert engine.config["zero_optimization"]["offload_optimizer"]["device"] == "none"
    assert deepspeed.version >= "0.16.4"
    assert {parameter.ds_tensor.device.type for parameter in engine.parameters()} == {"cpu"}
    hooks = engine.optimizer.parameter_offload
    assert hooks.module is engine.module
    for hook in [*hooks.forward_hooks, *hooks.backward_hooks]:
        hook.remove()
    for parameter in [*engine.parameters(), *engine.module.ds_external_parameters()]:
        parameter.ds_active_sub_modules.clear()
    hooks._register_deepspeed_module(engine.module)
    train(engine, 0)
    engine.tput_timer.update_epoch_count()
    engine.empty_partition_cache()
    train(engine, 1)
    assert_trained(weights_of(engine), 2)


def a_layer_is_replaced_by_its_name():
    helper = import_module("anyzero.compression.helper")
    model, name, layer = llama(), "model.layers.1.mlp.up_proj", torch.nn.Identity()
    assert helper.recursive_getattr(model, name) is reduce(getattr, name.split("."), model)
    helper.recursive_setattr(model, name, layer)
    assert model.model.layers[1].mlp.up_proj is layer


def a_checkpoint_keeps_the_loaders_state_beside_other_files(folder):
    state = {"consumed_samples": 2, "loader": {"yielded": 1, "seed": torch.tensor(3)}}
    train(engine := start(llama()), 0)
    engine.save_checkpoint(folder, tag="global_step1", client_state=state)
    if dist.get_rank() == 0:
        Path(folder, "global_step1", "metric.json").write_text("{}")
    dist.barrier()
    _, loaded = (engine := start(llama())).load_checkpoint(folder, None, load_module_only=False)
    assert {key: loaded[key] for key in state} == state
    train(engine, 1)
    assert_trained(weights_of(engine), 2)


def a_value_head_gets_rank_0s_values():
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        model = llama()
        model.score = torch.nn.Linear(16, 1, bias=False)
    with GatheredParameters([model.score.weight], modifier_rank=0):
        if dist.get_rank() == 0:
            model.score.weight.data.fill_(0.25)
    assert weights_of(start(model))["score.weight"].equal(torch.full((1, 16), 0.25))


def test_the_calls_at_stage_3(subtests, tmp_path):
    scenarios = [
        the_whole_state_dict_goes_to_rank_0,
        the_reference_model_generates,
        weights_for_a_server_outlast_the_next_step,
        the_members_that_they_read_are_there,
        a_layer_is_replaced_by_its_name,
        partial(a_checkpoint_keeps_the_loaders_state_beside_other_files, tmp_path),
        a_value_head_gets_rank_0s_values,
    ]
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios)


def sleep_between_steps(recipe):
    """As OpenRLHF does while vLLM has the device. The weights stay, since they are sent to it."""
    enums, results = import_module("anyzero.runtime.zero.offload_config"), []
    kinds = ("optim_states", "contiguous_grad_buffer", "hp_params", "lp_grads")
    include = [getattr(enums.OffloadStateTypeEnum, kind) for kind in kinds]
    allocated = deepspeed.get_accelerator().memory_allocated
    for stage in (2, 3):
        engine, norms = recipe.new_engine(stage), []
        for step in range(recipe.steps):
            norms += run_steps(engine, [step])
            awake, before = allocated(), engine._consolidated_16bit_state_dict()
            engine.optimizer.offload_states(
                include=include, device=enums.OffloadDeviceEnum.cpu, non_blocking=True
            )
            engine.empty_partition_cache()
            for name, parameter in engine.module.named_parameters():
                with GatheredParameters([parameter], enabled=stage == 3):
                    assert not before or parameter.data.cpu().equal(before[name])
            # A master and two moments, in fp32, for half of the weights.
            assert awake - allocated() >= 6 * sum(p.numel() for p in recipe.model().parameters())
            assert engine.footprint().host > 0
            (engine.optimizer if step else engine).reload_states(non_blocking=True)
            assert engine.footprint().host < 1000
        results.append((weights_of(engine), norms))
    return results


def test_sleep_mode_frees_the_device_and_training_goes_on():
    recipe = Recipe(optimizer=adamw, bf16=True)
    assert_matches_reference(recipe, run_on("sim", 2, sleep_between_steps, recipe))
