"""Scripts with no checkpoint code stop on three ranks, go on with two, and then start again."""

import itertools
import multiprocessing
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from anyzero.compat.scripts import RepeatingLoader
from anyzero.errors import AnyzeroError, AnyzeroWarning, CheckpointError, ConfigError
from tests.data.support import (
    RATE,
    Regressor,
    assert_same_weights,
    batches_of,
    finish,
    regressed,
    samples,
    start,
)
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on

EPOCHS = 4
SIZES = {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2}


class Stopped(Exception):
    pass


@dataclass
class Trainer:
    """The body of a script's loop, which is stopped after a given step."""

    engine: object
    loader: object
    steps: int
    stop: int | None
    used: list = field(default_factory=list)
    fillers: int = 0

    def __call__(self, batch, backward=None):
        if self.loader.loss_weight:
            self.used += [(self.engine.global_steps, n) for n in batch["number"].tolist()]
        else:
            self.fillers += 1
        (backward or self.engine.backward)(self.engine(**batch))
        self.engine.step()
        self.check()

    def check(self):
        if self.engine.global_steps == self.stop:
            raise Stopped


def by_epochs(train):
    for _ in range(EPOCHS):
        for batch in train.loader:
            train(batch)


def with_set_epoch_from_one(train):
    for epoch in range(1, EPOCHS + 1):
        train.loader.sampler.set_epoch(epoch)
        for batch in train.loader:
            train(batch)


