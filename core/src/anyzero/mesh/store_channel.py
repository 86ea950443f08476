"""Messages between ranks through the store at which they met, and noticing a rank that is gone.

In an exchange, each rank writes its message under a key of its own. Rank 0 collects the messages
and publishes them under one key. Each rank reads that and deletes its own key, and rank 0 then
deletes the rest. So an exchange costs the store a few requests for each rank, and leaves nothing.

Waiting is by polling, because a blocking wait would hold the store's one connection against the
other threads of this process.
"""

import copy
import json
import os
import secrets
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from anyzero.errors import CommunicationError
from anyzero.hal.collectives.interface import collective_timeout
from anyzero.hal.host import this_host

SILENCE_SECONDS = 60.0
"""How long a rank that sends heartbeats may go without one, before it is taken for dead."""
_HEARTBEAT_SECONDS = 1.0
_CHECK_SECONDS = 0.25  # how often a wait checks that it is not in vain
_LONGEST_GAP_SECONDS = 5.0  # a longer gap between two checks means that this process was suspended
_LINGER_SECONDS = 1.0  # time for the other ranks to read why an exchange failed
_CHUNK_BYTES = 4 << 20  # torch's TCP store refuses a value of 8 MiB
_UNANSWERED = "?"


class _Process(NamedTuple):
    """A rank's process."""

    pid: int
    is_local: bool
    """Whether it is on this host, where its id means something."""

    def has_exited(self) -> bool:
        if not self.is_local:
            return False
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        return not psutil.pid_exists(self.pid)


