"""The user's command line, and the changes to it that run a candidate."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from anyzero.config import read_config
from anyzero.config.section import is_auto
from anyzero.errors import ConfigError
from anyzero.tools.tune.candidates import (
    ACCUMULATION,
    GLOBAL_BATCH,
    MICRO_BATCH,
    Candidate,
    Changes,
    changed,
)
from anyzero.tools.tune.messages import Survey

_SIGNS_OF_CONFIG = {"zero_optimization", GLOBAL_BATCH, MICRO_BATCH, "autotuning"}
_TRAINER_FLAGS = {
    MICRO_BATCH: "--per_device_train_batch_size",
    ACCUMULATION: "--gradient_accumulation_steps",
}
_MAPPABLE = (MICRO_BATCH, ACCUMULATION, GLOBAL_BATCH, "zero_optimization.stage")


class Command:
    """A job's command, with its config and the flags that stand for keys of that."""

    def __init__(self, words: Sequence[str], survey: Survey, mappings: Mapping[str, str]) -> None:
        self._words, self._survey = list(words), survey
        self.flags = dict(_flags_of(mappings))
        """By the path of each key."""
        if survey.client and self._index_of(_TRAINER_FLAGS[MICRO_BATCH]) is not None:
            self.flags = _TRAINER_FLAGS | self.flags
        files = dict(_config_files(self._words))
        self._file_at = next(iter(files)) if len(files) == 1 else None
        self._document = survey.document if self._file_at is None else files[self._file_at]

    @property
    def names_config(self) -> bool:
        """Whether the config is a file on the command line, which another can replace."""
        return self._file_at is not None

    @property
    def sets_batch(self) -> bool:
        return self.flags.keys() >= {MICRO_BATCH, ACCUMULATION}

    def changes_for(self, candidate: Candidate) -> Changes:
        survey = self._survey
        changes = candidate.changes_from(survey.given, survey.nvme_path)
        total, accumulation = (self._document.get(key) for key in (GLOBAL_BATCH, ACCUMULATION))
        if MICRO_BATCH in changes and total is not None and not is_auto(total):
            # A client counts the ranks of a tensor group as if each had a batch of its own.
            changes[GLOBAL_BATCH] = "auto" if survey.client else survey.global_batch
            if accumulation is None and not survey.client:
                del changes[ACCUMULATION]  # so it still adapts to the number of ranks
        return changes

    def config_for(self, candidate: Candidate) -> dict[str, Any]:
        return changed(self._document, self.changes_for(candidate))

    def words_for(self, candidate: Candidate, config: Path | None) -> list[str]:
        """With the mapped flags set, and with `config`, if there is one, for the user's file."""
        words, changes = list(self._words), self.changes_for(candidate)
        if config and self._file_at is not None:
            flag = _split(words[self._file_at])[0]
            words[self._file_at] = f"{flag}={config}" if flag else str(config)
        if MICRO_BATCH in changes:
            changes[ACCUMULATION] = candidate.accumulation
        changes.pop(GLOBAL_BATCH, None)  # it stays as it is
        for path, flag in self.flags.items():
            if path in changes:
                value, index = json.dumps(changes[path]), self._index_of(flag)
                if index is None:
                    words += [flag, value]
                elif "=" in words[index]:
                    words[index] = f"{flag}={value}"
                else:
                    words[index + 1 : index + 2] = [value]
        return words

    def _index_of(self, flag: str) -> int | None:
        """Of the last that there is, which is the one that counts."""
        names = (word.partition("=")[0].replace("_", "-") for word in self._words)
        found = (i for i, name in enumerate(names) if name == flag.replace("_", "-"))
        return max(found, default=None)


def _flags_of(mappings: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """DeepSpeed's mappings name a key without its section, and may have spaces around either."""
    for key, flag in mappings.items():
        paths = (path for path in _MAPPABLE if key.strip() in (path, path.rpartition(".")[2]))
        if (path := next(paths, None)) is None:
            raise ConfigError(
                f"autotuning.arg_mappings has the key {key!r}. Map only {', '.join(_MAPPABLE)}."
            )
        yield path, flag.strip()


def _config_files(words: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for index, word in enumerate(words):
        path = Path(_split(word)[1])
        with suppress(ConfigError, OSError, ValueError):
            # Hjson would also read some YAML, such as Accelerate's.
            if path.is_file() and path.suffix not in (".py", ".sh", ".yaml", ".yml"):
                document = read_config(path)
                if _SIGNS_OF_CONFIG & document.keys():
                    yield index, document


def _split(word: str) -> tuple[str, str]:
    """The flag and the value of `--flag=value`. Any other word is only a value."""
    flag, sign, value = word.partition("=")
    return (flag, value) if sign and flag.startswith("-") else ("", word)
