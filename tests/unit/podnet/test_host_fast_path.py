"""Real programs on the node's network connect to a pod, under a rank's filter."""

import asyncio
import socket
import subprocess
import sys

from hpk.base.threads import in_thread
from hpk.model.network import NetworkPlan
from hpk.podnet.fastpath.host import open_for_rank
from tests.unit.podnet.rig import NODE, Rig, isolated

SERVICE, TO_NODE, EMPTY = "10.96.0.50", "10.96.0.51", "10.96.0.52"
SERVER = """
import socket
listener = socket.create_server(("", 80))
print(flush=True)
while True:
    with (accepted := listener.accept())[0] as sock:
        sock.send(accepted[1][0].encode())
"""
CLIENT = """
import concurrent.futures, errno, socket, sys

def ask(ip, port, timeout):
    try:
        with socket.create_connection((ip, int(port)), timeout) as sock:
            return sock.recv(99).decode() or "connected"
    except OSError as error:
        return errno.errorcode[error.errno]

for target in sys.argv[1:]:
    with concurrent.futures.ThreadPoolExecutor(8) as pool:  # Half of the sockets block.
        print(*set(pool.map(lambda timeout: ask(*target.rsplit(":", 1), timeout), [None, 100] * 4)))
"""


@isolated
async def test_a_rank_reaches_pods_and_services_and_learns_why_not(rig: Rig) -> None:
    fast, slow = await rig.pod(fast_path=True), await rig.pod()
    command = ["nsenter", f"--net={fast.network.namespace}", sys.executable, "-Sc", SERVER]
    server = fast.network.spawner.spawn(lambda: subprocess.Popen(command, stdout=subprocess.PIPE))
    try:
        await in_thread(server.stdout.readline)
        await asyncio.start_server(lambda _, writer: writer.close(), sock=socket.create_server((NODE, 8000)))
        rig.service(SERVICE, "TCP", 81, (fast.ip, 80))
        rig.service(TO_NODE, "TCP", 80, (NODE, 8000))
        rig.service(EMPTY, "TCP", 80)
        while not (rig.folder.network / EMPTY).exists():
            await asyncio.sleep(0.02)
        expected = {
            f"{NODE}:8000": "connected",
            f"{fast.ip}:80": NODE,
            f"{SERVICE}:81": NODE,
            f"::ffff:{SERVICE}:81": NODE,
            f"{TO_NODE}:80": "connected",
            f"{EMPTY}:80": "ECONNREFUSED",
            f"{fast.ip}:82": "ECONNREFUSED",
            f"{slow.ip}:80": "EHOSTUNREACH",
        }
        rank = open_for_rank(NetworkPlan(), rig.folder)
        command = [sys.executable, "-Sc", CLIENT, *expected]
        client = rank.spawner.spawn(lambda: subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        printed = (await in_thread(client.communicate))[0]
        assert printed.splitlines() == list(expected.values())
    finally:
        server.kill()
