"""What is asked for, and which checks and ranks that comes to."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from anyzero.errors import ConfigError

LOAD = "backend.load"
"""The check that always runs first. Its outcome is an `Offer`."""

BENCH = "bench"


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `run`."""

    backend: str | None = None
    ranks: int | None = None
    only: tuple[str, ...] = ()
    bench: bool = False
    timeout: float


@dataclass(frozen=True)
class Entry:
    """A check without its code, for the processes that keep clear of the backend."""

    name: str
    members: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    """Checks or groups whose failure would fail this one too, and so hide the cause."""
    on_all_ranks: bool = False

    def is_within(self, groups: Iterable[str]) -> bool:
        return any(f"{self.name}.".startswith(f"{group}.") for group in groups)

    def answers_to(self, word: str) -> bool:
        return self.is_within([word]) or word in self.members


@dataclass(frozen=True)
class Offer:
    """What a rank learned by loading the backend."""

    backend: str
    devices: int
    ranks_can_share_device: bool
    entries: tuple[Entry, ...]


@dataclass(frozen=True)
class RankSetup:
    """What a rank's process is told as it starts."""

    backend: str | None
    rank: int
    ranks: int
    folder: Path
    """A folder that is new for each set of ranks."""
    timeout: float

    @property
    def log(self) -> Path:
        return self.folder / f"rank{self.rank}.log"


def choose_entries(request: Request, offer: Offer) -> list[Entry]:
    for word in request.only:
        if not any(entry.answers_to(word) for entry in (Entry(LOAD), *offer.entries)):
            groups = dict.fromkeys(entry.name.partition(".")[0] for entry in offer.entries)
            raise ConfigError(
                f"No check, group or member is called {word!r}. The groups are {', '.join(groups)}."
            )

    def is_wanted(entry: Entry) -> bool:
        if entry.is_within([BENCH]) and not request.bench:
            return entry.is_within(request.only)
        return not request.only or any(map(entry.answers_to, request.only))

    return list(filter(is_wanted, offer.entries))


def choose_ranks(request: Request, offer: Offer) -> int:
    if offer.ranks_can_share_device:
        # Three is the fewest that splits unevenly and leaves a subgroup of more than one.
        return request.ranks or max(3, offer.devices)
    if request.ranks and request.ranks > offer.devices:
        raise ConfigError(
            f"{request.ranks} ranks need a device each, and {offer.backend} has {offer.devices}. "
            f"Ask for at most {offer.devices}, or set ANYZERO_SHARE_DEVICES=1."
        )
    return request.ranks or offer.devices
