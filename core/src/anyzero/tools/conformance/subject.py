"""The backend under test, as one rank's checks see it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import cached_property
from itertools import count
from typing import Any, cast

import torch
import torch.distributed as dist

from anyzero.comm import init_distributed
from anyzero.hal.accelerator import Accelerator, get_accelerator
from anyzero.hal.accelerator.interface import device_for, sharing_was_asked_for
from anyzero.hal.collectives import Collectives
from anyzero.hal.plugins.selection import refuse_accidental_host, selected_backend
from anyzero.tools.conformance.expectations import Failure, Skip, expect, skip_unless
from anyzero.tools.conformance.plan import Entry, Offer, RankSetup
from anyzero.tools.conformance.results import Timing

FLOATS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp64": torch.float64,
}


class Subject:
    """The backend under test on one rank: its accelerator, device and collectives."""

    def __init__(self, setup: RankSetup, focus: Callable[..., None]) -> None:
        self.rank, self.ranks, self._setup = setup.rank, setup.ranks, setup
        self.focus = focus
        """`focus(member, case)` says what to blame for a crash, a hang or an exception."""
        self._failed: set[str] = set()
        self._exchanges = count()
        torch.set_num_threads(max(1, torch.get_num_threads() // setup.ranks))

        self._backend = selected_backend()
        refuse_accidental_host(self._backend)
        focus("create_accelerator")
        self.unwatched = get_accelerator()
        """The accelerator, for a check's own housekeeping, which should not move the focus."""
        is_accelerator = isinstance(self.unwatched, Accelerator)
        expect("create_accelerator", is_accelerator, "returned something other than an Accelerator")
        self.accelerator = cast(Accelerator, _Watched(self.unwatched, focus))
        focus("device_count")
        self.device_index = device_for(self.unwatched, self.rank, self.ranks)
        self.accelerator.set_device(self.device_index)
        self.device = torch.device(self.accelerator.current_device_name())

    def offer(self, entries: Iterable[Entry]) -> Offer:
        devices = self.accelerator.device_count()
        can_share = self.accelerator.ranks_can_share_device() or sharing_was_asked_for()
        return Offer(self._backend.name, devices, can_share, tuple(entries))

    def undergo(
        self, entry: Entry, body: Callable[[Subject], str | Timing | None], failed: set[str]
    ) -> str | Timing | None:
        """Run one check. `failed` names those that have failed so far."""
        self._failed = failed
        self.focus(entry.members[0])
        torch.default_generator.manual_seed(0)  # so that every rank can make every rank's input
        try:
            outcome = body(self)
        except (Failure, Skip):
            self.expect_no_faults()  # a fault explains a wrong value better than the value does
            raise
        self.expect_no_faults()
        return outcome

    def expect_no_faults(self, member: str | None = None) -> None:
        if faults := self.unwatched.take_faults():
            more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
            raise Failure(member, f"the device reported a fault: {faults[0]}{more}")

    def join(self) -> None:
        """Start the process group, over loopback alone, unless that has been done."""
        if dist.is_initialized():
            return
        libraries = re.findall(r"(\w+)(?:,|$)", self.accelerator.communication_backend_name())
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(
            {f"{name.upper()}_SOCKET_IFNAME": loopback for name in ["gloo", *libraries]}
        )
        init_method = (self._setup.folder / "group").as_uri()
        init_distributed(init_method=init_method, timeout=self._patience)

    def leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    @cached_property
    def collectives(self) -> Collectives:
        self.join()
        return self.accelerator.create_collectives()

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the device."""
        return tensor.to(self.device, copy=True)

    def floats(self, *names: str) -> dict[str, torch.dtype]:
        """Those of the dtypes that the backend declares, less any that failed their own check."""
        wanted = names or tuple(FLOATS)
        return {
            name: FLOATS[name]
            for name in wanted
            if self._declares(name) and f"dtypes.{name}" not in self._failed
        }

    def require(self, name: str) -> torch.dtype:
        skip_unless(self._declares(name), f"the device has no {name}")
        return FLOATS[name]

    def exchange(self, value: str) -> list[str]:
        """Every rank's value, by a road that does not use the backend."""
        turn = next(self._exchanges)
        self.store.set(f"{turn}/{self.rank}", value)
        return [self.store.get(f"{turn}/{rank}").decode() for rank in range(self.ranks)]

    @cached_property
    def store(self) -> Any:
        """A store that the ranks share."""
        store = dist.FileStore(str(self._setup.folder / "store"), self.ranks)  # type: ignore[attr-defined]
        store.set_timeout(self._patience)
        return store

    @property
    def _patience(self) -> timedelta:
        # Longer than the supervisor's, so that every hang is reported in the same way.
        return timedelta(seconds=2 * self._setup.timeout)

    def _declares(self, name: str) -> bool:
        return name == "fp32" or bool(getattr(self.unwatched, f"is_{name}_supported")())


class _Watched:
    """An accelerator that moves the focus to each member as it is used."""

    def __init__(self, accelerator: Accelerator, focus: Callable[..., None]) -> None:
        self._accelerator, self._focus = accelerator, focus

    def __getattr__(self, member: str) -> Any:
        self._focus(member)
        return getattr(self._accelerator, member)
