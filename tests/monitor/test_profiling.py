"""What a profiler sees of a step, and whose waiting the breakdown reports."""

import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist

import anyzero
from tests.support.parity import Recipe, run_steps
from tests.support.setups import run_on


def ranges_in_a_step():
    engine = Recipe().new_engine(3)
    run_steps(engine, [0])
    accelerator, pushed = anyzero.get_accelerator(), []
    push = accelerator.range_push
    accelerator.range_push = lambda name: (pushed.append(name), push(name))  # as a vendor's does
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_steps(engine, [1])
    return pushed, [event.name for event in profile.events() if event.name.startswith("anyzero")]


def test_gathers_reductions_and_the_step_are_named_ranges():
    pushed, profiled = run_on("gloo", 2, ranges_in_a_step)[0]
    counts, block = Counter(profiled), "blocks.2.norm.weight to blocks.2.down.bias"
    assert counts == Counter(pushed)
    assert counts["anyzero: step"] == 1
    assert counts[f"anyzero: gather {block}"] == counts[f"anyzero: wait for gather {block}"] == 2
    assert counts[f"anyzero: reduce {block}"] == counts[f"anyzero: wait for reduce {block}"] == 1


class SlowClockEvent:
    """An event of a device on which every wait takes a second, whatever the host saw."""

    def __init__(self, enable_timing=False): ...

    def record(self, stream): ...

    def elapsed_time(self, end):
        return 1000.0


def waits_in_backward(folder, has_own_clock):
    monitor = {"enabled": True, "output_path": str(folder), "job_name": "job"}
    recipe = Recipe(extra_config={"wall_clock_breakdown": True, "csv_monitor": monitor})
    engine = recipe.new_engine(2)
    if has_own_clock:
        type(anyzero.get_accelerator()).Event = SlowClockEvent
    elif dist.get_rank() == 1:
        engine.module.blocks[2].up.weight.register_hook(lambda _: time.sleep(0.3))
    run_steps(engine, [0])
    engine.destroy()


@pytest.mark.parametrize(
    ("setup", "has_own_clock", "least"), [("gloo", True, 5000), ("sim", False, 100)]
)
def test_the_breakdown_times_waits_by_the_devices_clock(tmp_path, setup, has_own_clock, least):
    run_on(setup, 2, waits_in_backward, tmp_path, has_own_clock)
    (file,) = tmp_path.glob("job/*backward_allreduce.csv")
    assert float(file.read_text().splitlines()[-1].split(",")[1]) > least
