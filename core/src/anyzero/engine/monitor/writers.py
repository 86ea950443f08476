"""Where each step's figures go. The files and names are those of DeepSpeed's monitors."""

import csv
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Protocol

from anyzero.config import Config
from anyzero.config.monitor_schema import Comet, Wandb
from anyzero.engine.monitor.log import logger


class _Writer(Protocol):
    """One destination for a step's figures."""

    def write(self, events: Mapping[str, float], samples: int) -> None: ...

    def close(self) -> None: ...


class _CsvWriter:
    """A writer of one CSV file for each event.

    No cell holds text from the config, so none can become a formula.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._folder.mkdir(parents=True, exist_ok=True)

    def write(self, events: Mapping[str, float], samples: int) -> None:
        for name, value in events.items():
            path = self._folder / f"{name.replace('/', '_')}.csv"
            with path.open("a", encoding="utf-8", newline="") as file:
                header = [] if file.tell() else [("step", name.rpartition("/")[2])]
                csv.writer(file).writerows([*header, (samples, value)])

    def close(self) -> None: ...


class _TensorBoardWriter:
    """A writer of TensorBoard's event files."""

    def __init__(self, folder: Path) -> None:
        self._writer = import_module("torch.utils.tensorboard").SummaryWriter(folder.absolute())

    def write(self, events: Mapping[str, float], samples: int) -> None:
        for name, value in events.items():
            self._writer.add_scalar(name, value, samples)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _WandbWriter:
    """A writer to Weights & Biases, which joins a run that the script has started.

    Runs outlive engines, so it finishes none.
    """

    def __init__(self, section: Wandb) -> None:
        wandb = import_module("wandb")
        self._run = wandb.run or wandb.init(
            project=section.project, group=section.group, entity=section.team
        )

    def write(self, events: Mapping[str, float], samples: int) -> None:
        self._run.log(dict(events), step=samples)

    def close(self) -> None: ...


class _CometWriter:
    """A writer to Comet, which sends an event again only after enough samples.

    As with Weights & Biases, it does not end the experiment.
    """

    def __init__(self, section: Comet) -> None:
        try:
            comet = import_module("comet_ml")
        except ImportError as error:
            raise ImportError(f"{error}. Run `pip install comet_ml`.") from error
        self._experiment = comet.start(
            api_key=section.api_key.get_secret_value() if section.api_key else None,
            workspace=section.workspace,
            project=section.project,
            experiment_key=section.experiment_key,
            mode=section.mode,
            online=section.online,
        )
        if section.experiment_name:
            self._experiment.set_name(section.experiment_name)
        self._interval = section.samples_log_interval
        self._last_sent: dict[str, int] = {}

    def write(self, events: Mapping[str, float], samples: int) -> None:
        if due := {name: value for name, value in events.items() if self._is_due(name, samples)}:
            self._experiment.log_metrics(due, step=samples)
            self._last_sent |= dict.fromkeys(due, samples)

    def close(self) -> None: ...

    def _is_due(self, name: str, samples: int) -> bool:
        # The count goes back when a checkpoint is loaded.
        last = self._last_sent.get(name)
        return last is None or not 0 <= samples - last < self._interval


class Writers:
    """The monitors that are switched on. One that fails is dropped, and training goes on."""

    def __init__(self, config: Config) -> None:
        openers: dict[str, Callable[[], _Writer]] = {
            "comet": partial(_CometWriter, config.comet),
            "csv_monitor": lambda: _CsvWriter(config.csv_monitor.folder),
            "tensorboard": lambda: _TensorBoardWriter(config.tensorboard.folder),
            "wandb": partial(_WandbWriter, config.wandb),
        }
        self._open: dict[str, _Writer] = {}
        for key, opener in openers.items():
            if getattr(config, key).enabled:
                with self._dropping_on_failure(key):
                    self._open[key] = opener()

    def __bool__(self) -> bool:
        return bool(self._open)

    def write(self, events: Mapping[str, float], samples: int) -> None:
        for key, writer in list(self._open.items()):
            with self._dropping_on_failure(key):
                writer.write(events, samples)

    def close(self) -> None:
        while self._open:
            key, writer = self._open.popitem()
            with self._dropping_on_failure(key):
                writer.close()

    @contextmanager
    def _dropping_on_failure(self, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # raising on this rank alone would end the whole job
            self._open.pop(key, None)
            logger.warning("%s failed, so training goes on without it: %r", key, error)
