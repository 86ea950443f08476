"""A launcher's file past a limit gets a short refusal, and no file gets any error but ours."""

from contextlib import suppress

import pytest

from anyzero.errors import LaunchError
from anyzero.tools.launch.files import read_environment_file, read_hostfile
from anyzero.tools.launch.slots import narrow
from tests.support.fuzzing import SEEDS, mutations, within_caps
from tests.support.ranks import run_alone


def hosts(count, slots):
    return "".join(f"h{number} slots={slots}\n" for number in range(count))


def refuse_each(file):
    def choose_an_absent_host(file):
        narrow(read_hostfile(file), {"other": []}, keeps=True)

    for read, text, expected in [
        (read_hostfile, hosts(58_000, 1024), "line 257: .* 262,144 slots"),
        (read_hostfile, hosts(58_000, 1), "line 16385: .* 16,384 hosts"),
        (read_hostfile, "a" * 900_000 + " slots=1", "not a host name"),
        (read_hostfile, "a\n" * 500_000, "line 1: expected"),
        (choose_an_absent_host, hosts(16_384, 16), "h7 and 16,376 more"),
        (read_environment_file, "A=" + " " * 900_000 + "\0", "expected NAME=VALUE"),
        (read_environment_file, "ab\n" * 5_000_000, "line 1: expected NAME=VALUE"),
    ]:
        file.write_text(text)
        with within_caps(), pytest.raises(LaunchError, match=expected) as caught:
            read(file)
        assert len(str(caught.value)) < 600


def test_a_file_past_a_limit_gets_a_short_refusal(tmp_path):
    run_alone(refuse_each, tmp_path / "hosts")


def read_mutations(file, seeds):
    good = b"# ours\nme@gpu-1.lab slots=8\r\n::1 slots=2 max_slots=4 # new\nb slots=0\n"
    pieces = [*b"slots= 9 - @ # = \xff \xef\xbb\xbf \xd9\xa3".split(), b"\0", b" ", b"\n", b"\r"]
    accepted = []
    for text in (text for seed in seeds for text in mutations(seed, good, pieces)):
        file.write_bytes(text)
        with within_caps(), suppress(LaunchError):
            accepted += read_hostfile(file)
    assert accepted
    assert all(name.isprintable() and " " not in name and name[0] != "-" for name in accepted)


@pytest.mark.parametrize("seeds", SEEDS)
def test_a_mutated_hostfile_gives_only_our_error(tmp_path, seeds):
    run_alone(read_mutations, tmp_path / "hosts", seeds)
