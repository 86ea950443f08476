"""Quantised weights in transformers' models: LoRA through peft, split models and inference."""

import json
import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.compat.standing_in import stand_in_here
from anyzero.errors import AnyzeroWarning, ConfigError
from anyzero.hal.ops import BlockFormat
from anyzero.inference.quantization.quantization import _init_group_wise_weight_quantization
from anyzero.serving import named_weights
from anyzero.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from anyzero.zero import GatheredParameters
from tests.bits.frozen_weights import (
    INT4,
    INT8,
    assert_same,
    config_for,
    engine_for,
    round_base,
    rounded,
    sgd,
    weights_of,
)
from tests.cli.commands import invoke
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

ROWS = BlockFormat("int4", 32)
"""A block is a row of the tiny models, so boxes of whole rows have the unsplit model's blocks."""
BY_ROWS = {"num_bits": 4, "group_size": 32, "group_dim": 1}


def libraries():
    stand_in_here()  # before transformers looks for DeepSpeed
    import peft
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers, peft


def tiny(architecture="llama", **settings):
    libraries()
    from tests.parallel.tiny import tiny_model

    torch.manual_seed(0)
    return tiny_model(architecture, **settings).eval()


def load(folder, dtype=torch.float32):
    return libraries()[0].AutoModelForCausalLM.from_pretrained(folder / "base", dtype=dtype)


def saves_a_base(folder):
    libraries()
    if dist.get_rank() == 0:
        tiny(tie_word_embeddings=True).save_pretrained(folder / "base")
    dist.barrier()


def tokens(step=0, rank=0):
    return torch.randint(3, 61, (2, 8), generator=torch.Generator().manual_seed(10 * step + rank))


def with_lora(model):
    torch.manual_seed(1)
    peft = libraries()[1]
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def train(engine):
    for step in range(2):
        batch = tokens(step, engine.dp_rank)
        engine.backward(engine(input_ids=batch, labels=batch).loss)
        engine.step()
    return engine


def train_plainly(model, ranks):
    optimizer = sgd(model)
    for step in range(2):
        for batch in (tokens(step, rank) for rank in range(ranks)):
            (model(input_ids=batch, labels=batch).loss / ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@contextmanager
def as_under_a_trainer(config):
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    alive = HfDeepSpeedConfig(config)
    try:
        yield alive
    finally:
        unset_hf_deepspeed_config()


@torch.no_grad()
def round_layers(model, format, is_chosen):
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and is_chosen(name):
            weight.copy_(rounded(weight, format))
    return model


def is_projection(name):
    return "proj" in name or ".c_" in name


@torch.no_grad()
def assert_runs_as(model, plain):
    torch.testing.assert_close(model(tokens()).logits, plain(tokens()).logits)
    greedy = {"max_new_tokens": 3, "do_sample": False, "use_cache": True}
    assert torch.equal(model.generate(tokens(), **greedy), plain.generate(tokens(), **greedy))


# ---- Training ------------------------------------------------------------------------------------


def lora_in_bf16_from_a_sharded_load(folder):
    config = config_for(3, INT8, "bf16")
    with as_under_a_trainer(config):
        model = with_lora(load(folder, torch.bfloat16))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    engine = train(engine_for(model.train(), config))
    other = round_base(with_lora(load(folder, torch.bfloat16)), INT8)
    train(engine_for(other, config_for(3, None, "bf16")))
    assert_same(weights_of(model), weights_of(other))
    engine.save_checkpoint(folder / "lora", exclude_frozen_parameters=True)
    engine.load_checkpoint(folder / "lora")


def adapters_merge_into_the_rounded_base(folder):
    model = with_lora(load(folder))
    engine = train(engine_for(model, config_for(3, INT4)))
    plain = train_plainly(round_base(with_lora(load(folder)), INT4), dist.get_world_size())
    torch.testing.assert_close(weights_of(model), dict(plain.named_parameters()))
    merged, before = plain.merge_and_unload(), weights_of(model)
    with GatheredParameters(model.parameters()), warnings.catch_warnings():
        warnings.simplefilter("ignore", AnyzeroWarning)  # that the edits are dropped
        model.merge_adapter()
        inside = model.base_model.model.model.layers[0].mlp.up_proj.weight.detach().clone()
        model.unmerge_adapter()
    torch.testing.assert_close(inside, merged.model.layers[0].mlp.up_proj.weight)
    assert_same(weights_of(model), before)
    with named_weights(engine) as weights:
        served = dict(weights)
    assert len(served) >= len(list(merged.parameters()))
    torch.testing.assert_close(served, {name: merged.state_dict()[name] for name in served})
    engine.save_checkpoint(folder / "whole")
    if dist.get_rank() == 0:
        assert invoke("export", folder / "whole", folder / "merged", "--merge").exit_code == 0
        exported = libraries()[0].AutoModelForCausalLM.from_pretrained(folder / "merged")
        torch.testing.assert_close(exported.state_dict(), merged.state_dict())


def a_trainer_can_save_below_stage_3(folder):
    from anyzero.checkpoint.utils import clone_tensors_for_torch_save

    model = with_lora(load(folder))
    train(engine_for(model, config_for(2)))
    state, expected = clone_tensors_for_torch_save(model.state_dict()), weights_of(model)
    assert_same({name: state[name] for name in expected}, expected)
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "adapter")
        base = round_layers(load(folder), INT8, bool)
        saved = libraries()[1].PeftModel.from_pretrained(base, folder / "adapter")
        assert_same(dict(saved.named_parameters()), expected)