class StoreChannel:
    """One rank's end of a channel for exchanging JSON values. One thread at a time may use it.

    An exchange that fails or is interrupted on any rank *breaks* the channel: it and all later
    ones raise on every rank. Otherwise a rank could take one exchange's values for another's.
    """

    def __init__(self, store: Any, prefix: str, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.alarm: Callable[[], None] = _no_alarm
        """Called during a long wait. It raises if it has learnt that the wait is in vain."""
        self._store, self._prefix, self._round = store, prefix, 0
        self._processes: list[_Process] = []
        self._heartbeat_prefix, self._has_heartbeats = prefix, False
        self._broken_by: str | None = None

    def introduce(self) -> None:
        """Move to keys that no earlier job on this store used, and learn each rank's process."""
        if self.size == 1:
            return
        requests = f"{self._prefix}/requests"
        self._prefix = f"{self._prefix}/{secrets.token_hex(8)}"
        with self._breaking_on_error():
            if self.rank == 0:
                self._hand_out_prefix(requests)
            else:
                self._prefix = self._ask_for_prefix(requests)
        self._heartbeat_prefix = f"{self._prefix}/heartbeats"
        here = this_host().processes
        everyone = self.exchange([os.getpid(), here])
        self._processes = [_Process(pid, is_local=host == here) for pid, host in everyone]

    def branch(self) -> "StoreChannel":
        """A channel of its own between the same ranks. All must branch at the same point."""
        self._round += 1
        branch = copy.copy(self)
        branch._prefix, branch._round = f"{self._prefix}/{self._round}", 0
        branch.alarm, branch._has_heartbeats = _no_alarm, False
        return branch

    def close(self) -> None:
        """Let go of the store, so that the next process group gets an empty one. Branches go on."""
        self._store, self._broken_by = None, "The process group of these ranks was destroyed."

    @contextmanager
    def heartbeats(self) -> Iterator[None]:
        """While all ranks are inside it, each is waited for as long as it stays alive."""
        if self.size == 1 or self._broken_by:
            yield
            return
        store, key, stopped = self._store, self._heartbeat_key(self.rank), threading.Event()

        def beat_until_stopped() -> None:
            with suppress(RuntimeError):  # the next exchange reports a store that is gone
                while not stopped.wait(_HEARTBEAT_SECONDS):
                    store.add(key, 1)

        heart = threading.Thread(target=beat_until_stopped, name="anyzero heartbeat", daemon=True)
        heart.start()
        before, self._has_heartbeats = self._has_heartbeats, True
        try:
            yield
        finally:
            self._has_heartbeats = before
            stopped.set()
            heart.join()

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, in the order of the ranks."""
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        with self._breaking_on_error():
            self._round += 1
            own = json.dumps(value).encode()
            everything = self._collect(own) if self.rank == 0 else self._submit(own)
        values: list[Any] = json.loads(everything)
        return values

    # ---- The introduction ------------------------------------------------------------------------
    # A job that was restarted may find an earlier one's keys. So each rank first overwrites a key
    # with a request, and believes only the answer that then replaces it.

    def _ask_for_prefix(self, requests: str) -> str:
        key = f"{requests}/{self.rank}"
        self._store.set(key, _UNANSWERED)
        _poll(
            lambda: self._store.get(key) != _UNANSWERED.encode(),
            lambda waited: self._require_in_time(waited, lambda: 0),
        )
        return bytes(self._store.get(key)).decode()

    def _hand_out_prefix(self, requests: str) -> None:
        """Answer each rank until it has used the answer: its request may be an earlier job's."""
        unheard = list(range(1, self.size))

        def answer_requests() -> bool:
            for rank in list(unheard):
                if self._has(f"{self._prefix}/1/{rank}"):  # its message in the first exchange
                    unheard.remove(rank)
                else:
                    self._store.compare_set(f"{requests}/{rank}", _UNANSWERED, self._prefix)
            return not unheard

        def check(waited: float) -> None:
            self._require_unbroken()
            self._require_in_time(waited, lambda: unheard[0])

        _poll(answer_requests, check)

    # ---- An exchange -----------------------------------------------------------------------------

    def _collect(self, own: bytes) -> bytes:
        """Rank 0's part."""
        others = range(1, self.size)
        keys = [self._key(rank) for rank in others]
        self._await(others, keys)
        self._require_unbroken()  # a rank may have written its message, and then given up
        everything = b"[" + b",".join([own, *self._get(keys)]) + b"]"
        written = self._put(self._key("all"), everything)
        with suppress(CommunicationError):  # the next exchange will miss that rank
            self._await_readers()
            self._delete(written)
        return everything

    def _submit(self, own: bytes) -> bytes:
        """Every other rank's part."""
        written = self._put(self._key(self.rank), own)
        self._await([0], [self._key("all")])
        (everything,) = self._get([self._key("all")])
        with suppress(dist.DistError):  # rank 0 may exit, with the store, as soon as this arrives
            self._delete(written)
        return everything

    def _await(self, ranks: Sequence[int], keys: list[str]) -> None:
        """Wait until these ranks have written these keys. Raise if they never will."""
        last_heartbeats: dict[int, tuple[int, float]] = {}

        def check(waited: float) -> None:
            self.alarm()
            self._require_unbroken()
            self._require_local_ranks_alive()
            if self._has_heartbeats:
                self._require_heartbeats(ranks, waited, last_heartbeats)
            else:
                self._require_in_time(waited, self._first_absent_rank)

        _poll(lambda: self._store.check(keys), check)

    def _await_readers(self) -> None:
        """The store may live in rank 0's process, which must therefore outlast its readers."""
        readers = list(range(1, self.size))

        def have_all_read() -> bool:
            while readers and not self._has(self._key(readers[-1])):
                readers.pop()
            return not readers

        def check(waited: float) -> None:
            self._require_unbroken()
            if self._has_exited(readers[-1]) or waited > min(SILENCE_SECONDS, self._timeout()):
                raise CommunicationError(f"Rank {readers[-1]} has not read the others' messages.")

        _poll(have_all_read, check)

    # ---- Failures --------------------------------------------------------------------------------

    def _require_local_ranks_alive(self) -> None:
        for rank, process in enumerate(self._processes):
            if process.has_exited():
                raise CommunicationError(
                    f"Rank {rank} died or left while the others waited for it. Its output has the "
                    "cause; a rank that printed nothing may have been killed for want of memory."
                )

    def _require_heartbeats(
        self, ranks: Sequence[int], waited: float, last: dict[int, tuple[int, float]]
    ) -> None:
        """`last` keeps each rank's count of heartbeats, and how far into this wait it last rose."""
        for rank in ranks:
            count = self._store.add(self._heartbeat_key(rank), 0)
            if rank not in last or last[rank][0] != count:
                last[rank] = count, waited
            elif waited - last[rank][1] > SILENCE_SECONDS:
                raise CommunicationError(
                    f"Rank {rank} died or fell silent for {SILENCE_SECONDS:g} s."
                )

    def _has_exited(self, rank: int) -> bool:
        return bool(self._processes) and self._processes[rank].has_exited()

    def _require_in_time(self, waited: float, absent_rank: Callable[[], int]) -> None:
        if waited > (timeout := self._timeout()):
            raise CommunicationError(
                f"Rank {absent_rank()} did not join the others within {timeout:g} s. Every rank "
                "must make this call. If it is only slow, give init_distributed a longer timeout."
            )

    def _timeout(self) -> float:
        """A script that made its own group with a long timeout has set that on the store."""
        timeout = collective_timeout()
        if self._store.timeout > default_pg_timeout:
            timeout = max(timeout, self._store.timeout)
        return float(timeout.total_seconds())

    def _first_absent_rank(self) -> int:
        """Rank 0 writes no message of its own, so it is the one if no other is."""
        return next((rank for rank in range(1, self.size) if not self._has(self._key(rank))), 0)

    def _require_unbroken(self) -> None:
        if self._has(self._key_of_failure()):
            raise CommunicationError(bytes(self._store.get(self._key_of_failure())).decode())

    @contextmanager
    def _breaking_on_error(self) -> Iterator[None]:
        if self._broken_by:
            raise CommunicationError(self._broken_by)
        try:
            yield
        except dist.DistError as error:
            self._broken_by = (
                f"Rank {self.rank} has lost the store at which the ranks met. If rank 0 died, or "
                f"the launcher did, its output has the cause. The store said: {error}"
            )
            self.alarm()  # it may know more
            raise CommunicationError(self._broken_by) from error
        except CommunicationError as error:
            self._break(str(error))
            raise
        except BaseException as error:
            self._break(f"Rank {self.rank} raised {error!r} while it was sending a message.")
            raise

    def _break(self, cause: str) -> None:
        """Tell the other ranks, unless one of them has already told of a failure."""
        self._broken_by = cause
        with suppress(dist.DistError):
            self._store.compare_set(self._key_of_failure(), "", cause.encode(errors="replace"))
            if self.rank == 0:  # the store may end with this process
                time.sleep(_LINGER_SECONDS)

    # ---- The store -------------------------------------------------------------------------------

    def _key(self, sender: int | str) -> str:
        return f"{self._prefix}/{self._round}/{sender}"

    def _key_of_failure(self) -> str:
        return f"{self._prefix}/failure"

    def _heartbeat_key(self, rank: int) -> str:
        """All branches share it, so that they leave no keys behind."""
        return f"{self._heartbeat_prefix}/{rank}"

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


def _no_alarm() -> None:
    """The alarm of a channel that nothing else informs."""


def _poll(is_done: Callable[[], bool], check: Callable[[float], None]) -> None:
    """Wait until `is_done`. Now and then `check` gets the seconds waited, and may raise.

    Time for which this process was suspended does not count, since the whole job may have been.
    """
    start = checked = time.monotonic()
    waited = 0.0
    while not is_done():
        now = time.monotonic()
        if now - checked >= _CHECK_SECONDS:
            waited, checked = waited + min(now - checked, _LONGEST_GAP_SECONDS), now
            try:
                check(waited)
            except CommunicationError:
                if is_done():  # it came while we were checking
                    return
                raise
        time.sleep(min(max((now - start) / 8, 50e-6), 0.1))
