"""Hosts on one machine: namespaces joined by veth pairs, each with an sshd of its own."""

import os
import shlex
import shutil
import subprocess
from contextlib import closing, contextmanager
from itertools import count

import psutil
import pytest

from tests.launch.support import wait_until

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2", "gamma": "10.77.0.3"}
NOBODY = "10.77.0.9"
SSH_PORT = 2222

# With process ids of their own the hosts cannot share memory, and end with their first process.
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]


class Cluster:
    """Hosts on a bridge of alpha's. All but alpha may lose their power, and boot again."""

    def __init__(self, folder, sshd):
        self._folder, self._sshd, self._hosts, self._cables = folder, sshd, {}, count()
        options = shlex.join(["-F", str(folder / "ssh_config")])
        self.flags = ["--ssh_port", SSH_PORT, "--launcher_args", options]
        """Those that let the launcher log in."""

    def on(self, name):
        """The prefix that runs a command on that host's network."""
        return ["nsenter", f"--net=/proc/{self._first_pid(name)}/ns/net"]

    def boot(self, name):
        serve = shlex.join([self._sshd, "-D", "-e", "-f", str(self._folder / "sshd_config")])
        mounts = "mount -t tmpfs none /dev/shm && mount -t tmpfs none /run && mkdir /run/sshd"
        boot = f"{mounts} && ip link set lo up && exec {serve}"
        with (path := self._folder / f"{name}.log").open("w") as log:
            self._hosts[name] = subprocess.Popen([*_UNSHARE, "sh", "-c", boot], stderr=log)
        wait_until(lambda: "listening" in path.read_text(), 60)
        if name == "alpha":
            self._ip(name, "link add name eth0 type bridge")
        else:
            cable, peer = f"cable{next(self._cables)}", f"eth0 netns {self._first_pid(name)}"
            self._ip("alpha", f"link add name {cable} type veth peer name {peer}")
            self._ip("alpha", f"link set {cable} master eth0 up")
        self._ip(name, f"link set eth0 address 02:00:00:00:00:0{ADDRESSES[name][-1]} up")
        self._ip(name, f"address add {ADDRESSES[name]}/24 dev eth0")

    def cut_power(self, name):
        """Its link goes first, so that no peer hears its connections close."""
        self._ip(name, "link set eth0 down")
        self._kill(name)

    def close(self):
        for name in list(self._hosts):
            self._kill(name)

    def _kill(self, name):
        (host := self._hosts.pop(name)).kill()
        host.wait()

    def _first_pid(self, name):
        return psutil.Process(self._hosts[name].pid).children()[0].pid

    def _ip(self, name, words):
        _run(*self.on(name), "ip", *words.split())


@contextmanager
def running_hosts(folder, names):
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not (sshd and all(map(shutil.which, ["ssh", "ip", "unshare", "nsenter"]))):
        pytest.skip("it needs openssh-server, openssh-client, iproute2 and util-linux")
    if subprocess.run([*_UNSHARE, "ip", "link", "add", "type", "veth"]).returncode:
        pytest.skip("it needs the right to make network namespaces and veth pairs")
    _write_keys_and_configs(folder)
    with closing(Cluster(folder, sshd)) as cluster:
        for name in names:
            cluster.boot(name)
        yield cluster


@contextmanager
def two_hosts(folder):
    """The prefix that runs a command on alpha's network, and the flags that let it log in."""
    with running_hosts(folder, ["alpha", "beta"]) as cluster:
        yield cluster.on("alpha"), cluster.flags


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
