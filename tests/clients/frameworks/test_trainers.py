"""ms-swift and LLaMA-Factory, each by its own command, against its own run under DDP."""

import json
from functools import cache

import pytest
import torch

from tests.clients.frameworks import environments, tiny
from tests.clients.frameworks.environments import flags

STEPS = 4
# What both pass on to transformers. A large epsilon keeps Adam from hiding a gradient's scale.
TRAINING = {
    "use_cpu": True,
    "bf16": False,
    "fp16": False,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-3,
    "max_grad_norm": 1.0,
    "max_steps": STEPS,
    "save_steps": STEPS,
    "logging_steps": 1,
    "dataloader_num_workers": 0,
    "ddp_backend": "gloo",
    "report_to": "none",
    "output_dir": "out",
}
REWARD = """
from swift.rewards import ORM, orms

class Letters(ORM):
    def __call__(self, completions, **others):
        return [float(sum(map(str.isalpha, text))) for text in completions]

orms["letters"] = Letters
"""
JOBS = [("sft", 3), ("sft", 2), ("lora", 3), ("dpo", 3)]

pytestmark = pytest.mark.frameworks


def swift(folder, model, job, stage):
    rows = []
    for question, good, bad in tiny.sums(4 * STEPS):
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": good}]
        rows.append({"messages": turns} | ({"rejected_response": bad} if job == "dpo" else {}))
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {
        "model": model,
        "model_type": "qwen2",
        "template": "qwen2_5",
        "check_model": False,  # which would ask ModelScope
        "torch_dtype": "float32",
        "dataset": "data.jsonl",
        "add_version": False,
        "tuner_type": "lora" if job == "lora" else "full",
        "lora_dropout": 0,
        **({"deepspeed": f"zero{stage}"} if stage else {}),
    }
    if job == "grpo":
        (folder / "reward.py").write_text(REWARD)
        options |= {"external_plugins": "reward.py", "reward_funcs": "letters", "use_vllm": False}
        options |= {"num_generations": 2, "max_completion_length": 6}
    command = ["rlhf", "--rlhf_type", job] if job in ("dpo", "grpo") else ["sft"]
    return ["swift", *command, *flags(**TRAINING, **options)]


def llamafactory(folder, model, job, stage):
    keys = ("instruction", "chosen", "rejected")
    rows = [dict(zip(keys, row, strict=True)) for row in tiny.sums(4 * STEPS)]
    answers = {key: key for key in keys[1:]} if job == "dpo" else {"response": "chosen"}
    about = {"file_name": "data.json", "ranking": job == "dpo"}
    about["columns"] = {"prompt": "instruction", **answers}
    automatic = "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"
    config = dict.fromkeys([*automatic.split(), "gradient_clipping"], "auto")
    config["zero_optimization"] = {
        "stage": stage,
        "stage3_param_persistence_threshold": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    }
    options = {
        "model_name_or_path": str(model),
        "template": "qwen",
        "stage": "dpo" if job == "dpo" else "sft",
        "do_train": True,
        "dataset": "sums",
        "dataset_dir": ".",
        "finetuning_type": "lora" if job == "lora" else "full",
        **({"deepspeed": "config.json"} if stage else {}),
    }
    files = {"data.json": rows, "dataset_info.json": {"sums": about}, "config.json": config}
    for name, content in (files | {"job.yaml": TRAINING | options}).items():
        (folder / name).write_text(json.dumps(content))
    return ["llamafactory-cli", "train", "job.yaml"]


COMMANDS = {"ms-swift": swift, "llamafactory": llamafactory}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
    return tiny.save_model(tmp_path_factory.mktemp("qwen"), "qwen2", "Qwen2Tokenizer", **sizes)


@pytest.fixture(scope="module")
def train(model, tmp_path_factory):
    """Run a job, once, and give its last checkpoint. With no stage, DeepSpeed is left out."""

    @cache
    def train(name, job, stage):
        environments.require(name)
        folder = tmp_path_factory.mktemp(f"{name}-{job}-{stage}-")
        command = COMMANDS[name](folder, model, job, stage)
        prefix = ["anyzero", "as-deepspeed"] if stage else []
        ranks = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"}
        assert "AnyzeroWarning" not in environments.run(name, [*prefix, *command], folder, **ranks)
        return folder / "out" / f"checkpoint-{STEPS}"

    return train


def weights_in(folder):
    from safetensors.torch import load_file

    (file,) = folder.glob("*model.safetensors")
    weights = load_file(file)
    if "lm_head.weight" in weights:  # below stage 3, Accelerate clones each name of a tied weight
        assert weights.pop("lm_head.weight").equal(weights["model.embed_tokens.weight"])
    return weights


def logged(key, folder):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history if key in entry]


@pytest.mark.parametrize(
    ("name", "job", "stage"),
    [*((name, *job) for name in COMMANDS for job in JOBS), ("ms-swift", "grpo", 3)],
)
def test_it_trains_as_it_does_without_deepspeed(train, model, name, job, stage):
    found, expected = train(name, job, stage), train(name, job, None)
    manifest = json.loads((found / f"global_step{STEPS}/anyzero-manifest.json").read_text())
    assert (manifest["stage"], len(manifest["ranks"])) == (stage, 2)
    assert manifest["counters"]["global_steps"] == STEPS
    assert not [*expected.glob("global_step*")]
    for key in ("loss", "grad_norm"):
        assert len(logged(key, expected)) == STEPS
        assert logged(key, found) == pytest.approx(logged(key, expected), rel=1e-3)
    weights = weights_in(expected)
    if job == "lora":
        assert all(tensor.any() for tensor in weights.values())
    else:
        assert tiny.distance(weights, weights_in(model)) > 0.1
    torch.testing.assert_close(weights_in(found), weights, rtol=0, atol=2e-5)
