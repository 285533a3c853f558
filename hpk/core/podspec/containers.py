"""One container of a pod, from its spec and its image."""

import dataclasses
import math
from typing import cast

from hpk.base.machine import DEFAULT_PATH
from hpk.base.records import Json
from hpk.base.units import parse_quantity
from hpk.core.podspec.env import expand, pod_variables, without_nul
from hpk.core.podspec.ownership import extra_groups
from hpk.core.podspec.resources import container_gpus, container_resources
from hpk.core.podspec.sources import BlockedError, Sources, volume_key
from hpk.core.podspec.volumes import FILE_KINDS, kind_of
from hpk.model.cause import Cause
from hpk.model.plan import Container, Handler, Image, Mount, Probe, Restart, Role, Security

# How the messages of `_check_not_root` begin, in a kubelet's words.
RUNS_AS_ROOT = ("container's runAsUser breaks", "container has runAsNonRoot")


def plan_container(pod: Json, role: Role, spec: Json, sources: Sources) -> Container:
    limits, hooks = spec.get("resources", {}).get("limits", {}), spec.get("lifecycle", {})
    requests = spec.get("resources", {}).get("requests", {})
    pod_limits = pod["spec"].get("resources", {}).get("limits", {})
    container = Container(
        name=spec["name"],
        role=role,
        restart=_restart(pod, role),
        image_name=spec["image"],
        stdin=spec.get("stdin", False),
        stdin_once=spec.get("stdinOnce", False),
        tty=spec.get("tty", False),
        memory_limit=_amount(limits, "memory") or _amount(pod_limits, "memory"),
        storage_limit=_amount(limits, "ephemeral-storage"),
        cpu_limit=_millicores(limits) or _millicores(pod_limits),
        cpu_request=_millicores(requests),
        memory_request=_amount(requests, "memory") or 0,
        qos=pod.get("status", {}).get("qosClass", "Guaranteed"),
        resources=container_resources(spec),
        restart_to_resize=tuple(
            each["resourceName"] for each in spec.get("resizePolicy", ()) if each["restartPolicy"] == "RestartContainer"
        ),
        gpus=container_gpus(spec),
        message_path=spec.get("terminationMessagePath", "/dev/termination-log"),
        message_from_logs=spec.get("terminationMessagePolicy") == "FallbackToLogsOnError",
        startup=_probe(spec, "startupProbe"),
        liveness=_probe(spec, "livenessProbe"),
        readiness=_probe(spec, "readinessProbe"),
        post_start=_hook(spec, hooks["postStart"]) if "postStart" in hooks else None,
        pre_stop=_hook(spec, hooks["preStop"]) if "preStop" in hooks else None,
        target=spec.get("targetContainerName", ""),
    )
    image = sources.images[spec["name"]]
    if isinstance(image, Cause):
        return dataclasses.replace(container, blocked=image)
    for mount in spec.get("volumeMounts", ()):
        if isinstance(cause := sources.images.get(volume_key(mount["name"])), Cause):
            return dataclasses.replace(container, image=image, blocked=cause)
    try:
        return _with_image(container, pod, spec, image, sources)
    except BlockedError as error:
        return dataclasses.replace(container, image=image, blocked=Cause("CreateContainerConfigError", str(error)))


def _with_image(container: Container, pod: Json, spec: Json, image: Image, sources: Sources) -> Container:
    variables = pod_variables(pod, spec, sources)
    command, arguments = (
        tuple(expand(without_nul(word, key), variables) for word in spec.get(key, ())) for key in ("command", "args")
    )
    argv = command + arguments if command else image.entrypoint + (arguments or image.cmd)
    if not argv:
        raise BlockedError("no command is given, and the image has none")
    image_env = {name: value for name, _, value in (entry.partition("=") for entry in image.env) if name}
    volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", ())}
    return dataclasses.replace(
        container,
        image=image,
        argv=argv,
        env=({} if image.is_host else {"PATH": DEFAULT_PATH}) | image_env | variables,
        working_dir=spec.get("workingDir") or image.working_dir or "/",
        mounts=tuple(_mount(mount, volumes[mount["name"]], variables) for mount in spec.get("volumeMounts", ())),
        security=_security(pod, spec, image),
        stop_signal=spec.get("lifecycle", {}).get("stopSignal") or image.stop_signal or "SIGTERM",
    )


def _restart(pod: Json, role: Role) -> Restart:
    policy = cast(Restart, pod["spec"].get("restartPolicy", "Always"))
    if role == "sidecar":
        return "Always"
    if role == "ephemeral":
        return "Never"
    return "OnFailure" if role == "init" and policy == "Always" else policy


def _amount(resources: Json, name: str) -> int | None:
    return int(parse_quantity(resources.get(name, 0))) or None


