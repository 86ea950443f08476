"""A worker that trains, and resumes if there is a checkpoint. `--die` kills the last rank once."""

import argparse
import os
import signal
from pathlib import Path

import psutil
import torch

import anyzero
from tests.launch.support import RECIPE
from tests.support.parity import run_steps, weights_of

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--die", action="store_true")
dies = parser.parse_args().die

anyzero.init_distributed()
engine = RECIPE.new_engine(stage=3)
norms = engine.load_checkpoint("saved")[1]["norms"] if Path("saved/latest").exists() else []
first_step = engine.global_steps
for step in range(first_step, RECIPE.steps):
    norms += run_steps(engine, [step])
    if dies and step == 1:
        engine.save_checkpoint("saved", client_state={"norms": norms})
    if dies and (first_step, step, engine.global_rank) == (0, 2, engine.world_size - 1):
        os.kill(os.getpid(), signal.SIGKILL)

worker = psutil.Process()
sockets = worker.net_connections() + worker.parent().net_connections()
result = {
    "first_step": first_step,
    "norms": norms,
    "listening": [socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN],
    "peers": [socket.raddr.ip for socket in sockets if socket.raddr],
    "weights": weights_of(engine),
}
torch.save(result, f"result{engine.global_rank}.pt")
