"""Run the trials that the search asks for, write the result, and perhaps run the job with it."""

import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from anyzero.config import validate
from anyzero.config.tuning_schema import Autotuning
from anyzero.errors import ConfigError, LaunchError
from anyzero.tools.plan.machine import Machine, parse_size
from anyzero.tools.plan.measured import Measured
from anyzero.tools.plan.meshes.search import USABLE_SHARE
from anyzero.tools.plan.speeds import describe_cluster
from anyzero.tools.tune import report
from anyzero.tools.tune.candidates import Candidate
from anyzero.tools.tune.checks import ignored_choices
from anyzero.tools.tune.command import Command
from anyzero.tools.tune.messages import Order, Survey
from anyzero.tools.tune.search import Search
from anyzero.tools.tune.survey import timed_steps
from anyzero.tools.tune.trial import LOG, Ending, Outcome, last_lines, run_trial

KEEPABLE = ("stage", "offload", "micro-batch", "recomputation", "mesh")

_FIRST_PATIENCE_SECONDS = 1800.0  # the script may download a model, or prepare its data
_LEAST_PATIENCE_SECONDS = 120.0
_SLOWEST = 20  # how many times as long as the first trial's any part of another may take


@dataclass(frozen=True)
class TuneRequest:
    """The arguments of `anyzero tune`, whose help says what each means."""

    command: Sequence[str]
    output: Path | None = None
    overwrite: bool = False
    memory_limit: str | None = None
    nvme_path: Path | None = None
    keep: Sequence[str] = ()
    trials: int | None = None
    timeout: float | None = None
    exhaustive: bool = False
    cluster: Path | None = None


class TunedJob(NamedTuple):
    """What runs the job with the settings that were chosen."""

    command: list[str]
    variables: dict[str, str]


