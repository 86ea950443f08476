"""transformers, Accelerate and `init_inference` with tensor parallelism, as their manuals say."""

import warnings
from contextlib import nullcontext
from unittest.mock import patch

import deepspeed
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs, init_empty_weights
from deepspeed.module_inject.layers import GatherReplacedLayerParams
from torch.utils.data import DataLoader
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForTokenClassification,
    Trainer,
    TrainingArguments,
)
from transformers.integrations import HfDeepSpeedConfig

from anyzero.checkpoint.export.base_model import tensors_in
from anyzero.errors import AnyzeroWarning, ConfigError
from anyzero.utils import safe_get_full_fp32_param
from tests.clients.support import (
    ADAM,
    BATCH,
    CLIP,
    MICRO,
    RESUME_AT,
    TRAINING,
    assert_same_weights,
    tokens,
    train_plainly,
)
from tests.clients.trainer_job import AUTO, HELD_OUT, examples, logged, weights_in
from tests.parallel.support import tokens_for
from tests.parallel.tiny import tiny_model
from tests.support.live_bytes import HeldBytes
from tests.support.parity import weights_of

warnings.simplefilter("error", AnyzeroWarning)
# These jobs use each model's own plan, and most of those leave the experts to expert parallelism.
warnings.filterwarnings("ignore", ".* each rank keeps every expert whole", AnyzeroWarning)

MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "deep-mixtral": ("mixtral", {"num_hidden_layers": 8, "intermediate_size": 256}),
    "deep-llama": ("llama", {"num_hidden_layers": 4, "intermediate_size": 512}),
}


def write_models(folder):
    """The deep ones are in bf16, so that a load in fp32 cannot just map their files."""
    for name, (architecture, settings) in MODELS.items():
        torch.manual_seed(0)
        model = tiny_model(architecture, **settings)
        (model.bfloat16() if "deep" in name else model).save_pretrained(folder / name)


def arrays_of(state):
    """Tensors cannot be sent to the tests' process."""
    return {name: tensor.numpy() for name, tensor in state.items()}


def arrays_in(folder):
    return arrays_of(weights_in(folder))


def train_in_one_process(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM | {"weight_decay": 0})
    losses, norms = train_plainly(model, lambda x: model(x, labels=x).loss, optimizer)
    eval_loss = model(HELD_OUT, labels=HELD_OUT).loss.item()
    return {"losses": losses, "norms": norms, "eval_loss": eval_loss}, arrays_of(model.state_dict())


def config_of(stage, size):
    """Below stage 3 it does not ask for the 16-bit save, which a whole model would not need."""
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": stage == 3}
    return AUTO | {"zero_optimization": zero, "tensor_parallel": {"autotp_size": size}}


def accumulation_for(size):
    return BATCH // (MICRO * dist.get_world_size() // size)


def with_trainer(base, folder, stage, size, resume=None):
    arguments = TrainingArguments(
        folder,
        deepspeed=config_of(stage, size),
        gradient_accumulation_steps=accumulation_for(size),
        learning_rate=ADAM["lr"],
        lr_scheduler_type="constant",
        adam_beta2=ADAM["betas"][1],
        adam_epsilon=ADAM["eps"],
        **TRAINING,
    )
    model = AutoModelForCausalLM.from_pretrained(base)
    trainer = Trainer(model, arguments, train_dataset=examples(tokens()))
    trainer.train(resume_from_checkpoint=resume and f"{resume}/checkpoint-{RESUME_AT}")
    assert trainer.model_wrapped.train_batch_size() == BATCH
    trainer.save_model(f"{folder}/exported")
    return {
        "losses": logged(trainer, "loss"),
        "norms": logged(trainer, "grad_norm"),
        "eval_loss": trainer.evaluate(examples(HELD_OUT))["eval_loss"],
    }


def with_accelerate(base, folder, stage, size, resume=None):
    config = config_of(stage, size) | {"gradient_clipping": CLIP, "bf16": {}, "fp16": {}}
    steps = accumulation_for(size)
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(config, gradient_accumulation_steps=steps),
        gradient_accumulation_steps=steps,
        kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")],
    )
    model = AutoModelForCausalLM.from_pretrained(base)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM | {"weight_decay": 0})
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(tokens(), MICRO))
    if resume:
        accelerator.load_state(f"{resume}/state")
        loader = accelerator.skip_first_batches(loader, RESUME_AT * steps)
    norms = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch, labels=batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            norms.append(model.get_global_grad_norm())
            if model.global_steps == RESUME_AT:
                accelerator.save_state(f"{folder}/state")
    accelerator.unwrap_model(model).save_pretrained(
        f"{folder}/exported",
        is_main_process=accelerator.is_main_process,
        state_dict=accelerator.get_state_dict(model),
    )
    return {"norms": norms}


