"""Check that all ranks use one backend. Ranks that do not cannot even exchange a collective."""

from contextlib import suppress
from typing import Any

from anyzero.errors import AcceleratorError
from anyzero.plugins.selection import VARIABLE


def require_one_backend(store: Any, rank: int, ranks: int, backend: str) -> None:
    """Raise on every rank, naming each backend in use.

    It needs only a store, so it serves both before a group is made and for a script's own group.
    """
    chosen = [f"anyzero/backend/{peer}" for peer in range(ranks)]
    store.set(chosen[rank], backend)
    store.wait(chosen)
    first_users: dict[str, int] = {}
    for peer, name in enumerate(store.multi_get(chosen)):
        first_users.setdefault(bytes(name).decode(), peer)
    if len(first_users) == 1:
        return
    informed = [f"{key}/informed" for key in chosen]
    with suppress(RuntimeError):  # the store may live in a rank, which must outlast its readers
        store.set(informed[rank], "")
        store.wait(informed)
    choices = ", ".join(f"rank {peer} has {name}" for name, peer in first_users.items())
    raise AcceleratorError(
        f"The ranks picked different accelerators: {choices}. Run `anyzero report` on each host "
        f"to see why, and set {VARIABLE} to the same backend for every rank."
    )
