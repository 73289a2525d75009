"""Simulates hosts as network namespaces on a bridge. The caller's own namespace must be private."""

import socket
import subprocess
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

SWITCH = "10.77.0.254"
"""The caller's own address, for servers that are on neither host."""

# A kernel with tunnel modules puts their idle devices in every new namespace.
_IDLE = {"erspan0", "gre0", "gretap0", "ip6_vti0", "ip6gre0", "ip6tnl0", "ip_vti0", "sit0", "tunl0"}


def need_only_loopback():
    names = {name for _, name in socket.if_nameindex()}
    assert names - _IDLE == {"lo"}, "put scripts/only-loopback.sh before the command"


def run(command, prefix=()):
    subprocess.run([*prefix, *command.split()], check=True)


class Host(NamedTuple):
    number: int
    pid: int

    @property
    def address(self):
        return f"10.77.0.{self.number}"

    @property
    def network(self):
        return f"/proc/{self.pid}/ns/net"

    @property
    def prefix(self):
        return ("nsenter", f"--net={self.network}")

    @contextmanager
    def cut_off(self):
        """Drop all of this host's packets during the `with` block, with no error to either side."""
        run(f"ip link set port{self.number} nomaster")
        try:
            yield
        finally:
            run(f"ip link set port{self.number} master br0")

    @contextmanager
    def throttled(self, bytes_per_s):
        ends = {f"port{self.number}": (), "eth0": self.prefix}
        for device, prefix in ends.items():
            limit = f"tbf rate {8 * bytes_per_s}bit burst 128kb latency 20ms"
            run(f"tc qdisc add dev {device} root {limit}", prefix)
        try:
            yield
        finally:
            for device, prefix in ends.items():
                run(f"tc qdisc del dev {device} root", prefix)


@contextmanager
def hosts(count):
    with ExitStack() as stack:
        run("ip link add br0 type bridge")
        stack.callback(run, "ip link delete br0")
        run(f"ip address add {SWITCH}/24 dev br0")
        run("ip link set br0 up")
        made = []
        for number in range(1, count + 1):
            # Should the caller be killed, this ends with its standard input.
            command = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.callback(holder.wait)
            stack.callback(holder.kill)
            holder.stdout.readline()
            made.append(host := Host(number, holder.pid))
            run(f"ip link add port{number} type veth peer name eth0 netns {holder.pid}")
            stack.callback(run, f"ip link delete port{number}")
            run(f"ip link set port{number} master br0 up")
            run(f"ip address add {host.address}/24 dev eth0", host.prefix)
            for device in ("lo", "eth0"):
                run(f"ip link set {device} up", host.prefix)
        yield made