def assert_has_weights(model, expected):
    for name, parameter in model.named_parameters():
        assert torch.equal(safe_get_full_fp32_param(parameter), expected[name]), name


def load_whole(base, config):
    return AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), {}


def load_by_config(base, config):
    alive = HfDeepSpeedConfig(config)  # noqa: F841
    return load_whole(base, config)


def load_in_block(base, config):
    with deepspeed.zero.Init():
        return load_whole(base, config)


def load_on_meta(base, config):
    with init_empty_weights():  # which unties the weights
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(base), dtype=torch.float32
        )
    return model, {"checkpoint": base}


LOADS = {
    "a stage-3 config": (load_by_config, 3),
    "zero.Init": (load_in_block, 1),
    "checkpoint=": (load_on_meta, 2),
}
SPLITS = {
    "tensor": {"tensor_parallel": {"autotp_size": 4}},
    "experts": {"expert_parallel": {"autoep_size": 4}},
    "pipeline": {"pipeline": {"stages": 4, "split": True}},
}


def start(base, load, stage, keys, optimizer=lambda model: None):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0, **keys}
    config["zero_optimization"] = zero
    model, more = load(base, config)
    return deepspeed.initialize(model=model, optimizer=optimizer(model), config=config, **more)[0]


def peaks(folder, cases):
    """For each way to load and to split it, the most that this rank held, as a share of it."""
    shares = {}
    for way, split in cases:
        base = folder / ("deep-mixtral" if split == "experts" else "deep-llama")
        expected = {name: tensor.float() for name, tensor in weights_in(base).items()}
        whole = sum(tensor.nbytes for tensor in expected.values())
        with HeldBytes() as live:
            engine = start(base, *LOADS.get(way, (load_whole, 1)), SPLITS[split])
        assert_has_weights(engine.module, expected)
        shares[way, split] = live.peak / whole
    return shares


def share_read(base, split):
    """Of the elements in the files."""
    stored = dict(tensors_in(base / "model.safetensors"))
    kind = type(next(iter(stored.values())))
    with patch.object(kind, "read", autospec=True, side_effect=kind.read) as read:
        start(base, load_on_meta, 1, SPLITS[split])
    spans = [call.args[1] for call in read.call_args_list]
    return sum(s.stop - s.start for s in spans) / sum(t.shape.numel() for t in stored.values())


def train_after_loading(base, cases):
    """The optimizer is made before the split, and a layer is unfrozen after the first step."""

    def optimizer(model):
        model.model.layers[0].requires_grad_(False)
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    for way, split in cases:
        engine = start(base, *LOADS[way], SPLITS[split], optimizer)
        plain = load_whole(base, None)[0]
        plain_optimizer = optimizer(plain)
        for step in range(2):
            batch = tokens_for(step, 0, 0)
            batch = {"input_ids": batch, "labels": batch}
            (expected := plain(**batch).loss).backward()
            plain_optimizer.step()
            plain_optimizer.zero_grad()
            if split == "pipeline":
                loss = engine.train_batch(iter([batch]))
            else:
                engine.backward(loss := engine(**batch).loss)
                engine.step()
            torch.testing.assert_close(loss, expected, msg=f"{way}, {split}")
            for model in (plain, engine.module):
                model.requires_grad_(True)
        assert_same_weights(weights_of(engine), plain.named_parameters())


def load_with_a_new_head(base):
    """The files lack several tensors, and transformers draws those on each rank."""
    models = []
    for context in (nullcontext(), deepspeed.zero.Init()):
        torch.manual_seed(0)
        with context:
            models.append(AutoModelForTokenClassification.from_pretrained(base))
            torch.nn.Linear(2, 2)  # the block goes on
    config = {"train_micro_batch_size_per_gpu": 1, "tensor_parallel": {"autotp_size": 2}}
    engine = deepspeed.initialize(model=models[1], config=config)[0]
    assert_has_weights(engine.module, models[0].state_dict())


