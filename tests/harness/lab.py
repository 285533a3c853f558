"""A lab, as lab/lab runs it."""

import contextlib
import ctypes
import os
import pwd
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]  # the checkout, as the tests see it
CHECKOUT = Path("/opt/hpk/checkout")  # and as the nodes do
TOOLS = Path("/opt/hpk/tools")
PROGRAMS = Path("/opt/hpk/programs")  # lab/linux-64.toml, on the nodes
REGISTRY = "login:5000"
CLONE_NEWNET = 0x40000000

Word = str | int | Path
Result = subprocess.CompletedProcess[str]


class Lab:
    """Commands run as alice on the login node unless `user` and `node` say otherwise."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.dir = Path(self._control("dir").strip())
        self.images = self.dir / "images"  # the parity images as OCI archives; nodes see them at this path too

    def up(self, conf: str = "", nodes: int = 2, logins: int = 1, rules: str = "") -> None:
        self._control(
            "up", HPK_LAB_CONF=conf, HPK_LAB_NODES=str(nodes), HPK_LAB_LOGINS=str(logins), HPK_LAB_RULES=rules
        )

    def known_rules(self) -> list[str]:
        return [line.split()[0] for line in self._control("rules").splitlines()]

    def down(self) -> None:
        self._control("down")

    def crash(self, node: str) -> None:
        self._control("crash", node)

    def boot(self, node: str) -> None:
        self._control("boot", node)

    @contextlib.contextmanager
    def spawn(
        self, *command: Word, user: str = "alice", node: str = "login", env: Mapping[str, Word] = {}, **popen: Any
    ) -> Iterator[subprocess.Popen[Any]]:
        """A command that runs until the block ends. By default its streams are text pipes."""
        variables = [f"{name}={value}" for name, value in env.items()]
        argv = ["bash", ROOT / "lab/lab", "on", node, user, "env", *variables, *map(str, command)]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | popen
        with subprocess.Popen(argv, env=self._environment(), start_new_session=True, **options) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)

    def run(self, *command: Word, stdin: str = "", check: bool = True, timeout: float = 180, **where: Any) -> Result:
        """`where` takes user, node and env. With `check`, a failure is an AssertionError that shows the output."""
        __tracebackhide__ = True
        with self.spawn(*command, errors="replace", **where) as process:
            stdout, stderr = process.communicate(stdin, timeout)
        if check and process.returncode:
            raise AssertionError(f"{' '.join(map(str, command))} ended with {process.returncode}:\n{stdout}{stderr}")
        return subprocess.CompletedProcess(list(map(str, command)), process.returncode, stdout, stderr)

    def out(self, *command: Word, **options: Any) -> str:
        return self.run(*command, **options).stdout.strip()

    def sh(self, script: str, **options: Any) -> str:
        return self.out("bash", "-ec", script, **options)

    def outside(self, path: Word, node: str = "login") -> Path:
        """Where the test's own process finds what `node` has at `path`. Homes are there while the node is down too."""
        inside = Path(str(path))
        if inside.is_relative_to("/home"):
            return self.dir / inside.relative_to("/")
        return Path(f"/proc/{self._leader(node)}/root{inside}")

    def put(self, path: Word, content: str | bytes, *, user: str = "alice", mode: int = 0o644) -> Path:
        """Writes a file that `user` owns, and returns its path in the lab. A relative path starts at their home."""
        inside, owner = Path("/home", user, str(path)), pwd.getpwnam(user)
        file = self.outside(inside)
        for folder in reversed([folder for folder in file.parents if not folder.exists()]):
            folder.mkdir(exist_ok=True)
            os.chown(folder, owner.pw_uid, owner.pw_gid)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        os.chown(file, owner.pw_uid, owner.pw_gid)
        file.chmod(mode)
        return inside

    def shared_folder(self, name: str) -> Path:
        """A folder that all users can write, at the same path on every node and outside."""
        (self.dir / name).mkdir(exist_ok=True)
        (self.dir / name).chmod(0o777)
        return self.dir / name

    def address(self, host: str) -> str:
        hosts = dict(line.split()[::-1] for line in (self.dir / "etc/hosts").read_text().splitlines())
        return hosts.get(host, host)

    def socket(self, node: str = "login", kind: int = socket.SOCK_STREAM) -> socket.socket:
        """A new socket in the node's network, for the test's own process to connect or bind."""

        def make() -> socket.socket:
            with open(f"/proc/{self._leader(node)}/ns/net") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), "setns")
            return socket.socket(socket.AF_INET, kind)

        with ThreadPoolExecutor(1) as thread:  # setns moves only the thread that calls it
            return thread.submit(make).result()

    def jobs(self, user: str = "alice", columns: str = "%i %j %T %N") -> list[list[str]]:
        """The user's jobs in the queue, those of other clusters in this lab included."""
        listing = self.out("squeue", "-h", "-u", user, "-o", columns.replace(" ", "|"), user="root", timeout=60)
        return [line.split("|") for line in listing.splitlines()]

    def log(self, name: str) -> str:
        """slurmctld.log, slurmd-n1.log, jobs.txt, registry.log..."""
        return (self.dir / "log" / name).read_text(errors="replace")

    def _leader(self, node: str) -> int:
        return int((self.dir / f"{node}.pid").read_text())

    def _environment(self) -> dict[str, str]:
        return {**os.environ, "HPK_LAB": self.name}

    def _control(self, *arguments: str, **variables: str) -> str:
        argv = ["bash", str(ROOT / "lab/lab"), *arguments]
        result = subprocess.run(argv, env=self._environment() | variables, capture_output=True, text=True, timeout=550)
        assert result.returncode == 0, f"lab {' '.join(arguments)}: {result.stderr}"
        return result.stdout
