"""Test hosts: network namespaces on a bridge of their own, which nothing outside them can reach."""

import contextlib
import os
import subprocess
import uuid

import pytest
from processes import Command, program

# In the host's own mount and UTS namespaces: its name, its resolver's files, and each volume under /mnt.
ENTER = """
set -e
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/resolv.conf" /etc/resolv.conf
mount -t tmpfs tmpfs /mnt
shift 2
while [ "$1" != -- ]; do mkdir -p "$2"; mount --bind "$1" "$2"; shift 2; done
shift
exec "$@"
"""


class Network(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        if os.geteuid() != 0:
            pytest.skip("network namespaces need root")
        self._ip, self._folder, self._prefix, self.addresses = program("ip"), folder, uuid.uuid4().hex[:8], {}
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        self.publish_names(0)
        self._add_namespace("switch")
        self._run("switch", "link", "add", "bridge", "up", "type", "bridge")

    def _add_namespace(self, name):
        subprocess.run([self._ip, "netns", "add", f"{self._prefix}-{name}"], check=True)
        self.callback(subprocess.run, [self._ip, "netns", "delete", f"{self._prefix}-{name}"], check=True)

    def _run(self, namespace, *words):
        subprocess.run([self._ip, "-n", f"{self._prefix}-{namespace}", *words], check=True)

    def add(self, *names):
        for name in names:
            self.addresses[name] = f"10.77.0.{len(self.addresses) + 1}"
            self._add_namespace(name)
            peer = ["peer", "name", "eth0", "netns", f"{self._prefix}-{name}"]
            self._run(
                "switch", "link", "add", "name", self._cable(name), "master", "bridge", "up", "type", "veth", *peer
            )
            self._run(name, "address", "add", f"{self.addresses[name]}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                self._run(name, "link", "set", device, "up")

    def _cable(self, name):
        return f"port{self.addresses[name].rpartition('.')[2]}"

    def publish_names(self, count=None):
        lines = [f"{address} {name}\n" for name, address in self.addresses.items()][:count]
        (self._folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def plug(self, name, plugged):
        """Unplugged, the host's packets vanish, and nothing tells it so."""
        self._run("switch", "link", "set", self._cable(name), *(["master", "bridge"] if plugged else ["nomaster"]))

    def prefix(self, name):
        """The words that run a command in a host's network."""
        return [self._ip, "netns", "exec", f"{self._prefix}-{name}"]

    def start(self, name, words, folder=None, env=None, volumes=None):
        mounts = [part for path, source in (volumes or {}).items() for part in (source, path)]
        enter = [*self.prefix(name), "unshare", "--uts", "sh", "-c", ENTER, "sh"]
        words = [*enter, name.partition(".")[0], self._folder, *mounts, "--", *words]
        return self.enter_context(Command(words, folder or self._folder, env))
