"""Time each token of a Llama on NVMe against one read of its weights. It exits with 1 on a miss.

    python benchmarks/zero_inference.py --folder /mnt/nvme

The model is four times the memory allowed, and the whole process must stay within that, also while
it loads. The floor is a sequential read of the very file that the tokens read, by the same op, in
turns with them. Both go past the page cache, which the kernel's count of bytes from the disk shows.
The ratio is of medians over the rounds, and leaves out the first token, with its prompt.
On a device, the device's memory is what is allowed. It needs Linux and transformers.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch

import anyzero
from anyzero.checkpoint.format import tensor_file
from anyzero.checkpoint.progress import Progress
from anyzero.compat.standing_in import stand_in_here
from anyzero.hal.accelerator import get_host_accelerator
from anyzero.zero.plan.policy import DTYPES
from file_io import MIB, new_ring, op_bandwidth
from harness import PeakMemory, join_ranks, kibibytes, preferred_dtype

TARGET, TIMES_THE_MEMORY = 1.25, 4
VOCABULARY, HEAD_SIZE = 32_000, 128


def llama_on_meta(args: argparse.Namespace) -> Any:
    """The one with the fewest layers that is large enough."""
    transformers = import_module("transformers")

    def build(layers: int) -> Any:
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=args.width,
            intermediate_size=args.width * 8 // 3,
            num_attention_heads=args.width // HEAD_SIZE,
            num_hidden_layers=layers,
            eos_token_id=None,
        )
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[args.dtype])

    ends, layer = bytes_of(build(0)), bytes_of(build(1).model.layers)
    return build(-((ends - TIMES_THE_MEMORY * args.allowed_mib * MIB) // layer))


def bytes_of(module: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def save_random_weights(model: Any, folder: Path) -> None:
    """A chunk at a time, since they do not fit."""
    chunk = (0.02 * torch.randn(MIB)).to(model.dtype)
    entries = {}
    for name, parameter in model.named_parameters():
        count = parameter.numel()
        chunks = [chunk[: count - start] for start in range(0, count, len(chunk))]
        entries[name] = tensor_file.StreamedTensor(model.dtype, parameter.shape, chunks)
    model.config.save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        tensor_file.write(file, entries, Progress("Writing weights", bytes_of(model)))


def load(model: Any, checkpoint: Path, swap: Path, through: str) -> Any:
    zero = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": str(swap)}}
    if through == "init_inference":
        return anyzero.init_inference(model, dtype=model.dtype, checkpoint=checkpoint, zero=zero)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    alive = import_module("transformers.integrations").HfDeepSpeedConfig(config)
    model = type(model).from_pretrained(checkpoint, dtype=model.dtype)
    return anyzero.initialize(model=model, config=alive.config)[0].module


@contextmanager
def sampling_memory() -> Iterator[list[int]]:
    """Resident MiB, but for pages of files that are mapped meanwhile, which the kernel can drop."""
    samples, done, files = list[int](), threading.Event(), kibibytes("status", "RssFile")

    def sample() -> None:
        while not done.wait(0.002):
            samples.append((kibibytes("status", "RssAnon") + files) >> 10)

    (thread := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def largest_file_in(folder: Path) -> Path:
    """A swap file has no name, so it is found among the open ones."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    inside = [link for link in links if link.readlink().is_relative_to(folder)]
    return max(inside, key=lambda link: link.stat().st_size)


def seconds_to_read(path: Path, nbytes: int) -> float:
    builder = get_host_accelerator().create_op_builder("AsyncIOBuilder")
    assert builder is not None
    op = builder.load()
    with op.open(path) as file:
        if not file.is_direct:
            sys.exit("That file system refuses direct I/O. Name a folder on a disk with --folder.")
        mib = path.stat().st_size // (16 * MIB) * 16
        return nbytes / MIB / op_bandwidth(op.read, file, new_ring(), mib)


class Clock:
    """A streamer for `generate`, which notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None: ...


def seconds_for_each(model: Any, prompt: torch.Tensor, tokens: int) -> list[float]:
    """The first token's time has the prompt's."""
    mask, clock = torch.ones_like(prompt), Clock()
    model.generate(
        prompt, attention_mask=mask, max_new_tokens=tokens, do_sample=False, streamer=clock
    )
    return [after - before for before, after in pairwise(clock.times)]


def measure(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    accelerator, device = join_ranks()
    if args.threads:
        torch.set_num_threads(args.threads)
    peak, process, model = PeakMemory(accelerator), psutil.Process(), llama_on_meta(args)
    nbytes = bytes_of(model)
    save_random_weights(model, folder / "model")
    began = time.perf_counter()
    with sampling_memory() as samples:
        model = load(model, folder / "model", folder / "swap", args.through)
    load_seconds = time.perf_counter() - began
    is_mapped = args.through == "from_pretrained" and device.type == "cpu"
    load_peak = max(samples) if is_mapped else peak.mebibytes()
    (folder / "model" / "model.safetensors").unlink()  # or its writing would compete for the disk

    swap = largest_file_in(folder / "swap")
    prompt = torch.randint(VOCABULARY, (args.batch, args.prompt), device=device)
    floors, firsts, means, peaks, read, written = [], [], [], [], 0, 0
    for _ in range(args.rounds):
        floors.append(seconds_to_read(swap, nbytes))
        peak.reset()
        before = process.io_counters()
        first, *rest = seconds_for_each(model, prompt, args.tokens)
        after = process.io_counters()
        read += after.read_bytes - before.read_bytes
        written += after.write_bytes - before.write_bytes
        firsts.append(first)
        means.append(sum(rest) / len(rest))
        peaks.append(peak.mebibytes())
    return {
        "model_mib": nbytes // MIB,
        "allowed_mib": args.allowed_mib,
        "peak_while_loading_mib": load_peak,
        "peak_while_generating_mib": max(peaks),
        "load_s": round(load_seconds, 1),
        "one_read_ms": [round(1e3 * seconds) for seconds in floors],
        "first_token_ms": [round(1e3 * seconds) for seconds in firsts],
        "later_token_ms": [round(1e3 * seconds) for seconds in means],
        "models_read_from_disk_per_token": round(read / (args.rounds * args.tokens * nbytes), 3),
        "written_mib": written // MIB,
        "ratio": round(median(means) / median(floors), 2),
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to offload to")
    parser.add_argument(
        "--through", choices=["init_inference", "from_pretrained"], default="init_inference"
    )
    parser.add_argument("--dtype", choices=list(DTYPES), help="default: the device's best")
    parser.add_argument("--threads", type=int, help="for compute; default: one for each core")
    sizes = {"allowed-mib": 1024, "width": 1536, "batch": 1, "prompt": 4, "tokens": 4, "rounds": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if args.tokens < 2 or args.rounds < 1:
        parser.error("--tokens must be at least 2, and --rounds at least 1")
    args.dtype = args.dtype or preferred_dtype()
    stand_in_here()
    with tempfile.TemporaryDirectory(dir=args.folder, prefix="anyzero-bench-") as folder:
        report = measure(args, Path(folder).resolve())
    print(json.dumps(report))
    peak = max(report["peak_while_loading_mib"], report["peak_while_generating_mib"])
    is_from_disk = report["models_read_from_disk_per_token"] > 0.95 and not report["written_mib"]
    return int(report["ratio"] > TARGET or peak > args.allowed_mib or not is_from_disk)


if __name__ == "__main__":
    sys.exit(main())
