"""What a checkpoint holds and where, as docs/checkpoint-format.md specifies it."""

import json
import math
import re
import secrets
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import xxhash
from pydantic import AwareDatetime, BaseModel, Field

from anyzero.checkpoint.format import bounded_json, boxes
from anyzero.errors import CheckpointError

NAME = "anyzero-manifest.json"
FORMAT, VERSION = "anyzero-checkpoint", 2
CHUNK_BYTES = 4 << 20
MAX_BYTES = 1 << 30
ITEM_SIZES = {
    name: size
    for size, names in {
        1: "bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz",
        2: "int16 uint16 float16 bfloat16",
        4: "int32 uint32 float32",
        8: "int64 uint64 float64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}
CODE_BITS = {
    name: bits
    for bits, names in {
        1: "sign",
        4: "int4 fp4_e2m1",
        6: "fp6_e3m2 fp6_e2m3",
        8: "int8 fp8_e4m3 fp8_e5m2",
        12: "fp12_e4m7",
    }.items()
    for name in names.split()
}
_SCALE_BYTES, _ENCODABLE = 4, ("float32", "bfloat16", "float16")

_LONGEST_FIRST_LINE, _LONGEST_CAUSE = 1 << 16, 400
_GENERATION_FIRST = re.compile(rb'"generation":"([0-9a-f]{16})"')
_fields_of_piece = attrgetter("start", "stop", "tensor", "box", "checksums")
_NOT_IN_VERSION_1: Any = {
    "split": True,
    "tensors": {"__all__": {"encoding"}},
    "files": {"__all__": {"pieces": {"__all__": {"box"}}}},
}

Size = Annotated[int, Field(ge=0, lt=1 << 56)]


class DamageError(CheckpointError):
    """The error for a file that is missing, cut short or altered."""


def damaged(path: Path, cause: object) -> DamageError:
    """The cause may quote the file, and so be of any length."""
    return DamageError(f"{path} is damaged: {str(cause)[:_LONGEST_CAUSE].rstrip('.')}.")


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def new_generation() -> str:
    return secrets.token_hex(8)


class Encoding(BaseModel):
    """The block format of a tensor that is stored as the codec's records."""

    element: str
    block_size: Annotated[int, Field(gt=0, le=1 << 16, multiple_of=32)]


class Tensor(BaseModel):
    """The dtype and shape of a stored tensor. Its values are in one or more pieces."""

    dtype: str
    shape: Annotated[list[Size], Field(max_length=64)]
    encoding: Encoding | None = None
    """If it has one, the items of its pieces are the bytes of its records, and not its values."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def item_size(self) -> int:
        return 1 if self.encoding else ITEM_SIZES[self.dtype]

    def items_for(self, numel: int) -> int:
        """How many items hold so many of its values."""
        if not (encoding := self.encoding):
            return numel
        record = encoding.block_size * CODE_BITS[encoding.element] // 8 + _SCALE_BYTES
        return -(-numel // encoding.block_size) * record


class Piece(BaseModel):
    """A range of a flattened box that lies in one file, with a checksum for each chunk."""

    tensor: str
    box: Size | None = None
    """Its place in `SplitModel.boxes`. With none, the box is all of the tensor."""
    start: Size
    stop: Size
    checksums: list[str]


class File(BaseModel):
    """A file of tensors: a safetensors header, and then its pieces end to end."""

    header_bytes: Annotated[int, Field(ge=8, le=100_000_000)]
    header_checksum: str
    pieces: list[Piece]


class OptimizerState(BaseModel):
    """One parameter's optimizer state, by torch's keys.

    `shaped` names the tensors that have the parameter's shape. `plain` has the rest, encoded.
    """

    shaped: dict[str, str] = Field(default_factory=dict)
    plain: dict[str, Any] = Field(default_factory=dict)


class Parameter(BaseModel):
    """A parameter of the model: its names, and the tensors that hold its weights and state."""

    names: Annotated[list[str], Field(min_length=1)]
    frozen: bool
    weights: str | None
    """`None` if it was excluded."""
    optimizer: OptimizerState = Field(default_factory=OptimizerState)


class Rank(BaseModel):
    """The state that may differ from rank to rank, as the names of one rank's documents."""

    module: str
    client: str
    optimizer: str | None = None
    scheduler: str | None = None
    data: str | None = None
    random: dict[str, str] = {}
    coordinates: dict[str, Size] = {}
    """Its place along those of pp, dp, sp and tp that have several ranks, unless only dp has."""


class SplitModel(BaseModel):
    """What version 2 adds, for a model of which the ranks held different boxes."""

    boxes: list[Annotated[list[list[tuple[Size, Size]]], Field(max_length=64)]]
    """Each has the start and the stop of its runs, for each dimension."""
    module: str
    """The document of the unsplit model's buffers and extra state. A rank's own has its boxes."""
    layout: str
    """A digest of which rank held which box."""


class Counters(BaseModel):
    """The counts of steps and samples at the moment of the save."""

    global_steps: Size
    global_samples: Size
    skipped_steps: Size
    micro_steps: Size


class Manifest(BaseModel):
    """A checkpoint's table of contents. Replacing its file is what commits a save."""

    generation: str = Field(pattern=r"^[0-9a-f]{16}$", default_factory=new_generation)
    saved_at: AwareDatetime = Field(default_factory=lambda: datetime.now(timezone.utc))
    saved_by: str
    stage: int
    mesh: str | None = None
    node_local: bool = False
    dropped_gradients: bool = False
    counters: Counters
    transformers_config: str | None = None
    pretrained: str | None = None
    """What an export needs to know of a transformers or peft model, as JSON."""
    parameters: list[Parameter]
    groups: list[list[str]] = []
    """For each of the optimizer's groups, the first names of the parameters that it trains."""
    scheduler_class: str | None = None
    ranks: Annotated[list[Rank], Field(min_length=1)]
    split: SplitModel | None = None
    tensors: dict[str, Tensor]
    files: dict[Annotated[str, Field(pattern=r"^[\w-]{1,200}\.safetensors$")], File] = {}

    @property
    def version(self) -> int:
        """The lowest that can hold it, so that earlier releases read all that they can."""
        return 2 if self.split or any(tensor.encoding for tensor in self.tensors.values()) else 1

    @property
    def module(self) -> str:
        """The document of the buffers and the extra state that any other job takes."""
        return (self.split or self.ranks[0]).module

    def boxes(self) -> list[boxes.Runs]:
        return list(map(boxes.from_pairs, self.split.boxes)) if self.split else []

    def bytes_of(self, piece: Piece) -> int:
        return (piece.stop - piece.start) * self.tensors[piece.tensor].item_size

    def file_size(self, name: str) -> int:
        return self.files[name].header_bytes + sum(map(self.bytes_of, self.files[name].pieces))

    def shapes(self) -> dict[str, list[int]]:
        """By every name of each parameter that has weights."""
        saved = ((p.names, p.weights) for p in self.parameters)
        return {n: self.tensors[tensor].shape for names, tensor in saved if tensor for n in names}


class _Envelope(BaseModel):
    """The manifest's first line, which is read before the rest is trusted."""

    format: Literal["anyzero-checkpoint"]
    version: Annotated[int, Field(ge=1, lt=1 << 32)]
    checksum: str = ""


def dump(manifest: Manifest) -> bytes:
    """It raises for a manifest that `read` would refuse."""
    _check_pieces(manifest)
    version = manifest.version
    unused = _NOT_IN_VERSION_1 if version == 1 else None
    body = manifest.model_dump_json(exclude=unused).removeprefix("{").encode() + b"\n"
    envelope = json.dumps({"format": FORMAT, "version": version, "checksum": checksum(body)})
    text = envelope.removesuffix("}").encode() + b",\n" + body
    if len(text) > MAX_BYTES:
        raise CheckpointError(
            f"Its manifest would be larger than 1 GiB, which no load accepts: it lists "
            f"{len(manifest.tensors):,} tensors. Join small parameters, or shorten their names."
        )
    return text


def read(folder: Path) -> Manifest:
    return parse(read_text(folder), folder)


def read_text(folder: Path) -> str:
    with _verified(folder) as file:
        file.seek(0)
        return file.read().decode()


def parse(text: str, folder: Path) -> Manifest:
    try:
        manifest = bounded_json.parse(Manifest, text)
        _check_pieces(manifest)
        _check_parameters(manifest)
    except KeyError as error:
        raise damaged(folder / NAME, f"it lacks the tensor {error}") from None
    except ValueError as error:
        raise damaged(folder / NAME, error) from None
    return manifest


def generation_in(folder: Path) -> str:
    """That of the folder's checkpoint, or `FileNotFoundError` if it has none."""
    try:
        with _verified(folder) as file:  # we write it first, so the rest need not be parsed
            match = _GENERATION_FIRST.match(file.read(64))
        return match[1].decode() if match else read(folder).generation
    except DamageError:
        (folder / NAME).stat()
        raise


@contextmanager
def _verified(folder: Path) -> Iterator[BinaryIO]:
    """The manifest's file, at its second line, once its version and checksum have been checked."""
    path = folder / NAME
    if not path.is_file():
        raise DamageError(f"{path} is missing.")
    if path.stat().st_size > MAX_BYTES:
        raise damaged(path, "it is larger than 1 GiB")
    try:
        with path.open("rb") as file:
            line = file.readline(_LONGEST_FIRST_LINE)
            envelope = bounded_json.parse(_Envelope, line.decode().rstrip(",} \t\r\n") + "}")
            if envelope.version > VERSION:
                raise CheckpointError(
                    f"{path} has format version {envelope.version}, and this release reads up to "
                    f"{VERSION}. Upgrade anyzero to load it."
                )
            digest = xxhash.xxh3_64()
            while block := file.read(1 << 20):
                digest.update(block)
            if digest.hexdigest() != envelope.checksum:
                raise ValueError("it does not match its checksum")
            file.seek(len(line))
            yield file
    except ValueError as error:
        raise damaged(path, error) from None


def _check_pieces(manifest: Manifest) -> None:
    """Every element lies in some file, so no tensor can be larger than the files are."""
    sizes, covered = {}, dict[tuple[str, int | None], int]()
    for name, tensor in manifest.tensors.items():
        dtype, shape = tensor.dtype, tensor.shape
        if dtype not in ITEM_SIZES or math.prod(filter(None, shape)) >> 56:
            raise ValueError(f"no checkpoint holds {dtype} of shape {shape}")
        if tensor.encoding and not (tensor.encoding.element in CODE_BITS and dtype in _ENCODABLE):
            raise ValueError(f"no checkpoint holds {dtype} encoded as {tensor.encoding.element}")
        sizes[name] = tensor.item_size
    pieces = (piece for file in manifest.files.values() for piece in file.pieces)
    for start, stop, name, box, sums in sorted(map(_fields_of_piece, pieces), key=itemgetter(0)):
        chunks, end = -((start - stop) * sizes[name] // CHUNK_BYTES), covered.get((name, box), 0)
        if not start <= end or not 0 < chunks == len(sums):
            raise ValueError(f"the pieces of {name} do not fit together")
        covered[name, box] = max(end, stop)
    in_boxes = _check_boxes(manifest, covered)
    for name, tensor in manifest.tensors.items():
        count, boxed = covered.get((name, None), 0), in_boxes.get(name, 0)
        if count != tensor.items_for(tensor.numel - boxed):
            raise ValueError(f"{name} has {tensor.numel} elements, and its pieces {count + boxed}")


def _check_boxes(manifest: Manifest, covered: dict[tuple[str, int | None], int]) -> dict[str, int]:
    """For each tensor that is stored in boxes, how many elements they have."""
    table, used = manifest.boxes(), defaultdict[str, list[int]](list)
    numels = [math.prod(boxes.sizes_of(box)) for box in table]
    for (name, box), count in covered.items():
        if box is not None:
            if box >= len(table) or count != manifest.tensors[name].items_for(numels[box]):
                raise ValueError(f"the pieces of {name} do not fill its box {box}")
            used[name].append(box)
    # Layers repeat, so a large model has few different ways of being split.
    ways = {(tuple(manifest.tensors[n].shape), frozenset(own)): n for n, own in used.items()}
    for (shape, own), name in ways.items():
        if not boxes.make_up((table[box] for box in own), shape):
            raise ValueError(f"the boxes of {name} do not make it up")
    return {name: sum(numels[box] for box in own) for name, own in used.items()}


def _check_parameters(manifest: Manifest) -> None:
    for parameter in manifest.parameters:
        names = filter(None, [parameter.weights, *parameter.optimizer.shaped.values()])
        if len({tuple(manifest.tensors[name].shape) for name in names}) > 1:
            raise ValueError(f"the tensors of {parameter.names[0]} differ in shape")
