import asyncio
import json
import logging
from pathlib import Path

import aiohttp
import pytest

from hpk.kubelet.server import auth, usage
from tests.unit.streams.rig import Rig

PATHS = ["/healthz", "/pods", "/metrics", "/stats/summary", "/containerLogs/ns/p/main", "/exec/ns/p/main", "/nothing"]
METRICS = "/apis/metrics.k8s.io/v1beta1"


def bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


async def test_nobody_gets_in_without_credentials(rig: Rig) -> None:
    for path in (*PATHS, METRICS):
        assert await rig.get(path, None) == (401, b"Unauthorized")
        assert await rig.get(path, None, headers={"X-Remote-User": "admin", **bearer("bad")}) == (401, b"Unauthorized")
    assert rig.api.reviews == [{"token": "bad"}]
    with pytest.raises(aiohttp.ClientError):
        await rig.get("/healthz", "link-agent")


async def test_the_api_server_decides_for_all_but_its_own_masters(rig: Rig) -> None:
    assert await rig.get("/healthz") == (200, b"ok") and not rig.api.reviews
    for caller, headers in ("viewer", {}), (None, bearer("good")):
        statuses = {path: (await rig.get(path, caller, headers=headers))[0] for path in PATHS}
        assert statuses == dict.fromkeys(PATHS, 403) | {"/metrics": 200}
    assert b"verb=create, resource=nodes, subresource(s)=[proxy]" in (await rig.get("/exec/ns/p/main", "viewer"))[1]


async def test_the_aggregator_gets_metrics_and_nothing_else(rig: Rig) -> None:
    assert (await rig.get(METRICS, "front-proxy-client"))[0] == 200
    assert (await rig.get("/pods", "front-proxy-client"))[0] == 404
    assert (await rig.get(METRICS, "impostor"))[0] == 403


async def test_when_joined_even_masters_are_reviewed(tmp_path: Path) -> None:
    async with Rig(tmp_path, joined=True) as rig:
        await rig.start()
        assert (await rig.get("/pods"))[0] == 403
        assert rig.api.reviews[0]["groups"] == ["system:masters", "system:authenticated"]
        assert rig.api.reviews[0]["resourceAttributes"]["name"] == "hpk-kubelet"


async def test_made_up_tokens_do_not_flood_the_api_server(rig: Rig, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(auth, "TOKEN_REVIEWS_A_SECOND", 0)
    assert (await rig.get("/pods", None, headers=bearer("new")))[0] == 429 and not rig.api.reviews
    assert (await rig.get("/pods"))[0] == 200


async def test_junk_requests_leave_no_trace_in_the_log(rig: Rig, caplog: pytest.LogCaptureFixture) -> None:
    for junk in (b"\0\1\2\r\n\r\n", b"GET / HTTP/1.1\r\nbad header\r\n\r\n", b"OPTIONS * HTTP/1.0\r\n\r\n"):
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.port, ssl=rig.tls(None))
        writer.write(junk)
        assert b" 40" in await reader.readline()
        writer.close()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_usage_comes_from_the_agent(rig: Rig, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(usage, "LEAST_WINDOW", 0.05)
    process = await rig.container("exec sleep 600")
    samples = iter([(1, 0), (3, 5 << 20)])
    monkeypatch.setattr(process, "usage", lambda: next(samples, (3, 5 << 20)))
    (pod,) = json.loads((await rig.get(f"{METRICS}/namespaces/ns/pods"))[1])["items"]
    used = pod["containers"][0]["usage"]
    assert used["memory"] == "5120Ki"
    assert float(used["cpu"][:-1]) / 1e9 * float(pod["window"][:-1]) == pytest.approx(2, rel=0.05)
    assert json.loads((await rig.get(f"{METRICS}/nodes/hpk-kubelet"))[1])["usage"]["memory"] == "5120Ki"
    assert json.loads((await rig.get(f"{METRICS}/namespaces/other/pods/p"))[1])["reason"] == "NotFound"
    text = (await rig.get("/metrics/resource"))[1].decode()
    assert 'container_cpu_usage_seconds_total{container="main",namespace="ns",pod="p"} 3.0 ' in text
    assert "node_cpu_usage_seconds_total 2.0 " in text
    summary = json.loads((await rig.get("/stats/summary"))[1])
    assert summary["pods"][0]["memory"]["workingSetBytes"] == 5 << 20
