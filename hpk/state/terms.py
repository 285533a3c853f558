"""Finds the folders of a pod that has had several jobs. See hpk.core.terms. Every function here blocks."""

import logging

from hpk.base.records import BadRecordError
from hpk.core.terms import History
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder, PodFolder, key_of, term_of

log = logging.getLogger(__name__)


def folders_of(cluster: ClusterFolder, uid: str) -> list[PodFolder]:
    """The oldest first."""
    later = sorted((path.name for path in cluster.pods.glob(f"{uid}.*")), key=term_of)
    return [cluster.pod(key) for key in (uid, *later)]


def read_history(cluster: ClusterFolder, uid: str) -> History:
    """Raises OSError."""
    try:
        return read_record(cluster.pod(uid).history, History) or History()
    except BadRecordError as error:
        log.warning("%s", error)
    # The oldest term that has a plan may still run the pod, so no later one may be let go on.
    folders = folders_of(cluster, uid)
    return History(term_of(next((each for each in folders if each.plan.exists()), folders[-1]).uid))


def current_folder(cluster: ClusterFolder, uid: str) -> PodFolder:
    """For commands, which cannot try again later. They get the first term's if the filesystem fails."""
    try:
        return cluster.pod(key_of(uid, read_history(cluster, uid).term))
    except OSError as error:
        log.warning("%s", error)
        return cluster.pod(uid)
