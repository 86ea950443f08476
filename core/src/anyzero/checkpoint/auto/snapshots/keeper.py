"""Take a run's snapshots, and find those that a restart can use.

There are two sets of files. A snapshot overwrites the older, and only once the newer is whole on
every host. So whenever a worker dies one snapshot is whole, and each of its files is on two hosts.
"""

import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from anyzero.checkpoint.auto.resuming import Candidate, newest_step
from anyzero.checkpoint.auto.snapshots import peers
from anyzero.checkpoint.auto.snapshots.folder import SPARE, SnapshotFolder, Summary, too_little_room
from anyzero.checkpoint.auto.snapshots.state_file import Layout, StateFile
from anyzero.checkpoint.failures import failing_together, on_every_rank, on_rank_zero
from anyzero.checkpoint.format import durable, manifest
from anyzero.checkpoint.format.manifest import DamageError, Manifest
from anyzero.checkpoint.format.ranges import TensorRange, write_files
from anyzero.checkpoint.progress import Progress
from anyzero.errors import CheckpointError
from anyzero.hal.accelerator import get_accelerator
from anyzero.hal.host import this_host
from anyzero.mesh.coordinator import Coordinator
from anyzero.zero.agreement.joining import own_address
from anyzero.zero.agreement.wire import Introduction, Listener

RUN_ID = "anyzero-run-id"
"""The file in `auto_dir` that ties snapshots to it. A new or emptied folder gets another id."""

_OF_STEADY_SIZE = ("weights/", "optimizer/", "buffers/")


@dataclass(frozen=True)
class _Slot:
    """One of the two sets of files, and the snapshot that is in it."""

    generation: str
    state: StateFile


