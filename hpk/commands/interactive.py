"""`hpk interactive`: makes a pod, says why it waits, attaches the terminal with kubectl, and deletes the pod."""

import asyncio
import contextlib
import math
import os
import re
import signal
import sys
from collections.abc import Callable

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.base.tasks import Alarm
from hpk.base.units import parse_quantity, parse_size
from hpk.commands.env import checked_name, variables
from hpk.commands.progress import detail, note, warn
from hpk.config.cluster import ClusterInfo
from hpk.core.status.pod import FINAL_PHASES
from hpk.kube.api import Api, ApiError, path_of
from hpk.kube.informer import Informer
from hpk.state.layout import ClusterFolder
from hpk.tools.paths import Tools

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
HOPELESS = ("InvalidImageName", "ErrImageNeverPull", "ImagePullBackOff", "CreateContainerConfigError")
STATUS_SECONDS = 150  # After a signal, the kubelet waits up to 2 minutes for Slurm's verdict.
LOST_SECONDS = 5
_ORDINARY_ENDS = ("Completed", "Error")
# What kubectl says if a brief command has ended before it could attach. Its output then comes from the log.
_TOO_LATE = re.compile(rb"error: (cannot attach a container|.*container not found \(|.*error attaching to container: )")


@frozen
class PodOptions:
    image: str
    argv: tuple[str, ...] = ()
    cpus: str = ""
    memory: str = ""
    gpus: int = 0
    time: str = ""
    flags: str = ""
    env: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()


def manifest(options: PodOptions, *, terminal: bool) -> Json:
    """With stdinOnce, the first client gets what was printed before it attached."""
    volumes = [_volume(f"volume-{number}", text) for number, text in enumerate(options.volumes)]
    term = [f"TERM={os.environ['TERM']}"] if terminal and os.environ.get("TERM") else []
    container = {
        "name": "main",
        "image": options.image.strip(),
        "command": list(map(_literal, options.argv)),
        "env": [{"name": name, "value": value} for name, value in dict(map(_variable, (*term, *options.env))).items()],
        "resources": {
            "requests": _given({"cpu": _cpus(options.cpus)}),
            "limits": _given({"memory": _memory(options.memory), "nvidia.com/gpu": str(options.gpus or "")}),
        },
        "volumeMounts": [mount for _, mount in volumes],
        "stdin": True,
        "stdinOnce": True,
        "tty": terminal,
    }
    annotations = _given({"slurm-job.hpk.io/time": options.time, "slurm-job.hpk.io/flags": options.flags})
    return {
        "metadata": {"generateName": "interactive-", "annotations": annotations},
        "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 2,  # a shell ignores SIGTERM
            "containers": [container],
            "volumes": [volume for volume, _ in volumes],
        },
    }


def _given(values: dict[str, str]) -> dict[str, str]:
    return {key: value.strip() for key, value in values.items() if value.strip()}


def _cpus(text: str) -> str:
    with contextlib.suppress(ValueError):
        if not text.strip() or parse_quantity(text.strip()) > 0:
            return text
    raise HpkError(f"--cpus takes a number such as 4 or 0.5, not {text!r}")


def _memory(text: str) -> str:
    """A bare number is refused, since Slurm would read it as MiB, and Kubernetes as bytes."""
    if not text.strip():
        return ""
    with contextlib.suppress(ValueError):
        if (size := parse_size(text)) >= 1 << 20 and not text.strip().isdecimal():
            return f"{math.ceil(size / (1 << 20))}Mi"
    raise HpkError(f"--memory takes a size such as 512Mi or 8G, not {text!r}")


def _literal(text: str) -> str:
    """Kubernetes would expand $(NAME), and turn $$ into $."""
    return text.replace("$", "$$")


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise HpkError(f"--env takes NAME=VALUE, not {text!r}")
    return name.strip(), _literal(value)


def _volume(name: str, text: str) -> tuple[Json, Json]:
    """As in Docker, a source is a folder if it is written as a path."""
    source, _, target = text.strip().partition(":")
    if source.startswith((".", "~")) or "/" in source:
        path = os.path.abspath(os.path.expanduser(source))
        if not os.path.exists(path):
            raise HpkError(f"--volume: there is no {path}")
        volume, target = {"hostPath": {"path": path}}, target or path
    else:
        claim = checked_name(source, "PersistentVolumeClaim")
        volume, target = {"persistentVolumeClaim": {"claimName": claim}}, target or f"/{claim}"
    if not target.startswith("/") or ":" in target:
        raise HpkError(f"--volume takes SOURCE or SOURCE:/PATH, not {text!r}")
    return {"name": name, **volume}, {"name": name, "mountPath": target}


def why_waiting(pod: Json) -> str:
    """Raises HpkError if waiting will not help."""
    status = pod.get("status", {})
    waiting = _state(pod).get("waiting", {})
    if waiting.get("reason") in HOPELESS:
        raise HpkError(_sentence(waiting))
    unmet = (each for each in status.get("conditions", ()) if each["type"] == "PodScheduled")
    return _sentence(waiting) or _sentence(status) or _sentence(next(unmet, {}))


