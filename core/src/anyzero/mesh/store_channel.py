"""Messages between ranks through the store at which they met, and noticing a rank that is gone.

In an exchange, each rank writes its message under a key of its own. Rank 0 collects the messages
and publishes them under one key. Each rank reads that and deletes its own key, and rank 0 then
deletes the rest. So an exchange costs the store a few requests for each rank, and leaves nothing.

Waiting is by polling, because a blocking wait would hold the store's one connection against the
other threads of this process.
"""

import copy
import json
import math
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
from anyzero.mesh.stopwatch import Stopwatch
from anyzero.mesh.store_client import SilentStoreError, StoreClient

SILENCE_SECONDS = 60.0
"""How long a rank that sends heartbeats may go without one, before it is taken for dead."""
_HEARTBEAT_SECONDS = 1.0
_CHECK_SECONDS = 0.25  # how often a wait checks that it is not in vain
_ANSWER_SECONDS = 5.0  # the least that the store is waited for, and the most for a last word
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
        self._store = StoreClient(store) if size > 1 else None
        self._prefix, self._round = prefix, 0
        self._processes: list[_Process] = []
        self._heartbeat_prefix, self._has_heartbeats = prefix, False
        self._broken_by: str | None = None
        self._ballots = 0
        self._muster_keys: set[str] = set()
        """What musters have left in the store. Others may read it until the next exchange."""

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
        branch._ballots, branch._muster_keys = 0, set()
        return branch

    def close(self) -> None:
        """Let go of the store, so that the next process group gets an empty one. Branches go on."""
        self._store, self._broken_by = None, "The process group of these ranks was destroyed."

    @contextmanager
    def heartbeats(self) -> Iterator[None]:
        """While all ranks are inside it, each is waited for as long as it stays alive."""
        if self._store is None or self._broken_by:
            yield
            return
        store, key, stopped = self._store, self._heartbeat_key(self.rank), threading.Event()

        def patience() -> float:
            return _ANSWER_SECONDS if stopped.is_set() else math.inf

        def beat_until_stopped() -> None:
            with suppress(RuntimeError):  # the next exchange reports a store that is gone
                while not stopped.wait(_HEARTBEAT_SECONDS):
                    store.call("add", key, 1, patience=patience)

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

    def muster(self, occasion: str, seconds: float) -> bool:
        """Each rank signs in. The first to see them all, or to give up, decides for every rank."""
        prefix = f"{self._prefix}/{self._round}/{zlib.crc32(occasion.encode())}"
        return self._muster(prefix, seconds, is_in_vain=lambda: False)

    def vote_for(self, seconds: float) -> bool:
        """A muster of its own for the next ballot, which ends as soon as a rank abstains."""
        self._ballots += 1
        last = self._key_of_abstention()
        return self._muster(
            f"{self._prefix}/ballots/{self._ballots}",
            seconds,
            is_in_vain=lambda: self._has(last) and int(self._read(last)) >= self._ballots,
        )

    def abstain(self) -> None:
        """Pass over the next ballot. If the others cannot be told, they wait out their seconds."""
        self._ballots += 1
        if self.size > 1 and not self._broken_by:
            with suppress(dist.DistError):
                key = self._key_of_abstention()
                self._call("set", key, str(self._ballots), seconds=_ANSWER_SECONDS)

    def give_up(self, cause: str) -> None:
        """Break the channel, unless it is broken. Any thread may."""
        if self.size > 1 and not self._broken_by:
            self._break(cause)

    def raise_if_broken(self) -> None:
        """Raise if a rank has broken the channel, or is known to be dead. Any thread may."""
        if self.size > 1:
            with self._breaking_on_error():
                self._require_unbroken()
                self.alarm()
                self._require_local_ranks_alive()

    def _muster(self, prefix: str, seconds: float, is_in_vain: Callable[[], bool]) -> bool:
        if self.size == 1:
            return seconds > 0
        everyone, verdict = [f"{prefix}/{rank}" for rank in range(self.size)], f"{prefix}/verdict"
        self._muster_keys |= {everyone[self.rank], verdict}
        waited = Stopwatch()

        def is_over() -> bool:
            is_decided = waited.seconds() >= seconds or self._has(verdict)
            return is_decided or bool(self._call("check", everyone)) or is_in_vain()

        with self._breaking_on_error():
            if seconds:
                self._call("set", everyone[self.rank], "here")
            _poll(is_over, lambda _: self.alarm())
            seen = "all" if self._call("check", everyone) else "some"
            return bytes(self._call("compare_set", verdict, "", seen)) == b"all"

    # ---- The introduction ------------------------------------------------------------------------
    # A job that was restarted may find an earlier one's keys. So each rank first overwrites a key
    # with a request, and believes only the answer that then replaces it.

    def _ask_for_prefix(self, requests: str) -> str:
        key = f"{requests}/{self.rank}"
        self._call("set", key, _UNANSWERED)
        _poll(
            lambda: self._read(key) != _UNANSWERED.encode(),
            lambda waited: self._require_in_time(waited, lambda: 0),
        )
        return self._read(key).decode()

    def _hand_out_prefix(self, requests: str) -> None:
        """Answer each rank until it has used the answer: its request may be an earlier job's."""
        unheard = list(range(1, self.size))

        def answer_requests() -> bool:
            for rank in list(unheard):
                if self._has(f"{self._prefix}/1/{rank}"):  # its message in the first exchange
                    unheard.remove(rank)
                else:
                    self._call("compare_set", f"{requests}/{rank}", _UNANSWERED, self._prefix)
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
            self._clean_up(written)
        return everything

    def _submit(self, own: bytes) -> bytes:
        """Every other rank's part."""
        written = self._put(self._key(self.rank), own)
        self._await([0], [self._key("all")])
        (everything,) = self._get([self._key("all")])
        with suppress(dist.DistError):  # rank 0 may exit, with the store, as soon as this arrives
            self._clean_up(written)
        return everything

    def _await(self, ranks: Sequence[int], keys: list[str]) -> None:
        """Wait until these ranks have written these keys. Raise if they never will."""
        last_heartbeats: dict[int, tuple[int, float]] = {}

        def check(waited: float) -> None:
            self._require_unbroken()  # first, or a rank that left on hearing of it gets the blame
            self.alarm()
            self._require_local_ranks_alive()
            if self._has_heartbeats:
                self._require_heartbeats(ranks, waited, last_heartbeats)
            else:
                self._require_in_time(waited, self._first_absent_rank)

        _poll(lambda: self._call("check", keys), check)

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
            count = self._call("add", self._heartbeat_key(rank), 0)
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
        if self._store and self._store.timeout > default_pg_timeout:
            timeout = max(timeout, self._store.timeout)
        return float(timeout.total_seconds())

    def _first_absent_rank(self) -> int:
        """Rank 0 writes no message of its own, so it is the one if no other is."""
        return next((rank for rank in range(1, self.size) if not self._has(self._key(rank))), 0)

    def _require_unbroken(self) -> None:
        if self._has(self._key_of_failure()):
            raise CommunicationError(self._read(self._key_of_failure()).decode())

    @contextmanager
    def _breaking_on_error(self) -> Iterator[None]:
        if self._broken_by:
            raise CommunicationError(self._broken_by)
        try:
            yield
        except SilentStoreError as error:
            cause = (
                f"Rank {self.rank} gave up on the store at which the ranks met. {error} The "
                "process that serves it, which is rank 0 or the launcher, is frozen or cut off."
            )
            self._break(cause)  # for the others to read, should it wake
            raise CommunicationError(cause) from None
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
        key, message = self._key_of_failure(), cause.encode(errors="replace")
        with suppress(dist.DistError):
            self._call("compare_set", key, "", message, seconds=_ANSWER_SECONDS)
            if self.rank == 0:  # the store may end with this process
                time.sleep(_LINGER_SECONDS)

    # ---- The store -------------------------------------------------------------------------------

    def _key(self, sender: int | str) -> str:
        return f"{self._prefix}/{self._round}/{sender}"

    def _key_of_failure(self) -> str:
        return f"{self._prefix}/failure"

    def _key_of_abstention(self) -> str:
        """It has the number of the last ballot that a rank has passed over."""
        return f"{self._prefix}/abstention"

    def _heartbeat_key(self, rank: int) -> str:
        """All branches share it, so that they leave no keys behind."""
        return f"{self._heartbeat_prefix}/{rank}"

    def _call(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        """By default the store is waited for as long as a rank is, since rank 0 may serve it."""

        def patience() -> float:
            least = SILENCE_SECONDS if self._has_heartbeats else _ANSWER_SECONDS
            return seconds or max(least, self._timeout())

        if self._store is None:  # another thread has closed the channel
            raise dist.DistError(self._broken_by)
        return self._store.call(method, *arguments, patience=patience)

    def _has(self, key: str) -> bool:
        return bool(self._call("check", [key]))

    def _read(self, key: str) -> bytes:
        return self._read_all([key])[0]

    def _read_all(self, keys: list[str]) -> list[bytes]:
        """The keys exist, so torch's own timeout can only mean that the job was suspended."""
        try:
            values = self._call("multi_get", keys)
        except dist.DistStoreError:
            values = self._call("multi_get", keys)
        return list(map(bytes, values))

    def _put(self, key: str, message: bytes) -> list[str]:
        """Write a message of any length, and return the keys that it took.

        `key` itself is written last. It holds the number of further chunks, and the first chunk.
        """
        packed = zlib.compress(message, 1)
        first, *rest = (packed[i : i + _CHUNK_BYTES] for i in range(0, len(packed), _CHUNK_BYTES))
        chunks = {f"{key}/{index}": chunk for index, chunk in enumerate(rest)}
        chunks[key] = len(rest).to_bytes(4, "big") + first
        for name, chunk in chunks.items():
            self._call("set", name, chunk)
        return list(chunks)

    def _get(self, keys: list[str]) -> list[bytes]:
        messages = []
        for key, head in zip(keys, self._read_all(keys), strict=True):
            further = range(int.from_bytes(head[:4], "big"))
            rest = (self._read(f"{key}/{index}") for index in further)
            messages.append(zlib.decompress(b"".join([head[4:], *rest])))
        return messages

    def _clean_up(self, written: list[str]) -> None:
        """At the end of an exchange, when no rank is still in an earlier muster."""
        keys, self._muster_keys = [*self._muster_keys, *written], set()
        for key in keys:
            self._call("delete_key", key)


def _no_alarm() -> None:
    """The alarm of a channel that nothing else informs."""


def _poll(is_done: Callable[[], bool], check: Callable[[float], None]) -> None:
    """Wait until `is_done`. Now and then `check` gets the seconds waited, and may raise."""
    start = checked = time.monotonic()
    waited = Stopwatch()
    while not is_done():
        now = time.monotonic()
        if now - checked >= _CHECK_SECONDS:
            checked = now
            try:
                check(waited.seconds())
            except CommunicationError:
                if is_done():  # it came while we were checking
                    return
                raise
        time.sleep(min(max((now - start) / 8, 50e-6), 0.1))
