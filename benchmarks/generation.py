"""Time greedy `generate` on a stage-3 Llama against the plain model, and print a table.

    python benchmarks/generation.py --deepspeed-python .venv-deepspeed/bin/python

Every rank generates at once, with the plain model and with the sharded one in turn. The time
includes gathering. `gathered` is the same call inside `GatheredParameters`, as TRL makes it.
The target is 0.9 of the plain model's tokens a second. That Python needs transformers too.
"""

import argparse
import copy
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from engines import DTYPES, zero_config
from harness import Report, join_ranks, report_from, workload_parser

TARGET = 0.9
VOCABULARY = 8192


def llama(args: argparse.Namespace) -> Any:
    transformers = import_module("transformers")
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=args.width,
        intermediate_size=args.width * 11 // 4,
        num_hidden_layers=args.layers,
        num_attention_heads=max(1, args.width // 64),
        eos_token_id=None,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval()


def measure(args: argparse.Namespace) -> Report:
    accelerator, device = join_ranks(args.library)
    library, model = import_module(args.library), llama(args)
    plain = copy.deepcopy(model).to(device, DTYPES[args.dtype])
    optimizer = torch.optim.AdamW(model.parameters())
    config = {key: value for key, value in zero_config(args).items() if key != "optimizer"}
    engine = library.initialize(model=model, optimizer=optimizer, config=config)[0]
    data = torch.Generator().manual_seed(dist.get_rank())
    prompt = torch.randint(VOCABULARY, (args.batch, args.length), generator=data).to(device)

    def generate(model: Any, count: int) -> Any:
        return model.generate(prompt, max_new_tokens=count, do_sample=False, pad_token_id=0)

    def generate_gathered(count: int) -> Any:
        with library.zero.unwrap_model_for_generation(engine):
            return generate(model, count)

    def timed(way: Callable[[int], Any], count: int) -> tuple[float, Any]:
        dist.barrier()
        start = time.perf_counter()
        tokens = way(count).cpu()
        accelerator.synchronize()
        dist.barrier()
        return args.batch * count / (time.perf_counter() - start), tokens

    ways: dict[str, Callable[[int], Any]] = {
        "plain": lambda count: generate(plain, count),
        "generate": lambda count: generate(model, count),
        "gathered": generate_gathered,
    }
    counts = dict.fromkeys(ways, args.tokens)
    if args.library == "deepspeed":  # which gathers for every token, so a few tell the rate
        counts["generate"] = max(2, args.tokens // 8)
    for way in ways.values():
        way(args.warmup)
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(args.steps):
        outputs = {}
        for name, way in ways.items():
            rate, outputs[name] = timed(way, counts[name])
            rates[name].append(rate)
        for tokens in outputs.values():
            if not torch.equal(tokens, outputs["plain"][:, : tokens.shape[1]]):
                raise SystemExit("The tokens are not the plain model's.")
    return {
        "parameters": sum(parameter.numel() for parameter in plain.parameters()),
        "plain": round(median(rates["plain"]), 1),
        **{
            name: round(median(a / b for a, b in zip(rates[name], rates["plain"], strict=True)), 3)
            for name in ("generate", "gathered")
        },
    }


def compare() -> None:
    from rich.console import Console

    from anyzero import get_accelerator
    from harness import preferred_dtype
    from launching import WITHOUT_SHARED_MEMORY, has_deepspeed, run_on_ranks
    from results import markdown_table

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--deepspeed-python", type=Path, help="a Python that has DeepSpeed")
    parser.add_argument("--ranks", type=int, default=2)
    args, options = parser.parse_known_args()

    own = Path(sys.executable)
    cases: dict[str, tuple[str, Path, dict[str, str]]] = {"anyzero": ("anyzero", own, {})}
    if get_accelerator().device_type == "cpu":
        cases["anyzero on gloo"] = "anyzero", own, WITHOUT_SHARED_MEMORY
    if has_deepspeed(args.deepspeed_python):
        cases["DeepSpeed"] = "deepspeed", args.deepspeed_python, {}
    table = markdown_table("Engine", "Plain tokens/s", "generate / plain", "gathered / plain")
    misses = []
    for name, (library, python, variables) in cases.items():
        arguments = [f"--library={library}", f"--dtype={preferred_dtype()}", *options]
        report = run_on_ranks(Path(__file__).name, arguments, args.ranks, python, variables)
        table.add_row(name, *(str(report[key]) for key in ("plain", "generate", "gathered")))
        if library == "anyzero" and min(report["generate"], report["gathered"]) < TARGET:
            misses.append(name)
    Console(width=200).print(f"{report['parameters']:,} parameters, {args.ranks} ranks.", table)
    if misses:
        sys.exit(f"Below the target of {TARGET}: {', '.join(misses)}.")


if __name__ == "__main__":
    if "LOCAL_RANK" not in os.environ:
        compare()
    else:
        sizes = {"width": 256, "layers": 6, "batch": 4, "tokens": 128, "steps": 5}
        parser = workload_parser(__doc__, **sizes)
        parser.add_argument("--library", choices=["anyzero", "deepspeed"], default="anyzero")
        report_from(measure, parser)
