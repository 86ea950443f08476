"""Messages between ranks through the store at which they met, and noticing a rank that is gone.

Rank 0 collects a message from each rank and publishes them all, so an exchange costs the store a
few requests for each rank. Waiting is by polling, because a blocking wait would hold the store's
one connection against the other threads of this process.
"""

import json
import os
import secrets
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist

from anyzero.errors import CommunicationError
from anyzero.hal.collectives.interface import collective_timeout
from anyzero.hal.host import this_host

SILENCE_SECONDS = 60.0
"""How long a rank that sends heartbeats may go without one, before it is taken for dead."""
_HEARTBEAT_SECONDS = 1.0
_LOOK_SECONDS = 0.25  # how often a wait looks at whether its peer is still there
_GRACE_SECONDS = 2.0  # lets rank 0, which knows who is missing, be the first to time out
_CHUNK_BYTES = 4 << 20  # torch's TCP store refuses a value of 8 MiB


class _Process(NamedTuple):
    host: str
    pid: int

    @property
    def has_exited(self) -> bool:
        """It is never known of a process on another host."""
        if self.host != this_host().processes:
            return False
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        return not psutil.pid_exists(self.pid)


class StoreChannel:
    """Exchanges JSON values between ranks. One thread at a time may use it."""

    def __init__(self, store: Any, prefix: str, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.alarm: Callable[[], None] = lambda: None
        """Called during a long wait. It raises if it has learnt that the wait is in vain."""
        self._store, self._prefix, self._round = store, prefix, 0
        self._processes: list[_Process] = []
        self._has_heartbeats = False

    def introduce(self) -> None:
        """Learn each rank's process, and move to keys that no earlier job on this store used."""
        everyone = self.exchange([secrets.token_hex(8), this_host().processes, os.getpid()])
        self._prefix = f"{self._prefix}/{everyone[0][0]}"
        self._processes = [_Process(host, pid) for _, host, pid in everyone]

    def branch(self) -> "StoreChannel":
        """A channel of its own between the same ranks. All must branch at the same point."""
        self._round += 1
        branch = StoreChannel(self._store, f"{self._prefix}/{self._round}", self.rank, self.size)
        branch._processes = self._processes
        return branch

    @contextmanager
    def heartbeats(self) -> Iterator[None]:
        """While all ranks are inside it, each is waited for as long as it stays alive."""

        def beat_until_stopped() -> None:
            with suppress(RuntimeError):  # the next exchange reports a store that is gone
                while not stopped.wait(_HEARTBEAT_SECONDS):
                    self._beat()

        stopped, self._has_heartbeats = threading.Event(), True
        heart = threading.Thread(target=beat_until_stopped, name="anyzero heartbeat", daemon=True)
        heart.start()
        try:
            yield
        finally:
            stopped.set()
            heart.join()
            self._has_heartbeats = False

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, in the order of the ranks."""
        message = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(message)]
        self._round += 1
        try:
            return self._collect(message) if self.rank == 0 else self._submit(message)
        except (dist.DistStoreError, dist.DistNetworkError) as error:
            self.alarm()
            raise CommunicationError(
                f"Rank {self.rank} has lost the store at which the ranks met. Rank 0 died, or the "
                f"launcher did, and its output has the cause. The store said: {error}"
            ) from error

    def _collect(self, own: bytes) -> list[Any]:
        others = range(1, self.size)
        inboxes, outbox = [self._key(rank) for rank in others], self._key("all")
        try:
            self._await({rank: self._key(rank) for rank in others})
        except CommunicationError as error:
            self._put(outbox, json.dumps(str(error)).encode())
            with suppress(CommunicationError):
                self._await_receipts(rank for rank in others if self._has(self._key(rank)))
            raise
        everything = b"[" + b",".join([own, *self._get(inboxes)]) + b"]"
        written = self._put(outbox, everything)
        with suppress(CommunicationError):  # the next exchange will miss that rank
            self._await_receipts(others)
            self._delete([*written, *(self._receipt(rank) for rank in others)])
        values: list[Any] = json.loads(everything)
        return values

    def _submit(self, own: bytes) -> list[Any]:
        written, outbox = self._put(self._key(self.rank), own), self._key("all")
        self._await({0: outbox})
        values: list[Any] | str = json.loads(self._get([outbox])[0])
        self._delete(written)
        with suppress(RuntimeError):  # rank 0 may exit, with the store, as soon as this arrives
            self._store.set(self._receipt(self.rank), "")
        if isinstance(values, str):
            raise CommunicationError(values)
        return values

    def _await_receipts(self, ranks: Iterable[int]) -> None:
        """The store may live in rank 0's process, which must therefore outlast its readers."""
        self._await({rank: self._receipt(rank) for rank in ranks}, heeds_alarm=False)

    def _await(self, keys: dict[int, str], heeds_alarm: bool = True) -> None:
        """Wait until each rank has written its key. Raise if one of them never will."""
        start = looked = time.monotonic()
        signs: dict[int, tuple[int, float]] = {}
        while keys and not self._store.check(list(keys.values())):
            now = time.monotonic()
            time.sleep(min(max((now - start) / 8, 50e-6), 0.05))
            if now - looked < _LOOK_SECONDS:
                continue
            looked = now
            if self.rank == 0:  # the others wait for this rank, which is not the one at fault
                self._beat()
            for rank, key in list(keys.items()):
                try:
                    if heeds_alarm:
                        self.alarm()
                    self._require_alive(rank, signs, start)
                except CommunicationError:
                    if not self._has(key):  # it may have written it, and then ended
                        raise
                if self._has(key):
                    del keys[rank]

    def _require_alive(self, rank: int, signs: dict[int, tuple[int, float]], start: float) -> None:
        """`signs` has each rank's count of heartbeats, and when that last changed."""
        if self._processes and self._processes[rank].has_exited:
            raise CommunicationError(
                f"Rank {rank} died or left while the others waited for it. Its output has the "
                "cause; a rank that printed nothing may have been killed for want of memory."
            )
        beats = self._store.add(f"{self._prefix}/heartbeats/{rank}", 0)
        if signs.setdefault(rank, (beats, start))[0] != beats:
            signs[rank] = beats, time.monotonic()
        silence = time.monotonic() - signs[rank][1]
        if self._has_heartbeats:
            if silence > SILENCE_SECONDS:
                raise CommunicationError(f"Rank {rank} died or fell silent for {silence:.0f} s.")
            return
        timeout = collective_timeout().total_seconds()
        if silence > timeout + (_GRACE_SECONDS if rank == 0 else 0):
            raise CommunicationError(
                f"Rank {rank} did not join the others within {timeout:g} s. Every rank must make "
                "this call. If it is only slow, give init_distributed a longer timeout."
            )

    def _beat(self) -> None:
        self._store.add(f"{self._prefix}/heartbeats/{self.rank}", 1)

    def _key(self, sender: int | str) -> str:
        return f"{self._prefix}/{self._round}/{sender}"

    def _receipt(self, rank: int) -> str:
        return f"{self._key(rank)}/receipt"

    def _has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def _put(self, key: str, message: bytes) -> list[str]:
        """Write a message of any length, and return the keys that it took.

        `key` itself is written last. It holds the number of further chunks, and the first chunk.
        """
        packed = zlib.compress(message, 1)
        first, *rest = (packed[i : i + _CHUNK_BYTES] for i in range(0, len(packed), _CHUNK_BYTES))
        chunks = {f"{key}/{index}": chunk for index, chunk in enumerate(rest)}
        chunks[key] = len(rest).to_bytes(4, "big") + first
        for name, chunk in chunks.items():
            self._store.set(name, chunk)
        return list(chunks)

    def _get(self, keys: list[str]) -> list[bytes]:
        messages = []
        for key, head in zip(keys, map(bytes, self._store.multi_get(keys)), strict=True):
            further = range(int.from_bytes(head[:4], "big"))
            rest = (self._store.get(f"{key}/{index}") for index in further)
            messages.append(zlib.decompress(b"".join([head[4:], *rest])))
        return messages

    def _delete(self, keys: list[str]) -> None:
        for key in keys:
            self._store.delete_key(key)