def _millicores(resources: Json) -> int:
    return math.ceil(1000 * parse_quantity(resources.get("cpu", 0)))


def _mount(mount: Json, volume: Json, variables: dict[str, str]) -> Mount:
    sub_path = mount.get("subPath", "")
    if template := mount.get("subPathExpr"):
        sub_path = expand(template, {name: value for name, value in variables.items() if value})
        if sub_path != expand(template, variables) or "$(" in expand(template.replace("$$", ""), variables):
            raise BlockedError(f"missing value for a variable of subPathExpr {template}")
    if sub_path.startswith("/") or ".." in sub_path.split("/"):
        raise BlockedError(f"subPath {sub_path} must be relative, and must not hold '..'")
    read_only = mount.get("readOnly") or volume.get("persistentVolumeClaim", {}).get("readOnly")
    path = "/" + mount["mountPath"].lstrip("/")
    return Mount(mount["name"], path, bool(read_only) or kind_of(volume) in (*FILE_KINDS, "image"), sub_path)


def _security(pod: Json, spec: Json, image: Image) -> Security:
    context = pod["spec"].get("securityContext", {}) | spec.get("securityContext", {})
    if image.is_host:
        context |= {"runAsUser": None, "runAsGroup": None}
    if context.get("runAsNonRoot"):
        _check_not_root(context.get("runAsUser"), image.user.partition(":")[0])
    added, dropped = (
        tuple(name.upper().removeprefix("CAP_") for name in context.get("capabilities", {}).get(key, ()))
        for key in ("add", "drop")
    )
    return Security(
        uid=context.get("runAsUser"),
        gid=context.get("runAsGroup"),
        groups=extra_groups(pod),
        image_groups=context.get("supplementalGroupsPolicy") != "Strict",
        read_only_root=context.get("readOnlyRootFilesystem", False),
        add_capabilities=("ALL",) if context.get("privileged") else added,
        drop_capabilities=() if context.get("privileged") else dropped,
        no_new_privileges=context.get("allowPrivilegeEscalation") is False,
        unmasked_proc=bool(context.get("privileged")) or context.get("procMount") == "Unmasked",
        privileged=bool(context.get("privileged")),
    )


def _check_not_root(uid: int | None, image_user: str) -> None:
    if uid == 0:
        raise BlockedError("container's runAsUser breaks non-root policy")
    if uid is not None:
        return
    if image_user and not image_user.isdecimal():
        raise BlockedError(
            f"container has runAsNonRoot and image has non-numeric user ({image_user}), cannot verify user is non-root"
        )
    if int(image_user or 0) == 0:
        raise BlockedError("container has runAsNonRoot and image will run as root")


def _probe(container: Json, key: str) -> Probe | None:
    if not (spec := container.get(key)):
        return None
    handler = _handler(container, spec)
    # A kubelet expands a probe's command with the container's literal values alone, and a hook's not at all.
    literals = {entry["name"]: entry.get("value", "") for entry in container.get("env", ())}
    return Probe(
        dataclasses.replace(handler, command=tuple(expand(word, literals) for word in handler.command)),
        initial_delay=spec.get("initialDelaySeconds", 0),
        period=spec.get("periodSeconds", 10),
        timeout=spec.get("timeoutSeconds", 1),
        success_threshold=spec.get("successThreshold", 1),
        failure_threshold=spec.get("failureThreshold", 3),
        grace=spec.get("terminationGracePeriodSeconds"),
    )


def _hook(container: Json, spec: Json) -> Handler:
    return dataclasses.replace(_handler(container, spec), any_status=True)


def _handler(container: Json, spec: Json) -> Handler:
    if "exec" in spec:
        return Handler("exec", command=tuple(spec["exec"].get("command", ())))
    if "sleep" in spec:
        return Handler("sleep", seconds=spec["sleep"].get("seconds", 0))
    if "grpc" in spec:
        return Handler("grpc", port=spec["grpc"]["port"], service=spec["grpc"].get("service") or "")
    if tcp := spec.get("tcpSocket"):
        return Handler("tcp", host=tcp.get("host", ""), port=_port(container, tcp["port"]))
    http = spec["httpGet"]
    return Handler(
        "http",
        host=http.get("host", ""),
        port=_port(container, http["port"]),
        path=http.get("path", "/"),
        tls=http.get("scheme") == "HTTPS",
        headers=tuple((header["name"], header.get("value", "")) for header in http.get("httpHeaders", ())),
    )


def _port(container: Json, port: int | str) -> int:
    named = {entry.get("name"): entry["containerPort"] for entry in container.get("ports", ())}
    return int(named.get(port, port if str(port).isdecimal() else 0))
