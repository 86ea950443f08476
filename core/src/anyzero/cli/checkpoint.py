"""`anyzero checkpoint`."""

from anyzero.cli.terminal import new_app

app = new_app("checkpoint")
