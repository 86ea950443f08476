"""Plain PyTorch models that are given a plan train with split tensors as they do in one process."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from anyzero import checkpointing
from anyzero.optim.classes import Muon
from tests.parallel.plain_model import Decoder, job_for, mixture_of
from tests.parallel.support import assert_matches, run_jobs, run_steps, train_reference
from tests.support.parity import adamw, weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

SGD = replace(job_for(), steps=3)
ADAMW = replace(SGD, optimizer=adamw, accumulation=2)
RECOMPUTED = {
    "torch's": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "ours": checkpointing.checkpoint,
}


def muon(model):
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2]
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    return Muon(
        [{"params": matrices, "use_muon": True}, {"params": rest, "use_muon": False, "eps": 1e-2}]
    )


def adafactor(model):
    # The keys' bias has only rounding for a gradient, which a smaller eps would blow up.
    return torch.optim.Adafactor(model.parameters(), lr=0.05, eps=(1e-4, 1e-3))


def with_config(job, **keys):
    return replace(job, config=job.config | keys)


def offloaded(job, stage):
    zero = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    zero = zero if stage == 3 else {"offload_optimizer": {"device": "cpu"}}
    return replace(with_config(job, zero_optimization=zero), stage=stage)


def recomputed(job, how, stage=3):
    return replace(job, model=partial(job.model, call=RECOMPUTED[how]), stage=stage)


def clipped(job, data_ranks):
    """The job with a limit that clips some steps and not others, since clipping hides a scale."""
    norms = train_reference(job, data_ranks)[0].norms
    job = replace(job, clipping=(min(norms) + max(norms)) / 2)
    norms = train_reference(job, data_ranks)[0].norms
    assert min(norms) < job.clipping < max(norms)
    return job


def test_two_tensor_ranks_with_two_replicas(subtests):
    jobs = {
        "sgd": replace(clipped(SGD, 2), stage=2),
        "adamw, recomputed": recomputed(ADAMW, "torch's"),
        "four ranks for two key-value heads": job_for(4, heads=6, key_heads=2),
        "muon": replace(SGD, optimizer=muon, stage=3),
        "adafactor": replace(SGD, optimizer=adafactor),
    }
    run_jobs(subtests, "shm", 4, jobs)


@pytest.mark.sweep
@pytest.mark.parametrize("setup", ["shm", "gloo", "sim"])
@pytest.mark.parametrize(("ranks", "size"), [(2, 2), (4, 2), (4, 4)])
def test_every_stage_and_option(subtests, setup, ranks, size):
    plain, accumulating = (
        with_config(clipped(job, ranks // size), tensor_parallel={"autotp_size": size})
        for job in (SGD, ADAMW)
    )
    jobs = plain.at_stages("sgd") | accumulating.at_stages("adamw")
    jobs |= replace(plain, optimizer=adafactor).at_stages("adafactor")
    in_16_bits = {"tolerance": 1e-2} if setup == "sim" else {}  # as Muon computes on a device
    jobs |= replace(plain, optimizer=muon, **in_16_bits).at_stages("muon")
    jobs |= {f"offloaded, stage {stage}": offloaded(accumulating, stage) for stage in (2, 3)}
    jobs |= {f"recomputed, {how}": recomputed(plain, how) for how in RECOMPUTED}
    jobs["bf16"] = replace(with_config(plain, bf16={"enabled": True}), tolerance=3e-2, stage=3)
    scenarios = {f"overflow, stage {stage}": partial(overflow, size, stage) for stage in range(4)}
    run_jobs(subtests, setup, ranks, jobs)
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check_overflow)


def fp16_job(size, stage):
    job = with_config(
        job_for(size), fp16={"enabled": True, "initial_scale_power": 8, "hysteresis": 1}
    )
    return replace(job, stage=stage, tolerance=1e-2)


def overflow(size, stage):
    """Only the last rank's part of one weight overflows. Then training goes on as if it had not."""
    job = fp16_job(size, stage)
    engine = job.new_engine()
    before, is_last = weights_of(engine), dist.get_rank() == dist.get_world_size() - 1
    hook = engine.blocks[0].mlp.up.weight.register_hook(lambda g: g * torch.inf if is_last else g)
    run_steps(job, engine, [0])
    hook.remove()
    assert (engine.skipped_steps, engine.optimizer.loss_scale) == (1, 2**7)
    torch.testing.assert_close(weights_of(engine), before, rtol=0, atol=0)
    return job, run_steps(job, engine, range(job.steps))


