"""The trial pod: a real container with an emptyDir, a Secret and DNS, which asks Slurm for what a default pod does.

It runs in a temporary cluster, which also shows that a control plane starts on this host. If the user's cluster is
running with the same settings, the pod runs there instead, since a login node may have no room for a second one.
"""

import asyncio
import contextlib
import os
import subprocess
import time
from collections.abc import AsyncIterator
from ipaddress import IPv4Address

from hpk.base.backoff import Backoff
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.commands.doctor.finding import FaultError
from hpk.commands.doctor.image import write_archive
from hpk.commands.doctor.login import AS_JOB
from hpk.commands.home import Home
from hpk.commands.launch import start_options, tools_for
from hpk.commands.outcome import STUCK, is_over
from hpk.commands.progress import detail
from hpk.commands.workloads import why
from hpk.config.settings import Settings
from hpk.controlplane import temporary
from hpk.controlplane.lease import StopRequest
from hpk.controlplane.ready import Readiness
from hpk.controlplane.start import start
from hpk.core.request.annotations import JOB_ID, PREFIX
from hpk.images.store import ImageStore
from hpk.kube.api import Api, ApiError, path_of
from hpk.model.flags import Flags, join_flags
from hpk.state.files import remove_tree

NAME = "hpk-doctor"
QUICKER = "Try a quicker partition, as in `hpk doctor --partition=debug`, or a longer --timeout."
_NO_DNS = "no DNS"
_SCRIPT = f"""
echo written >/work/file && [[ $(</work/file) == written ]] || {{ echo "its emptyDir cannot be written"; exit 1; }}
[[ $(</secret/word) == mounted ]] || {{ echo "its Secret cannot be read"; exit 1; }}
until getent ahostsv4 kubernetes.default.svc.cluster.local.; do
    ((SECONDS < DNS_PATIENCE)) || {{ echo {_NO_DNS} >/dev/termination-log; break; }}
    read -rt 0.5 <> <(:)  # The image has no sleep.
done
exit 0
"""


@frozen
class TrialResult:
    job: str
    has_dns: bool


