"""Find how long a sequence trains under one cap on each process's memory, plainly and when split.

    python benchmarks/long_sequence.py

One plain PyTorch process tries ever longer sequences, until its peak passes the cap. Then ranks
with sequence parallelism, tiled MLPs and a tiled loss try multiples of the longest that fitted.
Neither checkpoints its layers. The peak is all of a process's resident memory, with shared pages
divided among the ranks, or on an accelerator the device's. The model is a small Llama in fp32, with
AdamW. The exit status is 1 if the ranks do not reach four times the length, or have another loss.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from itertools import count
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import anyzero
from harness import PeakMemory, Report, join_ranks
from launching import run_on_ranks

TARGET = 4
STRIDE = 128  # between the plain process's lengths

Step = Callable[[torch.Tensor], torch.Tensor]


def new_model(args: argparse.Namespace) -> Any:
    transformers = import_module("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=args.vocabulary,
        hidden_size=args.width,
        intermediate_size=args.width * 11 // 4,
        num_hidden_layers=args.layers,
        num_attention_heads=args.width // 64,
        num_key_value_heads=args.width // 128,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def plain_step(args: argparse.Namespace, device: torch.device) -> Step:
    model = new_model(args).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def split_step(args: argparse.Namespace, device: torch.device) -> Step:
    ulysses = import_module("anyzero.runtime.sequence_parallel.ulysses_sp")
    model, rank, ranks = new_model(args), dist.get_rank(), dist.get_world_size()

    def tiled_mlp(mlp: Any, x: torch.Tensor) -> Any:
        return ulysses.TiledMLP.apply(type(mlp).forward, mlp, x, math.ceil(x.size(1) / args.tile))

    def summed_loss(head: Any, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return cross_entropy(head(x), labels, reduction="sum")

    for layer in model.model.layers:
        layer.mlp.forward = MethodType(tiled_mlp, layer.mlp)
    mpu = ulysses.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", ranks, 1)
    config = {"train_batch_size": 1, "zero_optimization": {"stage": args.stage}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine = anyzero.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)[0]

    def step(tokens: torch.Tensor) -> torch.Tensor:
        inputs, labels = (x.tensor_split(ranks, 1)[rank] for x in (tokens[:, :-1], tokens[:, 1:]))
        states, tiles = model.model(inputs).last_hidden_state, math.ceil(labels.size(1) / args.tile)
        total: torch.Tensor = ulysses.TiledFusedLogitsLoss.apply(
            summed_loss, model.lm_head, states, labels, None, tiles, None, "sum"
        )
        share = total / (tokens.size(1) - 1)
        engine.backward(share)
        engine.step()
        return share.detach()

    return step


def search(args: argparse.Namespace) -> Report:
    """The peak at each length, up to the first that passes the cap."""
    accelerator, device = join_ranks()
    step = (split_step if args.lengths else plain_step)(args, device)
    memory, data = PeakMemory(accelerator), torch.Generator().manual_seed(0)

    def train(length: int) -> torch.Tensor:
        return step(torch.randint(args.vocabulary, (1, length + 1), generator=data).to(device))

    loss = train(STRIDE)  # which also makes the optimizer's state
    dist.all_reduce(loss)
    lengths: Iterable[int] = args.lengths or count(args.first, STRIDE)
    peaks = []
    for length in lengths:
        accelerator.empty_cache()
        memory.reset()
        train(length)
        peak = torch.tensor(memory.mebibytes(), device=device)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        peaks.append((length, int(peak)))
        if peak > args.cap:
            break
    return {"loss": loss.item(), "peaks": peaks}


def longest_in(report: Report, cap: int) -> tuple[int, int]:
    fitting: list[tuple[int, int]] = [(n, peak) for n, peak in report["peaks"] if peak <= cap]
    if not fitting:
        sys.exit(f"Nothing fits in {cap} MiB. The peaks were {report['peaks']}.")
    return fitting[-1]


def compare(args: argparse.Namespace) -> None:
    options = [*sys.argv[1:], "--search"]
    plain = run_on_ranks("long_sequence.py", options, 1)
    length, peak = longest_in(plain, args.cap)
    print(f"One plain process: {length:,} tokens in {peak:,} MiB. {STRIDE} more pass the cap.")
    # The plain process's true limit is somewhere below its first length that failed.
    limit = length + STRIDE
    lengths = [multiple * limit for multiple in args.multiples]
    split = run_on_ranks("long_sequence.py", [*options, "--lengths", *lengths], args.ranks)
    length, peak = longest_in(split, args.cap)
    print(f"{args.ranks} ranks with tiling: {length:,} tokens in {peak:,} MiB each.")
    print(f"Under a cap of {args.cap:,} MiB, that is at least {length / limit:g} times as long.")
    if not math.isclose(plain["loss"], split["loss"], rel_tol=1e-4):
        sys.exit(f"The first losses differ: {plain['loss']} and {split['loss']}.")
    sys.exit(length < TARGET * limit)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cap", type=int, default=1280, help="MiB for each process")
    parser.add_argument("--multiples", type=int, nargs="+", default=[TARGET])
    parser.add_argument("--first", type=int, default=1152, help="the plain process's first length")
    parser.add_argument("--tile", type=int, default=256, help="tokens in a tile")
    sizes = {"ranks": 2, "stage": 1, "vocabulary": 32_000, "width": 256, "layers": 6}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--search", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--lengths", type=int, nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.search:
        compare(args)
        return
    report = search(args)
    if dist.get_rank() == 0:
        print(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
