"""An ordinary script for the Trainer, with its config as a dict or on the command line."""

import sys
from pathlib import Path

import torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled

CONFIG = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 2},
    "autotuning": {"start_profile_step": 2, "end_profile_step": 2},
}

if len(sys.argv) > 1:
    (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
else:
    arguments = TrainingArguments(
        "out", deepspeed=CONFIG, per_device_train_batch_size=2, use_cpu=True, save_steps=1
    )
print(f"transformers sees stage 3: {is_deepspeed_zero3_enabled()}", flush=True)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (24, 8))]
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train()
Path("finished").write_text(str(trainer.model_wrapped.get_batch_info()))
