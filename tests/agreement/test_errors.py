"""What the ranks cannot agree on ends in an error that names them, not in a hang."""

import os
import socket
import subprocess
import sys
import textwrap
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.errors import CommunicationError
from tests.support.models import tokens_for
from tests.support.parity import Recipe, assert_matches_reference, run_steps, train_each, weights_of
from tests.support.ranks import LOOPBACK, run_ranks
from tests.support.setups import SETUPS, STAGES, run_on

IN_LOCKSTEP = Recipe(extra_config={"ranks_may_diverge": False})


def message_of(action, *args, kind=CommunicationError):
    with pytest.raises(kind) as caught:
        action(*args)
    return str(caught.value)


def give_up(*_):
    raise ValueError("a bad batch")


def raise_on_rank_one(where, stage):
    engine = Recipe().new_engine(stage)
    run_steps(engine, [0])
    block, is_guilty = engine.module.blocks[3], dist.get_rank() == 1
    if is_guilty and where == "forward":
        block.register_forward_hook(give_up)
    elif is_guilty:
        block.up.weight.register_hook(give_up)
    message = message_of(
        run_steps, engine, [1], kind=ValueError if is_guilty else CommunicationError
    )
    dist.barrier()  # the guilty rank lives on, so nothing but its word can stop the others
    return message


@pytest.mark.parametrize(
    ("setup", "where", "stage"), [("shm", "forward", 3), ("gloo", "backward", 1)]
)
def test_the_others_name_a_rank_that_raised(setup, where, stage):
    first, _, third = run_on(setup, 3, raise_on_rank_one, where, stage)
    for message in (first, third):
        assert f"rank 1 raised ValueError in {where}: a bad batch" in message


def retry_after_an_error():
    engine = Recipe().new_engine(3)
    if dist.get_rank() == 1:
        with engine.module.blocks[3].register_forward_hook(give_up), pytest.raises(ValueError):
            run_steps(engine, [0])
    norms = run_steps(engine, range(3))
    return [(weights_of(engine), norms)]


def test_a_rank_that_catches_its_error_and_tries_again_stops_nobody():
    assert_matches_reference(Recipe(), run_on("shm", 2, retry_after_an_error))


def make_different_calls():
    engine = Recipe().new_engine(3)
    engine.backward(engine(tokens_for(0, 0, 0).to(engine.device)))
    weights = [block.up.weight for block in engine.module.blocks]
    gathering = anyzero.zero.GatheredParameters(weights[dist.get_rank()])
    return [
        message_of(gathering.__enter__ if dist.get_rank() else engine.step),
        message_of(gathering.__enter__),
    ]


@pytest.mark.parametrize("setup", SETUPS)
def test_ranks_in_different_calls_name_both(setup):
    for step_or_gather, two_gathers in run_on(setup, 2, make_different_calls):
        assert "0 is in step(), but rank 1 is in GatheredParameters(blocks.1.up" in step_or_gather
        assert "blocks.0.up.weight" in two_gathers
        assert "blocks.1.up.weight" in two_gathers


def train_on_rank_zero_alone():
    engine = Recipe().new_engine(2)
    anyzero.init_distributed(timeout=timedelta(seconds=1))
    message = None if dist.get_rank() else message_of(run_steps, engine, [0])
    dist.barrier()
    return message


def test_a_wait_times_out_naming_the_module_and_the_ranks():
    message, *_ = run_on("shm", 3, train_on_rank_zero_alone)
    assert "Rank 0 is in a reduction of the gradients of " in message
    assert "norm" in message or "head" in message
    assert "rank 1 and rank 2 did not join it within 1 s" in message


def our_listeners():
    connections = psutil.Process().net_connections()
    return {connection.laddr for connection in connections if connection.status == "LISTEN"}


def own_port(engine):
    """The address at which this rank's agreement listens, as the system sees it."""
    port = engine._sharded.transport.agreement.introduction.port
    (address,) = (address for address in our_listeners() if address.port == port)
    return address


def train_in_lockstep():
    before = our_listeners()
    results = train_each(IN_LOCKSTEP, STAGES)
    assert our_listeners() == before
    return results


def test_with_agreement_off_training_is_right_and_nothing_listens():
    assert_matches_reference(IN_LOCKSTEP, run_on("gloo", 2, train_in_lockstep))


def train_after_a_stray_caller():
    before = our_listeners()
    engine = Recipe().new_engine(3)
    address = own_port(engine)
    # The other one is gloo's, for the engine's own process group.
    assert [each.ip for each in our_listeners() - before] == ["127.0.0.1"] * 2
    for greeting in (b"GET / HTTP/1.1\r\n\r\n", b'\0\0\0\x0c["guess", 0]'):
        with socket.create_connection(address) as caller, pytest.raises(ConnectionError):
            caller.sendall(greeting)
            if not caller.recv(1):
                raise ConnectionError
    norms = run_steps(engine, range(3))
    return [(weights_of(engine), norms)]


def test_one_host_listens_on_loopback_and_admits_only_its_ranks():
    assert_matches_reference(Recipe(), run_on("shm", 2, train_after_a_stray_caller))


SCRIPT = """
    import sys, torch, anyzero
    from tests.support.models import tokens_for
    from tests.support.parity import Recipe, run_steps

    rank = int(sys.argv[2])
    anyzero.init_distributed(init_method=sys.argv[1], rank=rank, world_size=2)
    engine = Recipe(steps=1).new_engine(3)
    run_steps(engine, [0])
    if rank == 1:
        with torch.no_grad():
            print("loss", engine(tokens_for(0, 0, 0)).item())
        run_steps(engine, [1])
"""


def test_a_rank_that_has_ended_still_lends_but_cannot_be_trained_with(tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(SCRIPT), (tmp_path / "store").as_uri()]
    options = {
        "cwd": Path(__file__).parents[2],
        "env": os.environ | LOOPBACK | {"DS_ACCELERATOR": "cpu"},
        "timeout": 200,
    }
    with subprocess.Popen([*command, "0"], cwd=options["cwd"], env=options["env"]) as first:
        second = subprocess.run([*command, "1"], capture_output=True, text=True, **options)
    assert first.returncode == 0
    assert second.stdout.startswith("loss ")
    assert "rank 0 has reached the end of its program" in second.stderr


def mix_up_blocks_in_lockstep():
    engine = IN_LOCKSTEP.new_engine(3)
    model = engine.module
    order = [0, 1, 2, 3, 4, 5] if dist.get_rank() else [1, 0, 2, 3, 4, 5]
    model.body = torch.nn.Sequential(*(model.blocks[index] for index in order)).forward
    before = anyzero.utils.safe_get_full_fp32_param(model.norm.weight)
    assert "same modules in the same order" in message_of(run_steps, engine, [0])
    assert torch.equal(anyzero.utils.safe_get_full_fp32_param(model.norm.weight), before)


@pytest.mark.parametrize("setup", ["shm", "gloo"])
def test_with_agreement_off_ranks_that_mix_up_blocks_apply_no_step(setup):
    run_ranks(2, mix_up_blocks_in_lockstep, env=SETUPS[setup])
