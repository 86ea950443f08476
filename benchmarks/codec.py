"""Time the CPU's block codec against a plain copy of its wide side, on one core.

    python benchmarks/codec.py

Each figure is the copy's time over the codec's, as the median of pairs that take turns. Every call
gets buffers that the last few did not touch, so neither side runs from the cache.
"""

import argparse
import ctypes
import time
from collections.abc import Callable
from statistics import median

import torch
from rich.console import Console
from rich.table import Table

from anyzero.hal.ops import BlockFormat
from anyzero.hal.ops.codec import ELEMENTS
from anyzero_cpu.builders import NativeCodec

SETS = 4
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def seconds(work: Callable[[int], object]) -> float:
    start = time.perf_counter()
    for call in range(SETS):
        work(call)
    return time.perf_counter() - start


def shares_of_a_copy(dtype: torch.dtype, args: argparse.Namespace) -> dict[str, list[float]]:
    """For each format: encoding, encoding stochastically, and decoding."""
    codec = NativeCodec()
    codec.threads = 1
    count = (args.mebibytes << 20) // dtype.itemsize
    sources = torch.randn(count, dtype=dtype).repeat(SETS, 1)
    targets = torch.zeros_like(sources)

    def copy(call: int) -> None:
        ctypes.memmove(targets[call].data_ptr(), sources[call].data_ptr(), sources[call].nbytes)

    def shares(format: BlockFormat) -> list[float]:
        encoded = torch.zeros(SETS, format.nbytes(count), dtype=torch.uint8)
        works = (
            lambda call: codec.encode(sources[call], encoded[call], format),
            lambda call: codec.encode(sources[call], encoded[call], format, seed=call),
            lambda call: codec.decode(encoded[call], targets[call], format),
        )
        return [median(seconds(copy) / seconds(work) for _ in range(args.pairs)) for work in works]

    found = {element: shares(BlockFormat(element, args.block_size)) for element in ELEMENTS}
    speed = sources.nbytes / seconds(copy) / 1e9
    print(f"{codec.simd_path}, {dtype}: the copy moves {speed:.1f} GB/s")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mebibytes", type=int, default=64, help="of the wide side")
    parser.add_argument("--block-size", type=int, default=128)
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()
    shares = [shares_of_a_copy(dtype, args) for dtype in DTYPES.values()]
    headings = [f"{name} {call}" for name in DTYPES for call in ("encode", "stochastic", "decode")]
    table = Table("Format", *headings)
    for element in ELEMENTS:
        table.add_row(element, *(f"{share:.2f}" for each in shares for share in each[element]))
    Console().print(table)


if __name__ == "__main__":
    main()
