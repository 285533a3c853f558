"""What hpk asks of rattler. This is a child process, because rattler's threads have aborted interpreters at exit.

python -m hpk.tools.conda channel
python -m hpk.tools.conda extract ARCHIVE FOLDER
"""

import os
import sys
from pathlib import Path

from rattler import Channel, package_streaming


def main(action: str, *paths: str) -> None:
    if action == "channel":
        print(Channel("conda-forge").base_url, flush=True)
    else:
        package_streaming.extract(*map(Path, paths))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
