"""What a script does to `optimizer.state` takes effect, whichever rule keeps the state."""

import copy
import io
import weakref
from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import optim

from anyzero.errors import AnyzeroError, AnyzeroWarning
from tests.optim.jobs import train
from tests.support.scenarios import run_scenarios
from tests.support.scripts import assert_as_plain, mlp, start, weights
from tests.support.setups import run_on

ADAMW = partial(optim.AdamW, lr=0.02, eps=1e-3)


class WholeAdamW(optim.AdamW):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad /= parameter.grad.norm()
        super().step()


def clear(optimizer, model):
    optimizer.state.clear()
    assert not optimizer.state


def rebind(optimizer, model):
    optimizer.state = defaultdict(dict)


def delete(optimizer, model):
    del optimizer.state[model[0].weight]
    optimizer.state[model[2].weight] = {}
    optimizer.state[model[4].bias].clear()
    assert model[0].weight not in optimizer.state and model[0].bias in optimizer.state


def zero(optimizer, model):
    for state in optimizer.state.values():
        state["exp_avg"].zero_()
        state["exp_avg_sq"] *= 0.5
        state["step"].fill_(1)


def edit_rows(optimizer, model):
    state = optimizer.state[model[2].weight]
    state["exp_avg"][3].data.zero_()
    state["exp_avg"][[5, 9]] = 0.5
    mask = torch.arange(13, device=state["exp_avg_sq"].device) % 2
    state["exp_avg_sq"] = state["exp_avg_sq"] * mask + torch.ones_like(state["exp_avg"])


def assign_data(optimizer, model):
    for state in optimizer.state.values():
        state["exp_avg"].data = state["exp_avg"].data * -2
    variance = optimizer.state[model[2].weight]["exp_avg_sq"]
    parked, variance.data = variance.data * 3, torch.empty(0, device=variance.device)
    optimizer.state[model[0].weight]["exp_avg"].mul_(0.5)
    variance.data = parked


def take_out_and_put_back(optimizer, model):
    state = optimizer.state[model[2].weight]
    del optimizer.state[model[2].weight]
    state["exp_avg"].neg_()
    optimizer.state[model[2].weight] = state


def keep_notes(optimizer, model):
    optimizer.state[model[0].weight]["note"] = torch.ones(13, 7)
    assert optimizer.state[model[0].weight].pop("note").sum() == 91


def count_on_one_rank(optimizer, model):
    if dist.get_rank() == 1:
        assert [int(optimizer.state[p]["step"]) for p in model.parameters()] == [2] * 6
        assert optimizer.state[model[0].weight]["exp_avg"].shape == (13, 7)


EDITS = [
    clear,
    rebind,
    delete,
    zero,
    edit_rows,
    assign_data,
    take_out_and_put_back,
    keep_notes,
    count_on_one_rank,
]


def each_edit_in_turn(stage, make, through_engine, **config):
    model, results = mlp(), []
    optimizer = make(model.parameters())
    engine = start(model, stage, optimizer, **config)
    for edit in EDITS:
        optimizer.state.clear()
        train(engine, range(2))
        edit(engine.optimizer if through_engine else optimizer, model)
        train(engine, [2])
        results.append(weights(model))
    return results


def a_tensor_that_is_kept(stage, make):
    model = mlp()
    optimizer = make(model.parameters())
    engine = start(model, stage, optimizer)
    train(engine, [0])
    kept = [state["exp_avg"] for state in optimizer.state.values()]
    train(engine, [1])
    for mean in kept:
        mean.neg_()
    saved = copy.deepcopy(optimizer.state_dict())
    train(engine, [2])
    optimizer.load_state_dict(saved)
    train(engine, [3])
    return weights(model)


def momentum_is_forgotten(stage):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9, dampening=0.5)
    engine = start(model, stage, optimizer)
    train(engine, range(2))
    optimizer.state[model[0].weight]["momentum_buffer"] = None
    del optimizer.state[model[2].weight]["momentum_buffer"]
    train(engine, [2])
    return weights(model)