class Snapshots:
    """One rank's part in a run's snapshots. Unless it says otherwise, a call is collective."""

    def __init__(self, auto_dir: Path, coordinator: Coordinator) -> None:
        self._auto_dir, self._coordinator = auto_dir, coordinator
        self._in_background = coordinator.for_thread()
        self._run_id: str = on_rank_zero(coordinator, lambda: _run_id_in(auto_dir))
        self._folder = SnapshotFolder(auto_dir, self._run_id)
        hosts = defaultdict[str, list[int]](list)
        for rank, host in enumerate(on_every_rank(coordinator, self._folder.make)):
            hosts[host].append(rank)
        self._hosts = list(hosts.values())
        """The ranks of each host. The first of them looks after its folder."""
        self._host = next(ranks for ranks in self._hosts if coordinator.rank in ranks)
        self._listener: Listener | None = None
        self._addresses = self._listen() if len(self._hosts) > 1 else []
        self._readers: list[peers.SnapshotReader] = []
        self._slots: list[_Slot] = []
        """The older comes first."""
        self._failure: Exception | None = None
        self._is_idle = threading.Event()
        self._is_idle.set()
        self.processor_seconds = 0.0
        """What the thread of the last snapshot used."""

    def candidates(self) -> list[Candidate]:
        """The snapshots that were completed, whether or not all of their files are left."""

        def survey() -> Any:
            return self._folder.survey() if self._keeps_folder else {}

        holders: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        summaries = {}
        for rank, found in enumerate(on_every_rank(self._coordinator, survey)):
            for generation, (names, summary) in found.items():
                if summary:
                    summaries[generation] = Summary(*summary), rank
                for name in names:
                    holders[generation][name].append(rank)
        # Whoever removes a run's newest checkpoints wants to go back to before them.
        step = on_rank_zero(self._coordinator, lambda: newest_step(self._auto_dir))
        return [
            Candidate(
                f"the snapshot of step {summary.step}",
                summary.saved_at,
                partial(self._open, generation, summary, rank, holders[generation]),
                is_snapshot=True,
            )
            for generation, (summary, rank) in summaries.items()
            if summary.follows <= step
        ]

    def begin(self, resumed_from: Path | None) -> None:
        """The run has resumed, so of all but the snapshot that it took, only the pages count."""
        self._close_readers()
        with failing_together(self._coordinator):
            if self._keeps_folder:
                self._folder.keep_only([resumed_from.name] if resumed_from else [], self._spares())
                self._folder.remove_earlier_runs()
                if _run_id_in(self._auto_dir) != self._run_id:  # a host may have its own disk
                    text, prefix = self._run_id.encode(), secrets.token_hex(8)
                    durable.replace_file(self._auto_dir / RUN_ID, text, prefix)

    def take(self, draft: Manifest, ranges: Sequence[TensorRange]) -> float:
        """Copy the ranges, and leave the rest to a thread. Call `wait` first.

        It returns the seconds spent on getting memory, which later snapshots are spared.
        """
        layout = Layout([each for each in ranges if each.tensor.startswith(_OF_STEADY_SIZE)])
        documents = [each for each in ranges if not each.tensor.startswith(_OF_STEADY_SIZE)]
        if not self._slots:
            self._require_room(layout.size + sum(each.byte_count for each in documents))
        older = self._slots.pop(0) if len(self._slots) == 2 else None
        recycled, rank = older.generation if older else SPARE, self._coordinator.rank
        began = time.monotonic()
        with failing_together(self._coordinator):
            path = self._folder.place_for(draft.generation, _state_name(rank), recycled)
            state = older.state if older else None
            if not (state and len(state.memory) == layout.size and path.exists()):
                older = state = None  # so that the two are never held at once
                state = _new_state_file(path, layout.size)
        allocating = time.monotonic() - began  # on the slowest rank
        with failing_together(self._coordinator):
            state.fill(layout)
            files = write_files(path.parent, f"rank{rank}", documents, Progress("", 0, shown=False))
        self._slots.append(_Slot(draft.generation, state))

        def write() -> dict[str, Any]:
            own = files | {path.name: state.describe(layout)}
            if self._addresses:
                peer = self._addresses[self._partner_of(rank)]
                peers.send_copies(peer, [path.parent / name for name in own], recycled)
            return own

        self._start(partial(self._complete, draft, write))
        return allocating

    @property
    def is_running(self) -> bool:
        """Whether this rank's thread is still at work on the last one."""
        return not self._is_idle.is_set()

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def wait(self) -> None:
        """Return once the last snapshot is whole on every host, or raise its error."""
        self._is_idle.wait()
        if failure := self._failure:
            self._failure = None
            self._slots.pop()
            raise CheckpointError(f"A snapshot could not be completed. {failure}") from failure

    def remove(self) -> None:
        """Remove this host's snapshots at once. Any thread may, alone."""
        self._folder.remove()

    def close(self) -> None:
        """Let go of the sockets and the memory, and of the folder if nothing is in it. Alone."""
        self._close_readers()
        if self._listener:
            self._listener.close()
        self._slots = []
        if not self.is_running:
            self._folder.remove_if_empty()

    # ---- Hosts -----------------------------------------------------------------------------------

    @property
    def _keeps_folder(self) -> bool:
        return self._coordinator.rank == self._host[0]

    def _listen(self) -> list[Introduction]:
        networks = self._coordinator.exchange(this_host().network)

        def listen() -> Introduction:
            self._listener = Listener(own_address(networks), partial(peers.serve, self._folder))
            return self._listener.introduction

        return [Introduction(*fields) for fields in on_every_rank(self._coordinator, listen)]

    def _partner_of(self, rank: int) -> int:
        """The rank on the next host that keeps the copies of that rank's files."""
        index = next(index for index, ranks in enumerate(self._hosts) if rank in ranks)
        following = self._hosts[(index + 1) % len(self._hosts)]
        return following[self._hosts[index].index(rank) % len(following)]

    def _ranks_kept_here(self) -> set[int]:
        """This host's, and those of the host before, which send it their copies."""
        return {*self._host, *self._hosts[self._hosts.index(self._host) - 1]}

    def _spares(self) -> set[str]:
        """The files that are worth setting aside, until both sets have their pages."""
        return set(map(_state_name, self._ranks_kept_here())) if len(self._slots) < 2 else set()

    def _require_room(self, own_bytes: int) -> None:
        sizes: list[int] = self._coordinator.exchange(own_bytes)
        with failing_together(self._coordinator):
            needed = 2 * sum(sizes[rank] for rank in self._ranks_kept_here())
            room = self._folder.room()
            if needed > room:
                raise CheckpointError(too_little_room(self._folder.path.parent, needed, room))

    # ---- In the background -----------------------------------------------------------------------

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._failure = error
            finally:
                self.processor_seconds = time.thread_time()
                self._is_idle.set()

        self._is_idle.clear()
        # A daemon, so that a worker whose peer has died does not wait for it.
        threading.Thread(target=run, name="anyzero snapshot", daemon=True).start()

    def _complete(self, draft: Manifest, write: Callable[[], dict[str, Any]]) -> None:
        coordinator, kept = self._in_background, [slot.generation for slot in self._slots]
        written = on_every_rank(coordinator, write)
        follows = on_rank_zero(coordinator, lambda: newest_step(self._auto_dir))
        with failing_together(coordinator):
            if self._keeps_folder:
                files = {n: manifest.File(**file) for own in written for n, file in own.items()}
                text = manifest.dump(draft.model_copy(update={"files": files}))
                step, saved_at = draft.counters.global_steps, draft.saved_at.timestamp()
                self._folder.commit(
                    draft.generation, text, Summary(step, saved_at, follows, list(files))
                )
        # It is an exchange so that no rank begins the next snapshot, which this would remove.
        with failing_together(coordinator):
            if self._keeps_folder:
                self._folder.keep_only(kept, self._spares())

    # ---- Reading ---------------------------------------------------------------------------------

    def _open(
        self, generation: str, summary: Summary, source: int, holders: dict[str, list[int]]
    ) -> peers.SnapshotReader:
        """`source` is a rank whose host has the manifest."""
        rank, folder = self._coordinator.rank, self._folder.path / generation
        if lost := [name for name in summary.files if not holders[name]]:
            raise DamageError(f"No host of this job has its file {lost[0]}.")
        text = on_every_rank(
            self._coordinator, lambda: manifest.read_text(folder) if rank == source else None
        )[source]
        elsewhere = {
            name: self._addresses[holders[name][rank % len(holders[name])]]
            for name in summary.files
            if self._host[0] not in holders[name]
        }
        self._readers.append(peers.SnapshotReader(folder, manifest.parse(text, folder), elsewhere))
        return self._readers[-1]

    def _close_readers(self) -> None:
        while self._readers:
            self._readers.pop().close()


def _run_id_in(auto_dir: Path) -> str:
    """A new one, if it has none that can be read."""
    try:
        return bytes.fromhex((auto_dir / RUN_ID).read_text())[:8].hex() or secrets.token_hex(8)
    except (OSError, ValueError):
        return secrets.token_hex(8)


def _state_name(rank: int) -> str:
    return f"rank{rank}.safetensors"


def _new_state_file(path: Path, size: int) -> StateFile:
    try:
        return StateFile(path, size, get_accelerator())
    except OSError as error:
        raise CheckpointError(
            f"A snapshot could not get {size:,} bytes in {path.parents[2]}. Make room there, or "
            f"turn checkpoint.snapshots off. {error}"
        ) from error
