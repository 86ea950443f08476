"""Train a small GPT on Python's own documentation, with ZeRO stage 3. `make demo` runs it."""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch.optim.lr_scheduler import OneCycleLR

import anyzero
from gpt import Gpt
from training import console_of, memory_table, train, zero_config

CONTEXT, BATCH, LEARNING_RATE = 48, 12, 5e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--stage", type=int, default=3, choices=range(4))
    args = parser.parse_args()

    text = " ".join(" ".join(topics.values()).split())
    torch.manual_seed(0)
    model = Gpt(width=128, layers=4, heads=4, context=CONTEXT)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    engine, *_ = anyzero.initialize(
        model=model,
        config=zero_config(args.stage, BATCH, LEARNING_RATE),
        lr_scheduler=lambda optimizer: OneCycleLR(
            optimizer, LEARNING_RATE, args.steps, pct_start=0.15, cycle_momentum=False
        ),
    )
    console = console_of(engine)
    console.print(
        f"Training {parameters:,} parameters on {len(text):,} characters of Python's manual: "
        f"stage {args.stage}, {engine.world_size} {engine.device.type} rank(s), "
        f"{str(model.head.weight.dtype).removeprefix('torch.')}."
    )

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(engine(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    train(engine, loss_of, torch.tensor(list(text.encode())), CONTEXT + 1, args.steps)
    sample = model.complete("The class ", length=240)  # on every rank: each holds only a shard
    console.print(f"\n{sample}\n")
    console.print(memory_table(engine, parameters))


if __name__ == "__main__":
    main()
