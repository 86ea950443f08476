"""A worker with no checkpoint code. `STEP:ATTEMPT` holds it after that step, until a signal."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import anyzero
from tests.support.parity import weights_of

SAMPLES, BATCH, SAVE_STEPS = 168, 12, 3
STEPS = SAMPLES // BATCH


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 1))


def new_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2)


def loss_on(model, indices):
    inputs = torch.sin(indices[:, None] * torch.arange(1.0, 8.0))
    return (model(inputs)[:, 0] - inputs.sum(1)).square().mean()


def main(holds=()):
    signals, attempt = [], int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    signal.signal(signal.SIGUSR1, lambda number, frame: signals.append(number))
    config = {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        "checkpoint": {"auto_dir": "run", "save_interval_steps": SAVE_STEPS},
    }
    config |= json.loads(os.environ.get("PYTHON_MORE_CONFIG", "{}"))
    model = new_model()
    engine, _, loader, _ = anyzero.initialize(
        model=model, optimizer=new_optimizer(model), training_data=range(SAMPLES), config=config
    )
    for indices in loader:
        facts = {"attempt": attempt, "ranks": engine.world_size, "step": engine.global_steps}
        with Path(f"samples{engine.global_rank}.jsonl").open("a") as log:
            print(json.dumps(facts | {"samples": indices.tolist()}), file=log)
        engine.backward(loss_on(engine, indices))
        engine.step()
        if engine.was_step_applied() and f"{engine.global_steps}:{attempt}" in holds:
            engine.wait_for_checkpoint()
            draft = Path(f"draft{engine.global_rank}")
            draft.write_text(os.environ["ANYZERO_JOB_FOLDER"])
            draft.rename(f"held{attempt}-{engine.global_rank}")
            while not signals:
                time.sleep(0.02)
    torch.save(weights_of(engine), f"weights{engine.global_rank}.pt")


if __name__ == "__main__":
    main(sys.argv[2:])
