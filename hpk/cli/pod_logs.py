"""Prints the logs of `hpk run`'s pods, since they go with its cluster. It reads their files, which outlast the API."""

import contextlib
import time
from collections.abc import Iterator

import click

from hpk.base.records import Json
from hpk.cli.ui import note
from hpk.config.pods import PodSettings
from hpk.core.codecs.logs import STDERR
from hpk.state.layout import ClusterFolder
from hpk.state.logs import LogFiles, LogReader


class PodLogs:
    def __init__(self, folder: ClusterFolder, settings: PodSettings) -> None:
        self._folder, self._settings = folder, settings
        self._unprinted: dict[str, Json] = {}
        self._printed: set[str] = set()

    def observe(self, pod: Json) -> None:
        """Each pod's logs are printed in one piece, once it has ended."""
        uid = pod["metadata"]["uid"]
        if uid not in self._printed:
            self._unprinted[uid] = pod
            if pod["status"]["phase"] in ("Succeeded", "Failed") and self._have_arrived(pod):
                self._print(uid)

    def finish(self, *, patient: bool) -> None:
        """Print the rest. What another node wrote can take a while to show here."""
        deadline = time.monotonic() + (min(self._settings.file_lag, 30) if patient else 0)
        for uid, pod in list(self._unprinted.items()):
            while not self._have_arrived(pod) and self._folder.pod(uid).root.exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            self._print(uid)

    def _have_arrived(self, pod: Json) -> bool:
        clean_ends = ("Completed", "Error")  # a container that was lost with its agent never ends its log
        return all(
            files.ended()
            for entry, files in self._containers(pod)
            if entry["state"].get("terminated", {}).get("reason") in clean_ends
        )

    def _print(self, uid: str) -> None:
        pod = self._unprinted.pop(uid)
        self._printed.add(uid)
        for entry, files in self._containers(pod):
            for first in files.numbers()[:1]:
                note(f"==> {pod['metadata']['name']}/{entry['name']} <==")
                with contextlib.closing(LogReader(files, first, 0)) as reader:
                    while pieces := reader.read(last_try=True):
                        for piece in pieces:
                            click.echo(piece.data, nl=False, err=piece.kind == STDERR)

    def _containers(self, pod: Json) -> Iterator[tuple[Json, LogFiles]]:
        folder = self._folder.pod(pod["metadata"]["uid"])
        for entry in (*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())):
            yield entry, LogFiles(folder, entry["name"], entry["restartCount"], self._settings.log_files)
