"""A capability that is switched off is gone, and takes no other with it."""

import pytest
import torch

from anyzero.comm import HostStagedCollectives
from anyzero.errors import ConfigError
from anyzero_sim.settings import CAPABILITIES, Settings
from tests.sim.support import on_sim


def works(action):
    try:
        action()
    except (RuntimeError, AttributeError):
        return False
    return True


def capabilities(sim):
    """For each, what the accelerator claims, and whether each way of using it works."""
    values = torch.ones(2, device="sim")

    def dtype_uses(dtype):
        return [
            lambda: torch.empty(2, dtype=dtype, device="sim"),
            lambda: torch.ones(2, dtype=dtype).to("sim"),
            lambda: values.sum(dtype=dtype),
            lambda: values.view(dtype).neg(),
        ]

    table = {
        "streams": (sim.has_streams(), [lambda: torch.Stream("sim"), lambda: torch.sim.Event]),
        "pinning": (
            sim.has_pinned_memory(),
            [torch.ones(2).pin_memory, lambda: torch.empty(2, pin_memory=True)],
        ),
        "fp64": (sim.is_fp64_supported(), dtype_uses(torch.float64)),
        "bf16": (sim.is_bf16_supported(), dtype_uses(torch.bfloat16)),
        "collectives": (not isinstance(sim.create_collectives(), HostStagedCollectives), []),
        "kernels": (sim.create_op_builder("AdamBuilder").is_compatible(), []),
        "graphs": (
            sim.is_graph_capture_supported(),
            [lambda: torch.sim.graph, lambda: torch.sim.SimGraph],
        ),
    }
    downloaded = (values.half() * 2.5).to("cpu", non_blocking=True)
    sim.synchronize()
    assert downloaded.tolist() == [2.5, 2.5]
    return {name: {claim, *map(works, uses)} for name, (claim, uses) in table.items()}


@pytest.mark.parametrize(
    ("without", "removed"),
    [
        (None, []),
        *((name, [name]) for name in CAPABILITIES),
        (" FP64, graphs,", ["fp64", "graphs"]),
        ("all", CAPABILITIES),
    ],
)
def test_exactly_the_named_capabilities_are_gone(without, removed):
    assert on_sim(capabilities, without=without) == {
        name: {name not in removed} for name in CAPABILITIES
    }


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        ("ANYZERO_SIM_WITHOUT", "streams,fp46", "names 'fp46'. Use all, or .* fp64"),
        *(
            ("ANYZERO_SIM_CAPACITY", value, "whole number of bytes")
            for value in ("1GB", "0", "-5", "1.5", "9" * 30)
        ),
    ],
)
def test_a_bad_setting_is_refused_by_name(monkeypatch, variable, value, advice):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=f"{variable} .*{advice}"):
        Settings.from_environment()


def download_and_wait(accelerator, wait):
    host = accelerator.pin_empty(3, dtype=torch.float32)
    host.copy_(torch.ones(3, device=accelerator.current_device_name()), non_blocking=True)
    stream = accelerator.current_stream()
    (stream if wait == "stream" else stream.record_event()).synchronize()
    return host.tolist()


@pytest.mark.parametrize("wait", ["stream", "event"])
def test_null_streams_and_events_still_wait_for_the_device(wait):
    assert on_sim(download_and_wait, wait, without="streams") == [1, 1, 1]
