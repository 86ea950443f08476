"""Many scenarios in one launch of ranks, each reported as a subtest of its own."""

import pickle
import tempfile
import time
from functools import partial
from pathlib import Path

import torch.distributed as dist

import anyzero


def run_scenarios(subtests, launch, scenarios, check=None, **options):
    """Run each scenario on every rank. After one fails, a fresh launch runs the rest.

    `launch` is `run_ranks` or `run_on` with its leading arguments, as in `partial(run_on, "shm",
    2)`, and it gets the `options`. `scenarios` is a list of functions, or a dict of them by name.
    They take no arguments, so give those with `partial`. `check(name, results)` gets what each
    rank returned from one scenario, and runs here, in that scenario's subtest.
    """
    if not isinstance(scenarios, dict):
        scenarios = _by_name(scenarios)
    waiting = list(scenarios)
    while waiting:
        finished, failure = _launch_once(launch, [scenarios[name] for name in waiting], options)
        for results in finished:
            name = waiting.pop(0)
            with subtests.test(str(name)):
                if check:
                    check(name, results)
        if failure:
            with subtests.test(str(waiting.pop(0)) if waiting else "the ranks' exit"):
                raise failure


def for_each(names, function, *args):
    """The scenarios `function(name, *args)`, for `run_scenarios`."""
    return {name: partial(function, name, *args) for name in names}


def _by_name(functions):
    named = {getattr(function, "func", function).__name__: function for function in functions}
    assert len(named) == len(functions), "two scenarios have one name, so give them in a dict"
    return named


def _launch_once(launch, scenarios, options):
    """The results of the scenarios that every rank finished, and what ended the launch early."""
    with tempfile.TemporaryDirectory() as name:
        folder, failure = Path(name), None
        try:
            launch(_run_in_turn, scenarios, folder, **options)
        except AssertionError as error:
            failure = error
        finished = []
        while files := _results_of_all_ranks(folder, len(finished)):
            finished.append([pickle.loads(file.read_bytes()) for file in files])
    assert failure or len(finished) == len(scenarios), "the ranks ended early, with no error"
    return finished, failure


def _results_of_all_ranks(folder, index):
    """A file for each rank, in order, or none until every rank has finished that scenario."""
    files = sorted(folder.glob(f"{index}-rank*-of-*"))
    is_complete = files and files[0].name.endswith(f"-of-{len(files)}")
    return files if is_complete else []


def _run_in_turn(scenarios, folder):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    draft, failed = folder / f"draft{rank}", folder / "failed"
    for index, scenario in enumerate(scenarios):
        try:
            draft.write_bytes(pickle.dumps(scenario()))
            assert anyzero.get_accelerator().take_faults() == []
        except BaseException:
            failed.touch()
            raise
        draft.rename(folder / f"{index}-rank{rank:03}-of-{ranks}")
        # Not a barrier, which could pair with a collective of a rank that is out of step.
        while not _results_of_all_ranks(folder, index):
            if failed.exists():
                return
            time.sleep(0.002)
