"""A cluster of a benchmark's own, and a light client of its API."""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.kube.kubeconfig import load_credentials
from hpk.tools.paths import Tools

FOLDER = Path.home() / "hpk-benchmarks"
IMAGE = "busybox:1.36"
MIRROR = 'images.mirrors={docker.io: "http://login:5000"}'  # the lab's registry
PODS = "/api/v1/namespaces/default/pods"
JOB_ID = "slurm-job.hpk.io/id"
PATIENCE = 900


def pod_manifest(name: str, *command: str, annotations: dict[str, str] | None = None, **container: Any) -> Json:
    containers = [{"name": "main", "image": IMAGE, "command": list(command), **container}]
    spec = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": containers}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "annotations": annotations}, "spec": spec}


def wait_until(holds: Callable[[], object], what: str, pause: float = 0.5) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            raise HpkError(f"waited {PATIENCE} s for {what}")
        time.sleep(pause)


class Cluster:
    """Use with `with`, which starts it unless `start` is false, and removes it. Settings are as for `--set`."""

    def __init__(self, *settings: str, start: bool = True) -> None:
        FOLDER.mkdir(exist_ok=True)
        self.home = Path(tempfile.mkdtemp(prefix="cluster-", dir=FOLDER))
        self.tools = Tools(Path(os.environ.get("HPK_TOOLS") or FOLDER / "tools"))
        self.environment = os.environ | {
            "HPK_HOME": str(self.home),
            "HPK_TOOLS": str(self.tools.root),
            "KUBECONFIG": str(self.home / "cluster/kubeconfig"),
            "PATH": f"{self.tools.user_bin}:{self.tools.runtime_bin}:{os.environ['PATH']}",
        }
        self.settings = [f"--set={setting}" for setting in (MIRROR, *settings)]
        self._start = start
        self._connection: http.client.HTTPSConnection | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.__exit__)
            self.hpk("tools", "install")
            if self._start:
                self.up()
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.hpk("down")
        shutil.rmtree(self.home, ignore_errors=True)

    def run(self, *command: object, stdin: str = "") -> str:
        argv = list(map(str, command))
        result = subprocess.run(
            argv, env=self.environment, cwd=self.home, input=stdin, capture_output=True, text=True, timeout=PATIENCE
        )
        if result.returncode:
            raise HpkError(f"{' '.join(argv)} ended with {result.returncode}:\n{result.stdout}{result.stderr}")
        return result.stdout

    def hpk(self, *arguments: object) -> str:
        return self.run("hpk", *arguments)

    def kubectl(self, *arguments: object, stdin: str = "") -> str:
        return self.run("kubectl", *arguments, stdin=stdin)

    def up(self) -> None:
        self.hpk("up", *self.settings)

    def pids(self) -> dict[str, int]:
        """Of the control plane's components."""
        return {name: entry["pid"] for name, entry in json.loads(self.hpk("status", "--json"))["components"].items()}

    def image(self) -> Path:
        """IMAGE as hpk stores it, which Apptainer can run too."""
        self.hpk("image", "pull", IMAGE)
        return next(self.home.glob("images/**/*.sif"))

    def api(self, path: str, method: str = "GET", body: Json | None = None) -> Any:
        for last_try in (False, True):  # the API server hangs up on an idle connection
            self._connection = self._connection or self._connect()
            try:
                self._connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
                response = self._connection.getresponse()
                break
            except OSError:
                self._connection = None
                if last_try:
                    raise
        answer = json.load(response)
        if response.status >= 300:
            raise HpkError(f"{method} {path}: {answer.get('message')}")
        return answer

    @contextlib.contextmanager
    def watch(self) -> Iterator[Iterator[Json]]:
        """Each change of a pod, from now on."""
        version = self.api(f"{PODS}?limit=1")["metadata"]["resourceVersion"]
        with contextlib.closing(self._connect()) as connection:
            connection.request("GET", f"{PODS}?watch=true&resourceVersion={version}")
            yield (json.loads(line)["object"] for line in connection.getresponse())

    def run_pods(self, manifests: list[Json], phase: str = "Succeeded") -> tuple[float, list[Json]]:
        """The seconds from the first creation until a watch has shown all in that phase, and the pods."""
        reached: dict[str, Json] = {}
        names = {manifest["metadata"]["name"] for manifest in manifests}
        with self.watch() as changes, ThreadPoolExecutor(1) as creator:  # a watch that is not read is dropped
            start = time.perf_counter()
            created = creator.submit(lambda: [self.api(PODS, "POST", manifest) for manifest in manifests])
            for pod in changes:
                if created.done():
                    created.result()
                if pod.get("kind") != "Pod" or pod["status"]["phase"] == "Failed":
                    raise HpkError(f"a pod or the watch failed: {json.dumps(pod['status'])}")
                if pod["metadata"]["name"] in names and pod["status"]["phase"] == phase:
                    reached[pod["metadata"]["name"]] = pod
                if len(reached) == len(names):
                    return time.perf_counter() - start, list(reached.values())
        raise HpkError("the API server ended the watch")

    def settle(self, jobs: int = 0) -> None:
        """Wait until the last measurement's jobs have gone, so that their end does not slow the next one."""
        wait_until(lambda: len(self.run("squeue", "--me", "-h", "-o", "%i").split()) <= jobs, "jobs to end", 0.2)
        time.sleep(0.3)

    def _connect(self) -> http.client.HTTPSConnection:
        credentials = load_credentials(Path(self.environment["KUBECONFIG"]))
        return http.client.HTTPSConnection(
            urlsplit(credentials.server).netloc, timeout=PATIENCE, context=credentials.tls
        )
