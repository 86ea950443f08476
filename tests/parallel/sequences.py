"""Batches for the tests of sequence parallelism, and a script that cuts them as DeepSpeed's do."""

from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import anyzero
from anyzero.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from tests.parallel.support import SAMPLES, Job, run_steps, tiny_model

LENGTH = 13  # which no number of ranks divides


def plain(step, micro_step, data_rank, length=LENGTH):
    generator = torch.Generator().manual_seed(10_000 * step + 100 * micro_step + data_rank)
    tokens = torch.randint(3, 61, (SAMPLES, length), generator=generator)
    return {"input_ids": tokens, "labels": tokens.clone()}


def prompted(*place):
    """The first rank's slice has nothing to predict."""
    batch = plain(*place)
    batch["labels"][:, :9] = -100
    return batch


def padded(*place):
    batch, mask = plain(*place), torch.ones(SAMPLES, LENGTH, dtype=torch.long)
    mask[0, :5], mask[1, -4:] = 0, 0
    batch["labels"][mask == 0] = -100
    batch["labels"][0, 5] = -100  # which a pad would predict
    return batch | {"attention_mask": mask}


def packed(*place):
    """On two ranks, the second sample's documents meet just where the slices do."""
    documents = [(3, 6, 4), (7, 6)]
    positions = [torch.cat([torch.arange(n) for n in lengths]) for lengths in documents]
    return plain(*place) | {"position_ids": torch.stack(positions)}


def masked_by_head(*place):
    """A 4-D mask in which each of four heads hides other tokens."""
    hidden = (
        torch.rand(SAMPLES, 4, LENGTH, LENGTH, generator=torch.Generator().manual_seed(1)) < 0.4
    )
    allowed = (~hidden | torch.eye(LENGTH, dtype=torch.bool)).tril()
    return plain(*place) | {"attention_mask": torch.where(allowed, 0.0, -1e9)}


def on_device(batch, model):
    return {name: value.to(model.device) for name, value in batch.items()}


def own_loss(model, batch, **options):
    return model(**on_device(batch, model), **options).loss


def loss_from_logits(model, batch):
    """With a term that reads a weight itself, which every rank of a group then has whole."""
    batch = on_device(batch, model)
    labels = batch.pop("labels")
    logits = model(**batch).logits
    loss = cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    return loss + 0.01 * model.model.norm.weight.square().sum()


def job_of(size, architecture="llama", settings=None, config=None, **fields):
    """A job that only `sequence_parallel_size` splits."""
    fields = {"model": partial(tiny_model, architecture, **settings or {})} | fields
    config = {"sequence_parallel_size": size} | (config or {})
    return Job(config=config, **{"batch": plain, "loss": own_loss} | fields)


def own_slice(batch, rank, ranks):
    batch = dict(batch)
    batch["shift_labels"] = torch.nn.functional.pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
    return {
        name: value.tensor_split(ranks, 2 if value.dim() == 4 else 1)[rank].contiguous()
        for name, value in batch.items()
    }


def share_of_loss(engine, batch, group):
    """This rank's own loss, weighted by its share of the labels, as Trainer does."""
    own = on_device(own_slice(batch, dist.get_rank(group), dist.get_world_size(group)), engine)
    weight = (own["shift_labels"] != -100).sum() / (batch["labels"][:, 1:] != -100).sum().item()
    loss = engine(**own, labels=own["shift_labels"]).loss
    return torch.where(weight > 0, loss, 0.0) * weight


def step_on_slices(group, engine, batches, share_of=share_of_loss):
    total = torch.zeros(1, device=engine.device)
    for batch in batches:
        engine.backward(share := share_of(engine, batch, group))
        engine.step()
        total += share.detach() / len(batches)
    anyzero.comm.all_reduce(total, group=group)
    return total.item()


def train_on_slices(job):
    """The same job in DeepSpeed's way: the model is registered by name, and is given slices."""
    config = dict(job.config)
    size = config.pop("sequence_parallel_size")
    mpu = UlyssesSPAttentionHF.register_with_transformers("a/path", "sdpa", size, SAMPLES)
    step = partial(step_on_slices, mpu.get_sequence_parallel_group())
    job = replace(job, config=config, run_step=step)
    engine = job.new_engine(mpu=mpu)
    outcome = run_steps(job, engine, range(job.steps))
    engine.destroy()
    return outcome