def check_overflow(name, results):
    assert_matches(results[0][0], [outcome for _, outcome in results])


class Flat(nn.Module):
    """Two pairs of layers in one module, between which are parameters that no plan mentions."""

    tp_plan: ClassVar = {
        "layers.0": "colwise",
        "layers.2": "rowwise",
        "up": "colwise",
        "down": "rowwise",
    }

    def __init__(self):
        super().__init__()
        self.embed, self.up = nn.Embedding(61, 8), nn.Linear(8, 11)
        self.gain, self.shift = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.randn(11))
        self.down, self.norm = nn.Linear(11, 8), nn.LayerNorm(8)
        self.layers = nn.Sequential(nn.Linear(8, 7), nn.PReLU(), nn.Linear(7, 8))

    def forward(self, tokens):
        x = self.embed(tokens)
        x = self.norm(x + self.down(torch.tanh(self.gain * self.up(x) + self.shift)))
        return self.layers(x).square().mean()


class Separate(Decoder):
    """Every layer takes and gives whole activations."""

    tp_plan: ClassVar = {
        "embed": "embedding_colwise",
        "lm_head": "rowwise_split_input",
        "blocks.*.attention.qkv": "colwise_rep",
        "blocks.*.mlp.down": "rowwise",
        "blocks.*.norm": "sequence_parallel",
    }


class OtherStyles(Decoder):
    """The rest of transformers' styles."""

    tp_plan: ClassVar = {
        "embed": "embedding_rowwise",
        "blocks.*.attention": "local_params",
        "blocks.*.attention.qkv": "unit_colwise",
        "blocks.*.attention.norm": "replicated_with_grad_allreduce",
        "blocks.*.attention.out": "unit_rowwise",
        "blocks.*.mlp.down": "rowwise_rep",
        "blocks.*.norm": "replicate",
    }


class Chunked(Decoder):
    """It makes its logits a sample at a time, and again in backward, to save their memory."""

    def forward(self, tokens, reads_weights=False):
        def loss_of(x, targets):
            head = self.lm_head
            logits = functional.linear(x, head.weight, head.bias) if reads_weights else head(x)
            return functional.cross_entropy(logits, targets)

        x = self.blocks[1](self.blocks[0](self.embed(tokens[:, :-1])))
        return sum(self.call(loss_of, *pair) for pair in zip(x, tokens[:, 1:], strict=True)) / 2


def reading_weights(model, tokens):
    return model(tokens, reads_weights=True)


def test_other_models_and_plans(subtests):
    by_specs = [
        {"patterns": [r".*\.qkv\.weight$"], "shape": [[24, 12, 12], -1], "partition_dim": 0},
        {"patterns": [r".*\.out\.weight$"], "partition_type": "ROW"},
        {"patterns": [r"blocks\.0\.mlp\..*"], "partition_type": "skip"},
        {"patterns": [".*"], "partition_type": "skip", "model_types": ["other"]},
    ]
    jobs = {
        "one flat module": replace(job_for(), model=Flat, stage=3),
        "no regions": replace(job_for(), model=Separate, stage=3),
        "layer specs": job_for(section={"partition_config": {"layer_specs": by_specs}}),
        "grains": job_for(section={"tp": {"tp_grain_size": 3}}),
        "a whole vocabulary": job_for(section={"vocab_parallel_lm_head": False}),
        "a fused loss that reads the head's weight": replace(job_for(), loss=reading_weights),
        "the same at stage 3": replace(job_for(), loss=reading_weights, stage=3),
        "other styles": replace(job_for(), model=OtherStyles),
        "interleaved experts": replace(job_for(), model=mixture_of, stage=3),
        "experts to add up": replace(job_for(), model=partial(mixture_of, style="all_reduce")),
    }
    for how in ("torch's", "reentrant"):
        chunked = recomputed(replace(job_for(), model=Chunked), how)
        jobs[f"a recomputed loss, {how}"] = chunked
        jobs[f"one that reads the weight, {how}"] = replace(chunked, loss=reading_weights)
    run_jobs(subtests, "shm", 2, jobs)
