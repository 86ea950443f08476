"""A stage 3 training step and the fused step on one device, each against its target."""

import argparse
import gc
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

import anyzero
import engines
from anyzero.hal.ops import AdamGroup, Chunk, SegmentTable, StepControl
from workload import VOCABULARY, LanguageModel

# It reads a bf16 gradient, reads and writes three fp32 tensors, and writes bf16 weights.
STEP_BYTES_PER_ELEMENT = 2 + 2 * 12 + 2
SEGMENTS = 12  # as in a transformer block


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The median of five rounds that follow a warm-up. The host runs ahead within a round."""
    accelerator, rounds = anyzero.get_accelerator(), []
    for _ in range(6):
        accelerator.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        accelerator.synchronize()
        rounds.append((time.perf_counter() - began) / repeats)
    return statistics.median(rounds[1:])


def time_copy(args: argparse.Namespace, device: torch.device) -> float:
    """Of a copy that reads and writes as many bytes as the fused step."""
    source = torch.randn(args.elements * STEP_BYTES_PER_ELEMENT // 8, device=device)
    return seconds(partial(torch.empty_like(source).copy_, source), args.repeats)


def time_kernels(args: argparse.Namespace, device: torch.device) -> tuple[float, float]:
    """Of the fused step alone, and with the norm that its clipping needs."""
    loaded = []
    for name in ("AdamBuilder", "NormBuilder"):
        builder = anyzero.get_accelerator().create_op_builder(name)
        if builder is None or not builder.is_compatible():
            raise RuntimeError(
                f"There is no kernel to time: {builder and builder.incompatibility()}"
            )
        loaded.append(builder.load())
    adam, norm = loaded
    master = torch.randn(args.elements, device=device)
    chunk = Chunk(
        master=master,
        gradient=torch.randn_like(master, dtype=torch.bfloat16),
        state=[torch.zeros_like(master), torch.zeros_like(master)],
        weights=master.bfloat16(),
    )
    edges = [args.elements * index // SEGMENTS for index in range(SEGMENTS + 1)]
    control = StepControl(
        segments=SegmentTable([(edges[i], edges[i + 1], i % 2) for i in range(SEGMENTS)], device),
        steps=torch.ones(SEGMENTS, dtype=torch.int32, device=device),
        scale=torch.ones(1, device=device),
        skip=torch.zeros(1, dtype=torch.bool, device=device),
    )
    step = partial(adam, chunk, control, [AdamGroup(1e-3, weight_decay=0.1), AdamGroup(1e-3)])

    def clip_and_step() -> None:
        totals = torch.zeros(2, device=device)
        norm(chunk.gradient, totals)
        torch.clamp(1 / (totals[:1].sqrt() + 1e-6), max=1, out=control.scale)
        step()

    return seconds(step, args.repeats), seconds(clip_and_step, args.repeats)


def time_torchs_optimizer(args: argparse.Namespace, device: torch.device) -> float:
    master = torch.randn(args.elements, device=device)
    gradient, weights = torch.randn_like(master, dtype=torch.bfloat16), master.bfloat16()
    master.grad = widened = torch.empty_like(master)
    optimizer = torch.optim.AdamW([master], fused=True, **engines.ADAMW)

    def step() -> None:
        widened.copy_(gradient)
        torch.nn.utils.clip_grad_norm_([master], 1.0)
        optimizer.step()
        weights.copy_(master)

    return seconds(step, args.repeats)


def training_step(
    args: argparse.Namespace, device: torch.device, stage: int | None
) -> Callable[[], object]:
    """With no stage, that of plain PyTorch."""
    gc.collect()  # of the last model
    torch.manual_seed(0)
    with device:
        model = LanguageModel(args.width, args.layers)
        tokens = torch.randint(VOCABULARY, (args.batch, args.length + 1))
    if stage is None:
        return partial(engines.torch_step(model, device, autocast=True), tokens)
    settings = argparse.Namespace(batch=args.batch, dtype="bf16", stage=stage, zero="{}")
    return partial(engines.zero_step(model, settings, device), tokens)


def profile_of(work: Callable[[], object], device: torch.device) -> str:
    with torch.profiler.profile() as profile:
        work()
        anyzero.get_accelerator().synchronize()
    orders = ["self_cpu_time_total", *(["self_device_time_total"] * (device.type != "cpu"))]
    return "\n".join(profile.key_averages().table(order, row_limit=15) for order in orders)


class Comparison(NamedTuple):
    """Two times, in seconds, and the most that their ratio may be."""

    name: str
    taken: float
    other: str
    baseline: float
    limit: float

    def is_met(self) -> bool:
        return self.taken <= self.limit * self.baseline

    def __str__(self) -> str:
        verdict = "within" if self.is_met() else "OVER"
        return (
            f"{self.name}: {1e3 * self.taken:.2f} ms; {self.other}: {1e3 * self.baseline:.2f} ms; "
            f"{self.taken / self.baseline:.2f}x, {verdict} {self.limit:.2f}x"
        )


def compare_training(args: argparse.Namespace, device: torch.device) -> Iterator[Comparison]:
    plain = seconds(training_step(args, device, None), args.repeats)
    step, name = training_step(args, device, 3), f"stage 3, {args.batch * args.length} tokens"
    yield (found := Comparison(name, seconds(step, args.repeats), "plain autocast", plain, 1.1))
    if not found.is_met():
        print(profile_of(step, device))


def compare_kernels(args: argparse.Namespace, device: torch.device) -> Iterator[Comparison]:
    copy, (step, clipped) = time_copy(args, device), time_kernels(args, device)
    name = f"fused step, {args.elements * STEP_BYTES_PER_ELEMENT / step / 1e9:.0f} GB/s"
    yield Comparison(name, step, "a copy of as many bytes", copy, 1 / 0.8)
    other, unfused = "torch's casts, clip and fused AdamW", time_torchs_optimizer(args, device)
    yield Comparison("norm and fused step", clipped, other, unfused, 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=1 << 28, help="of the optimizer's shard")
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=5, help="in each timed round")
    args = parser.parse_args()

    accelerator = anyzero.get_accelerator()
    device = torch.device(accelerator.current_device_name())
    print(f"{accelerator.device_model(accelerator.current_device())}, torch {torch.__version__}")
    are_met = True
    for compare in (compare_training, compare_kernels):
        try:
            for comparison in compare(args, device):
                print(comparison, flush=True)
                are_met &= comparison.is_met()
        except Exception:  # the other may still have figures to give
            traceback.print_exc()
            are_met = False
    sys.exit(not are_met)


if __name__ == "__main__":
    main()
