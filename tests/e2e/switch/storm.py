"""Usage: storm.py server|client COUNT. See test_switch.py. Python's handlers all lack SA_RESTART."""

import asyncio
import signal
import socket
import sys

SERVER, CLIENT = ("10.244.0.2", 8080), "10.244.0.3"


def serve(count):
    with socket.create_server(SERVER) as listener:
        print("ready", flush=True)
        for _ in range(count):
            sock, peer = listener.accept()
            with sock:
                assert (sock.getsockname(), sock.getpeername(), peer[0]) == (SERVER, peer, CLIENT)
                sock.sendall(b"%d" % peer[1])


def check(local, peer, answer):
    assert (local, peer) == ((CLIENT, int(answer)), SERVER)


async def call(count):
    for number in range(count):
        if number % 3:
            with socket.create_connection(SERVER, timeout=None if number % 2 else 100) as sock:
                check(sock.getsockname(), sock.getpeername(), sock.recv(16))
        else:
            reader, writer = await asyncio.open_connection(*SERVER)
            check(writer.get_extra_info("sockname"), writer.get_extra_info("peername"), await reader.read())
            writer.close()


signal.signal(signal.SIGUSR1, lambda *_: None)
print("armed", flush=True)
if sys.argv[1] == "server":
    serve(int(sys.argv[2]))
else:
    asyncio.run(call(int(sys.argv[2])))
