"""Fetches a file: through the site's proxy, trusting the site's CAs, resuming, and checking the hash."""

import base64
import hashlib
import http.client
import os
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from hpk.base.backoff import Backoff
from hpk.base.errors import HpkError

CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "CONDA_SSL_VERIFY")
# A Python that hpk brought along does not know where the distribution keeps its CAs.
SYSTEM_BUNDLES = ("/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/certs/ca-certificates.crt", "/etc/ssl/ca-bundle.pem")
ATTEMPTS = 4  # in a row that bring nothing
PAUSE = 0.5
TIMEOUT = 60
LARGEST = 1 << 30  # for a file whose size is not known


class Server:
    """A URL, perhaps with a user and password in it, or a folder. `variable` is how the user names another."""

    def __init__(self, location: str, variable: str) -> None:
        url = location if "://" in location else Path(location).expanduser().absolute().as_uri()
        parts = urllib.parse.urlsplit(url.rstrip("/"))
        if parts.scheme not in ("http", "https", "file"):
            raise HpkError(f"{variable} must be a folder or an http, https or file URL, not {parts.scheme}://")
        login, _, host = parts.netloc.rpartition("@")
        self.url, self._variable = parts._replace(netloc=host).geturl(), variable
        self._login = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        self._opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=_site_trust()))

    def fetch(self, name: str, path: Path, sha256: str, size: int = LARGEST) -> Path:
        """Returns `path` with the checked file in it, continuing from whatever an earlier try left there."""
        url, resumed = f"{self.url}/{name}", path.exists()
        if resumed and _sha256(path) == sha256:
            return path
        self._complete(url, path, size)
        if resumed and _sha256(path) != sha256:
            path.unlink()
            self._complete(url, path, size)
        if (seen := _sha256(path)) != sha256:
            path.unlink()
            raise HpkError(f"{url} is not the pinned package: its sha256 is {seen}, not {sha256}")
        return path

    def fetch_anew(self, name: str, path: Path) -> Path:
        """For a file that may change, and so has no hash."""
        path.unlink(missing_ok=True)
        self._complete(f"{self.url}/{name}", path, LARGEST)
        return path

    def _complete(self, url: str, path: Path, size: int) -> None:
        backoff, failures, furthest = Backoff(PAUSE, 3 * PAUSE), 0, 0
        while True:
            try:
                self._append(url, path, size)
                return
            except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError, ssl.SSLError) as e:
                failures = 0 if _size(path) > furthest else failures + 1
                furthest = max(furthest, _size(path))
                if isinstance(e, urllib.error.HTTPError) and e.code == 416 and path.exists():
                    path.unlink()  # What an earlier try left is longer than the file.
                elif failures >= ATTEMPTS or not _is_transient(e):
                    raise HpkError(f"cannot download {url}: {_explain(e, self._variable)}") from e
                time.sleep(backoff.next())

    def _append(self, url: str, path: Path, size: int) -> None:
        have = _size(path)
        if have >= size:
            return
        request = urllib.request.Request(url, headers={"User-Agent": "hpk"})
        if have:
            request.add_header("Range", f"bytes={have}-")
        if self._login:
            request.add_unredirected_header("Authorization", f"Basic {self._login}")
        with self._opener.open(request, timeout=TIMEOUT) as response:
            with path.open("ab" if response.status == 206 else "wb") as file:
                while file.tell() <= size and (data := response.read(1 << 16)):
                    file.write(data)
            # When it is read in pieces, a response whose connection was cut looks as if it had ended.
            if path.stat().st_size < size and (missing := getattr(response, "length", 0)):
                raise ConnectionError(f"the connection ended {missing} bytes early")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _site_trust() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the CAs of inspecting proxies often fail it
    named = (os.path.expanduser(os.environ.get(name, "").strip()) for name in CA_VARIABLES)
    for path in {*named, *SYSTEM_BUNDLES}:
        try:
            if os.path.isfile(path):
                context.load_verify_locations(cafile=path)
            elif os.path.isdir(path):
                context.load_verify_locations(capath=path)
        except OSError as error:
            raise HpkError(f"cannot read CA certificates from {path}: {error}") from error
    return context


def _is_transient(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code == 429 or error.code >= 500
    return not isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError | FileNotFoundError)


def _explain(error: Exception, variable: str) -> str:
    if isinstance(error, urllib.error.HTTPError):
        return f"the server answered {error.code} {error.reason}"
    reason = getattr(error, "reason", error)
    if isinstance(reason, ssl.SSLCertVerificationError):
        return f"{reason.verify_message}. If the site has a CA of its own, set SSL_CERT_FILE to its certificate"
    return (
        f"{reason}. Set https_proxy if the site has a proxy, {variable} to a mirror, "
        "or HPK_TOOLS to a folder that was installed on another machine"
    )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
