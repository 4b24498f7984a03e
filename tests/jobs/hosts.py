"""Machines made of Linux namespaces. Each has its own network, processes and disk.

They are joined to one another alone: nothing is added to the network that the tests run in.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.jobs.harness import ROOT, Process

DISK = Path("/run")
"""Where a host has its own disk. All else is read-only there, like an image that machines boot from."""
_NAMESPACES = ("--net", "--mount", "--pid")
_BOOT = f"""set -e
ip link set lo up
findmnt --list --noheadings --output TARGET | grep -Ev '^/(proc|sys|dev|run)' | while read -r place; do
    mount -o remount,bind,ro "$place"
done
mount -t tmpfs disk {DISK}
mount -t tmpfs memory /dev/shm
mkdir {DISK}/tmp {DISK}/home
echo booted
while true; do sleep 1000; done
"""


def _can_make_hosts():
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "unshare", "nsenter", "findmnt"))):
        return False
    return subprocess.run(["unshare", *_NAMESPACES, "--fork", "true"], capture_output=True).returncode == 0


needs_root = pytest.mark.skipif(not _can_make_hosts(), reason="needs root and iproute2, to make namespaces")


class Host:
    """Ends with its block, and so does all that runs on it."""

    def __init__(self, folder, env):
        self.folder = folder
        self.env = env | {"HOME": f"{DISK}/home", "TMPDIR": f"{DISK}/tmp", "RAY_TMPDIR": f"{DISK}/tmp"}
        boot = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc", "bash", "-c", _BOOT]
        self._power = Process(folder, env, *boot)
        self._power.until(lambda: "booted" in self._power.output)
        (first_process,) = self._power.process.children()
        self.pid = first_process.pid
        self.disk = Path(f"/proc/{self.pid}/root{DISK}")
        """Its disk, as the test reaches it."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self, *command):
        enter = ["nsenter", f"--target={self.pid}", *_NAMESPACES, "env", f"--chdir={ROOT}"]
        return Process(self.folder, self.env, *enter, *command)

    def run(self, *command):
        return self.start(*command).wait()

    def kill(self):
        """The end of its first process ends all its others, and takes its disk and its cable with it."""
        self._power.kill_all()


class Switch(Host):
    """A host with a bridge, to which it connects others."""

    address = "10.0.0.1"

    def __init__(self, folder, env):
        super().__init__(folder, env)
        self.run("ip", "link", "add", "switch", "up", "address", "02:00:00:00:00:01", "type", "bridge")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", "switch")

    def start_with_our_disk(self, *command):
        """On the hosts' network, but with the test's own files."""
        env = self.env | {"TMPDIR": str(self.folder)}
        return Process(self.folder, env, "nsenter", f"--target={self.pid}", "--net", *command)

    def connect(self, host, address):
        # The cable is made from here, since one host cannot name another's process.
        ends = [_port(host), "netns", self.pid, "type", "veth", "peer", "eth0", "netns", host.pid]
        subprocess.run(["ip", "link", "add", *map(str, ends)], check=True)
        host.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
        host.run("ip", "link", "set", "eth0", "up")
        self.let_through(host)

    def cut_off(self, host):
        """Its packets vanish, and neither side is told."""
        self.run("ip", "link", "set", _port(host), "nomaster")

    def let_through(self, host):
        self.run("ip", "link", "set", _port(host), "up", "master", "switch")


def _port(host):
    return f"port{host.pid}"