def by_a_trainer(folder, name, config, checkpoint=None):
    """If the config does not quantise the base, it is rounded by the reference."""
    transformers, _ = libraries()
    arguments = transformers.TrainingArguments(
        folder / name,
        deepspeed=config | {"train_micro_batch_size_per_gpu": "auto"},
        use_cpu=True,
        per_device_train_batch_size=1,
        max_grad_norm=0,
        learning_rate=0.01,
        max_steps=3,
        save_steps=2,
        disable_tqdm=True,
    )
    is_quantising = "zero_quantized_nontrainable_weights" in config["zero_optimization"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    if not is_quantising:
        with GatheredParameters(model.parameters(), modifier_rank=0):
            round_layers(model, INT4, bool)
    samples = [{"input_ids": row, "labels": row} for step in range(3) for row in tokens(step)]
    trainer = transformers.Trainer(with_lora(model), arguments, train_dataset=samples)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model(str(folder / name / "adapter"))
    dist.barrier()
    adapter = libraries()[1].load_peft_weights(str(folder / name / "adapter"), "cpu")
    return weights_of(trainer.model) | adapter | {"loss": trainer.evaluate(samples)["eval_loss"]}


def a_trainer_trains_saves_and_resumes(folder, stage):
    gathering = {"stage3_gather_16bit_weights_on_model_save": True}
    config = config_for(stage, INT4, **gathering)
    found = by_a_trainer(folder, f"first{stage}", config)
    expected = by_a_trainer(folder, f"rounded{stage}", config_for(stage, None, **gathering))
    torch.testing.assert_close(found, expected)
    checkpoint = str(folder / f"first{stage}" / "checkpoint-2")
    torch.testing.assert_close(by_a_trainer(folder, f"again{stage}", config, checkpoint), found)


def with_trained_norms():
    model = tiny(intermediate_size=64).train()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.ndim == 1)
    return model


def a_split_model_rounds_its_boxes(folder, stage):
    """A box of columns has other blocks than the unsplit weight, which a checkpoint must follow."""
    config = config_for(stage, ROWS) | {"tensor_parallel": {"autotp_size": 2}}
    engine = engine_for(with_trained_norms(), config)
    plain, found = round_base(with_trained_norms(), ROWS), weights_of(engine.module)
    for layer, original in zip(plain.model.layers, with_trained_norms().model.layers, strict=True):
        halves = [rounded(half, ROWS) for half in original.self_attn.o_proj.weight.chunk(2, dim=1)]
        layer.self_attn.o_proj.weight.data = torch.cat(halves, dim=1)
    assert_same(found, dict(plain.named_parameters()))
    found = weights_of(train(engine).module)
    torch.testing.assert_close(found, dict(train_plainly(plain, 1).named_parameters()))

    engine.save_checkpoint(folder := folder / f"split{stage}")
    assert_same(get_fp32_state_dict_from_zero_checkpoint(folder), found)
    for other in config, config_for(3, None):
        (resumed := engine_for(with_trained_norms(), other)).load_checkpoint(folder)
        assert_same(weights_of(resumed.module), found)


