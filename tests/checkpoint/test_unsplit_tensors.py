"""Outside its own forward, a split model gives and takes the unsplit model's tensors."""

import copy
import io
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero import utils
from anyzero.checkpoint.export import unsplit_entries
from anyzero.compat.scripts import clone_tensors_for_torch_save
from anyzero.errors import AnyzeroError, CheckpointError
from anyzero.serving import named_weights
from anyzero.zero import GatheredParameters
from tests.checkpoint.boxed_model import (
    Model,
    assert_same_state,
    batch,
    new_engine,
    reference,
    train,
)
from tests.checkpoint.support import assert_identical, warns_on_rank_zero
from tests.checkpoint.test_meshes import adafactor
from tests.support.parity import weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

close = partial(torch.testing.assert_close, atol=2e-5, rtol=2e-5, check_device=False)


def parameters_of(model):
    return {name: parameter.detach().cpu().clone() for name, parameter in model.named_parameters()}


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def gathered_parameters_are_unsplit(sizes, stage):
    engine, expected = train(new_engine(sizes, stage), 1), reference(1)
    model, last = engine.module, dist.get_world_size() - 1
    with GatheredParameters(model.parameters()):
        close(parameters_of(model), parameters_of(expected))
        kept = model.block.fused.detach()
        if dist.get_rank() == 0:  # alone
            close(through_a_file(model.state_dict())["block.running"], expected.block.running)
    close(kept, expected.block.fused)
    close(weights_of(train(engine, 1)), parameters_of(expected := reference(2)))

    with GatheredParameters(model.parameters(), modifier_rank=last):
        with GatheredParameters(model.block.down), torch.no_grad():
            model.block.down.add_(dist.get_rank())
        model.solo.gain.data = torch.tensor(dist.get_rank() + 2.0, device=engine.device)
    expected.block.down.data += last
    expected.solo.gain.data.fill_(last + 2)
    close(weights_of(engine), parameters_of(expected))
    close(engine(batch(0).to(engine.device)), expected(batch(0)))

    dropped = warns_on_rank_zero("were dropped") if stage == 3 else nullcontext()
    with dropped, GatheredParameters(model.block.fused):
        model.block.fused.data *= 2
    if stage < 3:  # it stays, as for any parameter that is whole on every rank
        expected.block.fused.data *= 2
    close(engine(batch(0).to(engine.device)), expected(batch(0)))
    close(weights_of(engine), parameters_of(expected))


def the_model_runs_inside_the_block(sizes, stage):
    """As TRL generates. It sees the edits so far, and its gradients count."""
    engine, expected = new_engine(sizes, stage), Model()
    model, tokens = engine.module, batch(0).to(engine.device)
    with GatheredParameters(model.parameters(), modifier_rank=0):
        with torch.inference_mode():
            close(model(tokens), expected(batch(0)).detach())
        for each in (model, expected):
            each.block.down.data *= 2
        engine.backward(loss := engine(tokens))
        (theirs := expected(batch(0))).backward()
        close(loss, theirs)
        close(parameters_of(model), parameters_of(expected))
        close(model.state_dict()["block.running"].clone(), expected.block.running)
        with pytest.raises(AnyzeroError, match="Step after the `with` block"):
            engine.step()
    close(utils.safe_get_full_grad(model.solo.gain), expected.solo.gain.grad)

    def in_its_own_code(module, inputs):
        with GatheredParameters(module.down):
            assert module.down.shape == module.places["down"][1].sizes

    model.block.register_forward_pre_hook(in_its_own_code)
    close(model(tokens), expected(batch(0)))


def a_split_parameter_cannot_be_resized(sizes, stage):
    engine = new_engine(sizes, stage)
    before, fused = weights_of(engine), engine.module.block.fused
    for modifier in (None, 0):
        refused = pytest.raises(AnyzeroError, match=r"fused is split.*before initialize")
        with refused, GatheredParameters(fused, modifier):
            if modifier in (None, dist.get_rank()):
                fused.data = fused.new_zeros(3, 6)
    assert_identical(weights_of(engine), before)
    close(weights_of(train(engine, 1)), parameters_of(reference(1)))


def whole_state_dicts_go_out_and_come_in(sizes, stage):
    engine, expected = train(new_engine(sizes, stage), 1), reference(1).state_dict()
    state = engine._consolidated_16bit_state_dict()
    if dist.get_rank() == 0:
        assert_same_state(state, expected)
    with named_weights(engine) as weights:
        served = dict(weights)
    for name in ("block.fused", "block.experts", "solo.gain", "solo.with_spec"):
        close(served[name], expected[name])
    engine.load_module_state_dict({"module": (other := Model(seed=5)).state_dict()})
    close(weights_of(engine), parameters_of(other))
    state = engine._consolidated_16bit_state_dict()
    if dist.get_rank() == 0:
        assert_same_state(state, other.state_dict())


