"""`anyzero.comm`'s calls, on real ranks, against results worked out in one process."""

import itertools
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero import comm
from anyzero.comm import ReduceOp
from tests.support.ranks import run_ranks
from tests.support.scenarios import run_scenarios

SIM = {"DS_ACCELERATOR": "sim"}
BACKENDS = {"cpu": {}, "sim": SIM, "sim-staged": SIM | {"ANYZERO_SIM_WITHOUT": "collectives"}}
ORACLES = [
    (ReduceOp.SUM, torch.sum),
    (ReduceOp.AVG, torch.mean),
    (ReduceOp.MAX, torch.amax),
    (ReduceOp.MIN, torch.amin),
    (ReduceOp.PRODUCT, torch.prod),
]


class Case:
    """Rank r of the group holds `values[r]`, which has one 2 x 3 part for each rank."""

    def __init__(self, group, async_op, strided):
        self.group, self.async_op, self.strided = group, async_op, strided
        self.rank, self.ranks = comm.get_rank(group), comm.get_world_size(group)
        self.last = comm.get_global_rank(group, self.ranks - 1)
        self.is_last = self.rank == self.ranks - 1
        seeded = torch.Generator().manual_seed(0)
        self.values = torch.randint(1, 9, (self.ranks, self.ranks, 2, 3), generator=seeded).float()
        self.mine = self.values[self.rank]

    def put(self, tensor):
        tensor = tensor.clone().to(anyzero.get_accelerator().current_device_name())
        return tensor.mT.contiguous().mT if self.strided else tensor

    def blank(self, *leading):
        return self.put(torch.zeros(*leading, 2, 3))

    def blanks(self):
        return [self.blank() for _ in range(self.ranks)]

    def call(self, function, *args, **keywords):
        work = function(*args, group=self.group, async_op=self.async_op, **keywords)
        assert (work is not None) == self.async_op
        if work:
            assert work.wait() and work.wait() and work.is_completed()


def same(got, expected):
    got = torch.stack([part.cpu() for part in got]) if isinstance(got, list) else got.cpu()
    torch.testing.assert_close(got, expected)


def check_reductions(case):
    for op, oracle in ORACLES:
        expected = oracle(case.values, 0)
        case.call(comm.all_reduce, tensor := case.put(case.mine), op)
        same(tensor, expected)
        case.call(comm.reduce, tensor := case.put(case.mine), case.last, op)
        same(tensor, expected if case.is_last else case.mine)
        whole = case.put(case.mine)
        case.call(comm.reduce_scatter_tensor, shard := case.blank(), whole, op)
        same(shard, expected[case.rank])
        case.call(comm.reduce_scatter, shard := case.blank(), list(whole), op)
        same(shard, expected[case.rank])
        same(whole, case.mine)


def check_copies(case):
    case.call(comm.broadcast, tensor := case.put(case.mine), group_src=case.ranks - 1)
    same(tensor, case.values[-1])
    first = case.put(case.mine[0])
    case.call(comm.all_gather, parts := case.blanks(), first)
    same(parts, case.values[:, 0])
    case.call(comm.all_gather_into_tensor, whole := case.blank(case.ranks), first)
    same(whole, case.values[:, 0])
    case.call(comm.gather, first, parts := case.blanks() if case.is_last else None, case.last)
    if case.is_last:
        same(parts, case.values[:, 0])
    mine = case.put(case.mine)
    case.call(comm.scatter, part := case.blank(), list(mine) if case.is_last else None, case.last)
    same(part, case.values[-1, case.rank])
    case.call(comm.all_to_all_single, whole := case.blank(case.ranks), mine)
    same(whole, case.values[:, case.rank])
    case.call(comm.all_to_all, parts := case.blanks(), list(mine))
    same(parts, case.values[:, case.rank])
    case.call(comm.barrier)


def check_uneven_parts(case):
    """Rank r sends r + 1 rows to each rank."""
    counts, rows = list(range(1, case.ranks + 1)), case.rank + 1
    expected = torch.cat([torch.full((count, 2, 3), float(count)) for count in counts])
    sent = case.put(torch.full((rows * case.ranks, 2, 3), float(rows)))
    whole = case.blank(sum(counts))
    case.call(comm.all_to_all_single, whole, sent, counts, [rows] * case.ranks)
    same(whole, expected)
    case.call(comm.all_to_all, parts := list(map(case.blank, counts)), sent.split(rows))
    same(torch.cat(parts), expected)
    case.call(comm.reduce_scatter, shard := case.blank(rows), parts)
    same(shard, torch.full((rows, 2, 3), float(rows * case.ranks)))


def check_messages(case):
    group, before = case.group, (case.rank - 1) % case.ranks
    source = comm.get_global_rank(group, before)
    target = comm.get_global_rank(group, (case.rank + 1) % case.ranks)
    parts = list(case.put(case.mine))
    sends = [comm.isend(parts[tag], target, group, tag) for tag in (0, 1)]
    first, second = case.blank(), case.blank()
    assert comm.recv(second, group=group, tag=1) == source
    assert comm.recv(first, group=group, group_src=before) == source
    same([first, second], case.values[before, :2])
    assert all(work.wait() for work in sends)
    receiving = comm.irecv(first := case.blank(), source, group)
    comm.send(parts[0], target, group)
    receiving.wait()
    same(first, case.values[before, 0])
    batch = [
        comm.P2POp(comm.irecv, second := case.blank(), group=group, group_peer=before),
        dist.P2POp(dist.isend, parts[1], target, group),
    ]
    assert [work.wait() for work in comm.batch_isend_irecv(batch)] == [True, True]
    same(second, case.values[before, 1])


