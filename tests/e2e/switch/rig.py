"""Two pods with the fast path between them, and a veth pair for an overlay. Needs no Slurm and no privilege.

Run inside a stand-in node, it reads a JSON list of runs on stdin and prints their results. A run has the command of a
server and of a client, which can talk on the descriptor in $PARTNER. $SWITCH_PORT is the server's agent's.
A client that is a "stranger" runs on the node.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
from types import SimpleNamespace

from hpk.podnet.directory import UnknownError
from hpk.podnet.fastpath import state
from hpk.podnet.fastpath.start import open_fast_path
from hpk.podnet.namespace import Namespace
from hpk.podnet.router import Route

NODE, SERVER, CLIENT, SERVICE = "192.0.2.1", "10.244.0.2", "10.244.0.3", "10.96.0.20"
NO_WAY_IN, NO_WAY_OUT, UNKNOWN = 7001, 7002, 7003  # ports with a verdict of their own
state.STEP_TIMEOUT = 60  # so that a busy machine does not send a connection over the overlay


class Router:
    def __init__(self, ip, pods):
        self.ip, self._pods, self._fetched = ip, pods, False

    def route(self, protocol, ip, port):
        if port == UNKNOWN and not self._fetched:
            raise UnknownError(ip)
        if ip == SERVICE:
            ip, port = SERVER, port + 8000
        if ip == self.ip or ip not in self._pods or port == NO_WAY_OUT:
            return Route("drop")
        contact = SimpleNamespace(address=NODE, switch_port=self._pods[ip].fast_path.port)
        return Route("pod", ip, port, SimpleNamespace(contact=contact))

    def admits(self, protocol, source_ip, port):
        if port == UNKNOWN and not self._fetched:
            raise UnknownError(source_ip)
        return port != NO_WAY_IN

    async def settle(self, decide):
        self._fetched = True
        return decide()


class Pod:
    def __init__(self, ip, pods):
        self.namespace = Namespace.create()
        self.fast_path = open_fast_path(Router(ip, pods), self.namespace, b"k" * 32, NODE, True)
        pods[ip] = self

    def ip(self, *commands):
        script = "\n".join(commands)
        self.namespace.run(lambda: subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True))

    def connects(self):
        """How many TCP connections have been begun in the pod's own namespace."""

        def read():
            with open("/proc/thread-self/net/snmp") as file:
                names, values = (line.split() for line in file if line.startswith("Tcp:"))
            return int(values[names.index("ActiveOpens")])

        return self.namespace.run(read)

    def start(self, command, partner, output, port, run):
        def popen():
            on_node = run.get("stranger") and self.fast_path.port != port
            argv = command if on_node else ["nsenter", f"--net={self.namespace.path}", *command]
            env = os.environ | {"PARTNER": str(partner.fileno()), "SWITCH_PORT": str(port)}
            env["SWITCHED"] = "1" if run["switched"] else ""
            return subprocess.Popen(argv, env=env, pass_fds=[partner.fileno()], stdout=output, stderr=output)

        with partner:
            return self.fast_path.spawner.spawn(popen) if run["switched"] else popen()


def carry_out(run, server, client):
    before = client.connects()
    with tempfile.TemporaryFile("w+") as output:
        processes = [
            pod.start(run[role], end, output, server.fast_path.port, run)
            for pod, role, end in zip((client, server), ("client", "server"), socket.socketpair(), strict=True)
        ]
        for process in processes:
            try:
                process.wait(120)
            except subprocess.TimeoutExpired:
                process.kill()
        codes = [process.wait() for process in processes]
        output.seek(0)
        return {"codes": codes, "output": output.read(), "unswitched": client.connects() - before}


async def main():
    pods = {}
    server, client = Pod(SERVER, pods), Pod(CLIENT, pods)
    server.ip(f"link add eth0 type veth peer name eth0 netns {client.namespace.path}")
    for address, pod in pods.items():
        pod.ip("link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0")
    runs = json.load(sys.stdin)
    json.dump([await asyncio.to_thread(carry_out, run, server, client) for run in runs], sys.stdout)
    for pod in pods.values():
        pod.fast_path.close()


if __name__ == "__main__":
    asyncio.run(main())
