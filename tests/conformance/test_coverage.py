"""No part of the HAL goes unchecked."""

import tempfile
from contextlib import suppress
from pathlib import Path

from anyzero.accelerator import Accelerator
from anyzero.comm import Collectives
from anyzero.hal.ops import builders
from anyzero.ops import OpBuilder
from anyzero.tools.conformance.checks import CHECKS
from anyzero.tools.conformance.expectations import Skip
from anyzero.tools.conformance.plan import RankSetup
from anyzero.tools.conformance.subject import Subject
from tests.support.ranks import run_alone

ENTRIES = [check.entry for check in CHECKS.values() if not check.entry.is_within(["bench"])]
COVERED = {member for entry in ENTRIES for member in entry.members}


def public_names(interface):
    return {name for name in dir(interface) if not name.startswith("_")}


def test_every_member_of_the_hal_has_a_check_and_no_check_names_another():
    op_builders = {
        name
        for name, value in vars(builders).items()
        if isinstance(value, type) and issubclass(value, OpBuilder) and value is not OpBuilder
    }
    members = public_names(Accelerator) | public_names(Collectives) | op_builders
    assert members | {"initialize"} == COVERED


def test_every_name_that_deepspeed_has_is_checked(shared):
    names = (shared / "reference" / "accelerator-members.txt").read_text().split()
    assert names
    assert not set(names) - COVERED


def members_declared_but_not_used():
    used, unused = set(), {}
    with tempfile.TemporaryDirectory() as folder:
        subject = Subject(RankSetup("sim", 0, 1, Path(folder), 60), lambda *where: None)

        class Spy:
            def __getattr__(self, member):
                used.add(member)
                return getattr(subject.unwatched, member)

        subject.accelerator = Spy()
        subject.unwatched.register_host_memory = lambda address, size: used.add("pinned") or True
        is_pinned = subject.unwatched.is_pinned
        subject.unwatched.is_pinned = lambda tensor: "pinned" in used or is_pinned(tensor)
        subject.unwatched.unregister_host_memory = lambda address: used.remove("pinned")
        for entry in ENTRIES:
            if declared := set(entry.members) & public_names(Accelerator):
                used.clear()
                with suppress(Skip):
                    subject.undergo(entry, CHECKS[entry.name].body, set())
                unused |= dict.fromkeys(declared - used, entry.name)
        subject.leave()
    return unused


def test_a_check_uses_each_accelerator_member_that_it_claims():
    assert run_alone(members_declared_but_not_used, env={"DS_ACCELERATOR": "sim"}) == {}


def test_what_a_check_needs_exists_and_runs_before_it():
    entries = sorted((check.entry for check in CHECKS.values()), key=lambda e: e.on_all_ranks)
    for position, entry in enumerate(entries):
        for need in entry.needs:
            assert any(earlier.is_within([need]) for earlier in entries[: position + 1]), entry
