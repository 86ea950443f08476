"""What the tuner tells a trial's ranks, and what they tell it.

The order goes in a variable, which every launcher passes on. A rank answers in a file, or on its
standard error if its host does not have the tuner's folder.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from anyzero.tools.tune.candidates import Candidate, Changes, Layout

VARIABLE = "ANYZERO_TRIAL"
MARK = "anyzero-trial:"


class Order(BaseModel):
    """What one run of the command is to do."""

    changes: Changes = {}
    """To the config that the script gives."""
    folder: str | None = None
    """Where the ranks answer. With none, this is the job itself, which only takes the changes."""
    steps: tuple[int, int] | None = None
    """The first and last that are timed. The first trial has none, and makes the survey."""
    nvme_path: str | None = None
    """The folder that the survey may plan for, if the command line names one."""

    def variables(self) -> dict[str, str]:
        # `accelerate launch` keeps variables in .deepspeed_env for later jobs, but none that has a
        # space. This text always has one.
        order = json.dumps(self.model_dump())
        folders = str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")
        return {VARIABLE: order, "PYTHONPATH": os.pathsep.join(filter(None, folders))}


class Planned(BaseModel):
    """The bytes that the plan gives one rank, without activations."""

    layout: Layout
    accumulates: bool
    device: int
    host: int
    disk: int


class ModelFacts(BaseModel):
    """The sizes that the estimates start from."""

    weight_bytes: int
    trained_bytes: int
    trained: int
    """The number of values that are trained."""
    state_tensors: int
    tensors: int
    blocks: int


class Hardware(BaseModel):
    """The job's ranks, and what the first one has."""

    ranks: int
    ranks_per_host: int
    device_is_host: bool
    rank_memory: int
    """Its device's, or on the CPU its share of the host's."""
    host_memory: int
    other_memory: int
    """What it had in use at `initialize`, besides the weights."""
    nvme_space: int
    shares_folder: bool
    """Whether every rank has the tuner's folder."""


class Survey(BaseModel):
    """The job as the script has it, and the ways in which it could be changed."""

    document: dict[str, Any]
    """The config as the user wrote it."""
    client: str | None
    """`trainer` or `accelerate`, if one of them calls `initialize`."""
    given: Candidate
    global_batch: int
    replicas: int
    """The ranks that have different samples."""
    kept: dict[str, str]
    """For each choice that must stay as it is, why."""
    most_accumulation: int | None = None
    """The most micro-batches in a step, if more would add up inaccurately."""
    nvme_path: str | None
    planned: list[Planned]
    model: ModelFacts
    hardware: Hardware


class Measurement(BaseModel):
    """The end of a trial. Each figure is that of the rank with the highest."""

    seconds: float
    """The median step."""
    step_seconds: list[float] = []
    """Each step that was timed."""
    peak: int
    activations: int
    """What the first forward left in memory."""
    micro_batches: int
    """How many the script really ran in a step."""


class Message(BaseModel):
    """One rank's news. With no field set, it only says that the trial has not hung."""

    survey: Survey | None = None
    running: Candidate | None = None
    """The settings that `initialize` has ended up with."""
    input_shape: list[int] | None = None
    """Of the first tensor that the model was given."""
    steps: int = 0
    """How many have ended."""
    measurement: Measurement | None = None
    error: str | None = None

    def send(self, folder: Path, rank: int) -> None:
        line = f"\n{MARK}{self.model_dump_json(exclude_defaults=True)}\n".encode()
        if folder.is_dir():
            with (folder / f"rank{rank}").open("ab") as file:
                file.write(line)
        else:
            os.write(sys.__stderr__.fileno() if sys.__stderr__ else 2, line)


class Inbox:
    """The reader of a trial's folder, which has the command's log and the ranks' files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._positions: dict[Path, int] = {}

    def take(self) -> Iterator[Message]:
        """Those that have come since the last call."""
        for path in sorted(self._folder.iterdir()):
            with path.open("rb") as file:
                file.seek(self._positions.get(path, 0))
                whole_lines = file.read().rpartition(b"\n")[0]
            self._positions[path] = self._positions.get(path, 0) + len(whole_lines)
            for line in whole_lines.splitlines():
                if text := line.partition(MARK.encode())[2]:
                    with suppress(ValidationError):  # other output has come in between
                        yield Message.model_validate_json(text)