def from_its_own_epoch(train):
    for epoch in range(train.engine.global_steps * EPOCHS // train.steps, EPOCHS):
        train.loader.sampler.set_epoch(epoch)
        for batch in train.loader:
            train(batch)


def by_steps(train):
    batches = RepeatingLoader(train.loader)
    for _ in range(train.engine.global_steps, train.steps):
        for _ in range(train.engine.gradient_accumulation_steps()):
            train(next(batches))


def until_enough_steps(train):
    while train.engine.global_steps < train.steps:
        for batch in train.loader:
            train(batch)


def with_a_new_iterator_each_time(train):
    while train.engine.global_steps < train.steps:
        train(next(iter(train.loader)))


def with_looks(train):
    next(iter(train.loader))
    for _ in range(EPOCHS):
        for batch in train.loader:
            next(iter(train.loader))
            train(batch)
        assert list(train.loader)


def with_a_look_on_rank_zero(train):
    if dist.get_rank() == 0:
        next(iter(train.loader))
    for _ in range(EPOCHS):
        for batch in train.loader:
            train(batch)
        steps = [None] * dist.get_world_size()
        dist.all_gather_object(steps, train.engine.global_steps)
        assert len(set(steps)) == 1


def with_prefetching(train):
    for _ in range(EPOCHS):
        for batch in list(train.loader):
            train(batch)


def with_prefetching_across_epochs(train):
    batches = itertools.chain.from_iterable(train.loader for _ in range(EPOCHS))
    for batch, _ in itertools.pairwise(itertools.chain(batches, [None])):
        train(batch)


def with_plain_backward(train):
    has_steps_left = train.engine.global_steps < train.steps
    speaks = has_steps_left and dist.get_rank() == 0
    with pytest.warns(AnyzeroWarning, match="uneven.*engine.backward") if speaks else nullcontext():
        for _ in range(EPOCHS):
            for batch in train.loader:
                train(batch, backward=torch.Tensor.backward)


def with_a_scheduler_by_epoch(train):
    scheduler = torch.optim.lr_scheduler.StepLR(train.engine.optimizer.optimizer, 1, gamma=0.5)
    for _ in range(EPOCHS):
        for batch in train.loader:
            train(batch)
        scheduler.step()


def by_train_batch(train):
    for _ in range(train.engine.global_steps, train.steps):
        train.engine.train_batch()
        train.check()


def by_train_batch_of_new_iterators(train):
    for _ in range(train.engine.global_steps, train.steps):
        train.engine.train_batch(iter(train.loader))
        train.check()


@dataclass
class Case:
    script: object = by_epochs
    count: int = 29
    stop: int = 7
    stage: int = 1
    sizes: dict = field(default_factory=lambda: SIZES)
    keys: object = lambda ranks: {}
    total: int = 12
    has_fillers: bool = False

    @property
    def batches(self):
        first = self.script is with_set_epoch_from_one
        batches = batches_of(self.count, self.total, range(first, EPOCHS + first))
        drops = self.keys(1).get("dataloader_drop_last")
        return [batch for batch in batches if len(batch) == self.total or not drops]


def pipeline(ranks):
    return {"pipeline": {"split": "blocks", "stages": ranks}}


def tensors(ranks):
    plan = {"use_default_specs": False, "layer_specs": [{"patterns": [r".*blocks\.1\.weight"]}]}
    plan["layer_specs"][0] |= {"partition_type": "column", "gather_output": True}
    return {"tensor_parallel": {"autotp_size": 2, "partition_config": plan}} if ranks == 2 else {}


ELASTIC = {"enabled": True, "max_train_batch_size": 12, "micro_batch_sizes": [1, 2]}
CASES = {
    **{f"stage {stage}": Case(stage=stage) for stage in range(4)},
    "stopped at an epoch's end": Case(stop=6),
    "stopped in the first epoch": Case(stop=1),
    "a last batch of one sample": Case(count=25, stage=3, has_fillers=True),
    "ranks that do not divide the batch": Case(
        sizes={"train_batch_size": 11, "train_micro_batch_size_per_gpu": 3}, total=11, stage=2
    ),
    "only the batch size": Case(sizes={"train_batch_size": 11}, total=11),
    "only the micro-batch": Case(sizes={"train_micro_batch_size_per_gpu": 4}),
    "elasticity": Case(sizes={"elasticity": ELASTIC}),
    "drop_last": Case(keys=lambda _: {"dataloader_drop_last": True}, stop=5),
    "set_epoch": Case(with_set_epoch_from_one),
    "its own first epoch": Case(from_its_own_epoch),
    "from global_steps": Case(by_steps, has_fillers=True),
    "while": Case(until_enough_steps),
    "a new iterator each time": Case(with_a_new_iterator_each_time, stop=6),
    "looks": Case(with_looks),
    "a look on rank 0": Case(with_a_look_on_rank_zero),
    "the accumulation and the batch size": Case(
        sizes={"train_batch_size": 12, "gradient_accumulation_steps": 4}, has_fillers=True
    ),
    "prefetching": Case(with_prefetching),
    "prefetching across epochs": Case(with_prefetching_across_epochs, stop=5),
    "loss.backward()": Case(with_plain_backward, count=25, has_fillers=True),
    "a scheduler by epoch": Case(with_a_scheduler_by_epoch),
    "a scheduler, at an epoch's end": Case(with_a_scheduler_by_epoch, stop=6),
    "a pipeline": Case(by_train_batch, keys=pipeline),
    "a pipeline with new iterators": Case(by_train_batch_of_new_iterators, keys=pipeline),
    "tensor parallelism": Case(keys=tensors),
}


def run(name, folder, stops):
    case = CASES[name]
    keys = case.sizes | case.keys(dist.get_world_size())
    results = []
    for stop in [case.stop] if stops else [None, None]:
        place = folder / str(list(CASES).index(name))
        engine, loader = start(place, Regressor(), samples(case.count), case.stage, **keys)
        train = Trainer(engine, loader, len(case.batches), stop)
        try:
            case.script(train)
        except Stopped:
            assert stops
        counts = engine.global_steps, engine.global_samples
        used = train.used if engine.global_rank == 0 or engine.dp_world_size > 1 else []
        results.append((finish(engine), counts, used, train.fillers))
    return results


SAMPLE = [
    "stopped at an epoch's end",
    "a last batch of one sample",
    "ranks that do not divide the batch",
    "only the micro-batch",
    "its own first epoch",
    "from global_steps",
    "a look on rank 0",
    "prefetching across epochs",
    "loss.backward()",
    "a scheduler, at an epoch's end",
    "a pipeline",
    "tensor parallelism",
]
REST = [name for name in CASES if name not in SAMPLE]


@pytest.mark.parametrize(
    "names",
    [pytest.param(SAMPLE, id="sample"), pytest.param(REST, id="rest", marks=pytest.mark.sweep)],
)
def test_a_restarted_script_ends_as_one_process_does(subtests, tmp_path, names):
    before = {}
    scenarios = partial(for_each, names, run, tmp_path)
    run_scenarios(subtests, partial(run_on, "shm", 3), scenarios(True), before.__setitem__)

    def check(name, results):
        case, runs = CASES[name], [run for rank in before[name] + results for run in rank]
        batches = case.batches
        halves = case.script is with_a_scheduler_by_epoch
        rates = [RATE / 2 ** (step // 3) for step in range(len(batches))] if halves else None
        assert before[name][0][0][1][0] == case.stop
        for weights, counts, *_ in results[0]:
            assert counts == (len(batches), sum(map(len, batches)))
            assert_same_weights(weights, regressed(samples(case.count), batches, rates))
        if case.keys is not pipeline:
            used = sorted(pair for run in runs for pair in run[2])
            assert used == sorted((step, n) for step, each in enumerate(batches) for n in each)
            assert any(run[3] for run in runs) == case.has_fillers

    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios(False), check)


def steps_on(engine, batches):
    for batch in batches:
        engine.backward(engine(**batch))
        engine.step()


def without_the_key_the_loader_is_torchs(folder):
    _, plain = start(None, Regressor(), samples(24), **SIZES)
    engine, resumable = start(folder, Regressor(), samples(24), **SIZES)
    assert type(plain) is DataLoader and len(plain) == len(resumable)
    assert [b["number"].tolist() for b in plain] == [b["number"].tolist() for b in resumable]
    engine.destroy()


def reading_leaves_the_generator_alone(folder):
    engine, loader = start(folder, Regressor(), samples(29), **SIZES)
    state = torch.get_rng_state()
    assert (len(list(loader)), len(loader), loader.steps_per_epoch) == (8, 8, 3)
    assert torch.equal(state, torch.get_rng_state())
    engine.destroy()


def a_look_does_not_use_up_set_epoch(folder):
    data = samples(24)
    engine, loader = start(folder, Regressor(), data, **SIZES)
    loader.set_epoch(5)
    next(iter(loader))
    steps_on(engine, itertools.chain(loader, loader))
    if weights := finish(engine):
        assert_same_weights(weights, regressed(data, batches_of(24, 12, [5, 6])))


def a_look_may_be_left_out_after_a_restart(folder):
    data = samples(24)
    engine, loader = start(folder, Regressor(), data, **SIZES)
    next(iter(loader))
    steps_on(engine, itertools.islice(itertools.chain(loader, loader), 9))
    engine.destroy()
    engine, loader = start(folder, Regressor(), data, **SIZES)
    is_told = dist.get_rank() == 0
    with pytest.warns(AnyzeroWarning, match="epochs is off") if is_told else nullcontext():
        for epoch in range(3):
            loader.set_epoch(epoch)
            steps_on(engine, loader)
    if weights := finish(engine):
        assert_same_weights(weights, regressed(data, batches_of(24, 12, range(3))))


def other_data_is_refused(folder):
    engine, loader = start(folder, Regressor(), samples(24), **SIZES)
    steps_on(engine, loader)
    engine.destroy()
    with pytest.raises(CheckpointError, match="number of samples was 24, and is now 25"):
        start(folder, Regressor(), samples(25), **SIZES)


def next_on_a_finished_pass_says_what_to_do(folder):
    engine, loader = start(folder, Regressor(), samples(24), **SIZES)
    steps_on(engine, itertools.chain(loader, loader))
    engine.destroy()
    engine, loader = start(folder, Regressor(), samples(24), **SIZES)
    with pytest.raises(StopIteration, match=r"loader\.repeat"):
        next(iter(loader))
    engine.destroy()


def ranks_with_other_datasets_are_refused(folder):
    with pytest.raises(AnyzeroError, match="a dataset of 24 samples"):
        start(folder, Regressor(), samples(24 + dist.get_rank()), **SIZES)


def no_data_is_refused(folder):
    with pytest.raises(ConfigError, match="5 samples make no batch"):
        start(folder, Regressor(), samples(5), **SIZES, dataloader_drop_last=True)


def uneven_batches_need_the_loader(folder):
    with pytest.raises(ConfigError, match="batch sizes disagree"):
        start(folder, Regressor(), train_batch_size=11, train_micro_batch_size_per_gpu=2)


def a_load_in_the_loop_goes_back_in_the_data(folder):
    multiprocessing.set_start_method("fork", force=True)  # or the worker would import torch again
    data, sampling = samples(29), {"enabled": True, "seed": 0, "data_sampling": {"num_workers": 1}}
    engine, loader = start(None, Regressor(), data, **SIZES, data_efficiency=sampling)
    saved = loaded = False
    for batch in loader:
        steps_on(engine, [batch])
        if engine.global_steps == 1 and not saved:
            saved = engine.save_checkpoint(folder)
        if engine.global_steps == 3 and not loaded:
            loaded = engine.load_checkpoint(folder)
    if weights := finish(engine):
        assert_same_weights(weights, regressed(data, batches_of(29, 12, [0])))


def the_batch_size_may_change(folder):
    data = samples(29)
    engine, loader = start(folder, Regressor(), data, **SIZES)
    for batch in loader:
        steps_on(engine, [batch])
        if engine.global_steps == 1 and engine.train_batch_size() == 12:
            engine.set_train_batch_size(9)
    (order,) = batches_of(29, 29, [0])
    if weights := finish(engine):
        assert_same_weights(weights, regressed(data, [order[:12], order[12:21], order[21:]]))


def the_script_may_end_each_accumulation(folder):
    data, keys = samples(29), SIZES | {"managed_gradient_accumulation": False}
    engine, loader = start(folder / "right", Regressor(), data, **keys)
    for index, batch in enumerate(loader):
        engine.backward(engine(**batch))
        if index % 3 == 2:
            engine.step()
    if weights := finish(engine):
        assert_same_weights(weights, regressed(data, batches_of(29, 12, [0])))
    engine, loader = start(folder / "wrong", Regressor(), data, **keys)
    with pytest.raises(AnyzeroError, match=r"after 1 backward passes, but .* has 3"):
        steps_on(engine, loader)
    engine.destroy()


def steps_on_other_data_are_named(folder):
    engine, _ = start(folder, Regressor(), samples(24), **SIZES)
    batches = list(DataLoader(samples(6), 2))
    if dist.get_rank() == 0:
        with pytest.warns(AnyzeroWarning, match="position in the data stays"):
            steps_on(engine, batches)
    else:
        steps_on(engine, batches)
    engine.destroy()


def a_skipped_micro_batch_is_named_at_the_next_step(folder):
    engine, loader = start(folder, Regressor(), samples(24), **SIZES)
    batches = loader.repeat()
    next(batches)
    is_told = dist.get_rank() == 0
    with pytest.warns(AnyzeroWarning, match="skips micro-batches") if is_told else nullcontext():
        while engine.global_steps == 0:
            engine.backward(engine(**next(batches)))
            engine.step()
    engine.destroy()


def an_overflow_uses_up_its_batch(folder):
    fp16 = {"enabled": True, "auto_cast": True, "initial_scale_power": 30}
    engine, loader = start(folder, Regressor(), samples(29), **SIZES, fp16=fp16)
    steps_on(engine, loader)
    assert (engine.skipped_steps, engine.global_samples, loader.position[:2]) == (3, 29, (0, 29))
    engine.destroy()


def test_the_edges(subtests, tmp_path):
    functions = [
        without_the_key_the_loader_is_torchs,
        reading_leaves_the_generator_alone,
        a_look_does_not_use_up_set_epoch,
        a_look_may_be_left_out_after_a_restart,
        other_data_is_refused,
        next_on_a_finished_pass_says_what_to_do,
        ranks_with_other_datasets_are_refused,
        no_data_is_refused,
        uneven_batches_need_the_loader,
        a_load_in_the_loop_goes_back_in_the_data,
        the_batch_size_may_change,
        the_script_may_end_each_accumulation,
        steps_on_other_data_are_named,
        a_skipped_micro_batch_is_named_at_the_next_step,
        an_overflow_uses_up_its_batch,
    ]
    scenarios = [partial(function, tmp_path / function.__name__) for function in functions]
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios)
