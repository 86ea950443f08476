"""Whatever a manifest, a document or a pickle holds, the result is ours: quick, small and short."""

import copy
import json
import pickle
import random
import resource
import shutil
import sys
import time
import warnings
import zipfile
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import pytest
import torch
import xxhash

from anyzero.checkpoint.deepspeed.conversion import import_checkpoint
from anyzero.checkpoint.format import manifest, ranges, summary
from anyzero.checkpoint.format.reader import Reader
from anyzero.checkpoint.format.values import MAX_DEPTH, Decoder, Encoder
from anyzero.errors import CheckpointError
from anyzero.utils import zero_to_fp32
from tests.checkpoint.support import (
    MANIFEST,
    SAMPLE_OR_ALL,
    assert_identical,
    new_engine,
    refusal,
    skip_syncs,
    tiny_engine,
)
from tests.checkpoint.test_format import CLIENT_STATE, VERSION_1
from tests.checkpoint.test_import import MODEL, OPTIMIZER, write_imitation
from tests.support.parity import weights_of
from tests.support.ranks import run_alone, run_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps memory")

MILLION = 1_000_000
ODD_VALUES = [None, True, -1, 0, 3, 1 << 55, 1 << 70, 0.5, "", "\0", "../x", "\ud800", "x" * 20_000]
ODD_VALUES += [[], {}, [[]], [1 << 40], {"tensor": []}, {"a": 1}, ["float32", "x"], "complex128"]


@contextmanager
def capped():
    """200 MiB more than the process has, and two seconds of CPU. Only our own error may leave."""
    limits, start = resource.getrlimit(resource.RLIMIT_AS), time.process_time()
    cap = psutil.Process().memory_info().vms + (200 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, limits[1]))
    try:
        yield
    except CheckpointError as error:
        assert len(str(error)) < 1000
        assert not isinstance(error.__cause__, MemoryError)
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert time.process_time() - start < 2


def write_manifest(folder, body):
    first = {
        "format": "anyzero-checkpoint",
        "version": 1,
        "checksum": xxhash.xxh3_64_hexdigest(body),
    }
    (folder / MANIFEST).write_bytes(json.dumps(first)[:-1].encode() + b",\n" + body)


def with_document(text):
    """A decoder whose document "document" is that text."""
    encoder = Encoder()
    encoder.value(CLIENT_STATE, "")
    tensors = encoder.tensors | {"document": torch.frombuffer(bytearray(text), dtype=torch.uint8)}
    return Decoder(type("InMemory", (), {"whole": tensors.__getitem__, "folder": "memory"}))


def refuse_huge_input(folder):
    empty, nested = b"{}," * MILLION + b"{}", b"[" * MILLION
    named = b",".join(b'"%d":{"a":1}' % i for i in range(MILLION))
    for body, expected in [
        (b'"parameters":[%s]}' % empty, "parameters.0.names: Field required"),
        (b'"tensors":{%s}}' % named, "tensors.0.dtype"),
        (b'"files":{"a.safetensors":{"pieces":[%s]}}}' % empty, "pieces.0.tensor"),
        (b'"parameters":[{"names":[%s]}]}' % empty, "parameters.0.names.0"),
        (b'"ranks":[{"random":{%s}}]}' % named, "ranks.0.random.0"),
        (b'"saved_by":{%s}}' % named, "saved_by is of the wrong type"),
        (b'"unknown":{%s}}' % named, "saved_by: Field required"),
        (b'"unknown":%s}' % nested, "nested too deep"),
        (b'"stage":1e400}', "1e400"),
        (b'"stage":%s}' % (b"9" * MILLION), "is damaged"),
        (b'"files":{"\\u0000%s":{}}}' % (b"a" * MILLION), "pattern"),
    ]:
        write_manifest(folder, body)
        with pytest.raises(CheckpointError, match=expected), capped():
            summary.summarize(folder, None)
    for text in (b"[%s]" % empty, b"{%s}" % named, nested, b"1e400", b'{"device":"\\u0000"}'):
        with pytest.raises(CheckpointError, match="is damaged"), capped():
            with_document(text).value("document")

    engine, bad = tiny_engine(0), folder / "a\0b"
    export = partial(zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict, VERSION_1)
    for call in (engine.save_checkpoint, engine.load_checkpoint, engine.save_16bit_model, export):
        assert "NUL" in refusal(call, bad)


def test_huge_input_gets_a_short_refusal_at_once(tmp_path):
    run_alone(refuse_huge_input, tmp_path)


def replace_pickle(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name.endswith("data.pkl") else data)


