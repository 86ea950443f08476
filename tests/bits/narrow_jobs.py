"""Train with narrow state under anyzero, and in one process that rounds at the same places.

The model's gradients are small integers times powers of two. So their sum is exact in any order
and dtype, and any stage or number of ranks must give the very same bits.
"""

import math
import zlib
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import nn

import anyzero
from anyzero.hal.ops import Noise
from anyzero.hal.ops.codec_reference import noise_words
from anyzero.optim.classes import Lion
from anyzero.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

SAMPLES, SEED = 6, 5
UNUSED_IN, OVERFLOWS_IN = 1, 2
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
OPTIMIZERS = {
    "adamw": (lambda p: torch.optim.AdamW(p, lr=1e-3, weight_decay=0.1), "exp_avg exp_avg_sq"),
    "lion": (lambda p: Lion(p, lr=1e-3, weight_decay=0.1), "exp_avg"),
    "adagrad": (lambda p: torch.optim.Adagrad(p, lr=0.01, initial_accumulator_value=0.25), "sum"),
    "momentum": (lambda p: torch.optim.SGD(p, lr=0.003, momentum=0.9), "momentum_buffer"),
    "sgd": (lambda p: torch.optim.SGD(p, lr=0.003), ""),
}


class Part(nn.Module):
    def __init__(self, *shapes):
        super().__init__()
        for index, shape in enumerate(shapes):
            self.register_parameter(f"p{index}", nn.Parameter(torch.randn(shape)))

    def forward(self, step, samples):
        return sum(_pull(parameter, step, samples) for parameter in self.parameters())


def _pull(parameter, step, samples):
    """Its gradient depends on the weights' signs, and spans ten octaves within each block."""
    count = parameter.numel()
    generator = torch.Generator().manual_seed(1000 * step + count)
    total = torch.randint(-3, 4, (2 * SAMPLES, count), generator=generator)[samples].sum(0)
    total = total * 2.0 ** -(torch.arange(count) * 7 % 11)
    if step == OVERFLOWS_IN and 0 in samples:
        total[0] = math.inf
    values = parameter.float().flatten()
    return (values * total.to(values.device) * values.detach().sign()).sum()


class Pulled(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Part((37, 19), (1,), (33,)) for _ in range(3))
        self.rare, self.kept = Part((5, 13)), Part((70,))

    def forward(self, step, samples):
        parts = [*self.blocks, self.kept, *([] if step == UNUSED_IN else [self.rare])]
        return sum(part(step, samples) for part in parts)


@dataclass(frozen=True)
class Job:
    state: str = "fp8"
    dtype: str | None = "bf16"
    narrow_masters: bool = True
    optimizer: str = "adamw"
    accumulation: int = 1
    stage: int = 3
    zero: dict = field(default_factory=dict)
    """More keys of `zero_optimization`."""

    @property
    def keys(self):
        return OPTIMIZERS[self.optimizer][1].split()

    def at(self, stage, **zero):
        return replace(self, stage=stage, zero=zero)

    def config(self):
        types = {"keep_in_fp32_modules": ["kept"], "rounding_seed": SEED}
        section = {"enabled": True, f"{self.dtype}_master_weights_and_grads": self.narrow_masters}
        if self.state == self.dtype == "bf16":
            section["bf16_optimizer_states"] = True
        else:
            types["optimizer_state_dtype"] = self.state
        if self.dtype == "fp16":
            section["loss_scale"] = 16
        zero = {"stage": self.stage, "stage3_param_persistence_threshold": 10, **self.zero}
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_allreduce_op": "sum",
            "gradient_clipping": 0,
            "data_types": types,
            "zero_optimization": zero,
            **({self.dtype: section} if self.dtype else {}),
        }

    def new_model(self):
        torch.manual_seed(0)
        model = Pulled()
        return model, OPTIMIZERS[self.optimizer][0](model.parameters())

    def new_engine(self):
        model, optimizer = self.new_model()
        return anyzero.initialize(model=model, optimizer=optimizer, config=self.config())[0]


