"""Sends requests to slurmrestd, in the version of its API that it turns out to have."""

import getpass
import json
import os
import pwd
import re

import aiohttp

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.slurm.rest.token import Tokens

VERSIONS = (42, 41, 40, 43, 44, 45, 38)  # of v0.0.N, in the order of preference
_BAD_TOKEN = re.compile(r"authentication|Zero Bytes|Invalid user id", re.IGNORECASE)


class NoAnswerError(HpkError):
    """Slurm has not judged the request, or its reply was lost."""


class Connection:
    def __init__(self, url: str, tokens: Tokens) -> None:
        self._url, self._tokens = re.sub(r"/slurm/v0\.0\.\d+$", "", url), tokens
        self._version = 0
        self.release = ""  # Slurm's, such as 24.11.5
        try:
            self.user = pwd.getpwuid(os.getuid()).pw_name
        except KeyError:
            self.user = getpass.getuser()

    async def version(self) -> int:
        for version in () if self._version else VERSIONS:
            if (reply := await self._send("GET", f"v0.0.{version}/ping")) is not None:
                meta = reply.get("meta") or {}
                self._version, self.release = version, (meta.get("slurm") or meta.get("Slurm") or {}).get("release", "")
                break
        if not self._version:
            raise NoAnswerError(f"{self._url} has no version of slurmrestd's API from v0.0.38 to v0.0.{max(VERSIONS)}")
        return self._version

    async def request(self, method: str, path: str, body: Json | None = None) -> Json:
        """The reply, which may hold errors."""
        reply = await self._send(method, f"v0.0.{await self.version()}/{path}", body)
        if reply is None:
            self._version = 0  # The site may have upgraded Slurm.
            raise NoAnswerError(f"{self._url} no longer has the version of the API that it had")
        return reply

    async def listing(self, kind: str, path: str = "") -> list[Json]:
        """A list that comes with an error may be incomplete, so it is not used."""
        reply = await self.request("GET", path or kind)
        if (complaint := errors_in(reply)) or not isinstance(reply.get(kind), list):
            self._tokens.distrust()  # Slurm 22.05 does not say that a listing failed for its token.
            doubt = f"Slurm is away, or does not take the token from {self._tokens.source}"
            raise NoAnswerError(f"slurmrestd could not list {kind}: {doubt}" + f" ({complaint})" * bool(complaint))
        return list(reply[kind])

    async def _send(self, method: str, path: str, body: Json | None = None) -> Json | None:
        """None if there is no such path. No proxy and no redirection gets the token."""
        headers = {"X-SLURM-USER-NAME": self.user, "X-SLURM-USER-TOKEN": await self._tokens.get()}
        headers["Accept"] = "application/json"
        url = f"{self._url}/slurm/{path}"
        try:
            async with (
                aiohttp.ClientSession() as session,
                session.request(method, url, headers=headers, json=body, allow_redirects=False) as response,
            ):
                status, data = response.status, await response.read()
        except aiohttp.ClientResponseError as error:  # Its own text would hold the request's headers.
            raise NoAnswerError(f"{self._url} does not answer as slurmrestd does: {error.message:.200}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise NoAnswerError(f"cannot reach slurmrestd at {self._url}: {error}") from None
        try:
            reply = json.loads(data)
        except ValueError:
            reply = None
        ours = isinstance(reply, dict) and ("errors" in reply or "meta" in reply)
        if (status in (401, 403, 511) and not ours) or (ours and _BAD_TOKEN.search(errors_in(reply))):
            self._tokens.distrust()
            raise NoAnswerError(f"Slurm does not take the token from {self._tokens.source} for {self.user}")
        if ours:
            return dict(reply)
        if status != 404:
            raise NoAnswerError(f"{self._url} answered with HTTP status {status}, and not as slurmrestd does")
        return None


def errors_in(reply: Json) -> str:
    texts = (error.get(key) for error in reply.get("errors") or () for key in ("description", "error"))
    return ": ".join(dict.fromkeys(str(text) for text in texts if text and text != "Batch job submission failed"))