def start_from_meta(base):
    config = {"train_micro_batch_size_per_gpu": 1, "tensor_parallel": {"autotp_size": 2}}
    description = AutoConfig.from_pretrained(base)
    with torch.device("meta"):
        drawn, loaded, plain = (AutoModelForCausalLM.from_config(description) for _ in range(3))
    engine = deepspeed.initialize(model=loaded, config=config, checkpoint=base)[0]
    assert_has_weights(engine.module, weights_in(base))

    class WithOwnConstructor(type(plain)):
        def __init__(self, description):
            super().__init__(description)
            self.get_output_embeddings().weight.data.zero_()

    with torch.device("meta"):
        changed = WithOwnConstructor(AutoConfig.from_pretrained(base))
    with pytest.raises(ConfigError, match=r"WithOwnConstructor .* no _init_weights\(\) of its own"):
        deepspeed.initialize(model=changed, config=config)

    torch.manual_seed(0)
    plain.to_empty(device="cpu").initialize_weights()
    plain.tie_weights()
    torch.manual_seed(dist.get_rank())
    engine = deepspeed.initialize(model=drawn, config=config)[0]
    assert_has_weights(engine.module, plain.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(*(m(HELD_OUT, labels=HELD_OUT).loss for m in (engine, plain)))


def start_in_every_way(folder, architecture):
    base = folder / architecture
    if dist.get_rank() == 0:
        tiny_model(architecture).save_pretrained(base)
    dist.barrier()
    start_from_meta(base)
    for load, stage in ((load_by_config, 3), (load_in_block, 1)):
        engine = start(base, load, stage, {"tensor_parallel": {"autotp_size": 2}})
        assert_has_weights(engine.module, weights_in(base))


def infer(base):
    plain = AutoModelForCausalLM.from_pretrained(base)
    greedy = {"input_ids": HELD_OUT[:2, :4], "max_new_tokens": 5, "do_sample": False}
    expected = plain.generate(**greedy)
    policy = {type(plain.model.layers[0]): ("self_attn.o_proj", "mlp.down_proj")}
    for keys in (
        {"tensor_parallel": {"tp_size": 2}},
        {"mp_size": 2, "injection_policy": policy},
        {"tensor_parallel": {"tp_size": 2}, "checkpoint": base},
        {"tensor_parallel": {"tp_size": 2}, "checkpoint": base, "zero": {"stage": 3}},
    ):
        if "checkpoint" in keys:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(plain.config)
        else:
            model = AutoModelForCausalLM.from_pretrained(base)
        model = deepspeed.init_inference(model, dtype="fp32", **keys).module
        layer, whole = model.model.layers[0].mlp.down_proj, plain.model.layers[0].mlp.down_proj
        assert getattr(layer.weight, "ds_numel", layer.weight.numel()) == whole.weight.numel() // 2
        assert torch.equal(model.generate(**greedy), expected)
        with torch.no_grad():
            torch.testing.assert_close(model(HELD_OUT).logits, plain(HELD_OUT).logits)
        with GatherReplacedLayerParams(layer.parameters(), layer):
            assert torch.equal(layer.weight, whole.weight)
            layer.weight.data.mul_(2)
        assert torch.equal(safe_get_full_fp32_param(layer.weight), 2 * whole.weight)


def infer_with_experts(base):
    plain = AutoModelForCausalLM.from_pretrained(base)
    prompts = HELD_OUT[dist.get_rank() // 2 :][:1, :4]
    greedy = {"input_ids": prompts, "max_new_tokens": 5, "do_sample": False}
    model = load_on_meta(base, None)[0]
    engine = deepspeed.init_inference(model, dtype="fp32", checkpoint=base, mp_size=2, ep_size=2)
    stacked = [m.model.layers[0].mlp.experts.down_proj for m in (model, plain)]
    assert 2 * len(stacked[0]) == len(stacked[1])
    assert torch.equal(engine.generate(**greedy), plain.generate(**greedy))


def refuse_quantised(base):
    from transformers import BitsAndBytesConfig

    messages = []
    for keys in (
        {"tensor_parallel": {"autotp_size": 2}},
        {"pipeline": {"stages": 2, "split": True}},
    ):
        for bits in ({"load_in_4bit": True}, {"load_in_8bit": True}):
            model = AutoModelForCausalLM.from_pretrained(
                base, quantization_config=BitsAndBytesConfig(**bits), device_map="cpu"
            )
            try:
                deepspeed.initialize(model=model, config={"train_batch_size": 1, **keys})
            except ConfigError as error:
                messages.append(str(error))
    return messages
