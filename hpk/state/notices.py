"""Sentences that `hpk status` shows, about something that is wrong or that hpk has mended.

Each topic has one writer, which withdraws its notice once it no longer holds. A notice is a courtesy, so a failure to
write one is only logged.
"""

import contextlib
import logging
from collections.abc import Mapping
from urllib.parse import quote, unquote

from hpk.state.files import write_atomically
from hpk.state.layout import ClusterFolder

log = logging.getLogger(__name__)


def post(folder: ClusterFolder, topic: str, text: str) -> None:
    try:
        folder.notices.mkdir(mode=0o700, exist_ok=True)
        write_atomically(folder.notices / quote(topic, safe=""), text.encode())
    except OSError as error:
        log.warning("cannot leave the notice %r: %s", text, error)


def withdraw(folder: ClusterFolder, topic: str) -> None:
    with contextlib.suppress(OSError):
        (folder.notices / quote(topic, safe="")).unlink()


def post_only(folder: ClusterFolder, prefix: str, texts: Mapping[str, str]) -> None:
    """Make these, by topic, all the notices whose topics begin with the prefix. That withdraws an earlier run's too."""
    posted = {topic: text for topic, text in read_notices(folder).items() if topic.startswith(prefix)}
    for topic in posted.keys() - texts.keys():
        withdraw(folder, topic)
    for topic, text in texts.items() - posted.items():
        post(folder, topic, text)


def read_notices(folder: ClusterFolder) -> dict[str, str]:
    """By topic."""
    notices = {}
    for path in sorted(folder.notices.glob("[!.]*")):
        with contextlib.suppress(FileNotFoundError):
            notices[unquote(path.name)] = path.read_text(errors="replace")
    return notices
