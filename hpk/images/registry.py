"""Talks to registries.

`Repository` speaks the OCI distribution protocol. Below it, `Transport` makes the HTTP requests: it deals with proxies,
the site's certificate authorities, redirects, and waiting when asked to.
"""

import asyncio
import contextlib
import email.utils
import encodings.idna  # noqa: F401 - ssl would otherwise import it on the event loop
import json
import os
import re
import ssl
import time
import urllib.parse
import urllib.request
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

import aiohttp
from yarl import URL

from hpk.base.threads import in_thread
from hpk.config.settings import registry_name
from hpk.images import credentials, oci
from hpk.images.credentials import Login
from hpk.images.endpoints import Endpoint, is_loopback
from hpk.images.errors import PullError
from hpk.images.names import Reference

Body = dict[str, str] | bytes | Callable[[], AsyncIterator[bytes]] | None  # a form, or data that can be sent again

FAILURES = (PullError, aiohttp.ClientError, TimeoutError, ValueError)  # after which another endpoint may do
_ACCEPT = {"Accept": ", ".join(oci.MANIFEST_TYPES)}
_CHALLENGE_FIELD = re.compile(r'(\w+)=(?:"([^"]*)"|([^,\s]*))')
_REPOSITORY_IN_PATH = re.compile(r"/v2/(.+)/(?:blobs|manifests)/[^/]+$")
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
    def session(patience: float = 60) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(sock_connect=15, sock_read=patience),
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
        body: Body = None,
    ) -> aiohttp.ClientResponse:
        """Follows redirects, but credentials go only to the scheme, host and port that they were meant for."""
        for _ in range(_MAX_REDIRECTS):
            response = await self._patiently(session, method, url, headers, body)
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return response
            response.release()
            target = url.join(URL(response.headers["Location"], encoded=True))  # a signed URL must stay as it is
            if target.origin() != url.origin():
                headers = {name: value for name, value in headers.items() if name != "Authorization"}
                body = None if isinstance(body, dict) else body
            url = target
        raise PullError("it redirects without end")

    async def _patiently(
        self,
        session: aiohttp.ClientSession,
        method: str,
        url: URL,
        headers: dict[str, str],
        body: Body,
    ) -> aiohttp.ClientResponse:
        attempt, tls = 0, url.scheme != "https" or await self._context()
        while True:
            wait = self._not_before.get(url.origin(), 0) - time.monotonic()
            if wait > _LONGEST_WAIT:
                raise PullError(f"{url.host} is busy (429 Too Many Requests) and asked for {wait:.0f} s more of quiet")
            await asyncio.sleep(max(wait, 0))
            data = body() if callable(body) else body
            response = await session.request(
                method, url, headers=headers, data=data, allow_redirects=False, ssl=tls, proxy=_proxy(url)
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


def _proxy(url: URL) -> str | None:
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or is_loopback(url) or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    scheme, rest = proxy.strip().split("://", 1) if "://" in proxy else ("http", proxy.strip())
    login, at, host = rest.rpartition("@")
    try:  # People leave a # or a / in a password as it is, and aiohttp's error for that would show it.
        if URL(f"{scheme}://{host}").host:
            return f"{scheme}://{urllib.parse.quote(urllib.parse.unquote(login), safe=':')}{at}{host}"
    except ValueError:
        pass
    raise PullError(f"{url.scheme}_proxy is not an address such as http://proxy.example.org:3128")


def _retry_after(header: str, default: float) -> float:
    try:
        if header.strip().isdecimal():
            return float(header)
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return default


class Repository:
    def __init__(
        self,
        transport: Transport,
        session: aiohttp.ClientSession,
        endpoint: Endpoint,
        logins: Sequence[Login],
        actions: str = "pull",
    ) -> None:
        self._transport, self._session, self._endpoint = transport, session, endpoint
        self._scope = f"repository:{endpoint.repository}:{actions}"
        self._logins: list[Login | None] = [*logins, None]
        self._authorization: dict[str, str] = {}

    async def current_digest(self, version: str) -> str | None:
        """Uses HEAD, which Docker Hub does not count against its limit on pulls."""
        async with await self._authorized("HEAD", self._url(f"manifests/{version}"), _ACCEPT) as response:
            if response.status == 429:
                raise await _refusal(response)
            return response.headers.get("Docker-Content-Digest") if response.ok else None

    async def manifest(self, version: str) -> bytes:
        data = await _body(await self._demand("GET", self._url(f"manifests/{version}"), _ACCEPT))
        return oci.verified(data, version) if ":" in version else data

    async def document(self, digest: str) -> bytes:
        return oci.verified(await _body(await self.blob(digest)), digest)

    async def blob(self, digest: str, start: int = 0) -> aiohttp.ClientResponse:
        """The server may ignore `start`."""
        return await self._demand("GET", self._url(f"blobs/{digest}"), {"Range": f"bytes={start}-"} if start else {})

    async def put_blob(self, blob: oci.Descriptor, content: Body) -> None:
        """Sends nothing if the repository has it."""
        async with await self._authorized("HEAD", self._url(f"blobs/{blob.digest}"), {}) as response:
            if response.ok:
                return
        async with await self._demand("POST", self._url("blobs/uploads/"), {}) as response:
            location = response.headers.get("Location", "")
            place = response.url.join(
                URL(f"{location}{'&' if '?' in location else '?'}digest={blob.digest}", encoded=True)
            )
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(blob.size)}
        (await self._demand("PUT", place, headers, content)).release()

    async def put_manifest(self, tag: str, manifest: bytes) -> None:
        (await self._demand("PUT", self._url(f"manifests/{tag}"), {"Content-Type": oci.MANIFEST}, manifest)).release()

    def _url(self, path: str) -> URL:
        url = self._endpoint.api / self._endpoint.repository / path
        return url.with_query(ns=self._endpoint.mirrored) if self._endpoint.mirrored else url

    async def _demand(
        self, method: str, url: URL, headers: dict[str, str], body: Body = None
    ) -> aiohttp.ClientResponse:
        response = await self._authorized(method, url, headers, body)
        if response.status >= 300:
            raise await _refusal(response)
        return response

    async def _authorized(
        self, method: str, url: URL, headers: dict[str, str], body: Body = None
    ) -> aiohttp.ClientResponse:
        """Tries each login in turn when challenged, which also replaces a token that has expired."""

        async def ask(url: URL, authorization: dict[str, str]) -> aiohttp.ClientResponse:
            return await self._transport.request(self._session, method, url, headers | authorization, body)

        def is_own(url: URL) -> bool:
            return url.origin() == self._endpoint.api.origin()

        response = await ask(url, self._authorization if is_own(url) else {})
        if response.status == 401 and is_own(response.url):
            challenged = response
            for login in self._logins:
                if answer := await self._answer(challenged, login, self._scope):
                    response.release()
                    self._authorization = answer
                    response = await ask(challenged.url, answer)
                    if response.status not in (401, 403) or not is_own(response.url):
                        break
        # A host that a redirect led to gets no password, but may hand out tokens to anyone, as registry.k8s.io's do.
        if response.status == 401 and not is_own(response.url):
            named = _REPOSITORY_IN_PATH.search(response.url.path)
            if answer := await self._answer(response, None, f"repository:{named[1]}:pull" if named else ""):
                response.release()
                response = await ask(response.url, answer)
        return response

    async def _answer(self, refusal: aiohttp.ClientResponse, login: Login | None, scope: str) -> dict[str, str] | None:
        challenge = refusal.headers.get("WWW-Authenticate", "")
        if not challenge.lower().startswith("bearer"):
            return {"Authorization": login.basic} if login else None
        fields = {name.lower(): quoted or bare for name, quoted, bare in _CHALLENGE_FIELD.findall(challenge)}
        realm = URL(fields.get("realm", ""))
        if realm.scheme not in ("https", refusal.url.scheme):
            raise PullError(f"it asks for a login at {str(realm)!r}, which is not an HTTPS address")
        # A proxy may know the repository under another name, which its challenge gives.
        scopes = list(dict.fromkeys((*fields.get("scope", "").split(), *scope.split())))
        service = fields.get("service", "")
        if login and login.identity_token:
            form = {"service": service, "scope": " ".join(scopes), "client_id": "hpk"}
            form |= {"grant_type": "refresh_token", "refresh_token": login.identity_token}
            response = await self._transport.request(self._session, "POST", realm, {}, form)
        else:
            headers = {"Authorization": login.basic} if login else {}
            url = realm.update_query({"service": service, "scope": scopes})
            response = await self._transport.request(self._session, "GET", url, headers)
        if response.status in (400, 401, 403):
            response.release()
            return None
        if not response.ok:
            raise await _refusal(response)
        grant = oci.read(_Grant, await _body(response), "the registry's token")
        return {"Authorization": f"Bearer {grant.token or grant.access_token}"}


