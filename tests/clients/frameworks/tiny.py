"""Tiny models and data on disk, in forms that transformers 4 and 5 both read."""

import json

import torch

END = "<|endoftext|>"
SPECIAL = [END, "<|im_start|>", "<|im_end|>"]
VOCABULARY = 264


def save_model(folder, model_type, tokenizer_class, **sizes):
    """With a tokenizer that has a token for each byte."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = AutoConfig.for_model(model_type, vocab_size=VOCABULARY, **ids, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokens = [*SPECIAL, *sorted(ByteLevel.alphabet())]
    settings = {
        "tokenizer_class": tokenizer_class,
        "eos_token": END,
        "pad_token": END,
        "additional_special_tokens": SPECIAL[1:],
    }
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def sums(count):
    """Questions, each with a good answer and a bad one. All have the same lengths."""
    pairs = [(11 + 3 * index % 37, 12 + 7 * index % 31) for index in range(count)]
    return [(f"{a}+{b}?", f"It is {a + b}.", "Not sure.") for a, b in pairs]


def distance(first, second):
    assert first.keys() == second.keys()
    return sum((first[k].float() - second[k].float()).square().sum() for k in first).sqrt().item()
