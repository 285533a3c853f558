"""For each Factoring, runs a pod and copies its answer into the object's status."""

import os
import ssl
from pathlib import Path

import aiohttp
import kopf

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
API = f"https://{os.environ['KUBERNETES_SERVICE_HOST']}:{os.environ['KUBERNETES_SERVICE_PORT']}"


async def call(method: str, path: str, body: dict) -> None:
    headers = {
        "Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}",
        "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
    }
    tls = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
    async with aiohttp.ClientSession(headers=headers) as session:
        response = await session.request(method, API + path, json=body, ssl=tls)
        if response.status not in (404, 409):  # gone already, or made already
            response.raise_for_status()


@kopf.on.startup()
def configure(settings: kopf.OperatorSettings, **_) -> None:
    settings.scanning.disabled = True
    settings.admission.server = kopf.WebhookServer(
        addr="0.0.0.0", port=9443, certfile="/tls/tls.crt", pkeyfile="/tls/tls.key"
    )


@kopf.on.validate("example.hpk.io", "factorings", id="check")
def check(spec, **_) -> None:
    if spec["number"] < 2:
        raise kopf.AdmissionError(f"{spec['number']} has no prime factors")


@kopf.on.create("example.hpk.io", "factorings")
async def start(name, namespace, spec, **_) -> None:
    script = f"factor {spec['number']} | cut -d' ' -f2- >/dev/termination-log"
    container = {"name": "main", "image": "busybox:1.36", "command": ["sh", "-c", script]}
    pod = {
        "metadata": {"name": f"factoring-{name}", "labels": {"factoring": name}},
        "spec": {"restartPolicy": "Never", "containers": [container]},
    }
    kopf.append_owner_reference(pod)
    await call("POST", f"/api/v1/namespaces/{namespace}/pods", pod)


@kopf.on.event("v1", "pods", labels={"factoring": kopf.PRESENT}, field="status.phase", value="Succeeded")
async def finish(labels, namespace, status, **_) -> None:
    factors = status["containerStatuses"][0]["state"]["terminated"]["message"].strip()
    path = f"/apis/example.hpk.io/v1/namespaces/{namespace}/factorings/{labels['factoring']}"
    await call("PATCH", path, {"status": {"factors": factors}})
