"""A collective that Ctrl-C leaves half made stops every rank, though the script catches it."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyzero.errors import CommunicationError
from anyzero.hal.collectives import Kind
from anyzero.zero.encoded.feedback import FedBackError
from anyzero.zero.transport import Transport
from anyzero_cpu.collectives import SharedMemoryCollectives
from tests.launch.support import wait_until
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe, run_steps, weights_of
from tests.support.setups import run_on

SHARDED = {"stage": 3, "stage3_param_persistence_threshold": 0}
ROWS = {"zero_optimization": {"stage": 0}, "sparse_gradients": True}
GROUPS = {"zero_optimization": {**SHARDED, "zero_hpz_partition_size": 2}}
GRADIENTS = {"zero_optimization": {**SHARDED, "zero_quantized_gradients": True}}
WEIGHTS = {"zero_optimization": {**SHARDED, "zero_quantized_weights": True}}


def untied_model():
    """A table that is tied to the head does not travel as rows."""
    model = LanguageModel(depth=2)
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
    return model


def interrupting(kind, is_made):
    """Python raises in the first call of that kind: as it returns if it `is_made`, or before."""
    start = SharedMemoryCollectives.start

    def start_and_interrupt(collectives, call):
        handle = start(collectives, call) if is_made or call.kind is not kind else None
        if call.kind is kind:
            raise KeyboardInterrupt
        return handle

    return patch.object(SharedMemoryCollectives, "start", start_and_interrupt)


def interrupting_the_transport():
    return patch.object(Transport, "gather", side_effect=KeyboardInterrupt)


def interrupt_rank_one(config, interruption, folder):
    recipe = Recipe(model=untied_model, extra_config=config)
    engine = recipe.new_engine(config["zero_optimization"]["stage"])
    run_steps(engine, range(2))
    if dist.get_rank() == 1:
        with interruption(), pytest.raises(KeyboardInterrupt):
            run_steps(engine, [2])
    with pytest.raises(CommunicationError, match="raised KeyboardInterrupt"):
        run_steps(engine, [2])
    (folder / str(dist.get_rank())).touch()
    # The end of a process would free the others too.
    wait_until(lambda: len(list(folder.iterdir())) == dist.get_world_size())


CASES = {
    "before the counts of rows": (2, ROWS, interrupting_the_transport),
    "after the counts of rows": (2, ROWS, partial(interrupting, Kind.ALL_GATHER, True)),
    "after the sum within a group": (4, GROUPS, partial(interrupting, Kind.REDUCE_SCATTER, True)),
    "after encoding gradients": (2, GRADIENTS, partial(interrupting, Kind.ALL_TO_ALL, False)),
    "after encoding weights": (2, WEIGHTS, partial(interrupting, Kind.ALL_GATHER, False)),
}


@pytest.mark.parametrize(("ranks", "config", "interruption"), CASES.values(), ids=CASES)
def test_no_rank_waits_for_the_rest(tmp_path, ranks, config, interruption):
    run_on("shm", ranks, interrupt_rank_one, config, interruption, tmp_path)


def train_with_error_feedback(guilty):
    """Those ranks run out of memory as they encode a gradient, and all take the step afresh."""
    zero = {"stage": 2, "zero_quantized_gradients": True, "zeropp_loco_param": {}}
    engine = Recipe(extra_config={"zero_optimization": zero}).new_engine(2)
    run_steps(engine, range(2))
    if guilty:
        loss = engine(tokens_for(7, 0, dist.get_rank()))
        if dist.get_rank() in guilty:
            failing = patch.object(FedBackError, "encode", side_effect=torch.OutOfMemoryError)
            with failing, pytest.raises(torch.OutOfMemoryError):
                engine.backward(loss)
        else:
            engine.backward(loss)
        weights_of(engine)  # a collective call, in which the guilty serve the others' backward
        engine.zero_grad()
    run_steps(engine, [2])
    return weights_of(engine)


def fail_to_encode():
    unbroken = train_with_error_feedback(guilty=())
    for guilty in [(1,), (0, 1)]:
        torch.testing.assert_close(train_with_error_feedback(guilty), unbroken, rtol=0, atol=0)


def test_an_error_before_anything_is_sent_can_be_caught():
    run_on("shm", 2, fail_to_encode)