def read_whole(stage):
    model = mlp()
    optimizer = ADAMW(model.parameters())
    train(start(model, stage, optimizer), range(2))
    torch.save(optimizer.state_dict(), stream := io.BytesIO())
    saved = torch.load(io.BytesIO(stream.getvalue()))["state"]
    norms = [float(state["exp_avg"].norm()) for state in optimizer.state.values()]
    return norms, [state["exp_avg_sq"] for state in saved.values()]


def edits_take_effect(folder):
    unfused, whole = partial(ADAMW, amsgrad=True), partial(WholeAdamW, lr=0.02, eps=1e-2)
    for stage, make in [(0, ADAMW), (3, ADAMW), (1, unfused), (2, whole)]:
        assert_as_plain(each_edit_in_turn, stage, make, stage == 3, tolerance=2e-4)
        assert_as_plain(a_tensor_that_is_kept, stage, make)
    files = {"offload_optimizer": {"device": "nvme", "nvme_path": str(folder)}}
    assert_as_plain(each_edit_in_turn, 2, ADAMW, False, tolerance=2e-4, zero=files)
    assert_as_plain(momentum_is_forgotten, 2)
    assert_as_plain(read_whole, 0)


def what_needs_other_ranks_says_so():
    model = mlp()
    optimizer = ADAMW(model.parameters())
    train(engine := start(model, 3, optimizer), [0])
    if dist.get_rank() != 0:
        return
    state = optimizer.state[model[2].weight]
    with pytest.warns(AnyzeroWarning, match="safe_get_full_optimizer_state"):
        assert state["exp_avg"].norm().isnan()
    with pytest.warns(AnyzeroWarning, match="save_checkpoint"):
        torch.save(optimizer.state_dict(), io.BytesIO())
    with pytest.raises(AnyzeroError, match="cannot be written into another tensor"):
        torch.zeros(11, 13).add_(state["exp_avg"].cpu())
    with pytest.raises(AnyzeroError, match="values that only other ranks have"):
        state["exp_avg"] = state["exp_avg"].flip(0)
    with pytest.raises(AnyzeroError, match=r"has the shape \(11, 13\)"):
        state["exp_avg"] = torch.zeros_like(model[2].weight)
    state["exp_avg"].data = torch.zeros(3, device=engine.device)
    with pytest.raises(AnyzeroError, match=r"cannot be of shape \(3,\)"):
        engine.optimizer.state_dict()
    assert state["exp_avg"].shape == (11, 13)
    dropped = weakref.ref(state["exp_avg"])
    assert state["exp_avg_sq"].shape == (11, 13)
    assert dropped() is None  # or reading all of the state would keep all of it whole


@pytest.mark.parametrize("setup", ["shm", "sim"])
def test_a_script_can_use_the_state(setup, subtests, tmp_path):
    scenarios = [partial(edits_take_effect, tmp_path), what_needs_other_ranks_says_so]
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, timeout=400)


def saving_and_loading_it_too(stage, folder):
    """Many scripts keep the torch optimizer's state dict beside the engine's checkpoint."""
    model = mlp()
    optimizer = ADAMW(model.parameters())
    engine = start(model, stage, optimizer)
    train(engine, range(2))
    if stage is not None:
        engine.save_checkpoint(folder, client_state={"optimizer": optimizer.state_dict()})
        saved = engine.load_checkpoint(folder)[1]["optimizer"]
        optimizer.load_state_dict(saved)
        optimizer.load_state_dict(saved | {"state": {}})
    train(engine, [2, 3])
    return weights(model)


def keeps_the_state(folder):
    with pytest.warns(AnyzeroWarning) if dist.get_rank() == 0 else nullcontext():
        result = saving_and_loading_it_too(2, folder)
    torch.testing.assert_close(result, saving_and_loading_it_too(None, folder))


def test_a_state_dict_that_lacks_the_sharded_state_does_not_wipe_it(tmp_path):
    run_on("shm", 2, keeps_the_state, tmp_path)
