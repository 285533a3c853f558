"""One pod's service-account tokens, renewed as a kubelet renews them."""

import time

from hpk.base.records import Json
from hpk.base.times import seconds_of
from hpk.core.podspec.sources import TokenKey, token_keys
from hpk.kube.api import Api, ApiError, path_of

RENEW_AT = 0.8  # of a token's life
LONGEST_USE = 24 * 3600
RETRY = 10


class Tokens:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._tokens: dict[TokenKey, str] = {}
        self._due: dict[TokenKey, float] = {}

    @property
    def renew_at(self) -> float | None:
        return min(self._due.values(), default=None)

    async def current(self, pod: Json) -> dict[TokenKey, str]:
        """Raises ApiError only if there is no older token to go on with."""
        for key in token_keys(pod):
            if time.time() >= self._due.get(key, 0):
                try:
                    await self._issue(pod, key)
                except ApiError:
                    if key not in self._tokens:
                        raise
                    self._due[key] = time.time() + RETRY
        return self._tokens

    async def _issue(self, pod: Json, key: TokenKey) -> None:
        (audience, lifetime), about = key, pod["metadata"]
        account = path_of("serviceaccounts", about["namespace"], pod["spec"].get("serviceAccountName", "default"))
        spec = {
            "audiences": [audience] if audience else [],
            "expirationSeconds": lifetime,
            "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": about["name"], "uid": about["uid"]},
        }
        issued = (await self._api.request("POST", f"{account}/token", {"spec": spec}))["status"]
        now = time.time()
        self._tokens[key] = issued["token"]
        life = seconds_of(issued["expirationTimestamp"]) - now
        self._due[key] = now + min(max(life * RENEW_AT, RETRY), LONGEST_USE)