def _state(pod: Json) -> Json:
    entries = pod.get("status", {}).get("containerStatuses") or [{"state": {}}]
    return dict(entries[0]["state"])


def _sentence(cause: Json) -> str:
    return ": ".join(filter(None, (cause.get("reason"), cause.get("message"))))


def _has_ended(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") in FINAL_PHASES


def _show_error(data: bytes) -> None:
    with contextlib.suppress(OSError):  # The terminal may have closed, and the pod must still be deleted.
        sys.stderr.buffer.write(data)
        sys.stderr.flush()


def run_interactive(folder: ClusterFolder, info: ClusterInfo, namespace: str, pod: Json) -> int:
    """Returns the exit status."""
    return asyncio.run(_run(folder, info, namespace, pod))


async def _run(folder: ClusterFolder, info: ClusterInfo, namespace: str, pod: Json) -> int:
    received: list[int] = []
    session: asyncio.Task[int] | None = None

    def interrupt(number: int) -> None:
        received.append(number)
        if session:
            session.cancel()

    for number in SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
    async with Api(folder.kubeconfig) as api:
        for volume in pod["spec"]["volumes"]:
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            if claim and not await api.get(path_of("persistentvolumeclaims", namespace, claim)):
                raise HpkError(f"there is no PersistentVolumeClaim {claim}; for a folder, write ./{claim}")
        name = (await api.request("POST", path_of("pods", namespace), pod))["metadata"]["name"]
        try:
            if not received:
                session = asyncio.create_task(_Session(folder, info, api, namespace, name).attend())
                with contextlib.suppress(asyncio.CancelledError):
                    return await session
            return 128 + received[0]
        finally:
            try:
                await api.request("DELETE", path_of("pods", namespace, name))
            except ApiError as error:
                if error.status != 404:
                    warn(f"{error}. End the job with: kubectl delete pod -n {namespace} {name}")


class _Session:
    def __init__(self, folder: ClusterFolder, info: ClusterInfo, api: Api, namespace: str, name: str) -> None:
        self._folder, self._tools, self._namespace, self._name = folder, Tools(info.tools), namespace, name
        self._pods, self._alarm = Informer(api, path_of("pods", namespace), fields=f"metadata.name={name}"), Alarm()
        self._pods.listen(lambda old, new: self._alarm.ring())
        self._shown, self._withheld = "", b""

    async def attend(self) -> int:
        watching = asyncio.create_task(self._pods.run())
        try:
            await self._pods.synced.wait()
            note(f"Waiting for the pod {self._name}. Ctrl-C gives up.")
            return await self._attach(await self._until(self._has_begun))
        finally:
            watching.cancel()

    async def _attach(self, pod: Json) -> int:
        attached = False
        if not _has_ended(pod):
            terminal = ["--tty"] if pod["spec"]["containers"][0].get("tty") else []
            attached = await self._kubectl("attach", "--stdin", "--quiet", *terminal) == 0
        try:
            async with asyncio.timeout(STATUS_SECONDS if attached else LOST_SECONDS):
                pod = await self._until(_has_ended)
        except TimeoutError:
            _show_error(self._withheld)
            raise HpkError("the connection to the pod was lost") from None
        end = _state(pod).get("terminated", {})
        if not attached and end.get("reason") in _ORDINARY_ENDS:  # It was over before kubectl got there.
            self._withheld = b""
            await self._kubectl("logs")
        _show_error(self._withheld)
        if end.get("reason") not in _ORDINARY_ENDS or pod["status"].get("reason"):
            warn(f"the pod has ended: {_sentence(pod['status']) or _sentence(end)}")
        code: int = end.get("exitCode", 0)
        return code if 0 < code < 256 else int(pod["status"]["phase"] == "Failed")

    def _has_begun(self, pod: Json) -> bool:
        if _has_ended(pod) or _state(pod).keys() & {"running", "terminated"}:
            return True
        if (reason := why_waiting(pod)) and reason != self._shown:
            self._shown = reason
            detail(reason)
        return False

    async def _until(self, holds: Callable[[Json], bool]) -> Json:
        while pod := self._pods.get(self._namespace, self._name):
            if holds(pod):
                return pod
            await self._alarm.wait()
        raise HpkError(f"the pod {self._name} was deleted")

    async def _kubectl(self, verb: str, *flags: str) -> int:
        argv = (str(self._tools.program("kubectl")), verb, f"--namespace={self._namespace}", self._name, *flags)
        process = await asyncio.create_subprocess_exec(
            *argv, env={**os.environ, **variables(self._folder, self._tools)}, stderr=asyncio.subprocess.PIPE
        )
        try:
            while process.stderr and (data := await process.stderr.read(1 << 16)):
                _show_error(self._withheld)
                self._withheld = data if _TOO_LATE.match(data) else b""
                _show_error(b"" if self._withheld else data)
            return await process.wait()
        finally:
            if process.returncode is None:
                process.terminate()  # It then puts the terminal back as it was.
                await process.communicate()
