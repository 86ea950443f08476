"""Two hosts on one machine: namespaces joined by a veth pair, each with an sshd of its own."""

import os
import shlex
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.launch.support import wait_until

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2"}
NOBODY = "10.77.0.9"
SSH_PORT = 2222

# With process ids of their own the hosts cannot share memory, and end with their first process.
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]


@contextmanager
def two_hosts(folder):
    """The prefix that runs a command on alpha's network, and the flags that let it log in."""
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not (sshd and all(map(shutil.which, ["ssh", "ip", "unshare", "nsenter"]))):
        pytest.skip("it needs openssh-server, openssh-client, iproute2 and util-linux")
    if subprocess.run([*_UNSHARE, "ip", "link", "add", "type", "veth"]).returncode:
        pytest.skip("it needs the right to make network namespaces and veth pairs")
    _write_keys_and_configs(folder)
    serve = shlex.join([sshd, "-D", "-e", "-f", str(folder / "sshd_config")])
    boot = f"mount -t tmpfs none /run && mkdir /run/sshd && ip link set lo up && exec {serve}"
    with ExitStack() as stack:
        pids = []
        for name in ADDRESSES:
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            host = stack.enter_context(subprocess.Popen([*_UNSHARE, "sh", "-c", boot], stderr=log))
            stack.callback(host.kill)
            wait_until(lambda log=folder / f"{name}.log": "listening" in log.read_text(), 60)
            pids.append(psutil.Process(host.pid).children()[0].pid)
        enter = [["nsenter", f"--net=/proc/{pid}/ns/net"] for pid in pids]
        _run(*enter[0], *f"ip link add name eth0 type veth peer name eth0 netns {pids[1]}".split())
        for prefix, address in zip(enter, ADDRESSES.values(), strict=True):
            _run(*prefix, "ip", "address", "add", f"{address}/24", "dev", "eth0")
            _run(*prefix, "ip", "link", "set", "eth0", "up")
        options = shlex.join(["-F", str(folder / "ssh_config")])
        yield enter[0], ["--ssh_port", SSH_PORT, "--launcher_args", options]


def _write_keys_and_configs(folder):
    for key in ("host_key", "user_key"):
        _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"Port {SSH_PORT}\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
        f"AuthenticationMethods publickey\nStrictModes no\nPidFile none\nPermitUserRC no\n"
        f"SetEnv HOME={folder}\n"
    )
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/user_key\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known_hosts\nUpdateHostKeys no\n"
        + "".join(f"Host {name}\nHostName {address}\n" for name, address in ADDRESSES.items())
    )


def _run(*command):
    subprocess.run(command, check=True)