def run_steps(engine, steps):
    rank, ranks = engine.dp_rank, engine.dp_world_size
    for step in steps:
        for micro_step in range(engine.gradient_accumulation_steps()):
            samples = [SAMPLES * micro_step + each for each in range(rank, SAMPLES, ranks)]
            engine.backward(engine(step, samples))
            engine.step()


def values_of(job, engine):
    """Every weight and every tensor of state, whole, by name."""
    values = {}
    for name, parameter in engine.module.named_parameters():
        values[name] = safe_get_full_fp32_param(parameter).cpu()
        for key in job.keys:
            values[f"{name}/{key}"] = safe_get_full_optimizer_state(parameter, key).float().cpu()
    return values


def train(job, steps=5):
    engine = job.new_engine()
    run_steps(engine, range(steps))
    assert engine.skipped_steps == 1
    values = values_of(job, engine)
    engine.destroy()
    return values


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def assert_matches_one_process(job, values, steps=5):
    """torch's arithmetic differs from a kernel's in the last digit, which tips a few roundings."""
    wanted = _train_in_one_process(job, steps)
    assert values.keys() == wanted.keys()
    for kind in ["", *job.keys]:
        names = [name for name in wanted if name.partition("/")[2] == kind]
        ours, theirs = (torch.cat([each[n].flatten() for n in names]) for each in (values, wanted))
        share = torch.isclose(ours, theirs, rtol=1e-4, atol=1e-12).float().mean()
        assert share > 0.995, f"only {share:.1%} of the {kind or 'weights'} are the same"


def _train_in_one_process(job, steps):
    model, optimizer = job.new_model()
    narrow = {
        name: job.dtype if job.narrow_masters and "kept" not in name else "fp32"
        for name, _ in model.named_parameters()
    }
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(DTYPES.get(narrow[name], torch.float32)).float()
    for applied, step in enumerate(step for step in range(steps) if step != OVERFLOWS_IN):
        (model(step, list(range(SAMPLES * job.accumulation))) / job.accumulation).backward()
        optimizer.step()
        for name, parameter in model.named_parameters():
            if parameter.grad is None:
                continue
            noise = Noise.of(SEED << 32 | applied, zlib.crc32(name.encode()))
            words = noise_words(noise, parameter.numel(), "cpu").long() % 2**32
            parameter.data = _rounded(parameter.data, narrow[name], words * 2**16 % 2**32)
            for key in job.keys:
                format = job.state
                if format == "fp8":
                    format = "e5m2" if key in ("exp_avg_sq", "sum") else "e4m3"
                state = optimizer.state[parameter]
                state[key] = _rounded(state[key], format, words)
                words = words * 0x2C1B3C6D % 2**32
        optimizer.zero_grad()
    values = {}
    for name, parameter in model.named_parameters():
        values[name] = parameter.data
        values |= {f"{name}/{key}": optimizer.state[parameter][key] for key in job.keys}
    return values


def _rounded(values, format, noise):
    """To the neighbour above with the chance that makes it right on average."""
    if format == "fp32":
        return values
    size = values.flatten().double().abs()
    shapes = {"bf16": (7, -126), "fp16": (10, -14), "e4m3": (3, -6), "e5m2": (2, -14)}
    mantissa_bits, lowest = shapes[format]
    if format in ("e4m3", "e5m2"):
        peaks = F.pad(size, (0, -len(size) % 32)).view(-1, 32).amax(1).repeat_interleave(32)
        lowest += (peaks[: len(size)].log2().ceil() - (8 if format == "e4m3" else 15)).clamp(-110)
    if format == "e5m2":
        size = size.maximum(2.0**lowest)
    spacing = 2.0 ** (size.log2().floor().clamp(min=lowest) - mantissa_bits)
    steps = (size / spacing + noise.double() / 2**32).floor()
    return (steps * spacing).float().view_as(values) * values.sign()
