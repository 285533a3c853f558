"""The token for slurmrestd, from a file or a command. No message holds any part of it."""

import asyncio
import base64
import json
import math
import re
import time
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.base.threads import in_thread
from hpk.slurm import commands

_JWT = re.compile(r"eyJ[\w-]+\.([\w-]+)\.[\w-]+", re.ASCII)
_MARGIN = 60  # seconds before its expiry at which a token is renewed
_PAUSE = 10  # the least number of seconds between two runs of the command, which may log in somewhere


class TokenError(HpkError):
    pass


def read_token(text: str) -> tuple[str, float] | None:
    """The token and its expiry. It may stand alone, or as `scontrol token` prints it, or after a banner."""
    if not (found := list(_JWT.finditer(text))):
        return None
    try:
        return found[-1][0], float(json.loads(base64.urlsafe_b64decode(found[-1][1] + "=="))["exp"])
    except (ValueError, LookupError, TypeError, OverflowError):
        return found[-1][0], math.inf


class Tokens:
    """With both a file and a command, the command renews the token, which it may print or write to the file."""

    def __init__(self, file: Path | None, command: str, timeout: float) -> None:
        self._file, self._command, self._timeout = file, command, timeout
        self._token, self._expiry, self._renew_at = "", 0.0, 0.0
        self._printed, self._failure, self._run_at = "", "", -math.inf
        self._locks: dict[object, asyncio.Lock] = {}  # by event loop, since a command may run several in turn

    @property
    def source(self) -> str:
        return "slurm.rest_token_command" if self._command else f"slurm.rest_token_file ({self._file})"

    def distrust(self) -> None:
        """Slurm may have refused the token, so look for a newer one next time."""
        self._renew_at = 0

    async def get(self) -> str:
        loop = asyncio.get_running_loop()
        self._locks = {loop: self._locks.get(loop) or asyncio.Lock()}
        async with self._locks[loop]:
            if time.time() >= self._renew_at:
                try:
                    self._token, self._expiry = await self._fetch()
                except TokenError:
                    if time.time() >= self._expiry:  # Until then, the last one serves.
                        raise
                self._renew_at = self._expiry - min(_MARGIN, (self._expiry - time.time()) / 2)
            return self._token

    async def _fetch(self) -> tuple[str, float]:
        found = await self._from_file()
        if self._command and (not found or found[0] == self._token or found[1] < time.time() + _MARGIN):
            if time.monotonic() >= self._run_at + _PAUSE or (self._expiry <= time.time() and not self._failure):
                await self._run_command()
            found = read_token(self._printed) or await self._from_file()
            if self._failure and not (found and found[1] > time.time()):
                raise TokenError(f"{self.source} failed: {self._failure}")
        if not found:
            raise TokenError(f"{self.source} gives no token; `scontrol token` prints one on a host that has Slurm")
        if found[1] <= time.time():
            raise TokenError(f"the token from {self.source} expired on {time.ctime(max(found[1], 0))}; renew it")
        return found

    async def _run_command(self) -> None:
        self._run_at = time.monotonic()
        result = await commands.run(["/bin/sh", "-c", self._command], timeout=self._timeout)
        complaint = commands.Result(result.code, err=_JWT.sub("(a token)", result.err)).complaint
        self._printed, self._failure = (result.out, "") if result.ok else ("", complaint)
        if result.ok and not ((found := read_token(result.out) or await self._from_file()) and found[1] > time.time()):
            self._failure = "its token has expired" if found else "it gave no token"

    async def _from_file(self) -> tuple[str, float] | None:
        try:
            return read_token(await in_thread(_head, self._file)) if self._file else None
        except OSError as error:
            if self._command:
                return None
            raise TokenError(f"cannot read {self.source}: {error.strerror}") from None


def _head(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(1 << 16).decode(errors="replace")
