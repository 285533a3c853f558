"""An hpk cluster in a lab, and kubectl on it."""

import contextlib
import copy
import http.client
import json
import secrets
import subprocess
import urllib.parse
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

from hpk.base.records import Json
from hpk.kube.kubeconfig import load_credentials
from tests.harness.lab import REGISTRY, Lab, Result, Word
from tests.harness.waiting import eventually

BUSYBOX = "busybox:1.36"
MIRROR = {"images.mirrors": {"docker.io": f"http://{REGISTRY}"}}
BRIEF_KUBECTL = {"GOGC": 800, "GOMAXPROCS": 1}  # Thousands of short calls each take a quarter less CPU with these.


def pod_manifest(name: str, script: str = "sleep 3600", annotations: Mapping[str, str] = {}, **spec: Any) -> Json:
    """A busybox pod, labelled app=NAME, whose container "main" runs `script` once. `spec` replaces fields."""
    container = {"name": "main", "image": BUSYBOX, "command": ["sh", "-ec", script]}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}, "annotations": dict(annotations)},
        "spec": {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [container]} | spec,
    }


def on(node: str, flags: str = "") -> dict[str, str]:
    """The annotations that put a pod on that node."""
    return {"slurm-job.hpk.io/flags": f"--nodelist={node} {flags}"}


def set_flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


