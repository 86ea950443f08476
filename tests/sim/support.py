"""Run code on the simulated device, always in another process: registering it is permanent."""

import anyzero
import anyzero_sim
from tests.support.ranks import run_alone, run_ranks


def sim_env(without=None, capacity=None):
    return {
        "DS_ACCELERATOR": "sim",
        "ANYZERO_SIM_WITHOUT": without,
        "ANYZERO_SIM_CAPACITY": capacity and str(capacity),
    }


def faults_of(function, *args, **settings):
    """What the simulator reports of `function(accelerator, *args)`."""
    return run_alone(_observe, function, args, env=sim_env(**settings))[1]


def on_sim(function, *args, **settings):
    """The value of `function(accelerator, *args)`, which must cause no fault."""
    result, faults = run_alone(_observe, function, args, env=sim_env(**settings))
    assert faults == []
    return result


def on_sim_ranks(ranks, function, *args, **settings):
    """Each rank's value and faults, with each on a device of its own."""
    return zip(
        *run_ranks(ranks, _observe_rank, function, args, env=sim_env(**settings)), strict=True
    )


def synchronisations_in(action):
    before = anyzero_sim.host_synchronisations()
    action()
    return anyzero_sim.host_synchronisations() - before


def _observe(function, args):
    accelerator = anyzero.get_accelerator()
    return function(accelerator, *args), accelerator.take_faults()


def _observe_rank(function, args):
    anyzero.init_distributed()
    return _observe(function, args)
