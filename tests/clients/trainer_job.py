"""transformers' Trainer and peft, used as their manuals say. It takes a model and the cases."""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

from anyzero.tools.plan.setups import Setup, Training
from tests.clients.support import (
    ACCUMULATION,
    ADAM,
    RESUME_AT,
    TRAINING,
    record,
    tokens,
)

AUTO = {
    **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu"], "auto"),
    **dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping"], "auto"),
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
}
OPTIMIZER = {"optimizer": {"type": "AdamW", "params": dict.fromkeys(ADAM, "auto")}}
_WARMUP = ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"]
SCHEDULER = {"scheduler": {"type": "WarmupDecayLR", "params": dict.fromkeys(_WARMUP, "auto")}}
STAGE_2 = {"stage": 2, "reduce_bucket_size": "auto", "overlap_comm": True}
STAGE_3 = {
    "stage": 3,
    "reduce_bucket_size": "auto",
    "stage3_prefetch_bucket_size": "auto",
    "stage3_param_persistence_threshold": "auto",
    "stage3_gather_16bit_weights_on_model_save": True,
}
ON_HOST = {"device": "cpu", "pin_memory": True}
ON_DISK = {"device": "nvme", "nvme_path": "."}
ZEROPP = {"zero_quantized_weights": True, "zero_quantized_gradients": True, "zeropp_loco_param": {}}

# With no optimizer or scheduler in the config, the Trainer makes its own.
CONFIGS = {
    "stage-2": {"zero_optimization": STAGE_2, **OPTIMIZER, **SCHEDULER},
    "stage-3": {"zero_optimization": STAGE_3, **OPTIMIZER, **SCHEDULER},
    "stage-2-offload": {"zero_optimization": STAGE_2 | {"offload_optimizer": ON_HOST}},
    "stage-3-offload": {
        "zero_optimization": STAGE_3 | {"offload_optimizer": ON_HOST, "offload_param": ON_HOST}
    },
    "stage-3-nvme": {
        "zero_optimization": STAGE_3 | {"offload_optimizer": ON_DISK, "offload_param": ON_DISK},
        **OPTIMIZER,
    },
    "stage-3-bf16": {"zero_optimization": STAGE_3, **OPTIMIZER},
    "narrow": {
        "zero_optimization": STAGE_3,
        "bf16": {"enabled": "auto", "bf16_master_weights_and_grads": True},
        "data_types": {"optimizer_state_dtype": "fp8"},
    },
    "stage-2-zeropp": {"zero_optimization": STAGE_2 | ZEROPP},
    "stage-3-zeropp": {"zero_optimization": STAGE_3 | ZEROPP},
    "lora": {"zero_optimization": STAGE_3},
    "planned": Training().trainer_config(Setup(3)),  # as `anyzero plan --trainer` writes it
}
OPTIONS = {
    "stage-3-bf16": {"bf16": True, "bf16_full_eval": True},
    "narrow": {"bf16": True},
    "lora": {"activation_checkpointing": True},
}
HELD_OUT = tokens(8, seed=2)


def examples(rows):
    """The first token is never predicted, so it is not counted either."""
    labels = rows.index_fill(1, torch.tensor(0), -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(rows, labels, strict=True)]


def with_lora(model):
    set_seed(5)
    return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj", "up_proj"]))


def continuation(model, rank):
    """The ranks stop at different lengths."""
    prompt = HELD_OUT[rank : rank + 1, :4]
    return model.generate(input_ids=prompt, max_new_tokens=3 + 3 * rank, do_sample=False).tolist()


def new_trainer(base, case, folder):
    arguments = TrainingArguments(  # before the model, so that it loads under zero.Init
        folder,
        deepspeed=CONFIGS[case] if case == "planned" else AUTO | CONFIGS[case],
        gradient_accumulation_steps=ACCUMULATION,
        learning_rate=ADAM["lr"],
        adam_beta2=ADAM["betas"][1],
        adam_epsilon=ADAM["eps"],
        weight_decay=ADAM["weight_decay"],
        warmup_steps=2,
        **TRAINING,
        **OPTIONS.get(case, {}),
    )
    model = AutoModelForCausalLM.from_pretrained(base)
    is_sharded = all(p.numel() == 0 and p.ds_numel > 0 for p in model.parameters())
    assert is_sharded == (CONFIGS[case]["zero_optimization"]["stage"] == 3)
    model = with_lora(model) if case == "lora" else model
    return Trainer(model, arguments, train_dataset=examples(tokens()))


def weights_in(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.state_dict()


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def run(base, case):
    trainer = new_trainer(base, case, f"{case}/first")
    trainer.train()
    trainer.save_model(f"{case}/exported")
    result = {
        "losses": logged(trainer, "loss"),
        "norms": logged(trainer, "grad_norm"),
        "eval_loss": trainer.evaluate(examples(HELD_OUT))["eval_loss"],
        "generated": continuation(trainer.model, trainer.args.process_index),
    }
    trainer = new_trainer(base, case, f"{case}/second")
    trainer.train(resume_from_checkpoint=f"{case}/first/checkpoint-{RESUME_AT}")
    trainer.save_model(f"{case}/resumed")
    record(case, **result)


def evaluate_only(base, case):
    untrained = new_trainer(base, "stage-3", case)
    record(case, eval_loss=untrained.evaluate(examples(HELD_OUT))["eval_loss"])


if __name__ == "__main__":
    base, *cases = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
    for case in cases:
        function = evaluate_only if case == "evaluate-only" else run
        function(Path(base), case)
