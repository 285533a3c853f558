"""The chart's values, and where the tunnel leads."""

import os
import socket
import subprocess
from pathlib import Path

import pytest
from pydantic import ValidationError

from hpk.join.gateway import owner_of
from hpk.join.home import Values, public_keys, ssh_command
from hpk.join.invitation import home_address

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIA=="
VALUES = {"host": " login.example\r\n", "user": "me", "hostKey": KEY}
VALUES |= {"command": "hpk", "nodeName": "site", "homeServices": True, "settings": {}}


@pytest.mark.parametrize(
    "text", [KEY, f" {KEY} root@login\r\n", f"# login:22 SSH-2.0-OpenSSH\nlogin {KEY}\n", f"ssh-login,[a]:2 {KEY}"]
)
def test_a_host_key_is_taken_as_any_tool_prints_it(text: str) -> None:
    assert public_keys(text) == KEY


@pytest.mark.parametrize("bad", [{"hostKey": "SHA256:abc"}, {"host": "a\nPort 1"}, {"host": "-v"}, {"user": "a b"}])
def test_values_that_ssh_would_misread_are_refused(bad: dict[str, str]) -> None:
    with pytest.raises(ValidationError, match=next(iter(bad))):
        Values.model_validate(VALUES | bad)


def test_ssh_reads_the_values_back(tmp_path: Path) -> None:
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbffirst\r\nlast")
    values = Values.model_validate(VALUES | {"port": 2222, "jump": {"host": "gate", "hostKey": KEY}})
    command = ssh_command(values, tmp_path / "secret", tmp_path)
    expected = {
        "site": {"hostname login.example", "port 2222", "user me", "proxyjump jump", "stricthostkeychecking true"},
        "jump": {"hostname gate", "port 22", "user me", "hostkeyalias jump", "batchmode yes"},
    }
    for alias, lines in expected.items():
        assert lines <= set(subprocess.check_output([*command[:-1], "-G", alias], text=True).splitlines())
    assert (tmp_path / "key").read_bytes() == b"first\nlast\n"


@pytest.mark.parametrize("target", ["127.0.0.1:22", "169.254.1.1:80", "0.0.0.0:1", "name:80", "10.0.0.1:0", "[::1]:1"])
def test_the_tunnel_does_not_lead_to_its_own_machine(target: str) -> None:
    assert home_address("10.1.2.3:80") == ("10.1.2.3", 80)
    with pytest.raises(PermissionError):
        home_address(target)


def test_the_owner_of_a_local_connection_is_found() -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            ends = client.getsockname(), client.getpeername()
            assert owner_of(*ends) == os.getuid()
        assert owner_of(*ends) is None
