"""One training step under each engine: forward, backward, clipping and AdamW."""

import json
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from workload import LanguageModel

Step = Callable[[torch.Tensor], torch.Tensor]

ADAMW: dict[str, Any] = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def zero_config(args: Namespace) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": args.batch,
        "gradient_clipping": 1.0,
        "steps_per_print": 10**9,
        "bf16": {"enabled": args.dtype == "bf16"},
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": args.stage, **json.loads(args.zero)},
    }


def zero_step(
    model: LanguageModel, args: Namespace, device: torch.device, library: str = "anyzero"
) -> Step:
    engine, *_ = import_module(library).initialize(
        model=model, model_parameters=model.parameters(), config=zero_config(args)
    )
    return step_of(engine)


def step_of(engine: Any) -> Step:
    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = engine(tokens)
        engine.backward(loss)
        engine.step()
        return loss

    return step


def fsdp2_step(model: LanguageModel, args: Namespace, device: torch.device) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if args.dtype == "bf16" else None)
    for unit in [*model.blocks, model]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=args.stage == 3, mp_policy=precision)
    return torch_step(model, device, autocast=False)


def ddp_step(model: LanguageModel, args: Namespace, device: torch.device) -> Step:
    wrapped = nn.parallel.DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
    return torch_step(wrapped, device, autocast=args.dtype == "bf16")


def torch_step(model: nn.Module, device: torch.device, autocast: bool) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss: torch.Tensor = model(tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def floor_step(model: LanguageModel, args: Namespace, device: torch.device) -> Step:
    """Forward and backward, with no communication and no optimizer."""
    model.to(device, DTYPES[args.dtype])
    for parameter in model.parameters():
        # Keeping the gradients would add page faults that an engine can avoid.
        parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(tokens)
        loss.backward()
        return loss

    return step


ENGINES: dict[str, Callable[[LanguageModel, Namespace, torch.device], Step]] = {
    "anyzero": zero_step,
    "deepspeed": partial(zero_step, library="deepspeed"),
    "fsdp2": fsdp2_step,
    "ddp": ddp_step,
    "floor": floor_step,
}
