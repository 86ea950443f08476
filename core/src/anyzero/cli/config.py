"""`anyzero config`."""

from anyzero.cli.terminal import new_app

app = new_app("config")