def a_pipeline_decodes_for_each_use():
    config = config_for(1, INT8) | {"pipeline": {"split": True, "stages": 2}}
    engine = engine_for(with_trained_norms(), config | {"train_micro_batch_size_per_gpu": 2})
    for step in range(2):
        engine.train_batch(iter([{"input_ids": tokens(step), "labels": tokens(step)}]))
    plain = train_plainly(round_base(with_trained_norms(), INT8), 1)
    torch.testing.assert_close(weights_of(engine.module), dict(plain.named_parameters()))


def deepspeeds_init_adapts_a_pretrained_model(folder):
    from anyzero.linear import Init, LoRAConfig, QuantizationConfig

    with Init(LoRAConfig(lora_r=2, base_weight_sharding=2), QuantizationConfig()):
        model = load(folder)
    assert all(p.requires_grad == ("lora" in name) for name, p in model.named_parameters())
    engine = engine_for(model, config_for(2, None))
    assert_runs_as(model, round_layers(load(folder), BlockFormat("fp8_e4m3", 512), is_projection))
    assert weights_of(train(engine).module)["model.layers.0.mlp.up_proj.lora_weight_2.weight"].any()


# ---- Inference -----------------------------------------------------------------------------------


def on_meta(folder):
    transformers, _ = libraries()
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder / "base")
        return transformers.AutoModelForCausalLM.from_config(config)


def init_inference_quantises_as_it_loads(folder, **keys):
    quant = {"weight": {"post_init_quant": {"up_proj": BY_ROWS, "q_proj": BY_ROWS}}}
    arguments = {"dtype": "fp32", "checkpoint": folder / "base", "quant": quant, **keys}
    engine = anyzero.init_inference(on_meta(folder), **arguments)
    is_chosen = lambda name: "up_proj" in name or "q_proj" in name  # noqa: E731
    assert_runs_as(engine, round_layers(load(folder), ROWS, is_chosen))


def int8_is_for_the_layers_between_the_ends(architecture):
    engine = anyzero.init_inference(tiny(architecture).bfloat16(), dtype=torch.int8)
    plain = round_layers(tiny(architecture).bfloat16(), INT8, is_projection)
    plain = anyzero.init_inference(plain, dtype="bf16")
    assert_runs_as(engine, plain)
    assert_same(engine.module.state_dict(), plain.module.state_dict())
    weights = [p for name, p in engine.named_parameters() if is_projection(name) and p.ndim > 1]
    assert {weight.untyped_storage().nbytes() for weight in weights} == {2}
    assert torch.equal(engine(tokens()).logits, plain(tokens()).logits)  # with gradients too


def a_model_with_no_engine_saves_its_values(folder):
    engine = anyzero.init_inference(tiny(), dtype="fp32", quant={"weight": {"num_bits": 4}})
    engine.module.save_pretrained(folder / "decoded")
    dist.barrier()
    saved = libraries()[0].AutoModelForCausalLM.from_pretrained(folder / "decoded")
    assert_same(saved.state_dict(), round_layers(tiny(), INT4, is_projection).state_dict())


def zero_inference_builds_encoded_shards(folder):
    section = {"quantized_initialization": BY_ROWS | {"symmetric": False}}
    config = config_for(3, None) | {"weight_quantization": section}
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        with as_under_a_trainer(config):
            model = load(folder)
    assert dist.get_rank() or any("symmetric codes" in str(w.message) for w in told)
    plain = round_layers(load(folder), ROWS, bool)
    assert_same(weights_of(model), dict(plain.named_parameters()))
    engine = anyzero.initialize(model=model, config=config)[0]
    assert_runs_as(engine.module, plain)
    assert engine.footprint().weights < sum(p.numel() for p in plain.parameters()) / 2


def deepspeeds_call_quantises(folder, is_sharded):
    config = config_for(3, None)
    with anyzero.zero.Init(enabled=is_sharded):
        model = load(folder)
    section = {"post_init_quant": {"mlp": BY_ROWS, "embed_tokens": BY_ROWS}}
    _init_group_wise_weight_quantization(model, {"weight_quantization": section})
    plain = round_layers(load(folder), ROWS, lambda name: "self_attn" not in name)
    if not is_sharded:
        assert_runs_as(model, plain)
    assert_runs_as(anyzero.initialize(model=model, config=config)[0].module, plain)


def a_quantised_model_compiles(backend):
    engine = anyzero.init_inference(
        tiny(num_hidden_layers=1), dtype="fp32", quant={"weight": {"num_bits": 4}}
    )
    engine.compile(backend)
    with torch.no_grad():
        plain = round_layers(tiny(num_hidden_layers=1), INT4, is_projection)
        torch.testing.assert_close(engine(tokens()).logits, plain(tokens()).logits)


