"""Two writers in one folder, each paused at any of its calls to the file system."""

import errno
import fcntl
import json
import os
import shutil
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from anyzero.checkpoint.format import locks
from anyzero.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert
from tests.checkpoint.support import (
    MANIFEST,
    SAMPLE_OR_ALL,
    assert_identical,
    sample,
    skip_syncs,
    tiny_engine,
    tiny_state,
)
from tests.support.parity import weights_of
from tests.support.ranks import run_alone, run_ranks
from tests.support.scenarios import run_scenarios

_EVENTS = {"open", "fcntl.flock", "os.listdir", "os.scandir", "os.mkdir", "os.rmdir"}
_EVENTS |= {"os.rename", "os.remove"}
_here = threading.local()


class Writer:
    """An action on a thread of its own, which stops before one of its calls until `finish`."""

    def __init__(self, action, pause_at):
        self.calls, self._pause_at = [], pause_at
        self._has_stopped, self._may_go_on = threading.Event(), threading.Event()
        self._result = ThreadPoolExecutor(1).submit(self._run, action)
        self._has_stopped.wait()

    def _run(self, action):
        _here.writer = self
        try:
            action()
        finally:
            self._has_stopped.set()

    def note(self, event, arguments):
        self.calls.append(call := (event, str(arguments[0])))
        if call[1].endswith("anyzero-turn") and self.calls.count(call) > 1:
            self._has_stopped.set()  # it is waiting for the other
        if len(self.calls) - 1 == self._pause_at:
            self._has_stopped.set()
            self._may_go_on.wait()

    def go_on(self):
        self._may_go_on.set()
        return self._result


def _audit(event, arguments):
    if event in _EVENTS and (writer := getattr(_here, "writer", None)):
        writer.note(event, arguments)


def interleave(prepare, first, second, check, is_whole):
    """The first pauses; the second runs, to a pause or to its end; then they end in that order."""
    if not hasattr(_here, "is_audited"):
        _here.is_audited = True
        sys.addaudithook(_audit)
    for _ in range(2):
        prepare()
        (alone := Writer(first, None)).go_on().result()
    count = len(alone.calls)
    changes = [
        i for i, (event, _) in enumerate(alone.calls) if event in ("os.rename", "fcntl.flock")
    ]
    pauses = [(i, None) for i in (range(count) if is_whole else changes)]
    pauses += sample([(i, j) for i in range(count) for j in range(count)], 10, is_whole)
    for i, j in pauses:
        prepare()
        ends = [writer.go_on for writer in (Writer(first, i), Writer(second, j))]
        try:
            wait([ended := ends[0]()], timeout=0.5)  # it may need the second's turn to end
            ends[1]().result()
            ended.result()
            check()
        except Exception as error:
            raise AssertionError(f"with pauses at {i}, {alone.calls[i]}, and {j}") from error


def two_saves(root, tags, keep_last, is_whole):
    skip_syncs()
    warnings.simplefilter("error")
    engines = {n: tiny_engine(n, checkpoint={"keep_last": keep_last}) for n in (1, 2, 3)}
    expected, loader = {n: tiny_state(engine) for n, engine in engines.items()}, tiny_engine(0)

    def prepare():
        shutil.rmtree(root, ignore_errors=True)
        engines[3].save_checkpoint(root, "old")

    def steps_in(tag):
        assert loader.load_checkpoint(root, tag)[0]
        assert_identical(tiny_state(loader), expected[loader.global_steps])
        return loader.global_steps

    def check():
        assert steps_in(None) in (1, 2)
        assert tags[0] == tags[1] or steps_in(tags[1]) == 2  # the later one is never pruned
        assert tags[0] == tags[1] or keep_last or steps_in(tags[0]) == 1
        for path in root.glob(f"*/{MANIFEST}"):
            files = json.loads(path.read_text())["files"]
            assert {each.name for each in path.parent.iterdir()} == {MANIFEST, *files}

    def save(steps, tag):
        engines[steps].save_checkpoint(root, tag)

    interleave(prepare, partial(save, 1, tags[0]), partial(save, 2, tags[1]), check, is_whole)


def two_exports(root, is_whole):
    skip_syncs()
    out, expected = root / "out", []
    for steps in (1, 2):
        (engine := tiny_engine(steps)).save_checkpoint(root, steps)
        expected.append(weights_of(engine))

    def check():
        places = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
        assert len(list(out.iterdir())) == len(set(places.values())) + 1
        found = {name: load_file(out / file)[name] for name, file in places.items()}
        assert any(all(torch.equal(found[n], each[n]) for n in each) for each in expected)

    def export(tag):
        convert(root, out, max_shard_size=30, safe_serialization=True, tag=tag)

    prepare = partial(shutil.rmtree, out, ignore_errors=True)
    interleave(prepare, partial(export, "1"), partial(export, "2"), check, is_whole)


def two_whole_files(root, is_whole):
    engines = [tiny_engine(steps) for steps in (1, 2)]

    def check():
        assert [path.name for path in root.iterdir()] == ["pytorch_model.bin"]
        found = torch.load(root / "pytorch_model.bin")
        assert any(all(torch.equal(found[n], w) for n, w in weights_of(e).items()) for e in engines)

    saves = [partial(engine.save_16bit_model, root) for engine in engines]
    interleave(partial(shutil.rmtree, root, ignore_errors=True), *saves, check, is_whole)


@SAMPLE_OR_ALL
def test_each_result_is_one_writers_and_nobodys_files_are_lost(subtests, tmp_path, is_whole):
    scenarios = {
        "two tags": partial(two_saves, tmp_path / "a", ("one", "two"), None, is_whole),
        "one tag": partial(two_saves, tmp_path / "b", ("old", "old"), None, is_whole),
        "both prune": partial(two_saves, tmp_path / "c", ("one", "two"), 1, is_whole),
        "one prunes the other's tag": partial(
            two_saves, tmp_path / "d", ("one", "old"), 1, is_whole
        ),
        "exports": partial(two_exports, tmp_path / "e", is_whole),
        "whole files": partial(two_whole_files, tmp_path / "f", is_whole),
    }
    run_scenarios(subtests, partial(run_ranks, 1), scenarios, timeout=7200 if is_whole else 600)


def save_where_locks_prove_nothing(root):
    engine, generation = tiny_engine(0), "0" * 16
    no_locks = patch.object(fcntl, "flock", side_effect=OSError(errno.ENOSYS, "no locks"))
    for host, file_system in (b"elsewhere\n", patch.dict({})), (b"", no_locks):
        (other := root / "other").mkdir()
        locks.lock_path(other, generation).write_bytes(host)
        (other / f"anyzero-{generation}-rank0-model0.safetensors").touch()
        with file_system:
            engine.save_checkpoint(root, "own")
            assert len(list(other.iterdir())) == 2
            for path in other.iterdir():
                os.utime(path, (time.time() - 4000,) * 2)
            engine.save_checkpoint(root, "own")
        assert not other.exists()
        assert len(list((root / "own").iterdir())) == 2

    (out := root / "out").mkdir()
    locks.lock_path(out, generation).touch()
    (out / f"anyzero-{generation}-rank0-0.tmp").touch()
    convert(root, out)
    assert [path.name for path in out.iterdir()] == ["pytorch_model.bin"]


def test_leftovers_go_at_once_if_a_lock_shows_them_abandoned_and_otherwise_when_old(tmp_path):
    run_alone(save_where_locks_prove_nothing, tmp_path)
