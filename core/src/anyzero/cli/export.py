"""`anyzero export`."""


def export() -> None:
    raise NotImplementedError
