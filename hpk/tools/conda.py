"""What hpk asks of rattler. This is a child process, because rattler's threads have aborted interpreters at exit.

python -m hpk.tools.conda channel
python -m hpk.tools.conda extract ARCHIVE FOLDER
python -m hpk.tools.conda records INDEX SUBDIR NAME...
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from hpk.base.python import module_command


def ask(*arguments: str | Path) -> str:
    result = subprocess.run(module_command("hpk.tools.conda", *arguments), capture_output=True, text=True, check=False)
    if result.returncode:
        raise OSError(result.stderr.strip().rpartition("\n")[2] or f"rattler ended with status {result.returncode}")
    return result.stdout.strip()


def main(action: str, *words: str) -> None:
    from rattler import Channel, PackageName, SparseRepoData, package_streaming

    if action == "channel":
        print(Channel("conda-forge").base_url, flush=True)
    elif action == "records":
        # Parsed whole, the index would take more memory than many login nodes allow.
        index = SparseRepoData(Channel("conda-forge"), words[1], words[0])
        records = (record for name in words[2:] for record in index.load_records(PackageName(name)))
        print(json.dumps({r.file_name: (r.size, r.sha256.hex()) for r in records if r.sha256}), flush=True)
    else:
        package_streaming.extract(*map(Path, words))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
