"""The training script that tuning.py tunes. It knows nothing of the tuner.

Given several configs, it trains a model with each, a step at a time in turn, and prints the seconds
of every step.
"""

import argparse
import json
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import anyzero


class Transformer(nn.Module):
    """A wide encoder on short sequences. Its memory is mostly weights and optimizer state."""

    def __init__(self, depth: int = 3, width: int = 384) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 6, 4 * width, 0, "gelu", batch_first=True)
                for _ in range(depth)
            )
        )

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.embed(tokens)))
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    @staticmethod
    def batch(size: int) -> Tensor:
        return torch.randint(256, (size, 8))


class ImageBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.norm = nn.GroupNorm(1, channels)
        self.up = nn.Conv2d(channels, 4 * channels, 1)
        self.down = nn.Conv2d(4 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = x + self.down(F.gelu(self.up(self.norm(self.mix(x)))))
        return output


class ConvNet(nn.Module):
    """A narrow ConvNeXt on small images. Its memory is mostly activations."""

    def __init__(self, depth: int = 6, channels: int = 32) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 2, stride=2)
        self.blocks = nn.Sequential(*(ImageBlock(channels) for _ in range(depth)))
        self.hidden, self.head = nn.Linear(16 * channels, 2048), nn.Linear(2048, 1000)

    def forward(self, images: Tensor) -> Tensor:
        features = F.adaptive_avg_pool2d(self.blocks(self.stem(images)), 4).flatten(1)
        labels = torch.zeros(len(images), dtype=torch.int64, device=images.device)
        return F.cross_entropy(self.head(F.gelu(self.hidden(features))), labels)

    @staticmethod
    def batch(size: int) -> Tensor:
        return torch.randn(size, 3, 56, 56)


MODELS: dict[str, type[Transformer | ConvNet]] = {"transformer": Transformer, "convnet": ConvNet}


def seconds_of_step(engine: anyzero.Engine) -> float:
    start = time.perf_counter()
    for _ in range(engine.gradient_accumulation_steps()):
        batch = engine.module.batch(engine.train_micro_batch_size_per_gpu())  # type: ignore[operator]
        engine.backward(engine(batch.to(engine.device)))
        engine.step()
    anyzero.get_accelerator().synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("configs", nargs="+")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    engines = [
        anyzero.initialize(model=MODELS[args.model](), config=config)[0] for config in args.configs
    ]
    rounds = [[seconds_of_step(engine) for engine in engines] for _ in range(args.steps)]
    if engines[0].global_rank == 0:
        print(json.dumps(rounds))


if __name__ == "__main__":
    main()