async def logins_for(endpoint: Endpoint, reference: Reference, secrets: Sequence[Login]) -> tuple[list[Login], str]:
    """The logins to try, and a remark for the error if a file or a helper failed. A mirror gets the registry's too."""
    host = registry_name(endpoint.api.raw_authority)
    places = dict.fromkeys(((host, endpoint.repository), (reference.registry, reference.repository)))
    stored, problems = await in_thread(credentials.from_home, list(dict.fromkeys(host for host, _ in places)))
    logins = [login for place in places for login in credentials.matching((*secrets, *stored), *place)]
    return list(dict.fromkeys(logins)), "".join(f" ({problem})" for problem in problems)


def explain(error: Exception, endpoint: Endpoint) -> str:
    host = endpoint.api.authority
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"{error.certificate_error} (name the site's authority in images.ca_file)"
    if isinstance(error, aiohttp.ClientSSLError):
        return f'no TLS there (for plain HTTP, set images.mirrors={{"{host}": "http://{host}"}})'
    if isinstance(error, aiohttp.ClientResponseError):  # its own text would show a proxy's password
        return f"{error.status} {error.message}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect to {error.host}:{error.port}: {error.os_error.strerror or error.os_error}"
    return "no answer in time" if isinstance(error, TimeoutError) else str(error)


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
    logins = "imagePullSecrets if the image is private" if response.method in ("GET", "HEAD") else "your login"
    hint = f" (check the name, and {logins})" if response.status in (401, 403) else ""
    return PullError(f"{response.status} {response.reason}{detail}{hint}")
