"""Changes to a root filesystem that let stock images run with one mapped user."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path

from hpk.agent.runtime.binds import Bind
from hpk.agent.runtime.paths import in_root

_SWITCHERS = ("gosu", "su-exec", "setpriv")
_USUAL_FOLDERS = ("/usr/local/bin", "/usr/local/sbin", "/usr/bin", "/usr/sbin", "/bin", "/sbin")
_HOST = "/dev/.hpk"  # where switch_user.sh finds the node's own unshare


def adapt(root: Path, env: Mapping[str, str]) -> list[Bind]:
    """For a container that starts as root. Returns the mounts that the changes need."""
    # apt checks that it has really become its download user.
    if (apt := in_root(root, "/etc/apt/apt.conf.d")).is_dir():
        in_root(root, f"/{apt.relative_to(root)}/00hpk").write_text('APT::Sandbox::User "root";\n')
    folders = {in_root(root, folder) for folder in (*_USUAL_FOLDERS, *env["PATH"].split(":"))}
    named = (folder / name for folder in folders for name in _SWITCHERS)
    found = [path for path in named if os.path.lexists(path)]
    # A link to some other program, such as busybox, is replaced itself, and the original no longer knows its name.
    found = [path for path in found if in_root(root, f"/{path.relative_to(root)}").name.startswith(_SWITCHERS)]
    if not (found and in_root(root, "/bin/sh").is_file() and _unshare()):
        return []
    script = Path(__file__).with_name("switch_user.sh").read_bytes()
    for path in found:
        path.rename(path.with_name(f"{path.name}.hpk-original"))
        path.write_bytes(script)
        path.chmod(0o755)
    return _unshare()


@functools.cache
def _unshare() -> list[Bind]:
    """The node's unshare, with the loader and the C library that this process has, since the image may have none."""
    import shutil

    mapped = set(re.findall(r"/.*", Path("/proc/self/maps").read_text(errors="replace")))
    sources = {
        "unshare": shutil.which("unshare", path=os.defpath),
        "loader": next((path for path in mapped if re.search(r"/ld(-|64)[^/]*\.so[^/]*$", path)), None),
        "libc.so.6": next((path for path in mapped if re.search(r"/libc(-[\d.]+)?\.so[^/]*$", path)), None),
    }
    binds = [Bind(source, f"{_HOST}/{name}", read_only=True) for name, source in sources.items() if source]
    return binds if len(binds) == len(sources) else []
