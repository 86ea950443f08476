"""QLoRA through transformers and peft: the load is sharded, and the adapters are one process's."""

import os
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.compat.standing_in import stand_in_here
from anyzero.errors import AnyzeroError, AnyzeroWarning, CheckpointError
from anyzero.zero import GatheredParameters
from anyzero.zero.init import quantised_load
from tests.cli.commands import invoke
from tests.support.live_bytes import LiveBytes
from tests.support.scenarios import for_each, run_scenarios
from tests.support.scripts import PLAIN, start
from tests.support.setups import run_on

WORDS, WIDTH = 96, 64
STAGE_3 = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
TWICE = NF4 | {"bnb_4bit_use_double_quant": True}


@dataclass(frozen=True)
class Job:
    base: str = "llama"
    quantisation: dict | None = field(default_factory=lambda: NF4)
    """`None` for a checkpoint that is quantised already."""
    dtype: torch.dtype = torch.float32
    prepares: bool = False
    reentrant: bool = False
    lora: dict = field(default_factory=dict)
    new_words: int = 0
    tolerance: float = 2e-6


JOBS = {
    "nf4": Job(),
    "fp4, in a float's bytes": Job(
        quantisation={"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}
    ),
    "bf16, prepared": Job(
        quantisation=TWICE | {"bnb_4bit_compute_dtype": "bfloat16"},
        dtype=torch.bfloat16,
        prepares=True,
        tolerance=5e-4,  # the order of a sum can tip a rounding to bf16
    ),
    "quantised already": Job("quantised", None, prepares=True, reentrant=True),
    "tied, with biases that train": Job("gpt2", TWICE, lora={"bias": "all"}),
    "DoRA and a trained head": Job(lora={"use_dora": True, "modules_to_save": ["lm_head"]}),
    "new tokens": Job(new_words=3, lora={"modules_to_save": ["embed_tokens"]}),
    "8 bits": Job(quantisation={"load_in_8bit": True}),
}


def libraries():
    stand_in_here()  # before transformers looks for DeepSpeed
    import peft
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("error", AnyzeroWarning)
    return transformers, peft


def write_bases(folder):
    transformers, _ = libraries()
    common = {"vocab_size": WORDS, "hidden_size": WIDTH, "num_attention_heads": 2}
    common |= {"initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": None}
    llama = partial(transformers.LlamaConfig, attention_bias=True, intermediate_size=96, **common)
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    configs = {
        "llama": llama(num_hidden_layers=2),
        "deep": llama(num_hidden_layers=24, attention_bias=False),
        "gpt2": transformers.GPT2Config(
            num_hidden_layers=2, n_positions=32, **common, **no_dropout
        ),
    }
    for name, config in configs.items() if dist.get_rank() == 0 else ():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for bias in (p for n, p in model.named_parameters() if n.endswith("bias")):
            torch.nn.init.normal_(bias, std=0.1)
        model.save_pretrained(folder / name)
    if dist.get_rank() == 0:
        load(folder, Job(quantisation=TWICE)).save_pretrained(folder / "quantised")
    dist.barrier()


@contextmanager
def as_under_a_trainer(**zero):
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    config = HfDeepSpeedConfig(STAGE_3 | {"zero_optimization": {"stage": 3, **zero}})
    try:
        yield config
    finally:
        unset_hf_deepspeed_config()


def load(folder, job, kind="AutoModelForCausalLM"):
    transformers, _ = libraries()
    options = {"dtype": job.dtype}
    if job.quantisation:
        options["quantization_config"] = transformers.BitsAndBytesConfig(**job.quantisation)
    model = getattr(transformers, kind).from_pretrained(folder / job.base, **options)
    if not any(hasattr(parameter, "ds_shape") for parameter in model.parameters()):
        # On such a CPU, bitsandbytes repacks a plain model's weights to evaluate, and fails at it.
        for module in model.modules():
            module.support_avx512bf16_for_cpu = False
    return model


def adapted(model, job):
    _, peft = libraries()
    torch.manual_seed(1)
    if job.new_words:
        model.resize_token_embeddings(len_of_embeddings(model) + job.new_words)
    if job.prepares:
        options = {"use_reentrant": job.reentrant}
        model = peft.prepare_model_for_kbit_training(model, activation_checkpointing_kwargs=options)
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **job.lora)
    return peft.get_peft_model(model, config).train()


