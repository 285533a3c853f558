"""Installs what all labs share under the folder given: hpk's tools, and the programs that only tests run."""

import hashlib
import os
import sys
from pathlib import Path

from hpk.tools.install import install, install_packages
from hpk.tools.lock import read_lock


def report(text: str) -> None:
    print(f"lab: installing {text}", file=sys.stderr)


def main(base: Path) -> None:
    tools = install(base / "tools", report)
    packages = read_lock(Path(__file__).parent)
    version = hashlib.sha256(repr((packages, tools.prefix.name)).encode()).hexdigest()[:12]
    prefix = base / "versions" / version

    def link_user_programs(draft: Path) -> None:
        (draft / "user-bin").symlink_to(os.path.relpath(tools.user_bin, base / "programs"))

    install_packages(packages, prefix, report, finish=link_user_programs)
    (base / "programs.new").unlink(missing_ok=True)
    (base / "programs.new").symlink_to(prefix)
    (base / "programs.new").replace(base / "programs")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
