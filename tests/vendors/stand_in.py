"""Run a vendor's backend without its hardware, on a stand-in laid over the simulated device.

A stand-in is an object whose public names and signatures are all the vendor's own, and whose
methods forward to `simulator()`. A factory, at the top of an importable module, builds it:

    def create():
        module = AcmeStandIn(simulator())
        offer_library("accl")
        return AcmeAccelerator("sim", module)

    backend = OnStandIn(tmp_path, create)
    backend.conform()
    backend.assert_trains()
"""

import inspect
import os
import sys
import tempfile
import threading
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import anyzero
from anyzero_sim import take_faults
from anyzero_sim.registration import register as simulator
from anyzero_sim.settings import count_devices
from tests.conformance.harness import install, run_kit
from tests.support.parity import Recipe, adamw, assert_matches_reference, train_each
from tests.support.ranks import run_ranks
from tests.vendors.library import Library, offer_library

__all__ = [
    "Library",
    "OnStandIn",
    "departures",
    "install_modules",
    "offer_library",
    "parameters_of",
    "public_names",
    "refuse_helper_threads",
    "simulator",
]

RECIPES = (
    Recipe(optimizer=adamw, accumulation=2, clipping=0.3),
    Recipe(optimizer=adamw, bf16=True, clipping=0.3, persistence=100),
)

# No vendor detects races, so the kit has to hear of them from the simulator underneath.
_WRAPPER = """
from anyzero_sim import take_faults
from {module} import {factory} as create


def standin():
    accelerator = create()
    accelerator.take_faults = take_faults
    return accelerator
"""


class OnStandIn:
    """The accelerator that `factory()` makes, as a plugin that only these methods' processes see.

    `without` is what the simulator should lack, such as "fp64,graphs". `env` reaches every rank.
    """

    def __init__(self, folder, factory, *, without=None, devices=None, env=None):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        devices = devices or count_devices()
        wrapper = _WRAPPER.format(module=factory.__module__, factory=factory.__name__)
        (self.folder / "on_stand_in.py").write_text(wrapper)
        self.name = install(self.folder, "standin", "on_stand_in", devices)
        self.env = {"DS_ACCELERATOR": self.name, "ANYZERO_SIM_WITHOUT": without, **(env or {})}

    def conform(self, ranks=2, only=()):
        """The kit's results, of which none may be a failure."""
        results = run_kit(self.name, self.folder, self.env, ranks=ranks, only=only)
        assert results.passed, "\n".join([str(results), *(r.trace for r in results.failures)])
        return results

    def run(self, function, *args, env=None):
        """The value of `function(accelerator, *args)` in a new process. It must cause no fault."""
        return self.run_ranks(0, function, *args, env=env)[0]

    def run_ranks(self, ranks, function, *args, env=None):
        """The same for each rank, after `init_distributed` has started the backend's library."""
        with tempfile.TemporaryDirectory() as meeting:
            job = (self.folder, Path(meeting), ranks, function, args)
            env = self.env | (env or {})
            outcomes = run_ranks(ranks or 1, _rank, *job, env=env, process_group=False)
        faults = [fault for _, _, found in outcomes for fault in found]
        assert not faults, "\n".join(faults)
        return [value for _, value, _ in sorted(outcomes, key=lambda outcome: outcome[0])]

    def assert_trains(self, ranks=2, recipes=RECIPES, env=None):
        """Stage 3 gives plain PyTorch's weights, and the device reports no fault."""
        results = self.run_ranks(ranks, _train, recipes, env=env)
        for recipe, on_each_rank in zip(recipes, zip(*results, strict=True), strict=True):
            assert_matches_reference(recipe, on_each_rank)


def _rank(folder, meeting, ranks, function, args):
    sys.path.append(str(folder))
    rank = 0
    if ranks:
        rank = _take_a_seat(meeting, ranks)
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)))
        anyzero.init_distributed(init_method=(meeting / "group").as_uri())
    accelerator = anyzero.get_accelerator()
    value = function(accelerator, *args)
    return rank, value, take_faults()


def _take_a_seat(meeting, ranks):
    for rank in range(ranks):
        try:
            (meeting / f"seat{rank}").touch(exist_ok=False)
        except FileExistsError:
            continue
        return rank
    raise AssertionError("there are more processes than ranks")


def _train(accelerator, recipes):
    return [train_each(recipe, [3]) for recipe in recipes]


def refuse_helper_threads():
    """For a device that only the training thread may use, or autograd's while that one waits."""
    name = threading.current_thread().name
    assert name == "MainThread" or name.startswith("Dummy"), f"the thread {name} used the device"


def install_modules(modules):
    """Make each dotted name importable, with its parents. Each value is a dict of its members."""
    for dotted, members in modules.items():
        parts = dotted.split(".")
        for depth in range(1, len(parts) + 1):
            name = ".".join(parts[:depth])
            if name not in sys.modules:
                module = sys.modules[name] = ModuleType(name)
                module.__spec__, module.__path__ = ModuleSpec(name, None, is_package=True), []
                if depth > 1:
                    setattr(sys.modules[name.rpartition(".")[0]], parts[depth - 1], module)
        vars(sys.modules[dotted]).update(members)


def public_names(stand_in):
    return [name for name in dir(stand_in) if not name.startswith("_")]


def parameters_of(function):
    """(name, kind, whether it is optional) for each, or None where C code keeps them hidden."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [(p.name, p.kind.name, p.default is not p.empty) for p in parameters if p.name != "self"]


def departures(stand_in, real, path=""):
    """The names that the stand-in has and `real` lacks, and the signatures that differ.

    Classes and namespaces are compared member by member, less what a class inherits from C.
    """
    found = []
    for name in public_names(stand_in):
        ours, where = getattr(stand_in, name), f"{path}{name}"
        if inspect.isclass(stand_in) and inspect.ismethoddescriptor(ours):
            continue
        if inspect.isdatadescriptor(ours) and not isinstance(ours, property):
            continue
        if not hasattr(real, name):
            found.append(f"{where} is not the vendor's")
            continue
        theirs = getattr(real, name)
        if ours is theirs:
            continue
        wanted = parameters_of(theirs) if callable(ours) else None
        if wanted is not None and parameters_of(ours) != wanted:
            found.append(f"{where} takes {parameters_of(ours)}, and the vendor's takes {wanted}")
        if inspect.isclass(ours) or inspect.ismodule(theirs):
            found += departures(ours, theirs, f"{where}.")
    return found
