"""Ctrl-C between the steps of one collective stops every rank, though the script catches it."""

from unittest.mock import patch

import pytest
import torch.distributed as dist
from torch import nn

from anyzero.errors import CommunicationError
from anyzero_cpu.collectives import SharedMemoryCollectives
from tests.launch.support import wait_until
from tests.support.models import LanguageModel
from tests.support.parity import Recipe, run_steps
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


def interrupt_rank_one(config, kind, is_made, folder):
    """Python raises in the first call of that kind: as it returns if it `is_made`, or before."""
    recipe = Recipe(model=untied_model, extra_config=config)
    engine = recipe.new_engine(config["zero_optimization"]["stage"])
    run_steps(engine, range(2))
    start = SharedMemoryCollectives.start

    def start_and_interrupt(collectives, call):
        handle = start(collectives, call) if is_made or call.kind.name != kind else None
        if call.kind.name == kind:
            raise KeyboardInterrupt
        return handle

    if dist.get_rank() == 1:
        interrupting = patch.object(SharedMemoryCollectives, "start", start_and_interrupt)
        with interrupting, pytest.raises(KeyboardInterrupt):
            run_steps(engine, [2])
    with pytest.raises(CommunicationError, match="raised KeyboardInterrupt"):
        run_steps(engine, [2])
    (folder / str(dist.get_rank())).touch()
    # The end of a process would free the others too.
    wait_until(lambda: len(list(folder.iterdir())) == dist.get_world_size())


@pytest.mark.parametrize(
    ("ranks", "config", "kind", "is_made"),
    [
        pytest.param(2, ROWS, "ALL_GATHER", True, id="after the counts of rows"),
        pytest.param(4, GROUPS, "REDUCE_SCATTER", True, id="after the sum within a group"),
        pytest.param(2, GRADIENTS, "ALL_TO_ALL", False, id="after encoding gradients"),
        pytest.param(2, WEIGHTS, "ALL_GATHER", False, id="after encoding weights"),
    ],
)
def test_no_rank_waits_for_the_rest(tmp_path, ranks, config, kind, is_made):
    run_on("shm", ranks, interrupt_rank_one, config, kind, is_made, tmp_path)
