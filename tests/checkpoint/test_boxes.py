"""Any span of any box is read from any boxes that were stored, and bad boxes are refused."""

import itertools
import math
import random
import shutil

import pytest
import torch

from anyzero.checkpoint.format import boxes, manifest, ranges, reader
from anyzero.checkpoint.format.ranges import TensorRange
from anyzero.checkpoint.format.reader import Reader
from anyzero.checkpoint.progress import Progress
from anyzero.errors import CheckpointError
from anyzero.mesh.param_spec import Box
from tests.checkpoint.support import rewrite_manifest
from tests.checkpoint.test_format import VERSION_2


def cuts(count, draw):
    """Consecutive runs that make up so many indices."""
    ends = sorted({0, count, *(draw.randrange(count) for _ in range(draw.randrange(4)))})
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def random_boxes(shape, draw):
    """They make up the shape. Each has several runs, in any order."""
    ways = []
    for size in shape:
        draw.shuffle(runs := cuts(size, draw))
        ways.append([tuple(runs[part.start : part.stop]) for part in cuts(len(runs), draw)])
    return list(itertools.product(*ways))


def stored_in_boxes(folder, tensor, draw):
    table, files = random_boxes(tensor.shape, draw), {}
    for number, box in enumerate(table):
        whole = TensorRange.whole("t", Box(box).take(tensor))._replace(box=number)
        for span in cuts(whole.stop, draw):
            piece = whole._replace(start=span.start, stop=span.stop)
            files |= ranges.write_files(folder, f"f{len(files)}", [piece], Progress("", 0))
    found = manifest.Manifest(
        saved_by="a test",
        stage=0,
        counters=dict.fromkeys(manifest.Counters.model_fields, 0),
        parameters=[],
        ranks=[{"module": "", "client": ""}],
        split={"boxes": list(map(boxes.to_pairs, table)), "module": "", "layout": ""},
        tensors={"t": {"dtype": "int16", "shape": tensor.shape}},
        files=files,
    )
    return Reader(folder, manifest.parse(manifest.dump(found).decode(), folder))


def test_random_spans_of_random_boxes(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)
    for module in (manifest, ranges, reader):
        monkeypatch.setattr(module, "CHUNK_BYTES", 16)
    for seed in range(40):
        draw = random.Random(seed)
        shape = [draw.randint(1, 7) for _ in range(draw.randint(1, 3))]
        tensor = torch.arange(math.prod(shape), dtype=torch.int16).view(shape)
        (folder := tmp_path / str(seed)).mkdir()
        stored = stored_in_boxes(folder, tensor, draw)
        assert torch.equal(stored.whole("t"), tensor)
        for box in random_boxes(shape, draw):
            expected = Box(box).take(tensor).flatten()
            for span in cuts(len(expected), draw):
                chunks = stored.chunks("t", slice(span.start, span.stop), box)
                read = [(at + i, v) for at, chunk in chunks for i, v in enumerate(chunk.tolist())]
                assert read == [(at, expected[at]) for at in span], seed


def first_boxed_piece(content):
    pieces = (piece for file in content["files"].values() for piece in file["pieces"])
    return next(piece for piece in pieces if piece["box"] is not None)


def shift_a_box(content):
    """It keeps its size, and so overlaps its neighbour or leaves the tensor."""
    run = content["split"]["boxes"][first_boxed_piece(content)["box"]][0][0]
    run[:] = run[0] + 1, run[1] + 1


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (shift_a_box, "do not make it up"),
        (lambda content: first_boxed_piece(content).update(box=999), "do not fi"),
        (lambda content: first_boxed_piece(content).update(box=None), "do not fi|do not make"),
        (lambda content: content.pop("split"), "do not fill its box"),
        (lambda content: [box.append([[0, 1]]) for box in content["split"]["boxes"]], "make it up"),
    ],
)
def test_boxes_that_do_not_make_up_their_tensor_are_refused(tmp_path, change, expected):
    shutil.copytree(VERSION_2 / "global_step1", tmp_path / "tag")
    rewrite_manifest(tmp_path / "tag", change)
    with pytest.raises(CheckpointError, match=expected):
        Reader.open(tmp_path / "tag")
