"""The three ways in which ranks can meet: shared memory, gloo, and the simulated device."""

import anyzero
from tests.support.ranks import TRANSPORTS, run_ranks

SETUPS = {**TRANSPORTS, "sim": {"DS_ACCELERATOR": "sim"}}
STAGES = [0, 1, 2, 3]


def run_on(setup, ranks, function, *args, env=None, **options):
    """As `run_ranks`, and the device must have found no fault."""
    env = SETUPS[setup] | (env or {})
    return run_ranks(ranks, _without_faults, function, args, env=env, **options)


def _without_faults(function, args):
    anyzero.init_distributed()
    result = function(*args)
    assert anyzero.get_accelerator().take_faults() == []
    return result