def len_of_embeddings(model):
    return model.get_input_embeddings().weight.shape[0]


def tokens(step, rank):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return torch.randint(3, WORDS, (4, 8), generator=generator)


def engine_of(model, stage, **options):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return start(model, stage, torch.optim.SGD(trained, 0.2, momentum=0.5), **options)


def train(engine, steps, ranks=None):
    """With `ranks`, it takes the rows of each in turn."""
    for step in steps:
        for rank in range(ranks) if ranks else [dist.get_rank()]:
            batch = tokens(step, rank)
            engine.backward(engine.module(input_ids=batch, labels=batch).loss)
        for parameter in engine.module.parameters() if ranks else ():
            if parameter.grad is not None:
                parameter.grad /= ranks
        engine.step()
    return engine


def adapters(model):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with GatheredParameters(trained.values()):
        return {name: parameter.detach().clone() for name, parameter in trained.items()}


def reference(folder, job, steps=range(2)):
    engine = engine_of(adapted(load(folder, job), job), PLAIN)
    return train(engine, steps, dist.get_world_size())


def assert_same_adapters(engine, expected, tolerance=2e-6):
    expected = adapters(expected.module)
    assert max(v.abs().max() for name, v in expected.items() if "lora_B" in name) > 20 * tolerance
    torch.testing.assert_close(adapters(engine.module), expected, rtol=0, atol=tolerance)


def is_sharded(model):
    return not any(p.numel() for name, p in model.named_parameters() if ".layers." in name)


def greedy(model):
    options = {"max_new_tokens": 4, "do_sample": False, "synced_gpus": False}
    return model.eval().generate(input_ids=tokens(9, 0), **options).tolist()


def sharded_as_it_loads(name, folder):
    expected = reference(folder, job := JOBS[name])
    with as_under_a_trainer():
        model = load(folder, job)
        assert not any(parameter.numel() for parameter in model.parameters())
        model = adapted(model, job)
        assert not any(p.numel() for n, p in model.named_parameters() if "base_layer" in n)
        engine = train(engine_of(model, 3), range(2))
        assert_same_adapters(engine, expected, job.tolerance)
        assert greedy(model) == greedy(expected.module)


def loaded_whole(folder):
    expected = reference(folder, job := JOBS["bf16, prepared"])
    for stage in range(4):
        engine = train(engine_of(adapted(load(folder, job), job), stage), range(2))
        assert_same_adapters(engine, expected, job.tolerance)


def under_init_and_offloaded(folder):
    expected = reference(folder, job := JOBS["quantised already"])
    zero = {"offload_param": {"device": "nvme", "nvme_path": str(folder / "swap")}}
    with anyzero.zero.Init(config={"zero_optimization": {"stage": 3, **zero}}):
        model = load(folder, job)
        assert is_sharded(model)
        model = adapted(model, job)
    assert_same_adapters(train(engine_of(model, 3, zero=zero), range(2)), expected)


def in_the_configs_bf16(folder):
    job = Job(quantisation=TWICE | {"bnb_4bit_quant_storage": "float32"}, dtype=torch.bfloat16)
    with as_under_a_trainer():
        engine = engine_of(adapted(load(folder, job), job), 3, bf16={"enabled": True})
        found = engine(input_ids=tokens(0, 0)).logits
        train(engine, range(2))
    assert torch.equal(found, load(folder, job)(input_ids=tokens(0, 0)).logits)


def a_new_head_is_rank_zeros(folder):
    def scorer(seed):
        torch.manual_seed(seed)
        return load(folder, Job(), "AutoModelForSequenceClassification")

    expected = scorer(0)(tokens(0, 0)[:1]).logits
    for context in (as_under_a_trainer, anyzero.zero.Init):
        with context():
            model = scorer(dist.get_rank())
        assert is_sharded(model)
        torch.testing.assert_close(engine_of(model, 3)(tokens(0, 0)[:1]).logits, expected)