def refuse_pickle_bombs(folder):
    source, doubled = write_imitation(folder), [0]
    for _ in range(60):
        doubled = [doubled, doubled]
    # Sixty empty lists, and then each is given the next one twice.
    filled_late = b"}X\1\0\0\0a(" + b"".join(b"]q%c" % i for i in range(60))
    filled_late += b"".join(b"h%c(h%ch%ce" % (i, i + 1, i + 1) for i in range(59)) + b"ls."
    for program, expected in [
        (b"}r\xff\xff\xff\x7f.", "numbers an object"),
        (b"})" + b"\x85" * MILLION + b"Ns.", "nested too deep"),
        (b"})" + b"2\x86" * 60 + b"Ns.", "too many times"),
        (pickle.dumps({"a": doubled}, 2), "too many times"),
        (filled_late, "too many times"),
        (b"\x8e" + (1 << 40).to_bytes(8, "little") + b".", "is damaged"),
    ]:
        replace_pickle(source / MODEL, lambda _, program=program: program)
        with pytest.raises(CheckpointError, match=expected), capped():
            import_checkpoint(source, folder / "ours")
    torch.save({"a": torch.zeros(1).expand(1 << 40)}, source / MODEL)
    assert "far larger than its data" in refusal(import_checkpoint, source, folder / "ours")


def test_a_small_pickle_cannot_stand_for_a_vast_one(tmp_path):
    run_alone(refuse_pickle_bombs, tmp_path)


def with_changed_bytes(data, draw):
    at = draw.randrange(len(data))
    inserted = draw.choice([draw.randbytes(1), draw.randbytes(4), data[at - 9 : at], b""])
    return data[:at] + inserted + data[at + draw.choice([0, 1, len(inserted)]) :]


def with_changed_value(tree, draw):
    """One value, at any depth, is dropped or replaced by an odd one."""
    tree = copy.copy(tree)
    key = draw.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], dict | list) and tree[key] and draw.random() < 0.85:
        tree[key] = with_changed_value(tree[key], draw)
    elif draw.random() < 0.2:
        del tree[key]
    else:
        tree[key] = draw.choice(ODD_VALUES)
    return tree


def changed_json(tree, draw):
    if draw.random() < 0.3:
        return with_changed_bytes(json.dumps(tree).encode(), draw)
    return json.dumps(with_changed_value(tree, draw)).encode()


def fuzz_manifest(folder, draw):
    if not (source := folder / "source").exists():
        shutil.copytree(VERSION_1 / "global_step1", source)
    content = json.loads((VERSION_1 / "global_step1" / MANIFEST).read_text())
    write_manifest(source, changed_json(content, draw)[1:])
    with capped():
        summary.as_text(summary.summarize(source, None))
        list(Reader.open(source).problems())
        zero_to_fp32.get_model_state_file(source, 3)
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(source, folder / "out")


def fuzz_document(folder, draw):
    decoder = with_document(changed_json(Encoder().encode(CLIENT_STATE, ""), draw))
    with capped():
        decoder.value("document")


def fuzz_pickle(folder, draw):
    shutil.rmtree(folder / "theirs", ignore_errors=True)
    source = write_imitation(folder)
    path = source / draw.choice([MODEL, OPTIMIZER.format(0), OPTIMIZER.format(1)])
    if draw.random() < 0.5:
        replace_pickle(path, partial(with_changed_bytes, draw=draw))
    else:
        torch.save(with_changed_value(torch.load(path, weights_only=False), draw), path)
    with capped():
        written = import_checkpoint(source, folder / "ours")
    assert not any(Reader.open(written).problems())


def fuzz(folder, target, seeds):
    skip_syncs()
    warnings.simplefilter("ignore")
    accepted = 0
    for seed in range(seeds):
        try:
            with suppress(CheckpointError):
                target(folder, random.Random(seed))
                accepted += 1
        except Exception as error:
            raise AssertionError(f"with the seed {seed}") from error
    assert 0 < accepted < seeds


@SAMPLE_OR_ALL
@pytest.mark.parametrize("target", [fuzz_manifest, fuzz_document, fuzz_pickle])
def test_fuzzing_gives_only_our_own_errors(tmp_path, target, is_whole):
    run_ranks(1, fuzz, tmp_path, target, 3000 if is_whole else 100, timeout=1800)


def load_what_was_saved(folder):
    def engine_of(seed):
        torch.manual_seed(seed)
        model = torch.nn.ParameterDict({f"{i}{'é' * 40}": torch.rand(3) for i in range(400)})
        return new_engine(2, model, optimizer=None, checkpoint={"background": True})

    ranges.MAX_HEADER_BYTES = 20_000
    source, engine, deep = engine_of(0), engine_of(1), None
    for _ in range(MAX_DEPTH):
        deep = {"deep": deep}
    source.save_checkpoint(folder, "a", deep)
    assert engine.load_checkpoint(folder)[1] == deep
    assert_identical(weights_of(engine), weights_of(source))
    files = manifest.read(folder / "a").files.values()
    assert max(file.header_bytes for file in files) <= 20_000

    assert "nested more than 200" in refusal(source.save_checkpoint, folder, "a", {"a": [deep]})
    size, manifest.MAX_BYTES = manifest.MAX_BYTES, 50_000
    source.save_checkpoint(folder, "a")
    assert "which no load accepts" in refusal(source.wait_for_checkpoint)
    manifest.MAX_BYTES = size
    assert engine.load_checkpoint(folder)[1] == deep


def test_a_save_keeps_within_each_limit_of_a_load_or_is_refused(tmp_path):
    run_ranks(2, load_what_was_saved, tmp_path)
