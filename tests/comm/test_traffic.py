"""The comms logger."""

import io
import time
from contextlib import redirect_stdout

import pytest
import torch

import anyzero
from anyzero import comm
from anyzero.hal.collectives import traffic
from tests.support.parity import Recipe, run_steps
from tests.support.ranks import run_ranks


def take_counts():
    summary = comm.log_summary(return_dict=True)["summary"]
    comm.reset_log()
    return {(name, size): row["count"] for name in summary for size, row in summary[name].items()}


def check_settings():
    tensor = torch.ones(4)
    comm.all_reduce(tensor)
    assert take_counts() == {}

    comm.configure(enabled=True)
    comm.all_reduce(tensor)
    comm.all_reduce(tensor, async_op=True).wait()
    comm.all_gather_into_tensor(torch.zeros(8), tensor, log_name="mine")
    # Opening shared memory takes calls of its own, which do not count.
    anyzero.get_accelerator().create_collectives().all_reduce(tensor).wait()
    assert take_counts() == {("all_reduce", 16): 3, ("mine", 32): 1}

    comm.configure(prof_all=False, prof_ops=["broadcast"], debug=True, verbose=True)
    with redirect_stdout(printed := io.StringIO()):
        comm.all_reduce(tensor)
        comm.broadcast(tensor, 0)
        comm.barrier(prof=True)
    assert take_counts() == {
        ("broadcast from check_settings", 16): 1,
        ("barrier from check_settings", 0): 1,
    }
    assert len(printed.getvalue().splitlines()) == (0 if comm.get_rank() else 2)

    comm.configure(prof_all=True, debug=False, verbose=False)
    time.sleep(comm.get_rank())
    comm.all_reduce(tensor)
    with redirect_stdout(printed := io.StringIO()):
        summary = comm.log_summary(show_straggler=True, return_dict=True)["summary"]
    return printed.getvalue(), summary["all_reduce"][16]


def test_settings_choose_what_is_counted_and_rank_0_prints_it():
    (table, first), (nothing, second) = run_ranks(2, check_settings)
    headings, row = table.splitlines()
    assert "Straggler" in headings and row.split()[:3] == ["all_reduce", "16", "1"]
    assert nothing == ""
    lead = first["total_latency_ms"] - second["total_latency_ms"]
    assert first["total_straggler_ms"] == second["total_straggler_ms"] == pytest.approx(lead)


def test_a_config_gives_the_settings_that_no_argument_does(monkeypatch):
    monkeypatch.setattr(traffic, "comms_logger", logger := traffic.CommsLogger())
    comm.configure({"comms_logger": {"enabled": True, "verbose": True}}, verbose=False)
    assert logger == traffic.CommsLogger(enabled=True)


def traffic_of_a_step():
    engine = Recipe().new_engine(stage=3)
    comm.configure(enabled=True)
    run_steps(engine, [0])
    counts = take_counts()
    reduced = sum(size * n for (name, size), n in counts.items() if name == "reduce_scatter_tensor")
    return reduced, anyzero.get_accelerator().take_faults()


@pytest.mark.parametrize("env", [{}, {"DS_ACCELERATOR": "sim"}], ids=["cpu", "sim"])
def test_the_engines_own_traffic_is_counted(env):
    gradients = sum(parameter.nbytes for parameter in Recipe().new_model().parameters())
    for reduced, faults in run_ranks(2, traffic_of_a_step, env=env):
        assert gradients <= reduced < 1.1 * gradients
        assert faults == []
