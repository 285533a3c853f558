"""What the chart's pods run: `python -m hpk.join.home tunnel`, and `python -m hpk.join.home leave` to uninstall."""

import asyncio
import contextlib
import json
import logging
import os
import re
import shlex
import signal
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, StringConstraints, ValidationError

from hpk.base.backoff import Backoff
from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.join.invitation import GREETING, KUBELET, Invitation, invite, kubeconfig_of, remove_node
from hpk.join.mux import Mux
from hpk.kube.api import MERGE, Api, path_of
from hpk.state.files import write_atomically

log = logging.getLogger("tunnel")

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
KEY = Path("/etc/hpk/ssh-privatekey")
WORK = Path("/tmp")
READY, ALIVE = WORK / "ready", WORK / "alive"  # the pod's probes check these
KUBELET_PORT = 10250
START_SECONDS = 900  # the first session may have to install hpk's tools
LONGEST_PAUSE = 300  # Centres lock an account after a few failed logins in a row.
_PUBLIC_KEY = re.compile(r"(?:^|\s)((?:ssh|ecdsa|sk)-\S+)[ \t]+(AAAA[A-Za-z0-9+/]+=*)")


def public_keys(text: str) -> str:
    """Takes the lines of a .pub file, of known_hosts or of ssh-keyscan, and keeps the keys."""
    if not (keys := _PUBLIC_KEY.findall(text)):
        raise ValueError("it holds no public key; write it like 'ssh-ed25519 AAAAC3Nz...'")
    return "\n".join(map(" ".join, keys))


# These go into an ssh_config, so they must be single words.
Word = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^([A-Za-z0-9_:][A-Za-z0-9_.:@-]*)?$")]


class SshLogin(BaseModel, frozen=True):
    host: Word
    port: int = 22
    user: Word = ""
    hostKey: Annotated[str, AfterValidator(public_keys)]


class Values(SshLogin, frozen=True):
    jump: SshLogin | None = None
    command: str
    nodeName: str
    homeServices: bool
    settings: Json


def ssh_command(values: Values, key: Path, folder: Path) -> list[str]:
    """Writes ssh's files into `folder`, and returns the command up to the remote part."""
    logins = {"site": values} | ({"jump": values.jump} if values.jump else {})
    config = [
        f"Host {alias}\n HostName {login.host}\n Port {login.port}\n User {login.user or values.user}\n"
        f" HostKeyAlias {alias}\n"
        for alias, login in logins.items()
    ]
    if values.jump:
        config.append("Host site\n ProxyJump jump\n")
    config.append(
        f'Host *\n IdentityFile "{folder}/key"\n IdentitiesOnly yes\n BatchMode yes\n LogLevel ERROR\n'
        f' UserKnownHostsFile "{folder}/known_hosts"\n GlobalKnownHostsFile /dev/null\n StrictHostKeyChecking yes\n'
        " UpdateHostKeys no\n ConnectTimeout 20\n ServerAliveInterval 10\n ServerAliveCountMax 3\n"
    )
    known = [f"{alias} {line}\n" for alias, login in logins.items() for line in login.hostKey.splitlines()]
    write_atomically(folder / "config", "".join(config).encode())
    write_atomically(folder / "known_hosts", "".join(known).encode())
    # ssh refuses a key that others can read, that has CRLF, or that lacks its last newline.
    write_atomically(folder / "key", key.read_text("utf-8-sig").strip().encode() + b"\n")
    return ["ssh", "-F", str(folder / "config"), "-T", "site"]


