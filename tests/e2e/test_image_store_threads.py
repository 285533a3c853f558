"""The kubelet's event loop must not touch the image store or hpk's own files, since their mount may stall."""

import asyncio
import sys
from pathlib import Path

from aiohttp.test_utils import TestServer as Server

from tests.harness.lab import ROOT, Lab
from tests.images.registry import Registry
from tests.images.tiny import Tiny, file, tar

# It runs in a new process, so that lazy imports have not happened yet. It prints each use of a file by the loop.
WATCHED = """
import asyncio, os, sys, threading
from pathlib import Path
from hpk.config.settings import Settings
from hpk.images.store import ImageStore

def watch(event, arguments):
    if event in ("open", "import", "fcntl.flock", "subprocess.Popen") or event.startswith(("os.", "shutil.")):
        local = isinstance(arguments[0], int) and event == "open" or arguments[0] in ("/dev/null", "/bin/sh")
        if threading.current_thread() is threading.main_thread() and not local:
            print(event, arguments[0])

async def main(root, tools, name):
    store, stat = ImageStore(Path(root), Path(tools), Settings()), os.stat
    os.stat = lambda *arguments, **named: watch("os.stat", arguments) or stat(*arguments, **named)
    sys.addaudithook(watch)
    image = await store.pull(name)
    await store.pull(name)
    await store.pull(image.path)
    await store.collect(set())
    print("done", flush=True)
    os._exit(0)

asyncio.run(main(*sys.argv[1:]))
"""


async def test_pull_and_collect_use_files_only_on_threads(tmp_path: Path, lab: Lab) -> None:
    registry = Registry()
    async with Server(registry.app) as server:
        registry.host = f"127.0.0.1:{server.port}"
        name, tools = registry.add(Tiny(tar(file("hello", "world")))), lab.dir.parents[1] / "tools"
        command = (sys.executable, "-c", WATCHED, tmp_path / "images", tools, name)
        process = await asyncio.create_subprocess_exec(
            *command, cwd=ROOT, env={"HOME": str(tmp_path)}, stdout=asyncio.subprocess.PIPE
        )
        assert (await process.communicate())[0].decode() == "done\n"
