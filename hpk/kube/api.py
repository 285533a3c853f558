"""An asynchronous client of the API server. One function owns URLs, credentials and errors."""

import contextlib
import json
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, Self, cast

import aiohttp

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.base.threads import Refreshed
from hpk.kube.kubeconfig import load_credentials

MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
WATCH_SECONDS = 300


class ApiError(HpkError):
    """`status` is the HTTP status, or 0 if the server did not answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def path_of(resource: str, namespace: str = "", name: str = "") -> str:
    """The URL path of a resource, written as "pods" or as "discovery.k8s.io/v1/endpointslices"."""
    group, _, plural = resource.rpartition("/")
    parts = [f"/apis/{group}" if group else "/api/v1", namespace and f"namespaces/{namespace}", plural, name]
    return "/".join(filter(None, parts))


class Api:
    """Use with `async with`. It never goes through a proxy."""

    def __init__(self, kubeconfig: Path) -> None:
        self.credentials = load_credentials(kubeconfig)
        self._renewed_headers = Refreshed(self.credentials.headers)

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=self.credentials.tls, limit=0))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        params: Mapping[str, str] | None = None,
        content_type: str = "application/json",
        timeout: float = 30,
    ) -> Json:
        async with self._send(method, path, body, params, content_type, timeout) as response:
            return cast(Json, json.loads(await response.read()))

    async def get(self, path: str) -> Json | None:
        """Returns None if there is no such object."""
        try:
            return await self.request("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def watch(self, path: str, params: Mapping[str, str]) -> AsyncIterator[Json]:
        """Yield events until the server ends the watch."""
        params = {**params, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(WATCH_SECONDS)}
        async with self._send("GET", path, None, params, "application/json", WATCH_SECONDS + 30) as response:
            pending = b""
            async for chunk in response.content.iter_any():  # readline() would fail on large events.
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
                    yield event

    @contextlib.asynccontextmanager
    async def _send(
        self, method: str, path: str, body: Any, params: Mapping[str, str] | None, content_type: str, timeout: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            login = await self._renewed_headers.get() if self.credentials.token_file else self.credentials.headers()
            async with self._session.request(
                method,
                self.credentials.server + path,
                params=params,
                data=None if body is None else json.dumps(body).encode(),
                headers={"Content-Type": content_type, "User-Agent": "hpk", **login},
                server_hostname=self.credentials.server_name,
                timeout=aiohttp.ClientTimeout(total=timeout),
            ) as response:
                if response.status >= 300:
                    raise ApiError(response.status, _message(await response.text(errors="replace")))
                yield response
        except (aiohttp.ClientError, OSError, json.JSONDecodeError) as error:
            problem = str(error) or "timed out"
            raise ApiError(0, f"no answer from the API server at {self.credentials.server}: {problem}") from error


def _message(text: str) -> str:
    try:
        return str(json.loads(text)["message"])
    except (ValueError, KeyError, TypeError):
        return text.strip()
