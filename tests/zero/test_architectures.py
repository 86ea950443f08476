"""Tiny random versions of real architectures match the reference at stage 3."""

from functools import partial

import peft
import torch
import transformers as hf
from torch import nn

from tests.support.gathered import Gauge, assert_right, train_gauged
from tests.support.models import VOCABULARY, tokens_for
from tests.support.parity import Recipe
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on

DEPTH = 6
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {"hidden_size": 24, "intermediate_size": 36, "num_hidden_layers": DEPTH}
SIZES |= {"num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


class Task(nn.Module):
    """Maps a batch of tokens to the model's own loss."""

    def __init__(self, model, inputs_for=lambda tokens: {"input_ids": tokens, "labels": tokens}):
        super().__init__()
        self.model, self.inputs_for = model, inputs_for

    def forward(self, tokens):
        return self.model(**self.inputs_for(tokens)).loss


def pictures(tokens):
    pixels = (tokens[:, None, :, None] * tokens[:, None, None, :]).sin()
    return {"pixel_values": pixels, "labels": tokens[:, 0] % 2}


def sounds(tokens):
    return {"input_features": pictures(tokens)["pixel_values"][:, 0], "labels": tokens}


def gpt2():
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = hf.GPT2Config(n_embd=24, n_layer=DEPTH, n_head=2, n_positions=17, **dropouts, **TOKENS)
    return Task(hf.GPT2LMHeadModel(config))


def llama():
    return Task(hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **SIZES, **TOKENS)))


def mixtral():
    routing = {"num_local_experts": 5, "output_router_logits": True, "router_aux_loss_coef": 0.1}
    config = hf.MixtralConfig(num_key_value_heads=1, **routing, **SIZES, **TOKENS)
    return Task(hf.MixtralForCausalLM(config))


def t5():
    sizes = {"d_model": 24, "d_kv": 6, "d_ff": 35, "num_layers": 3, "num_heads": 2}
    config = hf.T5Config(dropout_rate=0.0, decoder_start_token_id=0, **sizes, **TOKENS)
    return Task(hf.T5ForConditionalGeneration(config))


def bert():
    config = hf.BertConfig(max_position_embeddings=17, **NO_DROPOUT, **SIZES, **TOKENS)
    return Task(hf.BertForMaskedLM(config))


def vit():
    config = hf.ViTConfig(image_size=8, patch_size=4, num_channels=1, **NO_DROPOUT, **SIZES)
    return Task(hf.ViTForImageClassification(config), pictures)


def whisper():
    each = {"layers": 3, "attention_heads": 2, "ffn_dim": 35}
    sizes = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in each.items()}
    sizes |= {"d_model": 24, "num_mel_bins": 8, "max_source_positions": 4}
    config = hf.WhisperConfig(max_target_positions=17, decoder_start_token_id=1, **sizes, **TOKENS)
    return Task(hf.WhisperForConditionalGeneration(config), sounds)


def resnet():
    sizes = {"embedding_size": 7, "hidden_sizes": [7, 9], "depths": [3, 3], "num_channels": 1}
    config = hf.ResNetConfig(layer_type="basic", **sizes)
    return Task(hf.ResNetForImageClassification(config), pictures)


def llama_with_lora(reentrant):
    base = llama().model
    base.gradient_checkpointing_enable({"use_reentrant": reentrant})
    base.enable_input_require_grads()
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    task = Task(peft.get_peft_model(base, config).train())
    task.regions = [[layer] for layer in base.model.layers]
    return task


MODELS = {build.__name__: build for build in (gpt2, llama, mixtral, t5, bert, vit, whisper, resnet)}
MODELS |= {f"lora, reentrant={r}": partial(llama_with_lora, r) for r in (True, False)}
RECIPES = {name: Recipe(model=build, steps=2, clipping=0.5) for name, build in MODELS.items()}


def generates_the_same_tokens():
    recipe = RECIPES["llama"]
    engine = recipe.new_engine(3)
    gauge, prompt = Gauge(engine), tokens_for(0, 0, engine.global_rank)
    options = {"max_new_tokens": 3 + engine.global_rank, "do_sample": False}
    options |= {"attention_mask": torch.ones_like(prompt)}
    expected = recipe.new_model().model.generate(prompt, **options)
    assert torch.equal(engine.model.generate(prompt, **options), expected)
    assert (gauge.now, gauge.peak) == (0, gauge.total)
    return [train_gauged(engine, recipe)]


def train_architecture(name):
    runs = [train_gauged(RECIPES[name].new_engine(3), RECIPES[name])]
    if name == "llama":
        runs += generates_the_same_tokens()
    return runs


def test_they_match_the_reference_within_the_bound(subtests):
    def check(name, runs):
        assert_right(name, RECIPES[name], runs)

    scenarios = for_each(RECIPES, train_architecture)
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios, check, timeout=900)