class Cluster:
    """Has an HPK_HOME of its own. Paths are as the nodes see them; `lab.outside` turns one into the test's."""

    def __init__(self, lab: Lab, user: str = "alice", home: Path | None = None, env: Mapping[str, Word] = {}) -> None:
        self.lab = lab
        self.user = user
        self.node = "login"  # where commands run
        self.namespace = "default"
        self.home = home or Path("/home", user, f"hpk-{secrets.token_hex(3)}")
        self.state = self.home / "cluster"
        self.env: dict[str, Word] = {"HPK_HOME": self.home, "KUBECONFIG": self.state / "kubeconfig", **env}

    # Commands. They take the options of Lab.run.

    def run(self, *command: Word, **options: Any) -> Result:
        __tracebackhide__ = True
        return self.lab.run(*command, **self._where(options))

    def spawn(self, *command: Word, **options: Any) -> AbstractContextManager[subprocess.Popen[Any]]:
        return self.lab.spawn(*command, **self._where(options))

    def hpk(self, *arguments: Word, **options: Any) -> Result:
        return self.run("hpk", *arguments, **options)

    def kubectl(self, *arguments: Word, **options: Any) -> Result:
        options["env"] = BRIEF_KUBECTL | options.get("env", {})
        return self.run("kubectl", f"--namespace={self.namespace}", *arguments, **options)

    def python(self, script: str | Path, *arguments: Word, **options: Any) -> Result:
        """Runs source text, or a file in the lab, with the tests' packages and $KUBECONFIG; $NS is the namespace."""
        return self.run("python", *([script] if isinstance(script, Path) else ["-c", script]), *arguments, **options)

    def put(self, name: str, content: str | bytes, mode: int = 0o644) -> Path:
        return self.lab.put(self.home / name, content, user=self.user, mode=mode)

    def up(self, settings: Mapping[str, Any] = {}, *flags: str, **options: Any) -> Result:
        """`settings` has dotted keys. docker.io is the lab's registry."""
        return self.hpk("up", *set_flags({**MIRROR, **settings}), *flags, **options)

    def down(self, *flags: str, **options: Any) -> Result:
        return self.hpk("down", *flags, **options)

    def status(self) -> Any:
        return json.loads(self.hpk("status", "--json").stdout)

    # Objects.

    def in_new_namespace(self) -> Self:
        view = copy.copy(self)
        view.namespace = f"test-{secrets.token_hex(3)}"
        self.api("/api/v1/namespaces", "POST", {"metadata": {"name": view.namespace}})
        for needed in ("serviceaccounts/default", "configmaps/kube-root-ca.crt"):
            eventually(lambda needed=needed: self.api(f"/api/v1/namespaces/{view.namespace}/{needed}"), what=needed)
        return view

    def delete_namespace(self) -> None:
        self.api(f"/api/v1/namespaces/{self.namespace}/pods?gracePeriodSeconds=1", "DELETE")
        self.api(f"/api/v1/namespaces/{self.namespace}", "DELETE")

    def api(self, path: str, method: str = "GET", body: Json | None = None) -> Any:
        """A request from the test's own process, at a fraction of kubectl's cost. None for 404; PATCH merges."""
        credentials = load_credentials(self.lab.outside(self.env["KUBECONFIG"]))
        url = urllib.parse.urlsplit(credentials.server)
        assert url.hostname
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with self.lab.socket(self.node) as plain, contextlib.closing(http.client.HTTPConnection(url.netloc)) as link:
            try:
                plain.settimeout(60)
                plain.connect((self.lab.address(url.hostname), url.port))
                link.sock = credentials.tls.wrap_socket(plain, server_hostname=credentials.server_name or url.hostname)
                link.request(method, path, body and json.dumps(body), {"Content-Type": kind, **credentials.headers()})
                response = link.getresponse()
                data = response.read().decode()
            except (OSError, http.client.HTTPException) as error:
                raise AssertionError(f"{method} {path}: {error}") from error
        if response.status == 404:
            return None
        assert response.status < 300, f"{method} {path}: {response.status} {data}"
        return json.loads(data) if "json" in response.getheader("Content-Type", "") else data

    def apply(self, *manifests: str | Json) -> None:
        """YAML text or objects."""
        texts = (manifest if isinstance(manifest, str) else json.dumps(manifest) for manifest in manifests)
        self.kubectl("apply", "-f", "-", stdin="".join(f"---\n{text}\n" for text in texts))

    def get(self, *what: str) -> Any:
        return json.loads(self.kubectl("get", *what, "-o", "json").stdout)

    def pod(self, name: str) -> Any:
        """None if there is no such pod."""
        return self.api(f"/api/v1/namespaces/{self.namespace}/pods/{name}")

    def pods(self, selector: str = "") -> list[Any]:
        return self._list("pods", labelSelector=selector)

    def events(self, name: str) -> list[Any]:
        return self._list("events", fieldSelector=f"involvedObject.name={name}")

    def wait_event(self, name: str, reason: str = "", words: str = "") -> Any:
        """Events are written apart from the status, and may come after it."""

        def find() -> Any:
            events = (each for each in self.events(name) if reason in ("", each["reason"]))
            return next((each for each in events if words in each["message"]), None)

        return eventually(find, what=f"an Event of {name} with {reason or words!r}")

    def logs(self, pod: str, *flags: str) -> str:
        return self.kubectl("logs", pod, *flags).stdout

    def exec(self, pod: str, script: str, *flags: str, **options: Any) -> str:
        return self.kubectl("exec", pod, *flags, "--", "sh", "-ec", script, **options).stdout.strip()

    def job_id(self, pod: str) -> str:
        key = "slurm-job.hpk.io/id"
        return str(self.wait_for(pod, lambda pod: pod["metadata"]["annotations"][key])["metadata"]["annotations"][key])

    # Waiting. Each returns the pod.

    def wait_for(self, name: str, holds: Callable[[Any], object], timeout: float = 120) -> Any:
        """`holds` may index fields that are not there yet."""
        __tracebackhide__ = True

        def check() -> Any:
            pod = self.pod(name)
            assert pod, "there is no such pod"
            assert holds(pod), f"its status is {json.dumps(pod['status'])}"
            return pod

        return eventually(check, timeout, f"the pod {name}")

    def wait_phase(self, name: str, phase: str, timeout: float = 120) -> Any:
        """Fails at once if the pod ends in another phase."""
        pod = self.wait_for(name, lambda pod: pod["status"]["phase"] in (phase, "Succeeded", "Failed"), timeout)
        assert pod["status"]["phase"] == phase, (
            f"{name} ended: {json.dumps(pod['status'])}\n"
            + self.kubectl("logs", name, "--all-containers", "--tail=20", check=False).stdout
        )
        return pod

    def wait_ready(self, name: str, timeout: float = 120) -> Any:
        self.wait_phase(name, "Running", timeout)
        ready = {"type": "Ready", "status": "True"}.items()
        return self.wait_for(name, lambda pod: any(ready <= c.items() for c in pod["status"]["conditions"]), timeout)

    def wait_gone(self, name: str, timeout: float = 120) -> None:
        eventually(lambda: self.pod(name) is None, timeout, f"the pod {name} to go")

    def diagnostics(self) -> str:
        """What a failed test shows."""
        parts = {
            "pods": self.kubectl("get", "pods", "-A", "-o", "wide", "--request-timeout=5s", check=False).stdout,
            "events": self.kubectl("events", "-A", "--request-timeout=5s", check=False).stdout,
            "squeue": self.run("timeout", 5, "squeue", check=False).stdout,
        }
        home, outputs = self.lab.outside(self.home), []
        with contextlib.suppress(OSError):  # Pods' folders go meanwhile.
            outputs = sorted(home.glob("**/pods/*/job.out"), key=lambda path: path.stat().st_mtime)[-4:]
        for path in (*home.glob("*/logs/*.log"), *home.glob("*/*/logs/*.log"), *outputs):
            with contextlib.suppress(OSError):
                parts[str(path.relative_to(home))] = path.read_text(errors="replace")
        tails = {name: [line[:300] for line in text.splitlines()[-20:]] for name, text in parts.items() if text}
        return "\n".join("\n".join([f"--- {name}", *lines]) for name, lines in tails.items())

    def _list(self, kind: str, **query: str) -> list[Any]:
        return list(self.api(f"/api/v1/namespaces/{self.namespace}/{kind}?{urllib.parse.urlencode(query)}")["items"])

    def _where(self, options: dict[str, Any]) -> dict[str, Any]:
        env = {"NS": self.namespace, **self.env, **options.get("env", {})}
        return {"user": self.user, "node": self.node, **options, "env": env}
