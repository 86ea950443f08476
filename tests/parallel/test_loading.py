"""How a model that the config splits gets its values: whole, from `zero.Init`, meta or files."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import anyzero
from anyzero.checkpoint.export.lazy import Computed
from anyzero.errors import CheckpointError, ConfigError
from anyzero.utils import groups
from tests.mesh.megatron_model import make_mpu, members, own_loss
from tests.parallel.support import Job, assert_matches, run_steps, tokens_for
from tests.support.live_bytes import HeldBytes
from tests.support.parity import weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

LAYER_SPECS = [
    {"patterns": [r".*\.up\.weight"], "partition_type": "column", "shape": [2, -1]},
    {"patterns": [r".*\.down\.weight"], "partition_type": "row"},
]
SPLIT = {"tensor_parallel": {"autotp_size": 2, "partition_config": {"layer_specs": LAYER_SPECS}}}
CONFIG = {"train_micro_batch_size_per_gpu": 2, **SPLIT}


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, x):
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(torch.tanh(gate) * up)


class Model(nn.Module):
    def __init__(self, width=8, hidden=11, depth=2):
        super().__init__()
        self.embed = nn.Embedding(61, width)
        self.blocks = nn.Sequential(*(Block(width, hidden) for _ in range(depth)))
        self.head = nn.Linear(width, 61)

    def reset_parameters(self):
        """Its layers' own values are right."""

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embed(tokens)))
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


JOB = Job(model=Model, config=SPLIT, loss=own_loss)


def seeded_by_rank(**sizes):
    torch.manual_seed(dist.get_rank())
    return Model(**sizes)


def under_init(config=None, **sizes):
    with anyzero.zero.Init(config=config):
        return seeded_by_rank(**sizes)


def on_meta(**sizes):
    with torch.device("meta"):
        return seeded_by_rank(**sizes)


def on_one_rank():
    return Model() if dist.get_rank() == 1 else on_meta()


def adagrad(model):
    """It makes its state as it is built."""
    return torch.optim.Adagrad(model.parameters(), lr=0.05, initial_accumulator_value=0.1)


def train(job, build, **arguments):
    return run_steps(job, replace(job, model=build).new_engine(**arguments), range(job.steps))


def jobs(folder):
    """Each with what builds its model, and any more arguments. All must train as `job.model`."""
    on_disk = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": str(folder)}}
    offloaded = replace(JOB, stage=3, config=SPLIT | {"zero_optimization": on_disk})
    stage_3, stateful = replace(JOB, stage=3), replace(JOB, optimizer=adagrad)
    saved = {"checkpoint": folder / "weights.pt"}
    return {
        "seeded by rank": (stateful, seeded_by_rank, {}),
        "zero.Init, stage 1": (stateful, under_init, {}),
        "zero.Init, stage 3": (stage_3, under_init, {}),
        "zero.Init, files": (offloaded, partial(under_init, {"zero_optimization": on_disk}), {}),
        "meta, stage 1": (stateful, on_meta, {}),
        "meta, files": (offloaded, on_meta, {}),
        "meta but for one rank": (stage_3, on_one_rank, {}),
        "checkpoint, stage 1": (JOB, on_meta, saved),
        "checkpoint, stage 3": (stage_3, on_meta, saved),
        "checkpoint, with no split": (replace(stage_3, config={}), on_meta, saved),
    }


@pytest.mark.parametrize(
    ("setup", "ranks"), [("shm", 4), pytest.param("sim", 2, marks=pytest.mark.sweep)]
)
def test_every_start_trains_as_one_process_does(subtests, tmp_path, setup, ranks):
    torch.save(JOB.new_model().state_dict(), tmp_path / "weights.pt")
    cases = jobs(tmp_path)
    if setup == "sim":  # its generator is not the host's, so it draws other weights
        cases = {name: case for name, case in cases.items() if not name.startswith("meta,")}
    scenarios = {n: partial(train, job, build, **more) for n, (job, build, more) in cases.items()}

    def check(name, outcomes):
        assert_matches(cases[name][0], outcomes)

    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check)


