"""The file I/O op moves the right bytes, says why it could not, and is safe to walk away from."""

import errno
import mmap
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch

from anyzero.accelerator import get_host_accelerator
from anyzero.hal.ops.files import ReferenceAsyncIO
from anyzero_cpu.builders import NativeAsyncIO
from tests.support.ranks import run_alone

PAGE, MIB = mmap.PAGESIZE, 1 << 20

both_ops = pytest.mark.parametrize(
    "op", [NativeAsyncIO(), ReferenceAsyncIO()], ids=["native", "reference"]
)


@pytest.fixture
def op():
    return NativeAsyncIO()


def noise(nbytes, shift=0):
    """Random bytes, `shift` past the start of a page."""
    pages = torch.frombuffer(mmap.mmap(-1, nbytes + shift + 1), dtype=torch.uint8)
    return pages[shift : shift + nbytes].random_()


def contents(file):
    data = os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def assert_neighbours_round_trip(op, file):
    """Ranges that share pages are all in flight at once, and the file grows as they land."""
    choose, parts, end = random.Random(0), [], 0
    for _ in range(60):
        nbytes = choose.choice([0, 1, 511, PAGE, PAGE - end % PAGE, 3 * PAGE + 7, 2 * MIB + PAGE])
        parts.append((end, nbytes, choose.choice([0, 1, end % PAGE])))
        end += nbytes
    for _ in range(2):  # the second time, over what the page cache holds
        sources = {part: noise(*part[1:]) for part in parts}
        order = choose.sample(list(sources), len(sources))
        for handle in [op.write(sources[part], file, part[0]) for part in order]:
            handle.wait()
        targets = {part: noise(*part[1:]) for part in parts}
        for handle in [op.read(targets[part], file, part[0]) for part in order]:
            handle.wait()
        whole = torch.cat(list(sources.values()))
        assert torch.equal(torch.cat(list(targets.values())), whole)
        assert torch.equal(contents(file), whole)


@pytest.mark.parametrize("name", ["AsyncIOBuilder", "async_io"])
def test_the_host_accelerator_finds_it(name):
    assert isinstance(get_host_accelerator().create_op_builder(name).load(), NativeAsyncIO)


@both_ops
def test_any_offset_address_and_length(op, tmp_path):
    folder = tmp_path / "with spaces"
    folder.mkdir()
    with op.open_temporary(folder) as file:
        assert not list(folder.iterdir())
        assert_neighbours_round_trip(op, file)


def test_where_there_is_no_direct_io(op, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_DIRECT", raising=False)
    with op.open_temporary(tmp_path) as file:
        assert not file.is_direct
        assert_neighbours_round_trip(op, file)


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="there is no tmpfs")
def test_on_tmpfs(op):
    with op.open_temporary("/dev/shm") as file:
        source, target = noise(MIB + 5), noise(MIB + 5, 3)
        op.write(source, file, 9).wait()
        op.read(target, file, 9).wait()
    assert torch.equal(source, target)


@pytest.mark.parametrize("shift", [0, 3])
def test_whole_pages_use_only_the_direct_descriptor(op, tmp_path, shift):
    file = op.open_temporary(tmp_path)
    if not file.is_direct:
        pytest.skip("this file system refuses direct I/O")
    with (tmp_path / "other").open("wb") as other:
        os.dup2(other.fileno(), file.fileno())
    source, target = noise(3 * MIB, shift), noise(3 * MIB, shift)
    op.write(source, file, PAGE).wait()
    op.read(target, file, PAGE).wait()
    assert torch.equal(source, target) and not (tmp_path / "other").stat().st_size


@both_ops
def test_a_short_read_raises_each_time(op, tmp_path):
    (tmp_path / "short").write_bytes(bytes(2 * MIB + 100))
    with op.open(tmp_path / "short") as file:
        for nbytes, offset in [(8 * MIB, 0), (2 * MIB + 101, 0), (PAGE, 2 * MIB), (1, 9 * MIB)]:
            handle = op.read(noise(nbytes), file, offset)
            for _ in range(2):
                with pytest.raises(OSError, match=f"Short read.*{nbytes} bytes.*{offset}.*short"):
                    handle.wait()
        with pytest.raises(OSError, match=r"Bad file descriptor, while writing"):
            op.write(noise(PAGE), file).wait()


@both_ops
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_disk_is_named(op):
    with op.open("/dev/full", writable=True) as file:
        handle = op.write(noise(3 * MIB), file)
    with pytest.raises(OSError, match="No space left") as caught:
        handle.wait()
    assert caught.value.errno == errno.ENOSPC


def outgrow_a_limit(folder):
    op = NativeAsyncIO()
    file = op.open_temporary(folder)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB + 100, MIB + 100))
    with pytest.raises(OSError, match="File too large, while writing"):
        op.write(noise(4 * MIB), file).wait()
    with pytest.raises(OSError, match=f"File too large, while reserving {4 * MIB} bytes"):
        file.reserve(4 * MIB)
    op.write(noise(MIB), file).wait()


