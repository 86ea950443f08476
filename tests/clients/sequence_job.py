"""Trainer and accelerate with `sp_size`, used as their manuals say."""

import torch
from accelerate import Accelerator, DeepSpeedPlugin, ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig, InitProcessGroupKwargs
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tests.clients.support import (
    ACCUMULATION,
    BATCH,
    CLIP,
    MICRO,
    RANKS,
    RESUME_AT,
    STEPS,
    TRAINING,
    tokens,
)

RATE = 0.1
HELD_OUT = tokens(8, seed=2)


def parallelism(size):
    handler = DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
    settings = {"sp_backend": "deepspeed", "sp_size": size, "sp_handler": handler}
    return ParallelismConfig(**settings) if size > 1 else None


def config(stage):
    sizes = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    return dict.fromkeys(sizes, "auto") | {"gradient_clipping": CLIP, "zero_optimization": zero}


def examples(rows):
    return [{"input_ids": row, "labels": row} for row in rows]


def accumulation(size):
    """Whatever the mesh, a step has `BATCH` samples."""
    return ACCUMULATION * size


def with_trainer(base, folder, size, stage, checkpoint=None):
    arguments = TrainingArguments(
        folder,
        deepspeed=config(stage),
        parallelism_config=parallelism(size),
        gradient_accumulation_steps=accumulation(size),
        optim="sgd",
        learning_rate=RATE,
        **TRAINING,
    )
    model = AutoModelForCausalLM.from_pretrained(base)
    trainer = Trainer(model, arguments, train_dataset=examples(tokens()))
    trainer.train(resume_from_checkpoint=checkpoint)
    assert trainer.model_wrapped.sequence_parallel_size == size
    trainer.save_model(f"{folder}/trained")
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    return {
        "losses": [entry["loss"] for entry in steps],
        "norms": [entry["grad_norm"] for entry in steps],
        "held out": trainer.evaluate(examples(HELD_OUT))["eval_loss"],
    }


def with_accelerate(base, folder, size, stage, checkpoint=None):
    plugin = DeepSpeedPlugin(config(stage), gradient_accumulation_steps=accumulation(size))
    accelerator = Accelerator(
        deepspeed_plugin=plugin,
        parallelism_config=parallelism(size),
        kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")],
    )
    model = AutoModelForCausalLM.from_pretrained(base).train()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    first = RESUME_AT if checkpoint else 0
    loader = DataLoader(examples(tokens()[first * BATCH :]), MICRO)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    assert model.sequence_parallel_size == size
    if checkpoint:
        accelerator.load_state(checkpoint)
    batches, losses, norms = iter(loader), [], []
    for step in range(first, STEPS):
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
        total = torch.zeros(())
        for index in range(accumulation(size)):
            batch = next(batches)
            accelerator.sync_gradients = index == accumulation(size) - 1
            loss = share_of_loss(model, batch) if size > 1 else model(**batch).loss
            accelerator.backward(loss)
            total += loss.detach() / accumulation(size)
        losses.append(accelerator.reduce(total).item() * size / RANKS)
        norms.append(model.get_global_grad_norm())
        if step + 1 == RESUME_AT:
            accelerator.save_state(f"{folder}/checkpoint-{RESUME_AT}")
    state = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(f"{folder}/trained", state_dict=state)
    return {"losses": losses, "norms": norms}


def share_of_loss(model, batch):
    from deepspeed.utils import groups

    own = (batch["shift_labels"] != -100).sum()
    total = own.clone()
    torch.distributed.all_reduce(total, group=groups._get_sequence_parallel_group())
    return model(**batch, labels=batch["shift_labels"]).loss * own / total
