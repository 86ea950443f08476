"""One builder for each op. As they stand, they load the references."""

from anyzero.hal.ops import reference
from anyzero.hal.ops.codec import CodecOp
from anyzero.hal.ops.codec_reference import ReferenceCodec
from anyzero.hal.ops.files import AsyncIOOp, ReferenceAsyncIO
from anyzero.hal.ops.interface import AdagradOp, AdamOp, LionOp, NormOp, OpBuilder, SgdOp
from anyzero.hal.ops.narrow import NarrowStepOp
from anyzero.hal.ops.narrow_reference import ReferenceNarrowStep

DEEPSPEED_NAMES = {
    "FusedAdamBuilder": "AdamBuilder",
    "CPUAdamBuilder": "AdamBuilder",
    "fused_adam": "AdamBuilder",
    "cpu_adam": "AdamBuilder",
    "FusedLionBuilder": "LionBuilder",
    "CPULionBuilder": "LionBuilder",
    "fused_lion": "LionBuilder",
    "cpu_lion": "LionBuilder",
    "CPUAdagradBuilder": "AdagradBuilder",
    "cpu_adagrad": "AdagradBuilder",
    "async_io": "AsyncIOBuilder",
    "FPQuantizerBuilder": "CodecBuilder",
    "fp_quantizer": "CodecBuilder",
}


class AdamBuilder(OpBuilder[AdamOp]):
    """The builder of Adam's step."""

    name = "adam"
    load_reference = reference.ReferenceAdam


class LionBuilder(OpBuilder[LionOp]):
    """The builder of Lion's step."""

    name = "lion"
    load_reference = reference.ReferenceLion


class AdagradBuilder(OpBuilder[AdagradOp]):
    """The builder of Adagrad's step."""

    name = "adagrad"
    load_reference = reference.ReferenceAdagrad


class SgdBuilder(OpBuilder[SgdOp]):
    """The builder of SGD's step."""

    name = "sgd"
    load_reference = reference.ReferenceSgd


class NarrowStepBuilder(OpBuilder[NarrowStepOp]):
    """The builder of the step on narrow state. Its reference runs the backend's fp32 steps."""

    name = "narrow_step"
    load_reference = ReferenceNarrowStep


class NormBuilder(OpBuilder[NormOp]):
    """The builder of the norm op."""

    name = "norm"
    load_reference = reference.ReferenceNorm


class CodecBuilder(OpBuilder[CodecOp]):
    """The builder of the block codec."""

    name = "codec"
    load_reference = ReferenceCodec


class AsyncIOBuilder(OpBuilder[AsyncIOOp]):
    """The builder of the file I/O op."""

    name = "async_io"
    load_reference = ReferenceAsyncIO

    def load_native(self) -> AsyncIOOp:
        raise NotImplementedError("it runs on the host, and the cpu backend has the native one")
