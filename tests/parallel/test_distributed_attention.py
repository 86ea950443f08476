"""Sequence parallelism for one's own model: `DistributedAttention`, and the loader's adapter."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import anyzero
from anyzero.errors import AnyzeroError, ConfigError
from anyzero.parallel.communication import Communicator
from anyzero.runtime.sequence_parallel import parallel_state_sp
from anyzero.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter
from anyzero.sequence.layer import DistributedAttention
from tests.parallel.sequences import on_device, own_slice, plain, step_on_slices
from tests.parallel.support import Job, assert_matches, run_steps
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on


def attend(query, key, value, is_causal=True):
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, is_causal=is_causal, enable_gqa=True)
    return output.transpose(1, 2)


class Model(nn.Module):
    def __init__(self, group=None):
        super().__init__()
        self.embedding, self.head = nn.Embedding(61, 8), nn.Linear(24, 61)
        self.projection = nn.Linear(8, 48)
        self.attention = group and DistributedAttention(attend, group, gather_idx=1)

    def forward(self, input_ids, shift_labels):
        heads = self.projection(self.embedding(input_ids)).unflatten(2, (12, 4)).split([6, 3, 3], 2)
        mixed = self.attention(*heads, 0) if self.attention else attend(*heads)
        logits = self.head(mixed.flatten(2)).flatten(0, 1)
        return cross_entropy(logits, shift_labels.flatten(), reduction="sum") / 24


def share_of_loss(engine, batch, group):
    own = own_slice(batch, dist.get_rank(group), dist.get_world_size(group))
    return engine(**on_device(own, engine))


JOB = Job(model=Model, batch=plain, loss=lambda model, batch: model(**own_slice(batch, 0, 1)))


def train(way, stage):
    parallel_state_sp.initialize_sequence_parallel(2)
    group = parallel_state_sp.get_sequence_parallel_group()
    replicas = dist.get_world_size() // 2
    config, arguments = {
        "mpu": ({}, {"mpu": parallel_state_sp}),
        "mesh_param": ({}, {"mesh_param": (replicas, 2)}),
        "both keys": ({"sequence_parallel_size": 2, "data_parallel_size": replicas}, {}),
        "one key": ({"sequence_parallel_size": 2}, {}),
    }[way]
    step = partial(step_on_slices, group, share_of=share_of_loss)
    job = replace(JOB, model=partial(Model, group), config=config, stage=stage, run_step=step)
    return run_steps(job, job.new_engine(**arguments), range(job.steps))


def any_heads_and_lengths():
    """With the sequence first, rotation, keys of another length, and an output of joined heads."""
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def local(query, key, value, is_causal):
        inputs = (x.transpose(0, 1) for x in (query, key, value))
        return attend(*inputs, is_causal).transpose(0, 1).flatten(2)

    def rotated(x, cos, sin):
        turned = torch.cat([-x[..., 1:2], x[..., :1]], -1)
        return torch.cat([x[..., :2] * cos + turned * sin, x[..., 2:]], -1)

    attention = DistributedAttention(local, dist.group.WORLD)
    torch.manual_seed(0)
    for queries, keys, key_length in [(1, 1, 9), (5, 5, 9), (6, 3, 9), (8, 1, 9), (4, 2, 6)]:
        shapes = [(9, 2, queries, 4), (key_length, 2, keys, 4), (key_length, 2, keys, 3)]
        query, key, value = whole = [torch.randn(shape, requires_grad=True) for shape in shapes]
        own = [x.detach().tensor_split(ranks)[rank].requires_grad_() for x in whole]
        angles, rotation = torch.randn(9, 1, 1, 2), None
        if key_length == 9:
            rotation = angles.cos().transpose(0, 1), angles.sin().transpose(0, 1)
            query, key = (rotated(x, angles.cos(), angles.sin()) for x in (query, key))
        expected = local(query, key, value, key_length == 9)
        found = attention(*own, 1, rotation, key_length == 9)
        torch.testing.assert_close(found, expected.tensor_split(ranks)[rank])
        for output in (expected, found):
            output.square().sum().backward()
        for part, tensor in zip(own, whole, strict=True):
            torch.testing.assert_close(part.grad, tensor.grad.tensor_split(ranks)[rank])
    with pytest.raises(AnyzeroError, match="different numbers of samples or heads"):
        attention(*[torch.ones(3, 1 + rank, 2, 4)] * 3, 1, None, True)


def only_the_heads_pass_through_the_device():
    """To read the slices' lengths from the device, the host would have to wait for it."""
    device = anyzero.get_accelerator().current_device_name()
    attention = DistributedAttention(attend, dist.group.WORLD)
    own = [torch.ones(1, 2 + dist.get_rank(), 4, 4, device=device)] * 3
    tolist, read = torch.Tensor.tolist, []
    with (
        patch.object(torch.Tensor, "tolist", lambda x: read.append(x.device.type) or tolist(x)),
        patch.object(Communicator, "gather", side_effect=AssertionError),
    ):
        assert attention(*own, 0).shape == own[0].shape
    assert set(read) <= {"cpu"}


def adapter(batches):
    return UlyssesSPDataLoaderAdapter(batches, dist.get_rank(), None, dist.get_world_size(), "cpu")


def batches_of(rank):
    """The ranks have different numbers of batches, of different lengths."""
    lengths = [7 + rank, 9][: 1 + rank]
    return [plain(step, 0, rank, n) | {"source": rank} for step, n in enumerate(lengths)]


def every_ranks_batches_come_as_slices():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    wholes = [batches_of(r)[step] for step in range(2) for r in range(ranks) if step <= r]
    loader = adapter(batches_of(rank))
    for _ in range(2):
        for found, whole in zip(loader, wholes, strict=True):
            whole = whole | {"position_ids": torch.arange(whole["labels"].size(1)).repeat(2, 1)}
            assert found.pop("source") == whole.pop("source")
            torch.testing.assert_close(found, own_slice(whole, rank, ranks))
    first = next(loader)
    loader.set_epoch(1)
    assert torch.equal(next(loader)["input_ids"], first["input_ids"])


def a_short_sample_is_padded():
    found = next(adapter([plain(0, 0, 0, length=1)]))
    assert found["position_ids"].tolist() == [[dist.get_rank()]] * 2
    assert found["shift_labels"].tolist() == [[-100]] * 2


def one_ranks_bad_batch_fails_on_all():
    is_bad = dist.get_rank() == 1
    with pytest.raises(ConfigError if is_bad else AnyzeroError, match="with input_ids"):
        next(adapter([[1, 2] if is_bad else plain(0, 0, 0)]))


WAYS = ["mpu", "mesh_param", "both keys", "one key"]
CALLS = [
    any_heads_and_lengths,
    every_ranks_batches_come_as_slices,
    a_short_sample_is_padded,
    one_ranks_bad_batch_fails_on_all,
]
SWEEP = [pytest.param(*case, marks=pytest.mark.sweep) for case in [("gloo", 4), ("sim", 2)]]


@pytest.mark.parametrize(("setup", "ranks"), [("shm", 2), *SWEEP])
def test_a_script_cuts_its_own_sequences(subtests, setup, ranks):
    def check(name, outcomes):
        if name in WAYS:
            assert_matches(JOB, outcomes)

    scenarios = {way: partial(train, way, stage) for stage, way in enumerate(WAYS)}
    scenarios |= {call.__name__: call for call in CALLS if setup != "sim"}
    scenarios["no wait"] = only_the_heads_pass_through_the_device
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check)
