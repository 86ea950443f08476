"""Train a model with any kind of parallelism and in one process, and compare the two.

    job = Job(model=partial(tiny_model, "qwen3"), config={"tensor_parallel": {"autotp_size": 2}})
    assert_matches(job, run_on("shm", 4, train, job))

For many jobs on one set of ranks, there is `run_jobs`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

import anyzero
from tests.support.parity import sgd, weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

SAMPLES, LENGTH = 2, 10


def tiny_model(architecture="llama", **settings):
    from tests.parallel import tiny  # transformers takes seconds to import

    return tiny.tiny_model(architecture, **settings)


def tokens_for(step, micro_step, data_rank):
    """Tokens of the tiny models' vocabulary, but for the special ones."""
    generator = torch.Generator().manual_seed(10_000 * step + 100 * micro_step + data_rank)
    return torch.randint(3, 61, (SAMPLES, LENGTH), generator=generator)


def causal_loss(model, tokens):
    """`model` is the engine, or the plain model."""
    return model(input_ids=tokens, labels=tokens).loss


@dataclass(frozen=True)
class Job:
    model: Callable = tiny_model
    config: dict = field(default_factory=dict)
    """Top-level keys, such as those that split the model. `zero_optimization` is merged."""
    mesh: dict | None = None
    stage: int = 1
    optimizer: Callable = sgd
    accumulation: int = 1
    clipping: float = 0.0
    steps: int = 2
    batch: Callable = tokens_for
    loss: Callable = causal_loss
    run_step: Callable | None = None
    """In place of `forward`, `backward` and `step`: from the engine and its data rank's
    micro-batches to their mean loss."""
    tolerance: float = 2e-4

    def new_model(self, seed=0):
        torch.manual_seed(seed)
        return self.model()

    def new_engine(self, **arguments):
        zero = {"stage": self.stage, "stage3_param_persistence_threshold": 0}
        config = {
            "train_micro_batch_size_per_gpu": SAMPLES,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": self.clipping,
            **self.config,
            "zero_optimization": zero | self.config.get("zero_optimization", {}),
        }
        model = self.new_model()
        arguments |= {"optimizer": self.optimizer(model), "config": config, "mesh": self.mesh}
        return anyzero.initialize(model=model, **arguments)[0]

    def at_stages(self, name, stages=(0, 1, 2, 3)):
        """This job at each stage, by name, for `run_jobs`."""
        return {f"{name}, stage {stage}": replace(self, stage=stage) for stage in stages}


class Outcome(NamedTuple):
    """What one rank saw. Its losses are its own data rank's, and its weights are unsplit."""

    data_rank: int
    data_ranks: int
    losses: list
    norms: list
    weights: dict


def run_steps(job, engine, steps):
    losses, norms = [], []
    for step in steps:
        batches = [job.batch(step, i, engine.dp_rank) for i in range(job.accumulation)]
        batches = [b.to(engine.device) if torch.is_tensor(b) else b for b in batches]
        losses.append(float((job.run_step or partial(_run_step, job.loss))(engine, batches)))
        norms.append(engine.get_global_grad_norm())
    return Outcome(engine.dp_rank, engine.dp_world_size, losses, norms, weights_of(engine))


def _run_step(loss_of, engine, batches):
    total = 0.0
    for batch in batches:
        engine.backward(loss := loss_of(engine, batch))
        engine.step()
        total += loss.detach().float() / len(batches)
    return total


def train(job):
    engine = job.new_engine()
    outcome = run_steps(job, engine, range(job.steps))
    engine.destroy()
    return outcome


def train_reference(job, data_ranks):
    """Each data rank's outcome in one process of plain PyTorch, in fp32."""
    model = job.new_model()
    optimizer = job.optimizer(model)
    losses, norms = [[0.0] * job.steps for _ in range(data_ranks)], []
    for step in range(job.steps):
        for micro_step in range(job.accumulation):
            for rank in range(data_ranks):
                loss = job.loss(model, job.batch(step, micro_step, rank)) / job.accumulation
                (loss / data_ranks).backward()
                losses[rank][step] += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), job.clipping or float("inf"))
        norms.append(norm.item())
        optimizer.step()
        optimizer.zero_grad()
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return [Outcome(rank, data_ranks, own, norms, weights) for rank, own in enumerate(losses)]


def assert_matches(job, outcomes):
    """Each rank's losses, norms and weights are plain PyTorch's.

    Each tensor is judged by how far it has moved, so that a large one cannot hide a small one.
    """
    references = train_reference(job, outcomes[0].data_ranks)
    start, expected = dict(job.new_model().named_parameters()), references[0].weights
    moved = {name: (expected[name] - start[name]).norm().item() for name in expected}
    floor = 0.01 * max(moved.values())  # for a tensor whose gradient is only rounding
    close = partial(torch.testing.assert_close, rtol=job.tolerance, atol=0)
    for outcome in outcomes:
        close(outcome.losses, references[outcome.data_rank].losses)
        assert outcome.weights.keys() == expected.keys()
        for name, weight in outcome.weights.items():
            assert weight.shape == expected[name].shape, name
            error = (weight - expected[name]).norm().item() / max(moved[name], floor)
            assert error < 5 * job.tolerance, f"{name} is off by {error:.2g} of its change"
            assert torch.equal(weight, outcomes[0].weights[name]), f"{name} differs between ranks"
        close(outcome.norms, references[0].norms)
        assert outcome.norms == outcomes[0].norms


def run_jobs(subtests, setup, ranks, jobs, timeout=400):
    """Train and check each of a dict of jobs, on one set of ranks."""
    scenarios = {name: partial(train, job) for name, job in jobs.items()}

    def check(name, outcomes):
        assert_matches(jobs[name], outcomes)

    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check, timeout=timeout)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
