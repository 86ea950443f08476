"""Ways to run the command line."""

import json
import subprocess
import sysconfig
from pathlib import Path

from typer.testing import CliRunner

from anyzero.cli import app

SCRIPTS = Path(sysconfig.get_path("scripts"))


def invoke(*arguments):
    """In this process. An error that escapes the command fails the test."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_script(site, script, *arguments, **env):
    """As a user would, in a new interpreter."""
    done = subprocess.run(
        [SCRIPTS / script, *arguments],
        env=site.environment(**env),
        cwd=site.folder.parent,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def checked_report(site, *arguments, **env):
    """The exit status of `anyzero report --check`, and its JSON."""
    done = run_script(site, "anyzero", "report", "--json", "--check", *arguments, **env)
    return done.returncode, json.loads(done.stdout)
