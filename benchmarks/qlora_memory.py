"""Measure how far a rank's peak memory grows as a Llama is loaded in 4 bits, for QLoRA at stage 3.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/qlora_memory.py

The peak covers `from_pretrained`, peft and `initialize`. The bound is the rank's shard plus the
largest unit, as the checkpoint has it in 16 bits. On the host, a thread samples the memory that is
not the checkpoint's mapped file, which the system can take back. It needs Linux, transformers, peft
and bitsandbytes.
"""

import argparse
import gc
import json
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

import anyzero
from anyzero.zero.owners import shape_of
from anyzero.zero.params.packed import Packed
from harness import join_ranks, kibibytes

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW"},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 10_000},
}


def write_llama(folder: str, width: int, layers: int, is_quantised: bool) -> None:
    transformers = import_module("transformers")
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": 8 * width}
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_attention_heads=8, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.view(-1, width).copy_(torch.randn(width))
    model.save_pretrained(folder)
    if is_quantised:
        load(folder, is_quantised=False).save_pretrained(f"{folder}/quantised")


def load(folder: str, is_quantised: bool) -> Any:
    transformers = import_module("transformers")
    from_pretrained = partial(transformers.LlamaForCausalLM.from_pretrained, dtype=torch.bfloat16)
    if is_quantised:
        return from_pretrained(f"{folder}/quantised")
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return from_pretrained(folder, quantization_config=four_bits)


def start(folder: str, args: argparse.Namespace) -> Any:
    peft = import_module("peft")
    with anyzero.zero.Init(enabled=not args.whole):
        model = load(folder, args.quantised)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    return anyzero.initialize(model=model, config=CONFIG)[0]


def with_growth(work: Callable[[], Any], accelerator: Any) -> tuple[Any, int]:
    """Its result, and the most bytes that it added."""
    gc.collect()
    accelerator.empty_cache()
    if accelerator.device_name() != "cpu":
        accelerator.reset_peak_memory_stats()
        before = accelerator.memory_allocated()
        return work(), accelerator.max_memory_allocated() - before

    def in_use() -> int:
        return (kibibytes("status", "RssAnon") + kibibytes("status", "RssShmem")) << 10

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(in_use())

    samples, done = [in_use()], threading.Event()
    threading.Thread(target=sample, daemon=True).start()
    result = work()
    done.set()
    return result, max(samples) - samples[0]


def measure(
    width: int, layers: int, args: argparse.Namespace, accelerator: Any
) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=args.folder) as own:
        dist.broadcast_object_list(folders := [own])
        if dist.get_rank() == 0:
            write_llama(own, width, layers, args.quantised)
        dist.barrier()
        engine, growth = with_growth(partial(start, folders[0], args), accelerator)
    model, ranks = engine.module.get_base_model(), dist.get_world_size()
    sizes = {p: shape_of(p).numel() * p.itemsize for p in model.parameters()}
    linear = [m for m in model.modules() if isinstance(getattr(m, "weight", None), Packed)]
    weights = sum(m.in_features * m.out_features for m in linear if not hasattr(m, "base_layer"))
    shard, unit = sum(sizes.values()) / ranks, 2 * max(weights / layers, 8 * width * width)
    packed: list[Any] = [t for t in (*sizes, *model.buffers()) if isinstance(t, Packed)]
    kept = sum(t.nbytes or t.partition_numel() * t.itemsize for t in packed)
    return {
        "model_mib": round(sum(sizes.values()) / 2**20),
        "shard_mib": round(shard / 2**20),
        "largest_unit_mib": round(unit / 2**20),
        "growth_mib": growth >> 20,
        "ratio": round(growth / (shard + unit), 2),
        "bytes_a_weight_times_ranks": round(kept * ranks / weights, 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--quantised", action="store_true", help="load a checkpoint in 4 bits")
    parser.add_argument("--whole", action="store_true", help="shard it only in initialize")
    parser.add_argument("--folder", help="where every rank can read the checkpoint")
    args, accelerator = parser.parse_args(), join_ranks()[0]
    measure(64, 1, args, accelerator)  # so that imports and start-up are not counted
    report = {"rank": dist.get_rank(), **measure(args.width, args.layers, args, accelerator)}
    print(json.dumps(report) + "\n", end="", flush=True)  # in one write, so that lines do not mix
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
