"""A worker that writes down what it was given, then does what PYTHON_PROBE says for its rank."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

rank = int(os.environ["RANK"])
action = json.loads(os.environ.get("PYTHON_PROBE", "{}")).get(str(rank))
if action:
    subprocess.Popen(["sleep", "600"])  # as a data loader's process would, it outlives its parent

cpus = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else None
draft = Path(f"rank{rank}.draft")
draft.write_text(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ), "cpus": cpus}))
draft.rename(f"rank{rank}.json")
print(f"hello from rank {rank}")

if action == "wait":
    time.sleep(600)
elif action:
    while len(list(Path().glob("rank*.json"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL) if action == "kill" else sys.exit(action)
