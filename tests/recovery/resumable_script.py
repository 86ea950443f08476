"""A training script with no checkpoint code. It lists the samples that it uses."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import anyzero
from tests.checkpoint.models import decay, new_model
from tests.checkpoint.support import adamw
from tests.launch.support import wait_until
from tests.support.parity import weights_of

SAMPLES, BATCH, EPOCHS = 24, 6, 2


def pause(folder):
    """Until the test has sent its signals."""
    (own := folder / f"pid{dist.get_rank()}").write_text(str(os.getpid()))
    own.rename(folder / f"paused{dist.get_rank()}")
    wait_until((folder / "go").exists)


def dataset():
    return torch.randint(37, (SAMPLES, 8), generator=torch.Generator().manual_seed(0))


def script(folder, pause_at=None):
    model = new_model()
    config = {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 20},
        "checkpoint": {"auto_dir": str(folder / "run")},
    }
    engine, _, loader, _ = anyzero.initialize(
        model=model,
        optimizer=adamw(model),
        lr_scheduler=decay,
        training_data=list(dataset()),
        config=config,
    )
    for _ in range(EPOCHS):
        for tokens in loader:
            if engine.global_steps == pause_at:
                pause(folder)
            with (folder / "used").open("a") as used:
                print(engine.global_steps, *tokens[0].tolist(), file=used)
            engine.backward(engine(tokens))
            engine.step()
    weights = weights_of(engine)
    if engine.global_rank == 0:
        torch.save(weights, folder / "weights.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    script(Path(sys.argv[1]), *map(int, sys.argv[2:]))
