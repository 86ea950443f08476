"""Commands with their flags, environment variables and config keys."""

import json
import re

import typer

from anyzero.cli import app
from tests.support.environments import REPOSITORY
from tests.surface.signatures import spelled


def commands():
    yield from _command("$ anyzero", typer.main.get_command(app))
    for project in ("core", "drop-in"):
        settings = (REPOSITORY / project / "pyproject.toml").read_text()
        for name in re.findall(r'^([\w-]+) = "anyzero\.cli\.', settings, re.M):
            yield f"$ {name}", "command"


def variables():
    sources = ("core/src/**/*.py", "backends/*/src/**/*.py", "backends/*/csrc/**/*.cmake")
    texts = (file.read_text() for pattern in sources for file in REPOSITORY.glob(pattern))
    names = re.findall(r'(?:"|ENV\{)((?:ANYZERO|DS)_[A-Z0-9_]+)["}]', "".join(texts))
    return [(name, "variable") for name in set(names)]


def config_keys():
    return _keys("config ", json.loads((REPOSITORY / "docs/config.schema.json").read_text()))


def _command(name, command):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    shown = (p.name.upper() if p.required else f"[{p.name.upper()}]" for p in arguments)
    yield name, " ".join(["command", *shown])
    for option in command.params:
        if option not in arguments:
            what = "flag" if option.is_flag else f"option, by default {spelled(option.default)}"
            yield from ((f"{name} {flag}", what) for flag in option.opts + option.secondary_opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", inner)


def _keys(prefix, section):
    for key, entry in section.get("properties", {}).items():
        default = f", by default {json.dumps(entry['default'])}" if "default" in entry else ""
        yield prefix + key, f"key{default}"
        for choice in entry.get("anyOf", ()):
            yield from _keys(f"{prefix}{key}.", choice)