def check_objects(group):
    members, me = comm.get_all_ranks_from_group(group), comm.get_rank()
    root = members[-1]
    comm.all_gather_object(found := [None] * len(members), me, group, log_name="mine")
    assert found == members
    comm.gather_object(me, found := [None] * len(members) if me == root else None, root, group)
    assert found == (members if me == root else None)
    comm.broadcast_object_list(found := [{"from": me}], root, group)
    assert found == [{"from": root}]
    comm.scatter_object_list(found := [None], members, root, group)
    assert found == [me]
    if me == root:
        comm.send_object_list(["hello"], members[0], group)
    elif me == members[0]:
        assert comm.recv_object_list(found, root, group) == root
        assert found == ["hello"]
    comm.monitored_barrier(group)


def check_that_async_calls_wait_for_no_peer(folder):
    """The other ranks join only after rank 0 has started every call."""
    case, started = Case(None, True, False), folder / "started"
    while case.rank and not started.exists():
        time.sleep(0.01)
    total, shard, whole = case.put(case.mine), case.blank(), case.blank(case.ranks)
    works = [
        comm.all_reduce(total, async_op=True),
        comm.reduce_scatter_tensor(shard, case.put(case.mine), ReduceOp.MAX, async_op=True),
        comm.all_gather_into_tensor(whole, case.put(case.mine[0]), async_op=True),
        comm.broadcast(case.blank(), case.last, async_op=True),
        comm.barrier(async_op=True),
    ]
    assert case.rank or not works[0].is_completed()
    started.touch()
    assert all(work.wait() for work in reversed(works))
    same(total, case.values.sum(0))
    same(shard, case.values.amax(0)[case.rank])
    same(whole, case.values[:, 0])


def in_each_group(check):
    pair = comm.new_group([1, 2])
    for group in [None, pair] if comm.get_rank() else [None]:
        check(group)


def in_every_form(check, group):
    for async_op, strided in itertools.product([False, True], repeat=2):
        check(Case(group, async_op, strided))


def check_a_host_tensor_in_a_pair():
    comm.all_reduce(tensor := torch.ones(1), group=comm.new_group([1, 2]))
    assert tensor.item() == (2 if comm.get_rank() else 1)


def after_init_distributed(function, *args):
    anyzero.init_distributed()
    return function(*args)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_call_in_every_form(backend, tmp_path, subtests):
    scenarios = {"async": partial(check_that_async_calls_wait_for_no_peer, tmp_path)}
    for check in (check_reductions, check_copies, check_uneven_parts, check_messages):
        scenarios[check.__name__] = partial(in_each_group, partial(in_every_form, check))
    scenarios["objects"] = partial(in_each_group, check_objects)
    scenarios["a host tensor"] = check_a_host_tensor_in_a_pair
    launch = partial(run_ranks, 3, after_init_distributed)
    run_scenarios(subtests, launch, scenarios, env=BACKENDS[backend])


def check_particulars():
    rank = comm.get_rank()
    (comm if rank else dist).all_reduce(mixed := torch.ones(2))
    (dist if rank else comm).broadcast(mixed.add_(rank), 1)
    assert mixed.tolist() == [3, 3]

    comm.all_reduce(large := torch.tensor([60000.0]).half(), ReduceOp.AVG)
    comm.all_reduce(whole := torch.tensor([3 + rank]), ReduceOp.AVG)
    comm.all_reduce(weight := torch.nn.Parameter(torch.tensor(float(rank))), ReduceOp.AVG)
    assert (large.item(), whole.item(), weight.item()) == (60000, 3, 0.5)

    future = comm.all_reduce(torch.tensor([2.0 * rank]), ReduceOp.AVG, async_op=True).get_future()
    assert future.wait()[0].item() == 1

    with torch.inference_mode():
        comm.allgather_fn(both := torch.zeros(2), torch.ones(1) * rank)
        comm.reduce_scatter_fn(output_tensor=(one := torch.zeros(1)), tensor=both, prof=True)
        check_reductions(Case(None, True, False))
        check_copies(Case(None, True, False))
    assert one.item() == 2 * rank

    with pytest.raises(ValueError, match="a part for each of 2 ranks"):
        comm.reduce_scatter_tensor(torch.zeros(2), torch.zeros(5))
    with pytest.raises(ValueError, match="either a global rank or a rank in the group"):
        comm.broadcast(one)
    with pytest.raises(TypeError, match="asynch"):
        comm.all_reduce(one, asynch=True)
    assert comm.get_local_rank() == rank


def test_averages_futures_spellings_and_calls_mixed_with_torchs_own():
    run_ranks(2, check_particulars)


def kinds_that_reach_the_backend():
    kinds = []

    class Mending(comm.TorchCollectives):
        def start(self, call):
            kinds.append(call.kind)
            return super().start(call)

    with (
        mock.patch("anyzero.comm.operation.Operation.corrections", return_value=Mending()),
        mock.patch("anyzero.comm.operation.Operation.is_on_gloo", return_value=False),
    ):
        case = Case(None, False, False)
        total, shard, whole = case.put(case.mine), case.blank(), case.blank(2)
        comm.reduce_scatter_tensor(shard, total, ReduceOp.AVG)
        comm.all_gather_into_tensor(whole, shard)
        same(whole, case.values.mean(0))
        comm.all_to_all_single(whole, total)
        same(whole, case.values[:, case.rank])
        comm.reduce(total, 1)
        comm.broadcast(total, 1)
        same(total, case.values.sum(0))
        receiving = comm.irecv(whole, 1 - case.rank)
        comm.send(case.mine, 1 - case.rank)
        receiving.wait()
        same(whole, case.values[1 - case.rank])
    return set(kinds)


def test_a_backend_that_mends_its_library_gets_the_calls():
    assert run_ranks(2, kinds_that_reach_the_backend) == [set(comm.Kind) - {comm.Kind.BARRIER}] * 2
