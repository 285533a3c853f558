"""HTTP requests to registries: proxies, the site's authorities, redirects, and waiting when asked to."""

import asyncio
import contextlib
import email.utils
import os
import ssl
import time
import urllib.request
from pathlib import Path

import aiohttp
from yarl import URL

from hpk.images.errors import PullError

_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")
_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_REDIRECTS, _MAX_REDIRECTS = (301, 302, 303, 307, 308), 10
_BUSY, _ATTEMPTS = (429, 500, 502, 503, 504), 3
_LONGEST_WAIT = 10  # seconds; longer waits are left to the caller's back-off
_LONGEST_EMBARGO = 3600


class Transport:
    """Outlives single pulls, so that a host's Retry-After holds for all of them."""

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
        self._tls = self._tls or await asyncio.to_thread(_trust, self._ca_file)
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
