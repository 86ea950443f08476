"""A launcher for one host whose ranks start at once: they fork from a server that has torch.

    python benchmarks/warm_start.py serve SOCKET [MODULE...]
    python benchmarks/warm_start.py run SOCKET RANKS SCRIPT [ARGUMENT...]

The server ends with its standard input. A job's ranks get the folder, the variables and the output
of the `run` command, and end with it.
"""

import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

PRELOADED = ["torch", "torch._dynamo", "anyzero.engine.initialization", "anyzero.tools.tune.survey"]


@contextmanager
def serving(*modules: str) -> Iterator[list[str]]:
    """The words that start a job, before its RANKS."""
    with TemporaryDirectory() as folder:
        address, pipe = str(Path(folder, "socket")), subprocess.PIPE
        command = [sys.executable, __file__, "serve", address, *modules]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as server:
            assert server.stdout and server.stdout.readline(), "the server did not start"
            yield [sys.executable, "-I", "-S", __file__, "run", address]


def run(address: str, ranks: str, *arguments: str) -> None:
    job = {"ranks": int(ranks), "arguments": arguments, "folder": str(Path.cwd())}
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b" "], [1, 2])
        server.sendall(f"{json.dumps(job | {'variables': dict(os.environ)})}\n".encode())
        sys.exit(int(server.recv(16)))


def serve(address: str, *modules: str) -> None:
    for module in (*PRELOADED, *modules):
        import_module(module)
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            outputs = socket.recv_fds(client, 1, 2)[1]
            job = json.loads(client.makefile().readline())
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            pids = []
            for rank in range(job["ranks"]):
                if not (pid := os.fork()):
                    client.close()
                    become_rank(job, rank, port, outputs)
                    return
                pids.append(pid)
            for output in outputs:
                os.close(output)
            supervise(pids, client)


def become_rank(job: dict[str, Any], rank: int, port: int, outputs: list[int]) -> None:
    for number, output in enumerate(outputs, 1):
        os.dup2(output, number)
    os.chdir(job["folder"])
    place = {"RANK": rank, "LOCAL_RANK": rank, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    place |= {"WORLD_SIZE": job["ranks"], "LOCAL_WORLD_SIZE": job["ranks"]}
    os.environ.clear()
    os.environ.update(job["variables"] | {name: str(value) for name, value in place.items()})
    if "ANYZERO_TRIAL" in os.environ:  # as `import anyzero` would have
        import_module("anyzero.tools.tune.rank").begin()
    sys.argv = job["arguments"]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


def supervise(pids: list[int], client: socket.socket) -> None:
    """Wait until all ranks have ended, or one has failed, or the command has."""
    status = 0
    while pids and not status and not select.select([client], [], [], 0.02)[0]:
        pid, ending = os.waitpid(-1, os.WNOHANG)
        if pid:
            pids.remove(pid)
            status = os.waitstatus_to_exitcode(ending)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    if not select.select([client], [], [], 0)[0]:
        client.sendall(str(status if status >= 0 else 128 - status).encode())


if __name__ == "__main__":
    (serve if sys.argv[1] == "serve" else run)(*sys.argv[2:])
