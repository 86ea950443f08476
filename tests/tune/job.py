"""A training script that knows nothing of the tuner. Its flags give it users' habits and faults."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import anyzero
from tests.support.models import VOCABULARY, LanguageModel

parser = argparse.ArgumentParser()
parser.add_argument("--config", help="a file")
parser.add_argument("--dict", type=json.loads, help="the config itself")
parser.add_argument("--batch", type=int, help="a micro-batch size of the script's own")
parser.add_argument("--stage", type=int, help="one that replaces the config's")
parser.add_argument("--faults", type=json.loads, default={}, help="by stage")
parser.add_argument("--saves", action="store_true")
parser.add_argument("--dies-after-saving", action="store_true")
parser.add_argument("--pause", type=float, default=0, help="seconds in each micro-batch")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--width", type=int, default=19)
parser.add_argument("--length", type=int, default=8)
args = parser.parse_known_args()[0]


def misbehave(fault):
    if fault == "raise":
        raise ValueError("the script's own bug")
    if fault == "allocate":
        torch.empty(1 << 50, device=engine.device)
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
        if "--with-child" in sys.argv:
            subprocess.Popen(sleeper, start_new_session=True)
        print("hanging", flush=True)
        time.sleep(600)


def save(step):
    engine.save_checkpoint("saved")
    if engine.global_rank == 0:
        Path(f"saved/global_step{step}/notes.json").write_text("{}")
        shutil.rmtree("saved/old")
        Path("saved/old").mkdir()
        Path("saved/link").unlink()
        Path("saved/link").symlink_to(f"step-{step}")
        Path("saved/last.pt").unlink()
        torch.save(step, "saved/best.pt")
        torch.save(step, "saved/next.pt")
        Path("saved/next.pt").replace("saved/last.pt")
        save_file({"step": torch.tensor(step)}, "saved/model.safetensors")
        Path(f"saved/step-{step}").mkdir()
        Path(f"saved/step-{step}/state.json").write_text("{}")
        os.link("saved/best.pt", "saved/copy.pt")
        Path("saved/copy.pt").write_text("new")
        Path("saved/copy.pt").unlink()
        Path(".cache/mine").mkdir(parents=True, exist_ok=True)
        torch.save(step, ".cache/mine/features.pt")
        Path("saved/latest").write_text(f"step-{step}")
        with Path("saved/losses.csv").open("a") as file:
            file.write("1.0\n")


config = args.dict or args.config
if args.stage is not None:
    config = json.loads(Path(config).read_text()) | {"zero_optimization": {"stage": args.stage}}
engine = anyzero.initialize(model=LanguageModel(args.width, depth=4), config=config)[0]
size = args.batch or engine.train_micro_batch_size_per_gpu()
while engine.global_steps < args.steps:
    if engine.global_rank == engine.world_size - 1:
        misbehave(args.faults.get(str(engine.zero_optimization_stage())))
    for _ in range(engine.gradient_accumulation_steps()):
        time.sleep(args.pause)
        engine.backward(engine(torch.randint(VOCABULARY, (size, args.length)).to(engine.device)))
        engine.step()
    if args.saves:
        save(engine.global_steps)
        if args.dies_after_saving and engine.global_rank == 0:
            misbehave("killed")
if engine.global_rank == 0:
    ran = {
        "stage": engine.zero_optimization_stage(),
        "batch": engine.get_batch_info(),
        "size": size,
    }
    Path("finished.json").write_text(json.dumps(ran))
