"""The log and the monitors, on real ranks."""

import contextlib
import csv
import io
import logging
import re
import shutil
import sys
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import anyzero
from anyzero.errors import AnyzeroError
from tests.cli.commands import invoke
from tests.sim.support import on_sim_ranks, synchronisations_in
from tests.support.models import tokens_for
from tests.support.parity import Recipe, run_steps
from tests.support.ranks import run_ranks

RUN = '=HYPERLINK("x"), $(a b)'
DELAY = 0.5


def engine_with(stage=2, **config):
    return Recipe(accumulation=2, extra_config=config).new_engine(stage)


def printed_by(action, *args):
    with contextlib.redirect_stderr(io.StringIO()) as stream:
        action(*args)
    return [line for line in stream.getvalue().splitlines() if line.startswith("[anyzero]")]


def train_with_everything_on(folder):
    sys.modules["wandb"] = wandb = mock.Mock(run=None)
    files = {"enabled": True, "output_path": str(folder), "job_name": RUN}
    engine = engine_with(
        steps_per_print=2,
        wall_clock_breakdown=True,
        csv_monitor=files,
        tensorboard=files,
        wandb={"enabled": True, "project": "p", "group": RUN, "team": "t"},
    )
    losses, norms = [], []

    def train():
        for index in range(8):
            loss = engine(tokens_for(index, 0, engine.global_rank))
            losses.append(loss.item())
            if engine.global_rank == 1:
                engine(tokens_for(0, 0, 0))  # ranks need not call forward equally often
                time.sleep(DELAY * (index == 6))
            engine.backward(loss)
            engine.step()
            norms.append(engine.get_global_grad_norm())

    lines = printed_by(train)
    engine.destroy()
    return SimpleNamespace(
        lines=lines,
        losses=torch.tensor(losses).view(4, 2).mean(1).tolist(),
        norms=norms[1::2],
        started=[call.kwargs for call in wandb.init.call_args_list],
        logged={c.kwargs["step"]: c.args[0] for c in wandb.init.return_value.log.call_args_list},
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    first, second = run_ranks(2, train_with_everything_on, folder)
    return SimpleNamespace(**vars(first), second=second, folder=folder)


def rows_of(folder, event):
    with (folder / f"Train_Samples_{event}.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["step", event]
    return {int(samples): float(value) for samples, value in rows}


def test_every_monitor_gets_each_steps_figures_by_samples(run):
    board = EventAccumulator(str(run.folder / RUN)).Reload()
    for event, values in {
        "train_loss": run.losses,
        "grad_norm": run.norms,
        "lr": [0.1] * 4,
    }.items():
        name = f"Train/Samples/{event}"
        expected = pytest.approx(dict(zip((12, 24, 36, 48), values, strict=True)))
        assert rows_of(run.folder / RUN, event) == expected
        assert {scalar.step: scalar.value for scalar in board.Scalars(name)} == expected
        assert {samples: events[name] for samples, events in run.logged.items()} == expected
    assert run.started == [{"project": "p", "group": RUN, "entity": "t"}]


def test_a_runs_name_is_only_ever_a_folders(run):
    assert [path.name for path in run.folder.iterdir()] == [RUN]
    assert {re.search("[=$]", f.read_text()) for f in (run.folder / RUN).glob("*.csv")} == {None}


def test_rank_0_alone_prints_with_no_logging_set_up(run):
    assert [line.split(" | ")[0] for line in run.lines] == [
        f"[anyzero] step {step}" for step in (2, 2, 4, 4)
    ]
    assert f"train_loss {run.losses[3]:.5g} | lr 0.1 |" in run.lines[2]
    assert "samples/s" in run.lines[2]
    assert re.search(r"forward [\d.]+ \([\d.]+\) \| backward .* \| step ", run.lines[3])
    assert (run.second.lines, run.second.started) == ([], [])


def test_time_lost_to_a_late_rank_counts_as_waiting(run):
    spent = {
        name: rows_of(run.folder / RUN, f"elapsed_time_ms_{name}")[48]
        for name in ("forward", "backward", "step", "collectives")
    }
    assert spent["forward"] > 0
    assert 1000 * DELAY / 4 < spent.pop("collectives") < sum(spent.values())


def train_with_comet():
    sys.modules["comet_ml"] = comet = mock.Mock()
    section = {"enabled": True, "project": "p", "api_key": "secret", "experiment_name": "first"}
    engine = engine_with(comet=section | {"samples_log_interval": 24, "online": False})
    run_steps(engine, range(4))
    experiment = comet.start.return_value
    sent = {call.kwargs["step"]: call.args[0] for call in experiment.log_metrics.call_args_list}
    named = [call.args for call in experiment.set_name.call_args_list]

    sys.modules["comet_ml"] = None
    with mock.patch.object(logging.getLogger("anyzero"), "warning") as warning:
        run_steps(engine_with(comet=section), [0])
    return [call.kwargs for call in comet.start.call_args_list], named, sent, str(warning.call_args)


def test_comet_gets_rank_0s_figures_once_an_interval_and_training_goes_on_without_it():
    (started, named, sent, warning), second = run_ranks(2, train_with_comet)
    unset = dict.fromkeys(["workspace", "experiment_key", "mode"])
    assert started == [{"api_key": "secret", "project": "p", "online": False, **unset}]
    assert named == [("first",)]
    assert {step: events["Train/Samples/lr"] for step, events in sent.items()} == {12: 0.1, 36: 0.1}
    assert "pip install comet_ml" in warning
    assert second == ([], [], {}, "None")


def test_comets_key_is_not_shown(tmp_path):
    (tmp_path / "config.json").write_text('{"comet": {"enabled": true, "api_key": "secret"}}')
    output = invoke("config", "check", tmp_path / "config.json").output
    assert "comet.api_key" in output and "secret" not in output


def refusals(folder):
    sys.modules["wandb"] = sys.modules["tensorboard"] = None
    messages = []
    for key in ("wandb", "tensorboard", "csv_monitor", "flops_profiler"):
        paths = {"csv_monitor": "output_path", "flops_profiler": "output_file"}
        section = {"enabled": True} | ({paths[key]: folder / "file" / "x"} if key in paths else {})
        with pytest.raises(AnyzeroError) as caught:
            engine_with(**{key: section})
        messages.append(str(caught.value))
    return messages


def test_a_missing_package_or_a_bad_folder_is_an_error_on_every_rank(tmp_path):
    (tmp_path / "file").touch()
    cures = ["install wandb", "install tensorboard", "csv_monitor.output_path", "output_file"]
    for messages in run_ranks(2, refusals, tmp_path):
        for message, cure in zip(messages, cures, strict=True):
            assert cure in message


def resume_and_lose_the_folder(folder):
    section = {"enabled": True, "output_path": folder, "job_name": "run"}
    for is_divided in (False, True):
        engine = engine_with(csv_monitor=section, fp16={"enabled": True, "loss_scale": 8})
        for _ in range(2):
            loss = engine(tokens_for(0, 0, 0))
            engine.backward(loss / 2 if is_divided else loss, scale_wrt_gas=not is_divided)
            engine.step()
    assert rows_of(folder / "run", "loss_scale") == {6: 8}
    rows = (folder / "run" / "Train_Samples_train_loss.csv").read_text().splitlines()
    assert rows == ["step,train_loss", *[f"6,{loss.item()}"] * 2]

    shutil.rmtree(folder / "run")
    with mock.patch.object(logging.getLogger("anyzero"), "warning") as warning:
        run_steps(engine, range(2))
    assert (engine.global_steps, warning.call_count) == (3, 1)


def test_files_are_continued_and_a_monitor_that_fails_does_not_stop_training(tmp_path):
    run_ranks(1, resume_and_lose_the_folder, tmp_path)


def log_with_a_set_up():
    engine = engine_with(steps_per_print=1)
    logging.basicConfig(stream=(stream := io.StringIO()))
    assert printed_by(run_steps, engine, [0]) == []
    logging.getLogger("anyzero").setLevel(logging.WARNING)
    run_steps(engine_with(steps_per_print=1), [0])
    assert stream.getvalue().count("INFO:anyzero:step 1 |") == 1


def test_a_scripts_own_logging_gets_each_line_once_and_can_silence_it():
    run_ranks(1, log_with_a_set_up)


class FixedRate(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=0.1)


def log_without_a_rate():
    engine = Recipe(optimizer=FixedRate, extra_config={"steps_per_print": 1}).new_engine(0)
    return printed_by(run_steps, engine, [0])


def test_an_optimizer_with_no_learning_rate_is_logged_without_one():
    ((line,),) = run_ranks(1, log_without_a_rate)
    assert re.search(r"train_loss [\d.]+ \| grad_norm", line)


def waits_in_a_step(sim):
    tokens, waits = tokens_for(0, 0, 0).to("sim"), []
    for config in ({}, {"steps_per_print": float("inf")}, {"steps_per_print": 100}):
        engine = Recipe(extra_config=config).new_engine(0)

        def step(engine=engine):
            engine.backward(engine(tokens))
            engine.step()

        step()
        with mock.patch.object(engine, "_monitor", **{"reports.return_value": False}):
            unwatched = synchronisations_in(step)
        waits.append(synchronisations_in(step) - unwatched)
    return waits


def test_a_step_that_reports_nothing_does_not_wait_for_the_device():
    assert list(on_sim_ranks(1, waits_in_a_step)) == [([0, 0, 0],), ([],)]


def collectives_recorded():
    run_steps(engine_with(comms_logger={"enabled": True}), [0])
    return {name for name, _ in anyzero.comm.comms_logger.tallies}


def test_the_comms_logger_section_records_the_engines_collectives():
    assert "reduce_scatter_tensor" in run_ranks(2, collectives_recorded)[0]