def test_a_write_that_fails_partway_raises_and_spoils_no_later_one(tmp_path):
    run_alone(outgrow_a_limit, tmp_path)


def test_reserving_grows_a_file_and_never_shrinks_it(op, tmp_path):
    with op.open_temporary(tmp_path) as file:
        for nbytes in (0, MIB, PAGE):
            file.reserve(nbytes)
        assert torch.equal(contents(file), torch.zeros(MIB, dtype=torch.uint8))


def test_a_handle_keeps_its_tensor_and_file_until_it_is_waited_for(op, tmp_path):
    tensor = torch.full([4 * MIB], 7, dtype=torch.bfloat16)
    with op.open(tmp_path / "data", writable=True) as file:
        handle, descriptor, alive = op.write(tensor, file), file.fileno(), weakref.ref(tensor)
    tensor.data = torch.empty(0, dtype=torch.bfloat16)
    del tensor
    assert alive() is not None and os.fstat(descriptor)
    handle.wait()
    assert alive() is None
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)
    assert (tmp_path / "data").read_bytes() == b"\xe0\x40" * 4 * MIB


def test_dropping_a_handle_finishes_its_request(op, tmp_path):
    source, target, file = noise(16 * MIB), noise(16 * MIB), op.open_temporary(tmp_path)
    op.write(source, file)
    op.read(target, file)
    assert torch.equal(source, target)


EXIT_EARLY = """
import sys, threading, torch
from anyzero_cpu.builders import NativeAsyncIO
op = NativeAsyncIO()
file = op.open(sys.argv[1], writable=True)
op.write(torch.ones(1 << 20), file).wait()
def read_for_ever(target=torch.empty(1 << 20)):
    while True:
        op.read(target, file).wait()
threading.Thread(target=read_for_ever, daemon=True).start()
handles = [op.write(torch.ones(1 << 20), file, index << 22) for index in range(1, 16)]
"""


def test_exiting_finishes_what_is_in_flight(tmp_path):
    subprocess.run([sys.executable, "-c", EXIT_EARLY, tmp_path / "data"], check=True, timeout=300)
    assert (tmp_path / "data").read_bytes() == b"\0\0\x80\x3f" * (16 << 20)


EXIT_WHILE_SUBMITTING = """
import sys, threading, time, torch
from anyzero_cpu.builders import NativeAsyncIO
op = NativeAsyncIO()
file = op.open(sys.argv[1], writable=True)
def submit_for_ever(nothing=torch.empty(0)):
    while True:
        op.read(nothing, file)
for _ in range(4):
    threading.Thread(target=submit_for_ever, daemon=True).start()
time.sleep(0.1)
"""


def test_a_daemon_thread_that_is_submitting_does_not_abort_the_exit(tmp_path):
    command = [sys.executable, "-c", EXIT_WHILE_SUBMITTING, tmp_path / "data"]
    subprocess.run(command, check=True, timeout=300)


def fork_while_writing(folder):
    torch.set_num_threads(1)
    op, source, target = NativeAsyncIO(), noise(64 * MIB, 1), noise(MIB)
    file = op.open_temporary(folder)
    handle = op.write(source, file)
    if not (child := os.fork()):
        signal.alarm(100)
        try:
            try:
                handle.wait()
            except OSError as error:
                assert "forked" in str(error)
            own = op.open_temporary(folder)
            op.write(source[:MIB], own).wait()
            op.read(target, own).wait()
            os._exit(not torch.equal(target, source[:MIB]))
        finally:
            os._exit(2)
    handle.wait()
    return os.waitpid(child, 0)[1], torch.equal(contents(file), source)


def test_it_works_on_both_sides_of_a_fork(tmp_path):
    assert run_alone(fork_while_writing, tmp_path) == (0, True)


def test_waiting_lets_other_python_threads_run(op, tmp_path):
    source, file, go, ran = noise(8 * MIB), op.open_temporary(tmp_path), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    handles, interval = [op.write(source, file) for _ in range(20)], sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the other thread runs only if waiting gives up the GIL
    try:
        other.start()
        go.set()
        for handle in handles * 1000:
            handle.wait()
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_bad_arguments_are_refused(op, tmp_path):
    good, freed, file = torch.zeros(8), torch.zeros(8), op.open_temporary(tmp_path)
    freed.untyped_storage().resize_(0)
    for arguments, problem in [
        ((good[::2], file), "contiguous"),
        ((good.to("meta"), file), "must be on cpu"),
        ((freed, file), "no memory"),
        ((b"bytes", file), "must be a tensor"),
        ((good, file.fileno()), "open or open_temporary"),
        ((good, file, -1), "offset must be from 0"),
        ((good, file, 2**63 - 4), "offset must be from 0"),
        ((good, file, 1.0), "must be an int"),
    ]:
        with pytest.raises((TypeError, ValueError), match=problem):
            op.read(*arguments)
    file.close()
    with pytest.raises(ValueError, match="closed"):
        op.write(good, file)
    with pytest.raises(FileNotFoundError, match="absent"):
        op.open_temporary(tmp_path / "absent")
