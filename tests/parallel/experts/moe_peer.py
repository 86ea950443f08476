"""One script that trains `MoE` layers under DeepSpeed or under anyzero, on two ranks."""

import sys
from itertools import product

import torch
import torch.distributed as dist
from torch import nn

WIDTH, EXPERTS, TOKENS = 8, 4, (2, 20)
GATES = {
    "top-1": {"use_rts": False},
    "top-1, random selection": {},
    "top-1, jitter": {"noisy_gate_policy": "Jitter"},
    "top-1, sampled": {"noisy_gate_policy": "RSample"},
    "top-1, some unused": {},
    "top-1, residual": {"use_residual": True, "capacity_factor": 1.1},
    "top-2": {"k": 2, "top2_2nd_expert_sampling": False},
    "top-2, sampled": {"k": 2, "capacity_factor": 0.5},
    "top-2, least capacity": {"k": 2, "capacity_factor": 0.1, "min_capacity": 7},
    "top-3": {"k": 3, "capacity_factor": 0.75},
}


def new_layer(layer_class, arguments):
    """Each expert's weights follow from its number among all the experts."""
    torch.manual_seed(0)
    expert = nn.Sequential(nn.Linear(WIDTH, 12), nn.Tanh(), nn.Linear(12, WIDTH))
    layer = layer_class(WIDTH, expert, EXPERTS, 2, eval_capacity_factor=0.6, **arguments)
    built = layer.deepspeed_moe.experts.deepspeed_experts
    first = 0 if len(built) == EXPERTS else dist.get_rank() * len(built)
    for number, each in enumerate(built, first):
        torch.manual_seed(number)
        for parameter in each.parameters():
            nn.init.normal_(parameter, std=0.3)
    return layer


def run_case(library, layer_class, name, drops):
    """The results of three steps, and then of an evaluation."""
    layer = new_layer(layer_class, GATES[name] | {"drop_tokens": drops})
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    config = {"train_batch_size": 2, "gradient_clipping": 0.0}
    engine, results = library.initialize(model=layer, optimizer=optimizer, config=config)[0], []
    for step in range(4):
        torch.manual_seed(10 * step + dist.get_rank())
        x, is_used = torch.randn(*TOKENS, WIDTH), torch.rand(TOKENS).flatten() > 0.3
        engine.train(step < 3)
        output, loss, counts = engine(x, is_used.long() if "unused" in name else None)
        results.append((output.detach(), loss.detach(), counts))
        if step < 3:
            engine.backward((output - x).square().mean() + 0.1 * loss)
            engine.step()
    return results


def run_cases(library, layer_class):
    cases = product(GATES, (True, False))
    return {case: run_case(library, layer_class, *case) for case in cases}


if __name__ == "__main__":
    import deepspeed
    from deepspeed.moe.layer import MoE

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes a minute to compile
    deepspeed.init_distributed("gloo")
    torch.save(run_cases(deepspeed, MoE), f"{sys.argv[1]}/{dist.get_rank()}.pt")
