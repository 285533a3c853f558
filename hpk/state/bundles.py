"""The state folder's bundles, from which compute nodes load the agent with one read. See `hpk.base.bundle`."""

import contextlib
import functools
import hashlib
import logging
import subprocess
import sys
import threading
import time
from pathlib import Path

from hpk.base.python import python_command
from hpk.state.files import write_atomically
from hpk.state.installation import this_version
from hpk.state.layout import ClusterFolder

log = logging.getLogger(__name__)

CHECK_SECONDS = 2  # A bundle that a cleaner has removed is made again this soon.
KEPT = 3  # Queued jobs name earlier bundles. Without theirs, they only start more slowly.
_TIMEOUT = 120
_making = threading.Lock()


def current_bundle(cluster: ClusterFolder) -> Path | None:
    """The bundle of the version that this process runs, made if need be. None if it cannot be made. Blocks."""
    with _making:
        return _checked(cluster.bundles, time.monotonic() // CHECK_SECONDS)


@functools.lru_cache(maxsize=1)
def _checked(folder: Path, period: float) -> Path | None:
    try:
        name = hashlib.sha256(repr((this_version(), sys.executable, sys.version)).encode()).hexdigest()[:12]
        if not (folder / name).exists():
            _make(folder / name)
    except (OSError, subprocess.SubprocessError) as error:
        reason = getattr(error, "stderr", None) or error
        log.warning("pods load the agent file by file, since its bundle cannot be made: %s", reason)
        return None
    return folder / name


def _make(bundle: Path) -> None:
    bundle.parent.mkdir(mode=0o700, exist_ok=True)
    made = subprocess.run(python_command("hpk.agent.bundler"), capture_output=True, check=True, timeout=_TIMEOUT)
    write_atomically(bundle, made.stdout, durable=True)
    with contextlib.suppress(OSError):
        others = sorted(set(bundle.parent.iterdir()) - {bundle}, key=lambda path: path.stat().st_mtime, reverse=True)
        for old in others[KEPT - 1 :]:
            old.unlink()
