"""Write `archives/VERSION.zip`: what the installed release gave its users, for later code to run.

Run it once for each release, with that release installed from its checkout by `make`:

    python tests/release/freeze.py
"""

import importlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import samples
import torch
import torch.distributed as dist

import anyzero

CHECKOUT = Path(anyzero.__file__).parents[3]
COPIED = ["README.md", "examples", "tests/surface/snapshot.txt"]
RANKS = 2


def copy_sources(folder):
    listed = subprocess.check_output(["git", "ls-files", *COPIED], cwd=CHECKOUT, text=True)
    for name in listed.splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, folder / name)
    shutil.copy(samples.__file__, folder)


def save_checkpoint(rank, folder, init_method):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    anyzero.init_distributed(init_method=init_method)
    engine = samples.new_engine(3)
    saved = samples.train(engine, 3)
    client_state = {"epoch": 4, "status": anyzero.zero.ZeroParamStatus.INFLIGHT}
    engine.save_checkpoint(folder / "checkpoint", client_state=client_state)
    weights = {"saved": saved, "two steps later": samples.train(engine, 2)}
    if rank == 0:
        torch.save(weights, folder / "weights.pt")
    dist.barrier()


def pickled_names():
    """Each public class and function, as a pickle refers to it: by the module that defined it."""
    pickles = {}
    for line in (CHECKOUT / "tests/surface/snapshot.txt").read_text().splitlines():
        name, _, what = line.partition(": ")
        module, _, last = name.replace("deepspeed.", "anyzero.", 1).rpartition(".")
        is_lightnings = "lightning" in module  # optional, and slow to import
        if not module.startswith("anyzero") or is_lightnings or what == "not built":
            continue
        try:
            value = getattr(importlib.import_module(module), last, None)
        except ModuleNotFoundError:  # the line is about a member of a class
            continue
        if callable(value) and value.__module__.startswith("anyzero."):
            pickles[module, last] = pickle.dumps(value)
    return pickles


def pickled_objects():
    """Each sample, its use, and what that use gave in the release."""
    pickles = {}
    for label, value, use in samples.objects():
        pickled = pickle.dumps(value)
        pickles[label] = pickled, pickle.dumps((use, use(pickle.loads(pickled))))
    return pickles


def main():
    version = anyzero.__version__.partition("+")[0]
    archive = Path(__file__).with_name("archives") / f"{version}.zip"
    if archive.exists():
        sys.exit(f"{archive} exists, and a release's archive is never written again.")
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "release")
        copy_sources(folder)
        new_backend = [sys.executable, "-m", "anyzero", "new-backend", "acme", folder / "acme"]
        subprocess.run(new_backend, check=True, stdout=subprocess.DEVNULL)
        job = folder, Path(scratch, "store").as_uri()
        torch.multiprocessing.spawn(save_checkpoint, job, nprocs=RANKS)
        (folder / "names.pickle").write_bytes(pickle.dumps(pickled_names()))
        (folder / "objects.pickle").write_bytes(pickle.dumps(pickled_objects()))
        with ZipFile(archive, "x", ZIP_DEFLATED) as zipped:
            for file in sorted(filter(Path.is_file, folder.rglob("*"))):
                zipped.write(file, file.relative_to(folder))
    print(f"Wrote {archive}")


if __name__ == "__main__":
    main()
