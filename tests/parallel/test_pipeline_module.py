"""DeepSpeed's `PipelineModule`, against the same layers in one process."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyzero
from anyzero.errors import AnyzeroWarning, ConfigError
from anyzero.pipe import DualPipeVModule, LayerSpec, PipelineModule, TiedLayerSpec
from anyzero.runtime.pipe.topology import PipeModelDataParallelTopology
from tests.mesh import megatron_model
from tests.parallel import pipeline_script
from tests.parallel.staged_models import WIDTH, WORDS, Block, loss_of
from tests.parallel.support import Job, tokens_for
from tests.parallel.test_stages import in_two_parts, part_of, run_pipelines, train_batch
from tests.support.parity import weights_of
from tests.support.peer import run_deepspeed
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

SEED = 1234


class Masked(Block):
    """It passes a tuple on, with a mask that has no gradient and a value that is no tensor."""

    def forward(self, inputs):
        x, mask, scale = inputs
        return super().forward(x, mask * scale), mask, scale


def embed(module, tokens):
    return module(tokens), (tokens % 5 > 0).unsqueeze(-1), 0.5


def unembed(module, x):
    return F.linear(x, module.weight)


def first_of(values):
    return values[0]


def specs():
    tied = partial(TiedLayerSpec, "words", nn.Embedding, WORDS, WIDTH)
    blocks = [LayerSpec(Masked) for _ in range(4)]
    return [tied(forward_fn=embed), *blocks, first_of, tied(forward_fn=unembed)]


def megatron_specs(group=None):
    blocks = [LayerSpec(megatron_model.Layer, group, True) for _ in range(2)]
    return [LayerSpec(nn.Embedding, WORDS, WIDTH), *blocks, LayerSpec(nn.Linear, WIDTH, WORDS)]


class Whole(nn.Module):
    """The layers in one process, with the seeds that `seed_layers` gives them."""

    def __init__(self, layers):
        super().__init__()
        self.tied_modules, self.calls = nn.ModuleDict(), []
        for index, layer in enumerate(layers):
            torch.manual_seed(SEED + index)
            if isinstance(layer, TiedLayerSpec):
                if layer.key not in self.tied_modules:
                    self.tied_modules[layer.key] = layer.build()
                layer = partial(layer.forward_fn, self.tied_modules[layer.key])
            elif isinstance(layer, LayerSpec):
                self.add_module(str(index), layer := layer.build())
            self.calls.append(layer)

    def forward(self, x):
        for call in self.calls:
            x = call(x)
        return x


def model_for(layers, kind=PipelineModule, **arguments):
    if not dist.is_initialized():
        return Whole(layers())
    arguments = {"num_stages": 2, "loss_fn": loss_of, "seed_layers": True} | arguments
    return kind(layers(), **arguments)


def megatron_pipeline():
    if not dist.is_initialized():
        return Whole(megatron_specs())
    group = megatron_model.make_mpu(pipe=2, model=2).get_model_parallel_group()
    topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=1)
    return model_for(partial(megatron_specs, group), topology=topology, partition_method="uniform")


def built_inside_init():
    """Every rank builds every layer there."""
    if not dist.is_initialized():
        return Whole(specs())
    with anyzero.zero.Init():
        return model_for(specs)


def pair(step, micro_step, data_rank):
    tokens = tokens_for(step, micro_step, data_rank)[:, micro_step:]
    return tokens, tokens.flip(0)


def loss_of_pair(model, batch):
    return loss_of(model(batch[0]), batch[1])


def job(model=None, zero=1, config=None, **arguments):
    model = model or partial(model_for, specs, **arguments)
    return Job(
        model,
        config or {},
        stage=zero,
        accumulation=3,
        batch=pair,
        loss=loss_of_pair,
        run_step=train_batch,
    )


@in_two_parts
def test_it_trains_as_its_layers_do_in_one_process(subtests, part):
    torchs = partial(checkpoint, use_reentrant=True)  # the first layer's input needs no gradient
    jobs = {
        "by parameters": job(zero=0),
        "uniform, four stages": job(num_stages=4, partition_method="uniform"),
        "by type, at stage 3": job(zero=3, partition_method="type:mask"),
        "one stage": job(num_stages=1),
        "a V": job(zero=2, kind=DualPipeVModule),
        "checkpoints": job(activation_checkpoint_interval=2, activation_checkpoint_func=torchs),
        "the config's checkpoints": job(config={"pipeline": {"activation_checkpoint_interval": 1}}),
        "zero bubble": job(config={"pipeline": {"schedule": "zero_bubble", "stages": 2}}),
        "layers that split their own tensors": job(megatron_pipeline),
        "zero.Init": job(built_inside_init, zero=3),
    }
    sample = ["by type, at stage 3", "a V", "checkpoints", "layers that split their own tensors"]
    run_pipelines(subtests, "shm", 4, part_of(jobs, part, sample))


class Noting(Block):
    devices = None

    def __init__(self):
        super().__init__()
        self.devices.append(self.inner.weight.device.type)

    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x)


def a_rank_builds_only_its_own_layers():
    Noting.devices = []
    model = PipelineModule([LayerSpec(Noting) for _ in range(4)], 2, partition_method="uniform")
    own = [index // 2 == dist.get_rank() for index in range(4)]
    assert Noting.devices == ["cpu" if is_own else "meta" for is_own in own]
    assert [getattr(model, str(i)).inner.weight.numel() > 0 for i in range(4)] == own
    assert (model.parts, model.stage_owner(2), len(model.forward_funcs)) == ([0, 2, 4], 1, 2)
    model.double()


def only_the_chosen_layers_are_checkpointed():
    Noting.devices = []
    for names, calls in ((["Noting"], 2), (["Block"], 1)):
        layers = [LayerSpec(Noting) for _ in range(2)]
        model = PipelineModule(
            layers, 2, activation_checkpoint_interval=1, checkpointable_layers=names
        )
        model(torch.ones(WIDTH)).sum().backward()
        assert model.forward_funcs[0].calls == calls


def deepspeeds_keys_act_or_warn():
    section = {"use_reentrant": False, "activation_checkpoint_interval": 2}
    case = job(config={"pipeline": section}, activation_checkpoint_func=None)
    assert train_batch(engine := case.new_engine(), [pair(0, i, 0) for i in range(3)]).isfinite()
    assert engine.module.activation_checkpoint_interval == 2
    for key, value in {"stages": 4, "partition": "uniform", "seed_layers": True}.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AnyzeroWarning)
            job(config={"pipeline": {key: value}}).new_engine()
        assert dist.get_rank() or f"pipeline.{key} has no effect" in str(caught[0].message)


class Reporting(PipelineModule):
    def get_additional_losses(self):
        return {"calls": torch.tensor(float(self._calls[1]))}


def the_engine_has_deepspeeds_members():
    engine = job(kind=Reporting).new_engine()
    rank = dist.get_rank()
    assert isinstance(engine, anyzero.PipelineEngine)
    assert engine.pipeline_parallelism and engine.is_pipe_parallel and not engine.is_data_parallel
    assert engine.mpu is engine.grid is engine.module.mpu()
    assert (engine.grid.get_pipe_parallel_rank(), engine.next_stage) == (rank, rank + 1)
    assert (engine.grid.stage_to_global(1), engine.grid.get_data_parallel_group_ranks()) == (
        1,
        [rank],
    )
    engine.reset_activation_shape()
    assert train_batch(engine, [pair(0, i, 0) for i in range(3)]) == engine.agg_train_loss
    assert engine.get_additional_losses() == {"calls": 2}


def a_checkpoint_moves_to_other_stages(folder):
    batches = [pair(0, i, 0) for i in range(3)]
    engine = job().new_engine()
    train_batch(engine, batches)
    engine.save_checkpoint(folder)
    saved = weights_of(engine)
    for other in (job(num_stages=1, base_seed=7), job(zero=3, kind=DualPipeVModule, base_seed=7)):
        resumed = other.new_engine()
        resumed.load_checkpoint(folder)
        torch.testing.assert_close(weights_of(resumed), saved, rtol=0, atol=0)


def with_dropout():
    return [*specs()[:-1], LayerSpec(nn.Dropout, 0.5), specs()[-1]]


def the_layers_seeds_are_saved(folder):
    case, batches = job(partial(model_for, with_dropout)), [pair(0, i, 0) for i in range(3)]
    engine, resumed = case.new_engine(), case.new_engine()
    train_batch(engine, batches)
    engine.save_checkpoint(folder)
    resumed.load_checkpoint(folder)
    assert train_batch(resumed, batches) == train_batch(engine, batches)


def unseeded_stages_drop_other_elements():
    layers = [LayerSpec(nn.Embedding, WORDS, WIDTH), *[LayerSpec(nn.Dropout, 0.5)] * 2]
    layers.append(LayerSpec(nn.Linear, WIDTH, WORDS))
    engine = job(partial(model_for, layers.copy, seed_layers=False, partition_method="uniform"))
    engine, draws = engine.new_engine(), []
    dropout = getattr(engine.module, str(1 + dist.get_rank()))
    dropout.register_forward_pre_hook(lambda *_: draws.append(torch.rand(()).item()))
    torch.manual_seed(0)
    train_batch(engine, [pair(0, i, 0) for i in range(3)])
    dist.all_gather_object(everyone := [None, None], draws)
    assert len({*everyone[0], *everyone[1]}) == 6


def bad_arguments_are_refused():
    cases = {
        "num_stages= or topology=": job(num_stages=None),
        "must divide the number of ranks": job(num_stages=3),
        "has 1 layers for 2 stages": job(partial(model_for, lambda: [LayerSpec(Block)])),
        "matches no layer": job(partition_method="type:attention"),
        "partition_method is 'profile'": job(partition_method="profile"),
        "The topology has 8 ranks": job(topology=PipeModelDataParallelTopology(2, 2, 2)),
        "Leave pipeline.split out": job(config={"pipeline": {"split": True, "stages": 2}}),
        "pipeline.shared would have no effect": job(config={"pipeline": {"shared": ["0"]}}),
        "Set pipeline.schedule to 1f1b": job(config={"pipeline": {"schedule": "interleaved"}}),
    }
    for message, case in cases.items():
        with pytest.raises(ConfigError, match=message):
            case.new_engine()


def test_its_members_and_its_refusals(subtests, tmp_path):
    scenarios = [
        a_rank_builds_only_its_own_layers,
        only_the_chosen_layers_are_checkpointed,
        deepspeeds_keys_act_or_warn,
        the_engine_has_deepspeeds_members,
        partial(a_checkpoint_moves_to_other_stages, tmp_path / "stages"),
        partial(the_layers_seeds_are_saved, tmp_path / "seeds"),
        unseeded_stages_drop_other_elements,
        bad_arguments_are_refused,
    ]
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios)


@pytest.mark.peer
def test_a_script_gets_what_it_gets_from_deepspeed(tmp_path):
    run_deepspeed(pipeline_script.__name__, 2, tmp_path)
    for rank, ours in enumerate(run_on("shm", 2, the_script_with_anyzero)):
        theirs = torch.load(tmp_path / f"rank{rank}.pt")
        assert ours.pop("facts") == theirs.pop("facts")
        # Checkpoints change nothing here. DeepSpeed's change the seeds, and so the dropout.
        theirs["checkpoints"] = theirs["by parameters"]
        for case, numbers in theirs.items():
            # DeepSpeed's last stage keeps a copy of a tied weight.
            held = {name: value for name, value in numbers.items() if name in ours[case]}
            assert ours[case].keys() == held.keys()
            assert all(name.startswith("tied_modules") for name in numbers.keys() - held.keys())
            torch.testing.assert_close(ours[case], held, rtol=1e-4, atol=1e-6)


def the_script_with_anyzero():
    return pipeline_script.main("anyzero")
