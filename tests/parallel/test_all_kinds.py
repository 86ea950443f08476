"""Every kind of parallelism in one job, with a resume on another mesh, against one process."""

import math
import random
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import pytest
import torch
import torch.distributed as dist

from anyzero.optim.classes import Muon
from tests.parallel.support import LENGTH, Job, assert_matches, run_jobs, run_steps, tiny_model
from tests.support.parity import adamw, sgd
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

SAMPLES_IN_A_STEP = 12
SCHEDULES = ("1f1b", "interleaved", "zero_bubble", "zero_bubble_v")


def muon(model):
    hidden = [p for p in model.model.layers.parameters() if p.dim() > 1]
    rest = [p for p in model.parameters() if not any(p is other for other in hidden)]
    groups = [
        {"params": hidden, "use_muon": True},
        {"params": rest, "use_muon": False, "eps": 0.01},
    ]
    return Muon(groups)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), lr=0.02, eps=(1e-3, 1e-3))


OPTIMIZERS = {"sgd": sgd, "adamw": adamw, "muon": muon, "adafactor": adafactor}


@dataclass(frozen=True)
class Layout:
    pp: int = 1
    dp: int = 1
    sp: int = 1
    tp: int = 1
    ep: int = 1
    stage: int = 1
    schedule: str = "1f1b"

    @property
    def ranks(self):
        return self.pp * self.dp * self.sp * self.tp

    @property
    def config(self):
        pipeline = {"split": True, "stages": self.pp, "schedule": self.schedule}
        return {
            "sequence_parallel_size": self.sp,
            "tensor_parallel": {"autotp_size": self.tp},
            "expert_parallel": {"enabled": self.ep > 1, "autoep_size": self.ep},
            "pipeline": pipeline if self.pp > 1 else {},
        }

    def __str__(self):
        sizes = [
            f"{axis}{n}" for axis in ("pp", "dp", "sp", "tp", "ep") if (n := vars(self)[axis]) > 1
        ]
        return " ".join([*sizes, f"stage {self.stage}", *[self.schedule] * (self.pp > 1)])


def draw_layout(generator, most_ranks):
    sizes = [s for s in product((1, 2, 3), repeat=4) if 1 < math.prod(s) <= most_ranks]
    # Meshes with several axes are where the faults are.
    pp, dp, sp, tp = generator.choices(sizes, [2 ** sum(n > 1 for n in s) for s in sizes])[0]
    ep = generator.choice([n for n in (1, 2, 2, 3, 4) if dp * sp % n == 0])
    return Layout(pp, dp, sp, tp, ep, generator.randrange(4), generator.choice(SCHEDULES))


def samples_of(data_ranks, step, micro_step, data_rank):
    """A step has the same samples on any mesh, in micro-batches of two."""
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(3, 61, (SAMPLES_IN_A_STEP, LENGTH), generator=generator)
    return tokens.split(2)[micro_step * data_ranks + data_rank]


def pipeline_step(engine, batches):
    return engine.train_batch(iter([{"input_ids": x, "labels": x} for x in batches]))


def on(layout, job):
    return replace(
        job,
        config=layout.config,
        stage=layout.stage,
        accumulation=SAMPLES_IN_A_STEP // (2 * layout.dp),
        batch=partial(samples_of, layout.dp),
        run_step=pipeline_step if layout.pp > 1 else None,
    )


@dataclass(frozen=True)
class Case:
    """Two steps on the first layout, and one more on the second."""

    job: Job
    first: Layout
    second: Layout


def draw_case(seed, most_ranks, **settings):
    generator = random.Random(seed)
    name, is_tied = generator.choice(list(OPTIMIZERS)), generator.random() < 0.5
    settings |= {"num_hidden_layers": 6, "tie_word_embeddings": is_tied}
    model = partial(tiny_model, "qwen3_moe", **settings)
    job = Job(model, optimizer=OPTIMIZERS[name], clipping=generator.choice([0, 1.0]), steps=3)
    first, second = draw_layout(generator, most_ranks), draw_layout(generator, most_ranks)
    title = f"seed {seed}, {name}{', tied' * is_tied}: {first}, then {second}"
    return title, Case(job, first, second)


@cache
def first_ranks(count):
    return None if count == dist.get_world_size() else dist.new_group(list(range(count)))


def train_and_resume(case, folder):
    outcomes = []
    for layout, steps in (case.first, range(2)), (case.second, range(2, 3)):
        job, group, outcome = on(layout, case.job), first_ranks(layout.ranks), None
        if dist.get_rank() < layout.ranks:
            engine = job.new_engine(process_group=group)
            if steps.start:
                engine.load_checkpoint(folder)
            outcome = run_steps(job, engine, steps)
            if not steps.start:
                engine.save_checkpoint(folder)
            engine.destroy()
        outcomes.append(outcome)
        dist.barrier()
    return outcomes


def check_case(case, results):
    """Each half is judged as a job of one data rank, whose loss is the mean of theirs."""
    halves = []
    for layout, outcomes in zip((case.first, case.second), zip(*results, strict=True), strict=True):
        outcomes = outcomes[: layout.ranks]
        losses = torch.tensor([outcome.losses for outcome in outcomes]).mean(0).tolist()
        halves.append([o._replace(data_rank=0, data_ranks=1, losses=losses) for o in outcomes])
    job, before = on(Layout(), case.job), halves[0][0]
    assert_matches(replace(job, steps=2), halves[0])
    joined = [
        after._replace(losses=before.losses + after.losses, norms=before.norms + after.norms)
        for after in halves[1]
    ]
    assert_matches(job, joined)


def run_cases(subtests, setup, ranks, cases, tmp_path):
    scenarios = {
        title: partial(train_and_resume, case, tmp_path / str(index))
        for index, (title, case) in enumerate(cases.items())
    }

    def check(title, results):
        check_case(cases[title], results)

    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check, timeout=1200)


def test_drawn_meshes_train_and_resume_on_others(subtests, tmp_path):
    run_cases(subtests, "shm", 8, dict(draw_case(seed, 8) for seed in range(2)), tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("setup", "ranks", "seeds"),
    [("shm", 8, range(2, 22)), ("gloo", 8, range(22, 26)), ("sim", 4, range(26, 32))],
    ids=["shm", "gloo", "sim"],
)
def test_many_drawn_meshes(subtests, tmp_path, setup, ranks, seeds):
    # The simulated device lacks an operator of transformers' grouped experts.
    settings = {"experts_implementation": "eager"} if setup == "sim" else {}
    cases = dict(draw_case(seed, ranks, **settings) for seed in seeds)
    if setup == "sim":  # on a device, Muon orthogonalises in fp16
        cases = {title: case for title, case in cases.items() if case.job.optimizer is not muon}
    run_cases(subtests, setup, ranks, cases, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "layout",
    [Layout(tp=2), Layout(sp=2), Layout(dp=2, tp=2), Layout(dp=2, sp=2), Layout(dp=2, sp=2, tp=2)],
    ids=str,
)
def test_tensors_and_sequences_with_each_optimizer_at_each_stage(subtests, layout):
    jobs = {}
    for name, optimizer in OPTIMIZERS.items():
        job = Job(config=layout.config, optimizer=optimizer, accumulation=2, clipping=1.0)
        jobs |= job.at_stages(name)
    run_jobs(subtests, "shm", layout.ranks, jobs)