class HomeEnd:
    def __init__(self, api: Api, values: Values) -> None:
        self._api, self._values = api, values
        self._mux: Mux | None = None

    async def run(self) -> None:
        await asyncio.start_server(self._serve_kubelet, os.environ["POD_IP"], KUBELET_PORT)
        backoff = Backoff(1, LONGEST_PAUSE, 2.5)
        while True:
            started = time.monotonic()
            try:
                await self._session()
            except (OSError, HpkError) as error:
                log.warning("%s", str(error) or "hpk join did not answer in time")
            if READY.exists() or time.monotonic() - started > LONGEST_PAUSE:
                backoff.reset()
            READY.unlink(missing_ok=True)
            log.info("connecting again in %d s", backoff.next())
            await asyncio.sleep(backoff.delay)

    async def _session(self) -> None:
        invitation = await self._invitation()
        async with logged_in(self._values, "--tunnel") as ssh:
            assert ssh.stdin and ssh.stdout
            ssh.stdin.write(invitation.model_dump_json().encode() + b"\n")
            try:
                await asyncio.wait_for(ssh.stdout.readuntil(GREETING), START_SECONDS)
            except (EOFError, asyncio.LimitOverrunError):
                raise HpkError(f"hpk join did not start on {self._values.host}; the lines above say why") from None
            log.info("connected to %s as %s", self._values.host, self._values.user)
            self._mux = Mux((ssh.stdout, ssh.stdin), invitation.routes.dial, self._on_note, odd=True)
            await self._mux.run()

    async def _invitation(self) -> Invitation:
        basis = await invite(self._api, self._values.nodeName)
        more = {
            "routes": basis.routes.model_copy(update={"services": self._values.homeServices}),
            "token": (ACCOUNT / "token").read_text(),
            "endpoint": (os.environ["POD_IP"], KUBELET_PORT),
            "settings": [f"{key}={json.dumps(value)}" for key, value in self._values.settings.items()],
        }
        return basis.model_copy(update=more)

    def _on_note(self, note: Json) -> None:
        READY.touch() if note.get("ready") else READY.unlink(missing_ok=True)
        if self._mux:
            self._mux.note({"token": (ACCOUNT / "token").read_text()})

    async def _serve_kubelet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """TLS passes through, and the kubelet checks the caller."""
        with contextlib.closing(writer):
            if self._mux:
                await self._mux.forward(KUBELET, reader, writer)


@contextlib.asynccontextmanager
async def logged_in(values: Values, *flags: str) -> AsyncIterator[asyncio.subprocess.Process]:
    """Runs `hpk join FLAGS` at the site. What it and ssh say goes to this pod's log."""
    remote = f"{values.command.strip()} {shlex.join(['join', *flags])}"
    pipe = asyncio.subprocess.PIPE
    ssh = await asyncio.create_subprocess_exec(*ssh_command(values, KEY, WORK), remote, stdin=pipe, stdout=pipe)
    try:
        yield ssh
    finally:
        if ssh.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                ssh.terminate()
        await ssh.communicate()


async def leave(api: Api, values: Values) -> None:
    """The tunnel's pod goes first, or it would join again."""
    scale = path_of("apps/v1/deployments", (ACCOUNT / "namespace").read_text(), os.environ["DEPLOYMENT"]) + "/scale"
    if await api.get(scale):
        await api.request("PATCH", scale, {"spec": {"replicas": 0}}, content_type=MERGE)
        while (await api.request("GET", scale))["status"].get("replicas"):
            await asyncio.sleep(0.5)
    async with logged_in(values, "--leave", "--node-name", values.nodeName) as ssh:
        await ssh.communicate()
        if ssh.returncode:
            raise HpkError(
                f"could not end the jobs on {values.host}. Try again, or uninstall with --no-hooks and then run "
                f"`hpk join --leave --node-name {values.nodeName}` there and `kubectl delete node {values.nodeName}`"
            )
    await remove_node(api, values.nodeName)


def own_kubeconfig() -> Path:
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    cluster = {
        "server": f"https://{f'[{host}]' if ':' in host else host}:{os.environ['KUBERNETES_SERVICE_PORT']}",
        "certificate-authority": str(ACCOUNT / "ca.crt"),
    }
    (WORK / "kubeconfig").write_text(json.dumps(kubeconfig_of(cluster, {"tokenFile": str(ACCOUNT / "token")})))
    return WORK / "kubeconfig"


async def show_life() -> None:
    while True:
        ALIVE.touch()
        await asyncio.sleep(20)


async def main(action: str) -> None:
    # As a container's first process, this one has no default action for the signal.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0 if action == "tunnel" else 1))
    values = Values.model_validate_json(os.environ["VALUES"])
    READY.unlink(missing_ok=True)
    async with Api(own_kubeconfig()) as api:
        await (leave(api, values) if action == "leave" else asyncio.gather(HomeEnd(api, values).run(), show_life()))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        asyncio.run(main(sys.argv[1]))
    except (HpkError, OSError, ValidationError) as problem:
        sys.exit(f"error: {problem}")
