"""transformers' Trainer on a mixture of experts, with nothing changed but the config."""

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tests.clients.support import (
    ADAM,
    BATCH,
    MICRO,
    RESUME_AT,
    TRAINING,
    assert_same_weights,
    tokens,
    train_plainly,
)
from tests.clients.trainer_job import AUTO, HELD_OUT, examples, logged, weights_in
from tests.parallel.tiny import tiny_model


def compare_models(trained, folder):
    """The last model that was saved in the folder is the trained one, and the others load whole."""
    assert_same_weights(weights_in(folder / "exported"), weights_in(trained), 1e-4)
    for checkpoint in folder.glob("checkpoint-*"):
        weights_in(checkpoint)


def save_and_train_in_one_process(base, trained):
    torch.manual_seed(0)
    model = tiny_model("qwen3_moe")
    model.save_pretrained(base)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM | {"weight_decay": 0})
    losses, norms = train_plainly(model, lambda x: model(x, labels=x).loss, optimizer)
    eval_loss = model(HELD_OUT, labels=HELD_OUT).loss.item()
    model.save_pretrained(trained)
    return {"losses": losses, "norms": norms, "eval_loss": eval_loss}


def train(base, folder, stage, size, resume=None):
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": stage == 3}
    arguments = TrainingArguments(
        folder,
        deepspeed=AUTO | {"zero_optimization": zero, "expert_parallel": {"autoep_size": size}},
        gradient_accumulation_steps=BATCH // (MICRO * dist.get_world_size()),
        learning_rate=ADAM["lr"],
        lr_scheduler_type="constant",
        adam_beta2=ADAM["betas"][1],
        adam_epsilon=ADAM["eps"],
        **TRAINING,
    )
    model = AutoModelForCausalLM.from_pretrained(base)
    trainer = Trainer(model, arguments, train_dataset=examples(tokens()))
    trainer.train(resume_from_checkpoint=resume and f"{resume}/checkpoint-{RESUME_AT}")
    stack = model.model.layers[0].mlp.experts.down_proj
    assert stage == 3 or len(stack) == 4 // size
    trainer.save_model(f"{folder}/exported")
    return {
        "losses": logged(trainer, "loss"),
        "norms": logged(trainer, "grad_norm"),
        "eval_loss": trainer.evaluate(examples(HELD_OUT))["eval_loss"],
    }
