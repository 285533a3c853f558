"""The kubelet's side of one pod's folder."""

import dataclasses
import logging
import time

from hpk.base.records import BadRecordError
from hpk.model.plan import Plan
from hpk.model.report import Report
from hpk.state.files import read_record, remove_tree, write_record
from hpk.state.layout import PodFolder

log = logging.getLogger(__name__)

OUTPUT_SHOWN = 600


class PodRecord:
    """Reading never raises: a file that is late, unreadable or damaged counts as one that is not there yet."""

    def __init__(self, folder: PodFolder) -> None:
        self.folder = folder
        self.plan: Plan | None = None
        self.stored = True  # the file holds the newest plan
        self.damage = ""  # what was wrong with the report when it was last read

    def load_plan(self) -> None:
        try:
            self.plan = read_record(self.folder.plan, Plan)
        except (BadRecordError, OSError) as error:
            log.warning("%s; planning the pod again", error)

    def revise(self, plan: Plan) -> bool:
        """Take the plan as the newest, unless nothing has changed."""
        revision = self.plan.revision if self.plan else 0
        if dataclasses.replace(plan, revision=revision) == self.plan:
            return False
        # Counting from the clock keeps revisions growing even if the stored plan was lost.
        self.plan = dataclasses.replace(plan, revision=max(revision + 1, time.time_ns() // 1000))
        self.stored = False
        return True

    def store(self) -> None:
        """Raises OSError."""
        if not self.stored:
            self.folder.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_record(self.folder.plan, self.plan)
            self.stored = True

    def report(self) -> Report | None:
        try:
            report, self.damage = read_record(self.folder.report, Report), ""
        except (BadRecordError, OSError) as error:
            report, self.damage = None, str(error)
        return report

    def claimed(self) -> bool:
        try:
            self.folder.lock.stat()
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    def exit_status(self) -> int | None:
        try:
            return int(self.folder.exit.read_bytes())
        except (OSError, ValueError):
            return None

    def last_output(self) -> str:
        try:
            with self.folder.output.open("rb") as file:
                file.seek(max(0, file.seek(0, 2) - OUTPUT_SHOWN))
                output = file.read().decode(errors="replace").strip()
        except OSError:
            output = ""
        return " ".join(filter(None, (self.damage, output and f"Its output ends: {output}")))

    def remove(self) -> None:
        """The folder goes all at once, since half of one would tell a wrong story after a crash."""
        trash = self.folder.cluster.trash / f"{self.folder.uid}.{time.time_ns()}"
        try:
            trash.parent.mkdir(mode=0o700, exist_ok=True)
            self.folder.root.rename(trash)
        except OSError:  # there is no folder, or no room to make the trash
            trash = self.folder.root
        remove_tree(trash)

    def tidy(self) -> None:
        """Keep only what a finished pod needs. The plan holds Secrets."""
        self.plan, self.stored = None, True
        for path in (self.folder.plan, self.folder.script, self.folder.shared):
            remove_tree(path)