def the_peak_is_a_shard_and_a_unit(folder):
    """The file is mapped, so its tensors are not counted until they are cast or copied."""
    whole = load(folder, Job("deep"))
    unit = 4 * sum(
        m.in_features * m.out_features
        for m in whole.model.layers[0].modules()
        if hasattr(m, "in_features")
    )
    total = sum(tensor.nbytes for tensor in whole.state_dict().values())
    bound = total / dist.get_world_size() + unit
    assert bound < 0.8 * total
    with as_under_a_trainer(), LiveBytes() as counted:
        model = load(folder, Job("deep"))
    assert is_sharded(model) and counted.peak < 1.1 * bound, (counted.peak, bound, total)


def nothing_is_read_or_allocated_ahead(folder):
    """On a device, either would take the memory of the whole model."""
    from transformers import core_model_loading, modeling_utils

    def refusing(home, name):
        return patch.object(home, name, side_effect=AssertionError(name))

    threads = refusing(core_model_loading, "ThreadPoolExecutor")
    warm_up = refusing(modeling_utils, "is_accelerator_device")
    with as_under_a_trainer(), threads, warm_up:
        assert is_sharded(load(folder, JOBS["quantised already"]))
    for spy in (threads, warm_up):  # and other loads are as they were
        with spy, pytest.raises(AssertionError):
            load(folder, JOBS["quantised already"])
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


def warns_on_rank_zero(match):
    return nullcontext() if dist.get_rank() else pytest.warns(AnyzeroWarning, match=match)


def it_can_be_used_before_initialize(folder):
    def edited(model):
        embeddings = model.get_input_embeddings().weight.data
        embeddings[-2:] = embeddings[:-2].mean(0)
        return model.lm_head.weight.detach().double().norm()

    whole = load(folder, Job())
    with as_under_a_trainer():
        model = load(folder, Job())
        assert edited(model) == edited(whole) and is_sharded(model)
        with warns_on_rank_zero("used before initialize"), warnings.catch_warnings(record=False):
            warnings.simplefilter("always")
            assert greedy(model) == greedy(whole)
        assert greedy(engine_of(model, 3).module) == greedy(whole) and is_sharded(model)


def its_state_dict_can_be_used_before_initialize(folder):
    job, file = Job(quantisation=TWICE), folder / f"state{dist.get_rank()}"
    expected, head = load(folder, job).state_dict(), torch.ones(WORDS, WIDTH)
    assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)
    with as_under_a_trainer():
        model = load(folder, job)
        assert_same({n: v.cpu() for n, v in model.state_dict().items()}, expected)  # TRL's hash
        assert_same(model.state_dict()["model.norm.weight"] + 0, expected["model.norm.weight"])
        model.load_state_dict({"lm_head.weight": head}, strict=False)
        assert is_sharded(model)
        with warns_on_rank_zero("used before initialize"), warnings.catch_warnings():
            warnings.simplefilter("always")
            torch.save(model.state_dict(), file)
    assert_same(torch.load(file, weights_only=True), expected | {"lm_head.weight": head})


def a_scripts_casts_leave_the_scales_alone(folder):
    def cast(model, is_chosen, dtype):
        for parameter in filter(is_chosen, model.parameters()):
            parameter.data = parameter.data.to(dtype)
        return model

    for job, *how in (
        (Job(quantisation=TWICE), lambda p: p.ndim == 1, torch.float32),
        (Job(), lambda p: p.dtype == torch.float32, torch.bfloat16),
    ):
        expected = cast(load(folder, job), *how)(input_ids=tokens(0, 0)).logits
        with as_under_a_trainer():
            assert is_sharded(model := cast(load(folder, job), *how))
            assert torch.equal(engine_of(model, 3)(input_ids=tokens(0, 0)).logits, expected)