def the_plan_counts_the_records(folder):
    def device_bytes(*options):
        sizes = "--ranks 1 --device-memory 1TB --host-memory 1TB --dtype bf16 --lora 1".split()
        done = invoke("plan", path, *sizes, "-o", written, "--overwrite", *options)
        row = next(line for line in done.output.splitlines() if line.split()[:1] == ["0"])
        return float(row.split()[3])

    if dist.get_rank() == 0:
        path, written = folder / "config.json", folder / "written.json"
        sizes = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 1024}
        path.write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 16, **sizes}))
        assert 0.28 < device_bytes("--base-format", "int4") / device_bytes() < 0.38
        device_bytes("--base-format", "int4")
        assert (
            json.loads(written.read_text())["zero_optimization"]["nontrainable_weights_format"]
            == "int4"
        )


def test_transformers_models(subtests, tmp_path):
    in_files = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": str(tmp_path)}}
    loading = partial(init_inference_quantises_as_it_loads, tmp_path)
    in_a_folder = [
        saves_a_base,
        lora_in_bf16_from_a_sharded_load,
        adapters_merge_into_the_rounded_base,
        a_trainer_can_save_below_stage_3,
        deepspeeds_init_adapts_a_pretrained_model,
        a_model_with_no_engine_saves_its_values,
        zero_inference_builds_encoded_shards,
        the_plan_counts_the_records,
    ]
    scenarios = {check.__name__: partial(check, tmp_path) for check in in_a_folder} | {
        "split, at stage 0": partial(a_split_model_rounds_its_boxes, tmp_path, 0),
        "split, at stage 3": partial(a_split_model_rounds_its_boxes, tmp_path, 3),
        "a pipeline": a_pipeline_decodes_for_each_use,
        "inference": loading,
        "inference from files": partial(loading, zero=in_files),
        "inference, split": partial(loading, tensor_parallel={"tp_size": 2}),
        "DeepSpeed's call": partial(deepspeeds_call_quantises, tmp_path, False),
        "DeepSpeed's call, on shards": partial(deepspeeds_call_quantises, tmp_path, True),
    }
    for architecture in "llama", "gpt2", "qwen3_moe":
        scenarios[architecture] = partial(int8_is_for_the_layers_between_the_ends, architecture)
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios)


@pytest.mark.sweep
def test_under_transformers_trainer(subtests, tmp_path):
    scenarios = {"the base": partial(saves_a_base, tmp_path)}
    for stage in 2, 3:
        scenarios[f"stage {stage}"] = partial(a_trainer_trains_saves_and_resumes, tmp_path, stage)
    one_host = {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2"}
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios, env=one_host)


@pytest.mark.sweep
def test_a_quantised_model_compiles():
    run_on("shm", 1, a_quantised_model_compiles, "inductor")


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ({"num_bits": 3}, "4 or 8"),
        ({"q_groups": 4}, "Leave q_groups out"),
        ({"q_type": "asymmetric"}, "Leave q_type out"),
        ({"post_init_quant": {"0": {"group_dim": 0}}}, "along rows"),
        ({"post_init_quant": {"0": {"group_size": 20}}}, "multiple of 32"),
        ({"post_init_quant": {"0": {"bits": 4}}}, "not permitted"),
        ({"post_init_quant": {"0": {}, "": {"num_bits": 4}}}, "in two ways"),
        ({"post_init_quant": {"0": {}}, "num_bits": 4}, "not beside them"),
    ],
)
def test_bad_settings_leave_the_model_as_it_was(weight, message):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    with pytest.raises(ConfigError, match=message):
        anyzero.init_inference(model, quant={"weight": weight})
    assert model[0].weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("quant", "message"),
    [
        ({"enabled": True}, "nothing is quantised"),
        ({"weight": {"post_init_quant": {"0": {"symmetric": False}}}}, "get symmetric codes"),
        ({"weight": {"post_init_quant": {"0": {}, "fc": {}}}}, "'fc', which is in the name of no"),
    ],
)
def test_a_setting_with_no_effect_is_told(quant, message):
    with pytest.warns(AnyzeroWarning, match=message):
        anyzero.init_inference(torch.nn.Sequential(torch.nn.Linear(4, 4)), quant=quant)
