"""Whichever call a save ends at, a whole checkpoint loads, and the next save clears the rest."""

import json
import os
import shutil
import warnings
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyzero.errors import AnyzeroError, CheckpointError
from tests.checkpoint.faults import disk_full, file_calls, kill
from tests.checkpoint.support import MANIFEST, assert_identical, new_engine, on_rank_zero
from tests.support.parity import weights_of
from tests.support.ranks import run_ranks


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step(engine):
    engine.backward(engine(torch.ones(1, 9)).square().sum())
    engine.step()
    return weights_of(engine), engine.optimizer.state_dict()["state"]["weight"]["shaped"]


class Sweep:
    """The checkpoint of step 1 is in a folder, and that of step 2 is being saved over it."""

    def __init__(self, folder, tag):
        os.fsync = lambda file: None  # it takes time, and no fault here loses the page cache
        self.folder, self.tag, self.expected = folder, tag, {}
        self.engines = {steps: self.new_engine(steps) for steps in (1, 2)}
        self.loader = self.new_engine(0)

    def new_engine(self, steps):
        torch.manual_seed(0)
        model = nn.Linear(9, 5, bias=False)
        engine = new_engine(3, model, momentum, None, checkpoint={"keep_last": 1})
        for _ in range(steps):
            self.expected[steps] = step(engine)
        return engine

    def save(self, rank=None, at=None, fault=None):
        on_rank_zero(shutil.rmtree, self.folder, True)
        self.engines[1].save_checkpoint(self.folder, "old")
        on_rank_zero((self.folder / "zero_to_fp32.py").unlink)
        with file_calls(at if rank == dist.get_rank() else None, fault) as calls:
            self.engines[2].save_checkpoint(self.folder, self.tag)
        return calls

    def recover(self):
        """Which step was there."""
        loader = self.loader
        loader.load_checkpoint(self.folder)
        state = weights_of(loader), loader.optimizer.state_dict()["state"]["weight"]["shaped"]
        assert_identical(state, self.expected[loader.global_steps])
        loader.save_checkpoint(self.folder, "next")
        files = json.loads((self.folder / "next" / MANIFEST).read_text())["files"]
        left = {path.name for path in self.folder.rglob("*") if path.is_file()}
        assert left == {"latest", "zero_to_fp32.py", MANIFEST, *files}
        return loader.global_steps


def calls_of_a_save(folder, tag):
    return Sweep(folder, tag).save()


def fail_each_call(folder, tag):
    warnings.simplefilter("ignore")
    sweep, outcomes = Sweep(folder, tag), []
    dist.all_gather_object(calls := [None, None], sweep.save())
    for rank in range(2):
        for at, (kind, _) in enumerate(calls[rank]):
            try:
                sweep.save(rank, at, disk_full)
                failed = False
            except CheckpointError as error:
                assert f"On rank {rank}: [Errno 28] No space left" in str(error)
                failed = True
                if rank == 1:  # nothing was committed, so the space is given back at once
                    assert len(list(folder.glob("*/*"))) == 5
            outcomes.append((kind, failed, sweep.recover()))
    return outcomes


@pytest.mark.parametrize("tag", ["old", "new"])
def test_each_call_fails_in_turn(tmp_path, tag):
    outcomes, on_other_rank = run_ranks(2, fail_each_call, tmp_path / "run", tag, timeout=400)
    assert outcomes == on_other_rank
    assert {kind for kind, _, _ in outcomes} == {"write", "sync", "rename", "remove"}
    assert all(failed for kind, failed, _ in outcomes if kind == "write")
    assert {(failed, found) for _, failed, found in outcomes} == {(True, 1), (True, 2), (False, 2)}


def recover_and_die(folder, tag, victim):
    """One launch looks at what the last one left, and then crashes at the next call."""
    sweep = Sweep(folder, tag)
    found = sweep.recover()
    if victim:
        with suppress(AnyzeroError):
            sweep.save(*victim, kill)
            return found, "survived"
    return found, None


@pytest.mark.parametrize("tag", ["old", "new"])
def test_a_rank_is_killed_at_each_call_in_turn(tmp_path, tag):
    folder = tmp_path / "run"
    calls = run_ranks(2, calls_of_a_save, folder, tag)
    victims = [(rank, at) for rank in range(2) for at in range(len(calls[rank]))]
    found = []
    for victim in [*victims, None]:
        rank = victim[0] if victim else 0
        results = run_ranks(2, recover_and_die, folder, tag, victim, may_die=[rank])
        assert not victim or results[rank] is None
        assert results[1 - rank][1] is None
        found.append(results[1 - rank][0])
    on_first, on_second = found[1 : len(calls[0]) + 1], found[len(calls[0]) + 1 :]
    assert on_first == sorted(on_first)
    assert (set(on_first), set(on_second)) == ({1, 2}, {1})


def test_nothing_is_named_before_it_is_synced_or_removed_while_it_is_named(tmp_path):
    """A kill leaves the page cache, so only the order of the calls shows that power may fail."""
    folder = tmp_path / "run"
    (calls,) = run_ranks(1, calls_of_a_save, folder, "new")

    def synced(path):
        return [i for i, call in enumerate(calls) if call == ("sync", path.stat().st_ino)]

    commit = calls.index(("rename", str(folder / "new" / MANIFEST)))
    move = calls.index(("rename", str(folder / "latest")))
    first_removal = min(i for i, (_, subject) in enumerate(calls) if "/old/" in str(subject))
    for path in [folder, folder / "new", *(folder / "new").iterdir()]:
        assert synced(path)[0] < commit
    assert any(commit < index < move for index in synced(folder / "new"))
    assert synced(folder / "latest")[0] < move
    assert any(move < index < first_removal for index in synced(folder))