def peaks(folder, names):
    sizes = {"width": 32, "hidden": 128, "depth": 12}
    whole = sum(p.nbytes for p in Model(**sizes).parameters())
    config = CONFIG | {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    starts = {
        "whole": (Model, None),
        "zero.Init": (under_init, None),
        "meta": (on_meta, None),
        "checkpoint": (on_meta, folder / "large.safetensors"),
    }
    shares = {}
    for name in ("whole", *names):
        build, checkpoint = starts[name]
        with HeldBytes() as live:
            anyzero.initialize(model=build(**sizes), config=config, checkpoint=checkpoint)
        shares[name] = live.peak / whole
    return shares


@pytest.mark.parametrize(
    "starts",
    [["meta"], pytest.param(["zero.Init", "checkpoint"], marks=pytest.mark.sweep)],
    ids=str,
)
def test_the_model_is_never_whole_on_a_rank(tmp_path, starts):
    save_file = pytest.importorskip("safetensors.torch").save_file
    save_file(Model(width=32, hidden=128, depth=12).state_dict(), tmp_path / "large.safetensors")
    for shares in run_on("gloo", 4, peaks, tmp_path, starts):
        assert shares.pop("whole") >= 1
        assert max(shares.values()) < 0.5, shares  # a rank's own share is a quarter


def an_optimizer_that_has_stepped_goes_on():
    models = [JOB.new_model() for _ in range(2)]
    optimizers = [torch.optim.AdamW(m.parameters(), lr=0.01, eps=1e-2) for m in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        model(tokens_for(0, 0, 0)).backward()
        optimizer.step()
    config = CONFIG | {"gradient_clipping": 0, "zero_optimization": {"stage": 2}}
    engine = anyzero.initialize(model=models[0], optimizer=optimizers[0], config=config)[0]
    engine.backward(engine(tokens_for(1, 0, 0)))
    engine.step()
    optimizers[1].zero_grad()
    models[1](tokens_for(1, 0, 0)).backward()
    optimizers[1].step()
    torch.testing.assert_close(weights_of(engine), dict(models[1].named_parameters()))


def a_second_initialize_keeps_the_split():
    job = replace(JOB, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
    expected = run_steps(job, job.new_engine(), range(3)).weights
    model = job.new_model()
    for step, stage in enumerate((3, 1, 2)):
        engine = replace(job, model=lambda: model, stage=stage).new_engine()
        weights = run_steps(job, engine, [step]).weights
        if stage == 1:
            engine.destroy()
    torch.testing.assert_close(weights, expected)
    for message, other, config in (
        ("cannot be split anew", model, {"train_micro_batch_size_per_gpu": 2}),
        ("a copy, a part or a wrapper", copy.deepcopy(model), CONFIG),
        ("0.up was split by an earlier", model.blocks, CONFIG),
    ):
        with pytest.raises(ConfigError, match=message):
            anyzero.initialize(model=other, config=config)


def a_layer_can_be_unfrozen_but_not_added():
    def start(config):
        model = JOB.new_model()
        model.blocks[0].requires_grad_(False)
        engine = replace(JOB, model=lambda: model, config=config, stage=3).new_engine()
        for step in range(3):
            model.requires_grad_(True) if step == 1 else None
            engine.backward(engine(tokens_for(step, 0, 0)))
            engine.step()
        return engine

    expected, engine = weights_of(start({})), start(SPLIT)
    torch.testing.assert_close(weights_of(engine), expected)
    engine.module.blocks[0].up.adapter = nn.Parameter(torch.ones(3))
    engine.optimizer.add_param_group({"params": [engine.module.blocks[0].up.adapter]})
    with pytest.raises(
        ConfigError, match=r"blocks.0.up.adapter was added to a model that is split"
    ):
        engine(tokens_for(0, 0, 0))


def what_meta_has_lost_is_refused():
    class OwnInit(nn.Sequential):
        def __init__(self):
            super().__init__(Model())

        def init_weights(self): ...

    def tie(model):
        model.head.weight = model.embed.weight

    for message, kind, change in (
        (
            "mask .* does not set it",
            Model,
            lambda m: m.register_buffer("mask", torch.ones(3), False),
        ),
        ("head.weight .* has done more", Model, lambda m: nn.init.zeros_(m.head.weight)),
        ("embed.weight .* in different ways", Model, tie),
        ("its own init_weights", OwnInit, lambda m: None),
    ):
        with torch.device("meta"):
            change(model := kind())
        with pytest.raises(ConfigError, match=message):
            anyzero.initialize(model=model, config=CONFIG)
        with pytest.raises(ConfigError, match=f"Build the model again|{message}"):
            anyzero.initialize(model=model, config=CONFIG)


def a_constructor_that_cannot_be_repeated_is_refused():
    class ZeroLinear(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.weight.data.zero_()

    class Resettable(ZeroLinear):
        def reset_parameters(self):
            nn.init.zeros_(self.weight)
            nn.init.ones_(self.bias)

    for name, build in (("Block", partial(Block, 8, 11)), ("ZeroLinear", ZeroLinear)):
        with torch.device("meta"):
            model = nn.Sequential(Model(), build())
        with pytest.raises(ConfigError, match=f"{name} was built on the meta device"):
            anyzero.initialize(model=model, config=CONFIG)
    with torch.device("meta"):
        model[1] = Resettable()
    weights = weights_of(anyzero.initialize(model=model, config=CONFIG)[0])
    assert weights["1.weight"].eq(0).all() and weights["1.bias"].eq(1).all()


def a_split_layer_cannot_be_resized_or_replaced():
    def resize(block):
        block.down.weight = nn.Parameter(torch.ones(8, 3))

    def replace_layer(block):
        block.up = nn.Linear(8, 22)

    for change in (resize, replace_layer):
        engine = JOB.new_engine()
        change(engine.module.blocks[0])
        with pytest.raises(ConfigError, match="before initialize"):
            engine(tokens_for(0, 0, 0))


def a_student_learns_from_teachers_on_other_meshes():
    whole = {"train_micro_batch_size_per_gpu": 2}
    wide = CONFIG | {"tensor_parallel": SPLIT["tensor_parallel"] | {"autotp_size": 4}}

    def learn(student, teachers):
        for step in range(2):
            tokens = tokens_for(step, 0, 0)
            loss = student(tokens)
            with torch.no_grad():
                target = sum(teacher(tokens) for teacher in teachers) / 4
            student.backward((loss - target).square())
            student.step()
        return weights_of(student)

    teachers = [JOB.new_model(seed) for seed in (1, 2, 3)]
    expected = learn(replace(JOB, config={}).new_engine(), teachers)
    student, tokens = replace(JOB, stage=3).new_engine(), tokens_for(5, 0, 0)
    configs = wide, whole | {"zero_optimization": {"stage": 3}}, CONFIG
    pairs = zip(teachers, configs, strict=True)
    engines = [anyzero.initialize(model=model, config=config)[0] for model, config in pairs]
    torch.testing.assert_close(learn(student, engines), expected)

    student.destroy()
    plain = Model()
    plain.load_state_dict(expected)
    with torch.no_grad():
        torch.testing.assert_close(student.module(tokens), plain(tokens))
    torch.testing.assert_close(weights_of(student), expected)


def bad_checkpoints_are_refused_on_every_rank(path):
    whole = {"train_micro_batch_size_per_gpu": 2}
    with pytest.raises(ConfigError, match="the same checkpoint="):
        own = None if dist.get_rank() else path
        anyzero.initialize(model=Model(), config=whole, checkpoint=own)
    with pytest.raises(CheckpointError, match=r"blocks.2.norm.weight"):
        anyzero.initialize(model=on_meta(depth=3), config=CONFIG, checkpoint=path)

    model, stage_3 = on_meta(), CONFIG | {"zero_optimization": {"stage": 3}}
    failing = patch.object(Computed, "read", side_effect=OSError("The disk has gone."))
    raises = pytest.raises(CheckpointError, match=r"On rank 1: The disk has gone")
    with failing if dist.get_rank() == 1 else nullcontext(), raises:
        anyzero.initialize(model=model, config=stage_3, checkpoint=path)
    with pytest.raises(ConfigError, match="Build the model again"):
        anyzero.initialize(model=model, config=stage_3)


def real_tensors_among_meta_ones_are_kept():
    model = on_meta()
    model.head = nn.Linear(8, 61)
    nn.init.constant_(model.head.weight, 3)
    weights = weights_of(anyzero.initialize(model=model, config=CONFIG)[0])
    assert weights["head.weight"].eq(3).all() and weights["blocks.0.norm.weight"].eq(1).all()


def tp_model_init_asks_for_the_split():
    plan = {"tensor_parallel": {"partition_config": {"layer_specs": LAYER_SPECS}}}
    sizes = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}
    from_all_ranks = plan | sizes | {"train_batch_size": 2 * 3 * 4}  # as accelerate fills it in
    spread = make_mpu(model=2, data=2).get_model_parallel_group()
    rank = dist.get_rank()
    for group, expected in ((None, [rank // 2 * 2, rank // 2 * 2 + 1]), (spread, members(spread))):
        model = anyzero.tp_model_init(Model(), 2, torch.float32, tp_group=group)
        engine = anyzero.initialize(model=model, config=from_all_ranks)[0]
        assert (engine.train_batch_size(), engine.autotp_size()) == (2 * 3 * 2, 2)
        assert members(groups.get_tensor_model_parallel_group()) == expected
        assert engine.mpu.get_tensor_model_parallel_group() is groups.get_model_parallel_group()
    for message, size, more in (
        ("autotp_size is 2", 4, {}),
        ("bfloat16", 2, {"bf16": {"enabled": True}}),
    ):
        with pytest.raises(ConfigError, match=f"{message}, but tp_model_init was given"):
            model = anyzero.tp_model_init(Model(), size, torch.float16)
            anyzero.initialize(model=model, config=CONFIG | more)


def test_optimizers_changes_and_refusals(subtests, tmp_path):
    torch.save(Model().state_dict(), tmp_path / "weights.pt")
    scenarios = [
        an_optimizer_that_has_stepped_goes_on,
        a_second_initialize_keeps_the_split,
        a_layer_can_be_unfrozen_but_not_added,
        what_meta_has_lost_is_refused,
        a_constructor_that_cannot_be_repeated_is_refused,
        a_split_layer_cannot_be_resized_or_replaced,
        a_student_learns_from_teachers_on_other_meshes,
        real_tensors_among_meta_ones_are_kept,
        tp_model_init_asks_for_the_split,
    ]
    named = {scenario.__name__: scenario for scenario in scenarios}
    named["checkpoints"] = partial(
        bad_checkpoints_are_refused_on_every_rank, tmp_path / "weights.pt"
    )
    run_scenarios(subtests, partial(run_on, "shm", 4), named)
