"""A loop on Accelerate, which takes ZeRO's settings from `accelerate launch` or a plugin."""

import sys

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

from tests.clients.support import (
    ACCUMULATION,
    ADAM,
    BATCH,
    CLIP,
    MICRO,
    RANKS,
    RESUME_AT,
    STEPS,
    decaying,
    record,
    tokens,
)
from tests.support.models import LanguageModel

_SHARDED = {
    "stage": 3,
    "stage3_param_persistence_threshold": 100,
    "stage3_gather_16bit_weights_on_model_save": True,
}
_AUTO = dict.fromkeys(
    ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
)
PLUGINS = {
    "from-the-flags": {},
    "stage-1": {"zero_stage": 1},
    "stage-3": {
        "hf_ds_config": {"zero_optimization": _SHARDED, **_AUTO},
        "transformer_moe_cls_names": "Block",
    },
    "adam-offloaded": {"offload_optimizer_device": "cpu"},
    "adagrad-offloaded": {"offload_optimizer_device": "cpu"},
}


def new_model(seed=0):
    torch.manual_seed(seed)
    return LanguageModel(depth=3)


def new_optimizer(case, model):
    if case == "adagrad-offloaded":
        return torch.optim.Adagrad(model.parameters(), lr=0.02, eps=1e-5)
    return torch.optim.AdamW(model.parameters(), **ADAM)


def train(case, resumes):
    AcceleratorState._reset_state(reset_partial_state=False)  # as between two programs
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(**PLUGINS[case]) if PLUGINS[case] else None,
        gradient_accumulation_steps=ACCUMULATION,
        kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")],
    )
    model = new_model(seed=int(resumes))
    optimizer = new_optimizer(case, model)
    loader = DataLoader(tokens(), MICRO)
    scheduler = decaying(optimizer, STEPS * RANKS)  # Accelerate steps it once for each rank
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if resumes:
        accelerator.load_state(f"{case}/state")
        loader = accelerator.skip_first_batches(loader, RESUME_AT * ACCUMULATION)
    norms = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch))
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), CLIP))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and not resumes and len(norms) <= RESUME_AT:
            accelerator.save_state(f"{case}/state")  # each over the one before
    assert model.train_batch_size() == BATCH
    weights = accelerator.get_state_dict(model)
    accelerator.save(weights, f"{case}/{'resumed' if resumes else 'exported'}.pt")
    return {"norms": norms, "stage": model.zero_optimization_stage()}


if __name__ == "__main__":
    for case in sys.argv[1:]:
        record(case, first=train(case, resumes=False), second=train(case, resumes=True))