def the_models_own_state_dict_is_unsplit(sizes, stage):
    engine, expected = train(new_engine(sizes, stage), 1), reference(1).state_dict()
    model, names = engine.module, ["embed.weight", "block.fused", "solo.gain", "solo.with_spec"]
    if dist.get_rank() == 0:  # which needs no other rank
        assert [(k, v.shape) for k, v in model.state_dict().items() if torch.is_tensor(v)] == [
            (k, v.shape) for k, v in expected.items() if torch.is_tensor(v)
        ]
    for use in (through_a_file, clone_tensors_for_torch_save, copy.deepcopy):
        state = use(engine.module_state_dict())
        assert all(type(state[name]) is torch.Tensor for name in names)
        close([state[name] for name in names], [expected[name] for name in names])
    state = model.state_dict()
    assert state["embed.weight"].data_ptr() == state["head.weight"].data_ptr()
    with pytest.raises(AnyzeroError, match="would not reach the model"):
        state["block.down"].data.zero_()
    with pytest.raises(AnyzeroError, match="only this rank's part"):
        torch.save(model.block, io.BytesIO())

    model.load_state_dict(model.state_dict())
    close(weights_of(engine), parameters_of(reference(1)))
    model.load_state_dict((other := Model(seed=5)).state_dict())
    close(engine(batch(0).to(engine.device)), other(batch(0)))
    engine.destroy()
    close(model.state_dict()["block.fused"].clone(), other.block.fused)


def a_rank_that_saves_alone_is_told_so(sizes, folder):
    engine = new_engine(sizes, 1)
    unsplit_entries.PATIENCE_SECONDS, usual = 0.2, unsplit_entries.PATIENCE_SECONDS
    if dist.get_rank() == 0:
        with pytest.raises(AnyzeroError, match=r"embed\.weight is split.*save_16bit_model"):
            torch.save(engine.module.state_dict(), io.BytesIO())
    unsplit_entries.PATIENCE_SECONDS = usual
    dist.barrier()
    train(engine, 1).save_16bit_model(folder)
    assert_same_state(torch.load(folder / "pytorch_model.bin"), reference(1).state_dict())


def optimizer_state_is_never_taken_for_another_boxs(sizes):
    engine = train(new_engine(sizes, 0), 1)
    fused = engine.module.block.fused
    with warns_on_rank_zero("leaves that state out"):
        assert not through_a_file(engine.optimizer.state[fused])
    engine.optimizer.state[fused]["exp_avg"] = values = torch.arange(84.0).view(14, 6)
    close(utils.safe_get_full_optimizer_state(fused, "exp_avg"), values)
    assert engine.optimizer.state[fused]["exp_avg"].shape == fused.shape

    model = torch.nn.Linear(2, 2, bias=False)  # its boxes all have one shape
    ranks = dist.get_world_size()
    spec = anyzero.mesh.ParamSpec(
        split_over=["tp"], shape=[2 * ranks, 2], offsets=[2 * dist.get_rank(), 0]
    )
    _, optimizer, *_ = anyzero.initialize(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        config={"train_batch_size": 1},
        mesh={"tp": ranks},
        param_specs={model.weight: spec},
    )
    dist.broadcast_object_list(theirs := [optimizer.state_dict()])
    if dist.get_rank():
        with pytest.raises(CheckpointError, match="not the state of this rank's shards"):
            optimizer.load_state_dict(theirs[0])


def state_that_one_rank_keeps_unsplit(sizes):
    def with_a_split_vector(model):
        model.block.frozen.requires_grad_()
        return adafactor(model)

    engine = train(new_engine(sizes, 2, with_a_split_vector), 1)
    vector = engine.module.block.frozen
    utils.safe_set_full_optimizer_state(vector, values := torch.arange(7.0), "variance")
    close(utils.safe_get_full_optimizer_state(vector, "variance"), values)
    assert engine.optimizer.state[vector]["variance"].shape == (7,)


AT_EVERY_STAGE = (
    gathered_parameters_are_unsplit,
    the_model_runs_inside_the_block,
    a_split_parameter_cannot_be_resized,
    whole_state_dicts_go_out_and_come_in,
)


@pytest.mark.parametrize(
    ("setup", "ranks", "sizes", "stages"),
    [
        ("shm", 4, {"dp": 2, "tp": 2, "ep": 2}, (2, 3)),
        ("sim", 2, {"tp": 2}, (0, 3)),
        pytest.param("gloo", 4, {"dp": 2, "tp": 2}, (0, 1, 2, 3), marks=pytest.mark.sweep),
    ],
)
def test_whole_tensors(subtests, tmp_path, setup, ranks, sizes, stages):
    scenarios = {
        f"{function.__name__}, stage {stage}": partial(function, sizes, stage)
        for function in AT_EVERY_STAGE
        for stage in stages
    }
    scenarios["state dict"] = partial(the_models_own_state_dict_is_unsplit, sizes, stages[0])
    scenarios["alone"] = partial(a_rank_that_saves_alone_is_told_so, sizes, tmp_path)
    scenarios["optimizer"] = partial(optimizer_state_is_never_taken_for_another_boxs, sizes)
    scenarios["adafactor"] = partial(state_that_one_rank_keeps_unsplit, sizes)
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, timeout=100)
