"""Run under DeepSpeed's interpreter on two ranks: train three steps, and save, for each case."""

import sys
from pathlib import Path

import torch

from tests.checkpoint.models import ADAMW, GLOBAL_BATCH, batch, decay, new_model, two_groups

STEPS = 3
CASES = {
    **{
        f"stage{stage}-{precision}": {
            "zero_optimization": {"stage": stage},
            "bf16": {"enabled": precision == "bf16"},
        }
        for stage in (1, 2, 3)
        for precision in ("fp32", "bf16")
    },
    "stage1-bf16-fp32-gradients": {
        "zero_optimization": {"stage": 1},
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
    },
    "stage2-fp16": {
        "zero_optimization": {"stage": 2},
        "fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 4},
    },
    "stage2-round-robin": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "stage2-aligned": {"zero_optimization": {"stage": 2, "parameter_alignment": True}},
    "stage2-elastic": {"zero_optimization": {"stage": 2, "elastic_checkpoint": True}},
    "stage3-sub-groups": {"zero_optimization": {"stage": 3, "sub_group_size": 500}},
}


def main(folder):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    deepspeed.init_distributed("gloo")
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it on any CPU
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    for name, config in CASES.items():
        model = new_model()
        engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.AdamW(two_groups(model), **ADAMW),
            lr_scheduler=decay,
            config={"train_batch_size": GLOBAL_BATCH, "gradient_clipping": 0, **config},
        )
        for step in range(STEPS):
            engine.backward(engine(batch(step, rank, ranks)))
            engine.step()
        engine.save_checkpoint(folder / name, client_state={"epoch": 7, "source": Path("data")})
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
        masters = {n: safe_get_full_fp32_param(p) for n, p in trained.items()}
        if rank == 0:
            torch.save(masters, folder / f"{name}.pt")
        engine.destroy()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
