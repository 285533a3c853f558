"""One repository of one registry, by the OCI distribution protocol."""

import asyncio
import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import aiohttp
from yarl import URL

from hpk.images import oci
from hpk.images.credentials import Login
from hpk.images.errors import PullError
from hpk.images.transport import Transport

_ACCEPT = {"Accept": ", ".join(oci.MANIFEST_TYPES)}
_CHALLENGE_FIELD = re.compile(r'(\w+)=(?:"([^"]*)"|([^,\s]*))')
_DOWNLOAD_ATTEMPTS = 3
_CHUNK = 2**20


class Repository:
    def __init__(
        self, transport: Transport, session: aiohttp.ClientSession, base: URL, name: str, logins: Sequence[Login]
    ) -> None:
        self._transport, self._session = transport, session
        self._base, self._name = base, name
        self._logins: list[Login | None] = [*logins, None]
        self._authorization: dict[str, str] = {}

    async def current_digest(self, version: str) -> str | None:
        """Docker Hub does not count this request against its limit on pulls."""
        async with await self._authorized("HEAD", f"manifests/{version}", _ACCEPT) as response:
            if response.status == 429:
                raise await _refusal(response)
            return response.headers.get("Docker-Content-Digest") if response.ok else None

    async def manifest(self, version: str) -> bytes:
        data = await _body(await self._get(f"manifests/{version}", _ACCEPT))
        return oci.verified(data, version) if ":" in version else data

    async def document(self, digest: str) -> bytes:
        return oci.verified(await _body(await self._get(f"blobs/{digest}", {})), digest)

    async def download(self, blob: oci.Descriptor, path: Path, progress: Callable[[int], None]) -> None:
        """`path` appears only once it is whole and matches its digest."""
        draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
        try:
            with draft.open("w+b") as file:
                await self._fill(blob, file, progress)
                file.seek(0)
                algorithm, _, expected = blob.digest.partition(":")
                if (await asyncio.to_thread(hashlib.file_digest, file, algorithm)).hexdigest() != expected:
                    raise PullError(f"the content of {blob.digest} does not match its digest")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    async def _fill(self, blob: oci.Descriptor, file: IO[bytes], progress: Callable[[int], None]) -> None:
        """After a broken connection, asks for the rest."""
        for _ in range(_DOWNLOAD_ATTEMPTS):
            rest = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
            try:
                async with await self._get(f"blobs/{blob.digest}", rest) as response:
                    if response.status != 206:
                        progress(-file.tell())
                        file.seek(0)
                    async for data in response.content.iter_chunked(_CHUNK):
                        if file.tell() + len(data) > blob.size:
                            raise PullError(f"{blob.digest} is larger than its manifest says")
                        progress(await asyncio.to_thread(file.write, data))
            except (aiohttp.ClientPayloadError, aiohttp.ServerConnectionError, aiohttp.ClientOSError):
                continue
            if file.tell() == blob.size:
                return
        raise PullError(f"the download of {blob.digest} broke off after {file.tell()} of {blob.size} bytes")

    async def _get(self, path: str, headers: dict[str, str]) -> aiohttp.ClientResponse:
        response = await self._authorized("GET", path, headers)
        if response.status not in (200, 206):
            raise await _refusal(response)
        return response

    async def _authorized(self, method: str, path: str, headers: dict[str, str]) -> aiohttp.ClientResponse:
        """Tries each login in turn when challenged, which also replaces a token that has expired."""
        url = self._base / self._name / path
        response = await self._transport.request(self._session, method, url, headers | self._authorization)
        # A challenge from where a redirect led is not the registry's, and gets no password.
        if response.status != 401 or response.url.origin() != url.origin():
            return response
        challenge = response.headers.get("WWW-Authenticate", "")
        for login in self._logins:
            if answer := await self._answer(challenge, login):
                response.release()
                self._authorization = {"Authorization": answer}
                response = await self._transport.request(self._session, method, url, headers | self._authorization)
                if response.status not in (401, 403):
                    break
        return response

    async def _answer(self, challenge: str, login: Login | None) -> str | None:
        if not challenge.lower().startswith("bearer"):
            return login.basic if login else None
        fields = {name.lower(): quoted or bare for name, quoted, bare in _CHALLENGE_FIELD.findall(challenge)}
        realm = URL(fields.get("realm", ""))
        if realm.scheme not in ("https", self._base.scheme):
            raise PullError(f"it asks for a login at {str(realm)!r}, which is not an HTTPS address")
        query = {"service": fields.get("service", ""), "scope": f"repository:{self._name}:pull"}
        if login and login.identity_token:
            form = query | {"grant_type": "refresh_token", "refresh_token": login.identity_token, "client_id": "hpk"}
            response = await self._transport.request(self._session, "POST", realm, {}, form)
        else:
            headers = {"Authorization": login.basic} if login else {}
            response = await self._transport.request(self._session, "GET", realm.update_query(query), headers)
        if response.status in (400, 401, 403):
            response.release()
            return None
        if not response.ok:
            raise await _refusal(response)
        grant = oci.read(_Grant, await _body(response), "the registry's token")
        return f"Bearer {grant.token or grant.access_token}"


class _Grant(oci.Document, frozen=True):
    token: str = ""
    access_token: str = ""


async def _body(response: aiohttp.ClientResponse) -> bytes:
    data = bytearray()
    async with response:
        async for piece in response.content.iter_any():
            data += piece
            if len(data) > oci.MAX_DOCUMENT:
                raise PullError(f"its answer is larger than {oci.MAX_DOCUMENT >> 20} MiB")
    return bytes(data)


async def _refusal(response: aiohttp.ClientResponse) -> PullError:
    try:
        detail = f": {json.loads(await _body(response))['errors'][0]['message']:.200}"
    except (ValueError, LookupError, TypeError, RecursionError):
        detail = ""
    hint = " (check the name, and imagePullSecrets if the image is private)" if response.status in (401, 403) else ""
    return PullError(f"{response.status} {response.reason}{detail}{hint}")
