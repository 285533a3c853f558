import time

import pytest

from hpk.base.times import timestamp
from hpk.kube.api import ApiError
from hpk.kubelet.inputs.tokens import Tokens
from tests.unit.pods import container, pod

VOLUME = {"name": "v", "projected": {"sources": [{"serviceAccountToken": {"path": "t", "expirationSeconds": 600}}]}}
POD = pod(container(volumeMounts=[{"name": "v", "mountPath": "/v"}]), volumes=[VOLUME])


class Issuer:
    now, down = 1000, False

    async def request(self, method, path, body):
        if self.down:
            raise ApiError(0, "down")
        expiry = timestamp(self.now + body["spec"]["expirationSeconds"])
        return {"status": {"token": f"from {self.now}", "expirationTimestamp": expiry}}


async def test_a_token_is_renewed_at_four_fifths_of_its_life_and_kept_through_an_outage(monkeypatch):
    issuer = Issuer()
    monkeypatch.setattr(time, "time", lambda: issuer.now)
    tokens, seen = Tokens(issuer), []
    for issuer.now, issuer.down in ((1000, False), (1479, False), (1480, True), (1490, False)):
        seen += (await tokens.current(POD)).values()
    assert seen == ["from 1000", "from 1000", "from 1000", "from 1490"]
    assert tokens.renew_at == 1970
    issuer.down = True
    with pytest.raises(ApiError):
        await Tokens(issuer).current(POD)
