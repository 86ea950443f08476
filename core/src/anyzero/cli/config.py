"""`anyzero config`."""

import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from anyzero.cli.terminal import errors_as_messages, new_app, show
from anyzero.errors import AnyzeroWarning, ConfigError

if TYPE_CHECKING:
    from anyzero.config.keys import Key

app = new_app("config")


@app.callback()
def _config() -> None:
    """Work with config files."""


@app.command()
def check(file: Annotated[Path, typer.Argument(help="A config, in JSON or Hjson.")]) -> None:
    """Show each key's class and the effective settings. Exit with 1 if it cannot train."""
    from anyzero.cli._config_trials import try_optimizer_and_scheduler
    from anyzero.config import read_config
    from anyzero.config.batch import describe_ranks
    from anyzero.config.loading import effective_settings, review

    with errors_as_messages():
        found = review(read_config(file), client_fills_auto=True)
    settings = [(path, _as_json(value)) for path, value in effective_settings(found)]
    errors = list(found.errors)
    try:
        settings.append(("ranks", describe_ranks(found.config)))
    except ConfigError as error:
        errors.append(str(error))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", AnyzeroWarning)
        errors += try_optimizer_and_scheduler(found.config)

    lines = _table("Keys", [(key.path, _describe(key)) for key in found.keys])
    lines += _table("Effective settings", settings)
    notes = dict.fromkeys([*found.warnings, *(str(warning.message) for warning in caught)])
    lines += [f"Warning: {text}" for text in notes]
    lines += [f"Error: {text}" for text in errors]
    lines.append("This config cannot train." if errors else "This config can train.")
    show("\n".join(lines))
    raise typer.Exit(1 if errors else 0)


def _describe(key: "Key") -> str:
    from anyzero.config.keys import KeyClass

    if key.kind is KeyClass.NOT_BUILT:
        return "not built: " + ("refused" if key.refusal else "switched off")
    if key.kind is KeyClass.HONOURED:
        return "honoured" + ("" if key.path == key.canonical_path else f" as {key.canonical_path}")
    return f"{key.kind.value}: no effect"


def _as_json(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if is_whole else value, ensure_ascii=False, default=str)


def _table(title: str, rows: list[tuple[str, str]]) -> list[str]:
    width = min(64, max((len(left) for left, _ in rows), default=0))
    return [title, *(f"  {left:<{width}}  {right}" for left, right in rows), ""]
