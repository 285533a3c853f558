"""Talks to registries.

`Repository` speaks the OCI distribution protocol. Below it, `Transport` makes the HTTP requests: it deals with proxies,
the site's certificate authorities, redirects, and waiting when asked to.
"""

import asyncio
import contextlib
import email.utils
import encodings.idna  # noqa: F401 - ssl would otherwise import it on the event loop
import hashlib
import json
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import aiohttp
from yarl import URL

from hpk.base.threads import in_thread
from hpk.images import oci
from hpk.images.credentials import Login
from hpk.images.errors import PullError

_ACCEPT = {"Accept": ", ".join(oci.MANIFEST_TYPES)}
_CHALLENGE_FIELD = re.compile(r'(\w+)=(?:"([^"]*)"|([^,\s]*))')
_DOWNLOAD_ATTEMPTS = 3
_CHUNK = 2**20
_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")
_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_REDIRECTS, _MAX_REDIRECTS = (301, 302, 303, 307, 308), 10
_BUSY, _ATTEMPTS = (429, 500, 502, 503, 504), 3
_LONGEST_WAIT = 10  # seconds; longer waits are left to the caller's back-off
_LONGEST_EMBARGO = 3600


class Transport:
    """One transport serves all pulls, so that a host's Retry-After holds for all of them."""

    def __init__(self, ca_file: Path | None) -> None:
        self._ca_file = ca_file
        self._tls: ssl.SSLContext | None = None
        self._not_before: dict[URL, float] = {}

    @staticmethod
    def session() -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(sock_connect=15, sock_read=60),
            headers={"User-Agent": "hpk", "Accept-Encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=2**19,
        )

    async def request(
        self,
        session: aiohttp.ClientSession,
        method: str,
        url: URL,
        headers: dict[str, str],
        form: dict[str, str] | None = None,
    ) -> aiohttp.ClientResponse:
        """Follows redirects, but credentials go only to the scheme, host and port that they were meant for."""
        for _ in range(_MAX_REDIRECTS):
            response = await self._patiently(session, method, url, headers, form)
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return response
            response.release()
            target = url.join(URL(response.headers["Location"], encoded=True))  # a signed URL must stay as it is
            if target.origin() != url.origin():
                headers, form = {name: value for name, value in headers.items() if name != "Authorization"}, None
            url = target
        raise PullError("it redirects without end")

    async def _patiently(
        self,
        session: aiohttp.ClientSession,
        method: str,
        url: URL,
        headers: dict[str, str],
        form: dict[str, str] | None,
    ) -> aiohttp.ClientResponse:
        attempt, tls = 0, url.scheme != "https" or await self._context()
        while True:
            wait = self._not_before.get(url.origin(), 0) - time.monotonic()
            if wait > _LONGEST_WAIT:
                raise PullError(f"{url.host} is busy (429 Too Many Requests) and asked for {wait:.0f} s more of quiet")
            await asyncio.sleep(max(wait, 0))
            response = await session.request(
                method, url, headers=headers, data=form, allow_redirects=False, ssl=tls, proxy=_proxy(url)
            )
            if response.status not in _BUSY:
                return response
            pause = min(_retry_after(response.headers.get("Retry-After", ""), 2**attempt), _LONGEST_EMBARGO)
            self._not_before[url.origin()] = time.monotonic() + pause
            attempt += 1
            if attempt == _ATTEMPTS or pause > _LONGEST_WAIT:
                return response
            response.release()

    async def _context(self) -> ssl.SSLContext:
        self._tls = self._tls or await in_thread(_trust, self._ca_file)
        return self._tls


def _trust(ca_file: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    # A Python that was not built for this system does not know where the system keeps its authorities.
    for bundle in filter(None, (*_BUNDLES, *map(os.environ.get, _BUNDLE_VARIABLES))):
        with contextlib.suppress(OSError):
            context.load_verify_locations(bundle)
    try:
        if ca_file:
            context.load_verify_locations(ca_file)
    except OSError as error:
        raise PullError(f"cannot use images.ca_file, {ca_file}: {error}") from None
    return context


def is_loopback(url: URL) -> bool:
    return url.host in ("localhost", "127.0.0.1", "::1")


def _proxy(url: URL) -> str | None:
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or is_loopback(url) or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _retry_after(header: str, default: float) -> float:
    try:
        if header.strip().isdecimal():
            return float(header)
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return default


class Repository:
    def __init__(
        self, transport: Transport, session: aiohttp.ClientSession, base: URL, name: str, logins: Sequence[Login]
    ) -> None:
        self._transport, self._session = transport, session
        self._base, self._name = base, name
        self._logins: list[Login | None] = [*logins, None]
        self._authorization: dict[str, str] = {}

    async def current_digest(self, version: str) -> str | None:
        """Uses HEAD, which Docker Hub does not count against its limit on pulls."""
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
            file = await in_thread(lambda: draft.open("w+b"))
            try:
                await self._fill(blob, file, progress)
                await in_thread(file.seek, 0)
                algorithm, _, expected = blob.digest.partition(":")
                if (await in_thread(hashlib.file_digest, file, algorithm)).hexdigest() != expected:
                    raise PullError(f"the content of {blob.digest} does not match its digest")
            finally:
                await in_thread(file.close)
            await in_thread(draft.replace, path)
        finally:
            await in_thread(draft.unlink, missing_ok=True)

    async def _fill(self, blob: oci.Descriptor, file: IO[bytes], progress: Callable[[int], None]) -> None:
        """After a broken connection, asks for the rest."""
        written = 0
        for _ in range(_DOWNLOAD_ATTEMPTS):
            rest = {"Range": f"bytes={written}-"} if written else {}
            try:
                async with await self._get(f"blobs/{blob.digest}", rest) as response:
                    if response.status != 206:
                        progress(-written)
                        written = await in_thread(file.seek, 0)
                    async for data in response.content.iter_chunked(_CHUNK):
                        if written + len(data) > blob.size:
                            raise PullError(f"{blob.digest} is larger than its manifest says")
                        written += await in_thread(file.write, data)
                        progress(len(data))
            except (aiohttp.ClientPayloadError, aiohttp.ServerConnectionError, aiohttp.ClientOSError):
                continue
            if written == blob.size:
                return
        raise PullError(f"the download of {blob.digest} broke off after {written} of {blob.size} bytes")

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
