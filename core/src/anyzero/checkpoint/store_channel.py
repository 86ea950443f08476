"""Exchange values through the rendezvous store: collectives belong to the training thread."""

import json
import threading
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from anyzero._torch_private import store_of
from anyzero.comm import Group
from anyzero.errors import CommunicationError

SILENCE_SECONDS = 60.0
_BEAT_SECONDS = 1.0


class StoreChannel:
    """A disk may take any time, so a rank is waited for as long as it shows that it is alive."""

    def __init__(self, name: str, group: Group) -> None:
        store = store_of(group or dist.group.WORLD)  # type: ignore[arg-type]
        self._store: Any = dist.PrefixStore(f"anyzero/checkpoint/{name}", store)  # type: ignore[attr-defined]
        self._rank, self._ranks, self._round = dist.get_rank(group), dist.get_world_size(group), 0
        self._closed = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="anyzero heartbeat", daemon=True)

    def __enter__(self) -> "StoreChannel":
        self._heart.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        with suppress(RuntimeError):  # the store may live in rank 0, which must outlast its readers
            self._store.set(f"done/{self._rank}", "")
            if self._rank == 0 and not isinstance(error, CommunicationError):
                for rank in range(self._ranks):
                    self._await(rank, f"done/{rank}")
        self._closed.set()
        self._heart.join()

    def exchange(self, value: Any) -> list[Any]:
        self._round += 1
        self._store.set(f"{self._round}/{self._rank}", json.dumps(value))
        keys = [f"{self._round}/{rank}" for rank in range(self._ranks)]
        for rank, key in enumerate(keys):
            self._await(rank, key)
        self._store.delete_key(f"{self._round - 1}/{self._rank}")  # all have read it by now
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def _await(self, rank: int, key: str) -> None:
        """It polls, because a blocking wait would hold the store against the training thread."""
        beats, heard, pause = None, time.monotonic(), 0.001
        while not self._store.check([key]):
            if (now := self._store.add(f"beats/{rank}", 0)) != beats:
                beats, heard = now, time.monotonic()
            elif time.monotonic() - heard > SILENCE_SECONDS:
                raise CommunicationError(f"Rank {rank} died or fell silent while it was saving.")
            time.sleep(pause)
            pause = min(2 * pause, 0.1)

    def _beat(self) -> None:
        with suppress(RuntimeError):  # the exchange reports a store that is gone
            while not self._closed.wait(_BEAT_SECONDS):
                self._store.add(f"beats/{self._rank}", 1)
