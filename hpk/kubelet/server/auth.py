"""Who calls the kubelet's port, and whether they may. The rules are a real kubelet's, with no anonymous access."""

import asyncio
import hashlib
import json
import ssl
import time
from collections.abc import Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from hpk.base.records import Json
from hpk.kube.api import ApiError
from hpk.kubelet.dependencies import Dependencies
from hpk.link.tls import TlsIdentity

ALLOWED_SECONDS, DENIED_SECONDS = 60, 10  # how long the API server's answer is kept
MAX_ANSWERS = 1024
TOKEN_REVIEWS_A_SECOND = 20  # Anyone can make up tokens, and each costs the API server a review.

_TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
_SUBRESOURCES = {"metrics": ["metrics"], "stats": ["stats"], "pods": ["pods", "proxy"], "healthz": ["healthz", "proxy"]}
_CHANGE_THINGS = {"exec", "attach", "portForward"}  # These need "create", even when a WebSocket asks with GET.


class AccessControl:
    def __init__(self, deps: Dependencies, admit: Callable[[asyncio.BaseTransport], None]) -> None:
        """`admit` hears of each connection whose caller has authenticated."""
        self._deps, self._admit = deps, admit
        folder = deps.folder
        aggregators = [] if deps.info.joined else [folder.certificate("front-proxy-ca")]
        files = folder.certificate("kubelet"), folder.key("kubelet"), folder.certificate("ca"), *aggregators
        self.identity = TlsIdentity(*files, server=True, optional=True)
        self._aggregator_issuers = [_subject(authority) for authority in aggregators]
        self._answers: dict[bytes, tuple[float, Json]] = {}
        self._second = self._reviews = 0

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        transport = request.transport
        if transport is None:
            raise web.HTTPUnauthorized(text="Unauthorized")
        certificate = transport.get_extra_info("peercert")
        section = request.path.split("/")[1] if "/" in request.path else ""
        if certificate and certificate["issuer"] in self._aggregator_issuers:
            # This is the API server's aggregator, which has authorized its own caller already.
            self._admit(transport)
            if section != "apis":
                raise web.HTTPNotFound()
            return await handler(request)
        try:
            user = _certified(certificate) if certificate else await self._token_holder(request)
            self._admit(transport)
            await self._authorize(user, section)
        except ApiError as error:
            raise web.HTTPServiceUnavailable(text=f"cannot check the caller's credentials: {error}") from error
        return await handler(request)

    async def _token_holder(self, request: web.Request) -> Json:
        scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
        if scheme.lower() == "bearer" and token.strip() and token.isascii():
            answer = await self._review(_TOKEN_REVIEWS, {"token": token.strip()})
            if answer.get("authenticated"):
                user = answer["user"]
                return {"user": user["username"], **{key: user.get(key) for key in ("uid", "groups", "extra")}}
        raise web.HTTPUnauthorized(text="Unauthorized")

    async def _authorize(self, user: Json, section: str) -> None:
        if not self._deps.info.joined and "system:masters" in (user["groups"] or ()):
            return
        verb = "create" if section in _CHANGE_THINGS else "get"
        subresources = _SUBRESOURCES.get(section, ["proxy"])
        node = {"verb": verb, "version": "v1", "resource": "nodes", "name": self._deps.info.settings.node.name}
        for subresource in subresources:
            spec = {**user, "resourceAttributes": {**node, "subresource": subresource}}
            if (await self._review(_ACCESS_REVIEWS, spec)).get("allowed"):
                return
        asked = f"user={user['user']}, verb={verb}, resource=nodes, subresource(s)=[{' '.join(subresources)}]"
        raise web.HTTPForbidden(text=f"Forbidden ({asked})")

    async def _review(self, path: str, spec: Json) -> Json:
        key = hashlib.sha256(json.dumps(spec).encode()).digest()
        expiry, answer = self._answers.get(key, (0.0, {}))
        if expiry < time.monotonic():
            if path == _TOKEN_REVIEWS:
                self._count_token_review()
            answer = (await self._deps.api.request("POST", path, {"spec": spec}, timeout=10))["status"]
            seconds = ALLOWED_SECONDS if answer.get("allowed") or answer.get("authenticated") else DENIED_SECONDS
            self._answers[key] = time.monotonic() + seconds, answer
            if len(self._answers) > MAX_ANSWERS:
                del self._answers[next(iter(self._answers))]
        return answer

    def _count_token_review(self) -> None:
        second = int(time.monotonic())
        self._second, self._reviews = second, self._reviews + 1 if second == self._second else 1
        if self._reviews > TOKEN_REVIEWS_A_SECOND:
            raise web.HTTPTooManyRequests(text="too many unknown tokens; try again", headers={"Retry-After": "1"})


def _subject(authority: Path) -> object:
    store = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    store.load_verify_locations(authority)
    return store.get_ca_certs()[0]["subject"]


def _certified(certificate: Json) -> Json:
    fields = [field for part in certificate["subject"] for field in part]
    name = dict(fields).get("commonName")
    if not name:
        raise web.HTTPUnauthorized(text="Unauthorized")
    groups = [value for key, value in fields if key == "organizationName"]
    return {"user": name, "groups": [*groups, "system:authenticated"]}