class Tuner:
    """One search, from the first trial to the written config."""

    def __init__(
        self, request: TuneRequest, show: Callable[[str], None], show_status: Callable[[str], None]
    ) -> None:
        """It raises for what is wrong with the request. A status lasts until the next."""
        self._request, self._show, self._show_status = request, show, show_status
        if unknown := [name for name in request.keep if name not in KEEPABLE]:
            raise ConfigError(f"--keep has {unknown[0]!r}. Use any of {', '.join(KEEPABLE)}.")
        self._limit = parse_size(request.memory_limit, "--memory-limit")
        self._measured = Measured.read(request.cluster) if request.cluster else None
        if request.output and not request.output.parent.is_dir():
            raise ConfigError(f"--output is in {request.output.parent}, which is not a folder.")
        if request.output and request.output.exists() and not request.overwrite:
            raise ConfigError(f"{request.output} exists. Give --overwrite, or another --output.")
        self._trials = 0

    def tune(self) -> TunedJob | None:
        """`None` if nothing fits."""
        # Not among the host's temporary files: other hosts are more likely to have this folder.
        parent = self._request.output.parent if self._request.output else Path()
        with tempfile.TemporaryDirectory(prefix=".anyzero-tune-", dir=parent.absolute()) as scratch:
            self._scratch = Path(scratch)
            self._begin()
            while candidate := self._next():
                self._try(candidate)
        self._write_trials()
        if (best := self._search.best) is None:
            self._show(f"\n{report.shortfall(self._search)}\nThe logs are in {self._logs}.")
            return None
        self._show(f"\n{report.verdict(self._search, best)}")
        return self._write(best)

    def _begin(self) -> None:
        """Run the job as it is given. That tells what its model and its config are."""
        request = self._request
        order = Order(nvme_path=str(request.nvme_path.absolute()) if request.nvme_path else None)
        patience = request.timeout or _FIRST_PATIENCE_SECONDS
        first = self._first = self._run(request.command, order, patience, "the job as it is given")
        is_broken = first.ending is Ending.FAILED
        if (survey := first.survey) is None or is_broken:
            raise LaunchError(_why_it_did_not_start(first, self._folder / LOG))
        section = validate(Autotuning, survey.document.get("autotuning") or {}, "autotuning.")
        self._section, self._logs = section, section.exps_dir
        self._output = request.output or section.results_dir / "ds_config_optimal.json"
        if self._output.exists() and not (request.output or request.overwrite or section.overwrite):
            raise ConfigError(f"{self._output} exists, and autotuning.overwrite is false. Move it.")
        for folder in (section.exps_dir, section.results_dir):
            folder.mkdir(parents=True, exist_ok=True)
        self._command = Command(request.command, survey, section.arg_mappings)
        self._search = self._new_search(survey)
        self._show(report.introduction(self._search))
        self._record(survey.given, first)

    def _new_search(self, survey: Survey) -> Search:
        hardware, section = survey.hardware, self._section
        limit = self._limit or parse_size(section.memory_limit, "autotuning.memory_limit")
        kept = dict.fromkeys(self._request.keep, "--keep says so") | survey.kept
        if survey.client == "trainer" and not self._command.sets_batch:
            reason = "it is the Trainer's argument: name its flag in autotuning.arg_mappings"
            kept |= dict.fromkeys(["micro-batch", "accumulation"], reason)
        device = None if hardware.device_is_host else hardware.rank_memory
        sizes = hardware.ranks, hardware.ranks_per_host, device, hardware.host_memory
        machine = Machine(*sizes, None, hardware.nvme_space, "bf16", has_kernels=True)
        cluster = describe_cluster(machine, machine.best_dtype, {}, self._measured)
        return Search(
            survey, section, cluster, limit or int(USABLE_SHARE * hardware.rank_memory), kept
        )

    def _next(self) -> Candidate | None:
        search, request = self._search, self._request
        most = request.trials or (None if request.exhaustive else self._section.tuner_num_trials)
        if most is not None and self._trials >= most:
            return None
        if request.exhaustive:
            return next((each for each in search.candidates if each not in search.outcomes), None)
        return search.next()

    def _try(self, candidate: Candidate) -> None:
        command, survey, config = self._command, self._search.survey, None
        order = Order(changes=command.changes_for(candidate), steps=timed_steps(self._section))
        if command.names_config and survey.hardware.shares_folder:
            # The script then runs just as it will with the config that is written.
            config, order.changes = self._scratch / f"config-{self._trials + 1}.json", {}
            _write_json(config, command.config_for(candidate))
        patience = max(_LEAST_PATIENCE_SECONDS, _SLOWEST * self._first.longest_silence)
        words, name = command.words_for(candidate, config), report.in_words(candidate)
        outcome = self._run(words, order, self._request.timeout or patience, name)
        is_trainer = survey.client == "trainer"
        ignored = dict(ignored_choices(candidate, outcome, survey.given, self._first, is_trainer))
        if ignored:
            outcome.ending, outcome.cause = Ending.IGNORED, f"the {' and the '.join(ignored)}"
            self._search.kept |= ignored
        self._record(candidate, outcome)
        for choice, reason in ignored.items():
            self._show(report.kept_line(choice, reason))

    def _run(self, words: Sequence[str], order: Order, patience: float, name: str) -> Outcome:
        self._trials += 1
        self._folder = self._scratch / str(self._trials)
        self._folder.mkdir()
        order.folder = str(self._folder)

        def show_progress(outcome: Outcome) -> None:
            doing = f"step {outcome.steps + 1}" if outcome.running else "starting"
            self._show_status(f"Trial {self._trials}, {name}: {doing}")

        show_progress(Outcome())
        return run_trial(words, order, patience, show_progress)

    def _record(self, candidate: Candidate, outcome: Outcome) -> None:
        outcome.number = self._trials
        self._search.record(candidate, outcome)
        shutil.move(self._folder / LOG, self._logs / f"trial-{self._trials}.log")
        self._show(report.row(self._search, candidate, outcome))

    def _write_trials(self) -> None:
        search = self._search
        ran = *search.outcomes.items(), *search.repeats.items()
        trials = [
            candidate._asdict()
            | {"layout": candidate.layout._asdict(), "ending": outcome.ending.value}
            | {"cause": outcome.cause, "is_best": candidate == search.best}
            | (outcome.measurement.model_dump() if outcome.measurement else {})
            for candidate, outcome in sorted(ran, key=lambda pair: pair[1].number)
        ]
        document = {"candidates": len(search.candidates), "limit": search.limit, "trials": trials}
        _write_json(self._section.results_dir / "trials.json", document)

    def _write(self, best: Candidate) -> TunedJob:
        command, survey = self._command, self._search.survey
        _write_json(self._output, command.config_for(best))
        words = command.words_for(best, self._output)
        text = shlex.join(words)
        (self._section.results_dir / "cmd_optimal.txt").write_bytes(os.fsencode(f"{text}\n"))
        if not command.names_config:
            advice = " Have the script use it as its config, and run:"
        elif not survey.hardware.shares_folder:
            advice = " Copy it to every host, and run:"
        else:
            self._show(f"Wrote {self._output}. Run:\n  {text}")
            return TunedJob(words, {})
        self._show(f"Wrote {self._output}.{advice}\n  {text}")
        order = Order(changes=command.changes_for(best))
        return TunedJob(command.words_for(best, None), order.variables())


def _why_it_did_not_start(first: Outcome, log: Path) -> str:
    if first.ending is Ending.HUNG:
        why = f"The job did not come to `initialize`: {first.cause}. --timeout gives it longer."
    elif first.ending is not Ending.FAILED:
        why = (
            f"The job ran {first.ending.value} before `initialize`, where no setting can help. "
            "Build the model under zero.Init, with a config at stage 3."
        )
    elif first.survey:
        why = (
            "The job must run as it is given, up to autotuning.end_profile_step, and it did not. "
            f"{first.cause}"
        )
    else:
        why = (
            f"The command trained nothing with anyzero. {first.cause}\nIf the script imports "
            "deepspeed, put `anyzero as-deepspeed` before its command."
        )
    return f"{why}\nIts last output:\n{last_lines(log)}"


def _write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
