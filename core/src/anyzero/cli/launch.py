"""`anyzero launch`."""

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def launch() -> None:
    raise NotImplementedError
