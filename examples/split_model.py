"""Train one unmodified model with any mix of parallelism. It needs `pip install transformers`.

    torchrun --nproc-per-node 2 examples/split_model.py --tensor 2
    torchrun --nproc-per-node 2 examples/split_model.py --pipeline 2 --stage 3
    torchrun --nproc-per-node 4 examples/split_model.py --sequence 2 --experts 4

The ranks that the options leave over get different samples. A step has the same samples on any
mesh, so every command prints the losses of `python examples/split_model.py`.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import anyzero
from training import console_of, positive

SAMPLES_IN_A_STEP, MICRO_BATCH, LENGTH = 16, 2, 64
Batch = dict[str, torch.Tensor]


def config_of(args: argparse.Namespace) -> dict[str, Any]:
    config: dict[str, Any] = {
        "train_batch_size": SAMPLES_IN_A_STEP,
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
        "zero_optimization": {"stage": args.stage},
        "tensor_parallel": {"autotp_size": args.tensor},
        "sequence_parallel_size": args.sequence,
        "expert_parallel": {"autoep_size": args.experts},
    }
    if args.tensor > 1:  # this model's own tp_plan leaves its experts whole
        experts = [
            {"patterns": [r".*\.experts\.gate_up_proj"], "partition_type": "column"},
            {"patterns": [r".*\.experts\.down_proj"], "partition_type": "row"},
        ]
        config["tensor_parallel"]["partition_config"] = {"layer_specs": experts}
    if args.pipeline > 1:
        config["pipeline"] = {"split": True, "stages": args.pipeline}
    return config


def small_model() -> Qwen3MoeForCausalLM:
    """A mixture of experts that reads bytes."""
    torch.manual_seed(0)
    sizes = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        use_cache=False,
    )
    return Qwen3MoeForCausalLM(sizes)


def micro_batches(engine: anyzero.Engine, windows: torch.Tensor, step: int) -> list[Batch]:
    """This rank's share of a step. Ranks that split one model have the same `dp_rank`."""
    generator = torch.Generator().manual_seed(step)
    samples = windows[torch.randint(len(windows), [SAMPLES_IN_A_STEP], generator=generator)]
    share = samples.chunk(engine.dp_world_size)[engine.dp_rank].to(engine.device)
    return [{"input_ids": tokens, "labels": tokens} for tokens in share.split(MICRO_BATCH)]


def train_step(engine: anyzero.Engine, batches: list[Batch]) -> torch.Tensor:
    """Take one step, and return its mean loss over all ranks."""
    if hasattr(engine, "train_batch"):  # a pipeline orders the micro-batches itself
        mean: torch.Tensor = engine.train_batch(iter(batches))
        return mean
    total = torch.zeros((), device=engine.device)
    for batch in batches:
        loss = engine(**batch).loss
        engine.backward(loss)
        engine.step()
        total += loss.detach()
    anyzero.comm.all_reduce(total)
    return total / (len(batches) * engine.world_size)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tensor", type=positive, default=1, help="ranks that share each layer")
    parser.add_argument("--sequence", type=positive, default=1, help="and each sequence")
    parser.add_argument("--experts", type=positive, default=1, help="and each layer's experts")
    parser.add_argument("--pipeline", type=positive, default=1, help="stages to cut the model into")
    parser.add_argument("--stage", type=int, default=1, choices=range(4), help="of ZeRO")
    parser.add_argument("--steps", type=positive, default=10)
    args = parser.parse_args()

    model = small_model()
    parameters = model.num_parameters()
    engine, *_ = anyzero.initialize(model=model, config=config_of(args))
    console = console_of(engine)
    text = "\n".join(topics.values())  # Python's own reference manual
    windows = torch.tensor(list(text.encode())).unfold(0, LENGTH, 1)
    for step in range(args.steps):
        loss = train_step(engine, micro_batches(engine, windows, step))
        console.print(f"step {step}: loss {loss.item():.4f}")
    held = engine.footprint().weights // next(model.parameters()).element_size()
    console.print(f"Rank 0 keeps {held:,} of the model's {parameters:,} weights.")


if __name__ == "__main__":
    main()