@frozen
class Trial:
    home: Home
    settings: Settings
    flags: Flags | None  # None runs the pod on this host
    address: str  # this host's, as the probe job reached it; empty if it did not
    timeout: float

    def run(self) -> TrialResult:
        """Raises FaultError unless the pod succeeds."""
        return asyncio.run(self._run(f"{NAME}-{os.urandom(4).hex()}"))

    async def _run(self, name: str) -> TrialResult:
        async with self._image(name) as image, self._cluster() as api:
            try:
                await self._create(api, name, image)
                return _result(await self._await_end(api, name))
            except ApiError as error:
                raise FaultError("Trial pod", str(error), "See `hpk status`, if your cluster is running.") from error
            finally:
                with contextlib.suppress(ApiError):
                    await api.request("DELETE", path_of("pods", name), params={"gracePeriodSeconds": "1"})
                    await api.request("DELETE", path_of("namespaces", name=name))

    @contextlib.asynccontextmanager
    async def _image(self, name: str) -> AsyncIterator[str]:
        """Yields its path. It is converted as any image is, in a store of its own."""
        folder = self.home.cluster.root / f".{name}"
        folder.mkdir(mode=0o700)
        try:
            try:
                write_archive(folder / "image.tar")
                tools = tools_for(self.home, self.settings.tools.programs)
                store = ImageStore(folder / "images", tools, self.settings)
                stored = await asyncio.wait_for(store.import_file(folder / "image.tar"), self.timeout)
            except (HpkError, OSError, subprocess.TimeoutExpired) as error:
                advice = "Where the login node has limits, set images.convert_as_job=true."
                raise FaultError("Trial image", str(error) or "it was not converted in time", advice) from error
            yield stored[0].image.path
        finally:
            remove_tree(folder)

    @contextlib.asynccontextmanager
    async def _cluster(self) -> AsyncIterator[Api]:
        if self._own_cluster_serves():
            async with Api(self.home.cluster.kubeconfig) as api:
                yield api
            return
        folder = temporary.new_folder(self.home.runs, "doctor")
        cluster = self.settings.cluster.model_copy(update={"address": self.settings.cluster.address or self._reached()})
        settings = self.settings.model_copy(update={"cluster": cluster})
        # The deadline ends the cluster even if this process is killed.
        request = StopRequest(deadline=time.time() + cluster.start_timeout + self.timeout + 60)
        try:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    options = start_options(self.home, settings, "local" if self.flags is None else "slurm")
                    info = start(folder, options, request=request)
                    api = await stack.enter_async_context(Api(folder.kubeconfig))
                    ready = Readiness(folder, info, api)
                    for part in (ready.api_server, ready.controllers, ready.dns, ready.node):
                        await part()
                except (HpkError, OSError) as error:
                    text = f"it does not start on this host: {' '.join(str(error).split())}"
                    raise FaultError("Control plane", text, f"{AS_JOB} `hpk doctor` then uses that one.") from error
                yield api
        finally:
            patience = time.monotonic() + 120
            temporary.dispose(folder, lambda: time.monotonic() > patience)

    def _reached(self) -> IPv4Address | None:
        return IPv4Address(self.address) if self.address else None

    def _own_cluster_serves(self) -> bool:
        try:
            info = self.home.running()
        except HpkError:
            return False
        same = info.settings.model_dump(exclude={"cluster"}) == self.settings.model_dump(exclude={"cluster"})
        return same and info.backend == ("local" if self.flags is None else "slurm")

    async def _create(self, api: Api, name: str, image: str) -> None:
        await api.request("POST", path_of("namespaces"), {"metadata": {"name": name}})
        await api.request(
            "POST", path_of("secrets", name), {"metadata": {"name": NAME}, "stringData": {"word": "mounted"}}
        )
        await api.request("POST", path_of("serviceaccounts", name), {"metadata": {"name": NAME}})
        pod = default_pod(self.flags or {})
        pod["spec"] |= {
            "serviceAccountName": NAME,
            "automountServiceAccountToken": False,
            "volumes": [{"name": "work", "emptyDir": {}}, {"name": "secret", "secret": {"secretName": NAME}}],
        }
        pod["spec"]["containers"][0] |= {
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["/bin/bash", "-c", _SCRIPT],
            "env": [{"name": "DNS_PATIENCE", "value": "30" if self.address else "0"}],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": volume, "mountPath": f"/{volume}"} for volume in ("work", "secret")],
        }
        await api.request("POST", path_of("pods", name), pod)

    async def _await_end(self, api: Api, namespace: str) -> Json:
        began, pauses, shown = time.monotonic(), Backoff(0.1, 2, 1.1), ""
        while True:
            pod = await api.request("GET", path_of("pods", namespace, NAME))
            reason, message = why(pod)
            if is_over(pod) or reason in STUCK:
                return pod
            waited, state = time.monotonic() - began, pod["status"].get("message") or message or reason
            if waited > self.timeout:
                raise FaultError("Trial pod", f"it did not finish in time: {state or 'no status'}", QUICKER)
            if waited > 10 and state != shown:
                detail(f"trial pod: {(shown := state)}")
            await asyncio.sleep(pauses.next())


def default_pod(flags: Flags, gpus: int = 0) -> Json:
    """A pod that asks for nothing but these, as a job of its own."""
    annotations = {f"{PREFIX}pool": "none"} | ({f"{PREFIX}flags": join_flags(flags)} if flags else {})
    container = {"name": "main", "resources": {"limits": {"nvidia.com/gpu": str(gpus)} if gpus else {}}}
    return {
        "metadata": {"name": NAME, "annotations": annotations},
        "spec": {"restartPolicy": "Never", "containers": [container]},
    }


def _result(pod: Json) -> TrialResult:
    if pod["status"]["phase"] != "Succeeded":
        reason, message = why(pod)
        advice = (
            f"docs/troubleshooting.md explains {reason}. `hpk doctor --fix` looks for settings that the site takes."
        )
        raise FaultError("Trial pod", f"it did not run: {reason}: {' '.join(message.split())}", advice)
    ending = pod["status"]["containerStatuses"][0]["state"]["terminated"]
    return TrialResult(pod["metadata"]["annotations"].get(JOB_ID, ""), _NO_DNS not in ending.get("message", ""))
