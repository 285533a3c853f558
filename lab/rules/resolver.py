"""A site's resolver that answers on UDP only: `resolver.py ADDRESS`. It knows one name, at its own address."""

import socket
import struct
import sys

NAME = b"\x05files\x04site\x07example\x00"


def answer(query: bytes, address: str) -> bytes:
    end = query.index(b"\0", 12) + 1
    known = query[12:end].lower() == NAME
    found = known and query[end : end + 2] == b"\0\1"
    header = query[:2] + struct.pack("!5H", 0x8180 if known else 0x8183, 1, found, 0, 0)
    record = struct.pack("!3HIH", 0xC00C, 1, 1, 30, 4) + socket.inet_aton(address)
    return header + query[12 : end + 4] + (record if found else b"")


if __name__ == "__main__":
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind((sys.argv[1], 53))
        while True:
            question, client = server.recvfrom(4096)
            server.sendto(answer(question, sys.argv[1]), client)