def one_rank_may_load_alone(folder):
    expected = greedy(load(folder, Job()))
    with as_under_a_trainer():
        sharded = load(folder, Job())
        if dist.get_rank() == 0:
            with anyzero.zero.Init(enabled=False):
                assert greedy(load(folder, Job())) == expected
            with patch("anyzero.mesh.coordinator.PATIENCE_SECONDS", 0.1):
                with pytest.raises(AnyzeroWarning, match="so it is loaded whole"):
                    load(folder, Job("gpt2"))
                with patch.object(quantised_load, "warn"):
                    assert greedy(load(folder, Job())) == expected
                with pytest.raises(AnyzeroError, match="not every rank has read it"):
                    greedy(sharded)
        dist.barrier()
        with patch.object(quantised_load, "warn"):
            # Or rank 0's first of these would be sharded together with the others' second.
            models = [load(folder, Job()) for _ in range(2)]
        assert not any(map(is_sharded, models))


def saving(folder):
    _, peft = libraries()
    expected = reference(folder, job := Job(quantisation=TWICE))
    with as_under_a_trainer():
        engine = train(engine_of(adapted(load(folder, job), job), 3), range(2))
        engine.save_checkpoint(folder / "run", exclude_frozen_parameters=True)
        with pytest.raises(CheckpointError, match=r"has a quantised base.* Export the adapter"):
            anyzero.serving.named_weights(engine).__enter__()
    if dist.get_rank() == 0:
        done = invoke("export", folder / "run", folder / "adapter")
        assert done.exit_code == 0, done.output
        exported = peft.PeftModel.from_pretrained(load(folder, job), folder / "adapter")
        logits = [model(input_ids=tokens(9, 0)).logits for model in (exported, expected.module)]
        torch.testing.assert_close(*logits)
        done = invoke("export", folder / "run", folder / "merged", "--merge")
        assert done.exit_code and "quantised" in done.output, done.output
    dist.barrier()


def resuming(folder, saved_by):
    job = Job(quantisation=TWICE)
    expected = train(engine_of(adapted(load(folder, job), job), PLAIN), range(2), saved_by)
    train(expected, [2], dist.get_world_size())
    with as_under_a_trainer():
        engine = engine_of(adapted(load(folder, job), job), 3)
        engine.load_checkpoint(folder / "run")
        assert_same_adapters(train(engine, [2]), expected)


def merging_and_unmerging(folder):
    """As TRL does for vLLM. peft quantises the weights anew, into other parameters."""

    def script(engine, ranks=None):
        train(engine, [0], ranks)
        with GatheredParameters(engine.module.parameters()):
            engine.module.merge_adapter()
            engine.module.unmerge_adapter()
        return train(engine, [1, 2], ranks)

    job = Job()
    expected = script(engine_of(adapted(load(folder, job), job), PLAIN), dist.get_world_size())
    for stage in (2, 3):
        engine = script(engine_of(adapted(load(folder, job), job), stage))
        assert_same_adapters(engine, expected, 1e-5)


def a_model_without_adapters_is_handed_out_quantised(folder):
    expected = load(folder, Job()).state_dict()
    with as_under_a_trainer():
        engine = engine_of(load(folder, Job()), 3)
        with anyzero.serving.named_weights(engine) as weights:
            torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=0)


def test_qlora(subtests, tmp_path):
    others = (
        loaded_whole,
        under_init_and_offloaded,
        in_the_configs_bf16,
        a_new_head_is_rank_zeros,
        nothing_is_read_or_allocated_ahead,
        it_can_be_used_before_initialize,
        its_state_dict_can_be_used_before_initialize,
        a_scripts_casts_leave_the_scales_alone,
        merging_and_unmerging,
        a_model_without_adapters_is_handed_out_quantised,
        saving,
        one_rank_may_load_alone,
    )
    on_two = {"the bases": partial(write_bases, tmp_path)}
    on_two |= for_each(JOBS, sharded_as_it_loads, tmp_path)
    on_two |= {function.__name__: partial(function, tmp_path) for function in others}
    run_scenarios(subtests, partial(run_on, "shm", 2), on_two, timeout=400)

    on_three = for_each(["bf16, prepared", "quantised already"], sharded_as_it_loads, tmp_path)
    on_three["resuming"] = partial(resuming, tmp_path, 2)
    on_three["the peak"] = partial(the_peak_is_a_shard_and_a_unit, tmp_path)
    run_scenarios(subtests, partial(run_on, "gloo", 3), on_three, timeout=400)
