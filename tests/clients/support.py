"""What the jobs and their references share. It imports no client."""

import json
import os
from pathlib import Path

import torch

RANKS, MICRO, ACCUMULATION, STEPS, RESUME_AT = 2, 2, 2, 6, 3
BATCH = RANKS * MICRO * ACCUMULATION
ADAM = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-5, "weight_decay": 0.1}
CLIP = 0.5
TRAINING = {
    "use_cpu": True,
    "max_steps": STEPS,
    "per_device_train_batch_size": MICRO,
    "per_device_eval_batch_size": MICRO,
    "max_grad_norm": CLIP,
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "save_steps": RESUME_AT,
    "disable_tqdm": True,
}
"""The `TrainingArguments` that every job of the Trainer has."""


def tokens(count=STEPS * BATCH, seed=1):
    return torch.randint(3, 37, (count, 9), generator=torch.Generator().manual_seed(seed))


def decaying(optimizer, steps=STEPS):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)


def train_plainly(model, loss_of, optimizer, scheduler=None):
    """The reference: one process, and one whole batch a step. Its losses and gradient norms."""
    losses, norms = [], []
    for batch in tokens().split(BATCH):
        loss = loss_of(batch)
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    assert max(norms) > CLIP
    return losses, norms


def assert_same_weights(found, expected, tolerance=2e-5):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=tolerance)


def is_recorded(case_folder):
    return all((case_folder / f"rank{rank}.json").exists() for rank in range(RANKS))


def record(case, **result):
    """For the tests to read. A job calls it last, so a case that failed has no file."""
    import deepspeed

    import anyzero

    assert deepspeed.DeepSpeedEngine is anyzero.Engine
    Path(case).mkdir(exist_ok=True)
    Path(case, f"rank{os.environ['RANK']}.json").write_text(json.dumps(result))
