"""A registry on loopback that asks for logins, redirects and misbehaves on demand."""

import base64
from collections.abc import Awaitable, Callable

from aiohttp import web

from hpk.images.oci import digest_of
from tests.images.tiny import Tiny

Fault = Callable[[web.Request, bytes], Awaitable[web.StreamResponse]]


class Registry:
    def __init__(self) -> None:
        self.host = ""
        self.login = ""  # user:password
        self.scheme = "Bearer"
        self.token = "first"
        self.repository = "team/app"  # the one that tokens are for
        self.anonymous = False  # anyone gets a token, and needs one
        self.requests: list[web.Request] = []
        self.faults: dict[str, list[Fault]] = {}  # for a tag or a digest, what answers its next requests
        self.content: dict[str, bytes] = {}
        self.app = web.Application()
        self.app.router.add_get("/token", self._grant)
        self.app.router.add_get("/v2/{repository:.+}/{kind}/{key}", self._serve)
        self.app.router.add_post("/v2/{repository:.+}/blobs/{key:uploads/}", self._serve)
        self.app.router.add_put("/v2/{repository:.+}/{kind}/{key}", self._serve)

    def add(self, image: Tiny, tag: str = "1") -> str:
        self.content |= image.blobs | {tag: image.blobs[image.top["digest"]]}
        return f"{self.host}/team/app:{tag}"

    def gets(self, key: str) -> int:
        return sum(request.method == "GET" and request.match_info["key"] == key for request in self.requests)

    @property
    def _basic(self) -> str:
        return f"Basic {base64.b64encode(self.login.encode()).decode()}"

    async def _grant(self, request: web.Request) -> web.Response:
        assert request.query["scope"].removesuffix(",push") == f"repository:{self.repository}:pull"
        if request.headers.get("Authorization") != (None if self.anonymous else self._basic):
            return web.Response(status=401)
        return web.json_response({"token": self.token})

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        self.requests.append(request)
        expected = f"Bearer {self.token}" if self.scheme == "Bearer" else self._basic
        if (self.login or self.anonymous) and request.headers.get("Authorization") != expected:
            challenge = f'{self.scheme} realm="{request.url.origin()}/token",service="test"'
            return web.Response(status=401, headers={"WWW-Authenticate": challenge})
        key = request.match_info["key"]
        if request.method == "POST":
            return web.Response(status=202, headers={"Location": "session?state=a%3D"})
        if request.method == "PUT":
            return await self._store(request, request.query.get("digest", key))
        if key not in self.content:
            return web.json_response({"errors": [{"message": "manifest unknown"}]}, status=404)
        data = self.content[key]
        if self.faults.get(key):
            return await self.faults[key].pop(0)(request, data)
        start = request.http_range.start or 0
        headers = {"Docker-Content-Digest": digest_of(data)}
        return web.Response(body=data[start:], status=206 if start else 200, headers=headers)

    async def _store(self, request: web.Request, key: str) -> web.StreamResponse:
        data = await request.read()
        if self.faults.get(key):
            return await self.faults[key].pop(0)(request, data)
        self.content[key] = self.content[digest_of(data)] = data
        return web.Response(status=201)


def answer(status: int, body: bytes = b"", **headers: str) -> Fault:
    async def fault(request: web.Request, data: bytes) -> web.Response:
        return web.Response(status=status, body=body, headers={k.replace("_", "-"): v for k, v in headers.items()})

    return fault


def cut_after(count: int) -> Fault:
    """Honours Range."""

    async def fault(request: web.Request, data: bytes) -> web.StreamResponse:
        start = request.http_range.start or 0
        headers = {"Content-Length": str(len(data) - start), "Content-Range": f"bytes {start}-{len(data) - 1}/*"}
        response = web.StreamResponse(status=206, headers=headers)
        await response.prepare(request)
        await response.write(data[start : start + count])
        assert request.transport
        request.transport.close()
        return response

    return fault


async def cut_short(request: web.Request, data: bytes) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Length": str(len(data))})
    await response.prepare(request)
    await response.write(data[: len(data) // 2])
    assert request.transport
    request.transport.close()
    return response
