"""Has a Chromium run a cell in a new notebook of JupyterLab, and prints its output: notebook.py PORT URL CODE."""

import asyncio
import base64
import contextlib
import itertools
import sys
import time
from pathlib import Path

import aiohttp

NEW_NOTEBOOK = "document.querySelector('.jp-LauncherCard[data-category=Notebook]')"
# A cell that is run before the kernel is up is passed over. The toolbar's circle shows "idle" even then.
IDLE = "document.body.innerText.includes('| Idle')"
EDITOR = "document.querySelector('.jp-Notebook .cm-content')"
OUTPUT = "document.querySelector('.jp-OutputArea-output')?.innerText"
SHIFT = 8
PATIENCE_SECONDS = 150
SCREENSHOT = Path.home() / "notebook.png"


async def open_tab(session: aiohttp.ClientSession, port: str) -> aiohttp.ClientWebSocketResponse:
    while True:
        with contextlib.suppress(aiohttp.ClientConnectionError):
            tab = await (await session.put(f"http://127.0.0.1:{port}/json/new")).json()
            return await session.ws_connect(tab["webSocketDebuggerUrl"])
        await asyncio.sleep(0.5)


async def main(port: str, url: str, code: str) -> None:
    numbers = itertools.count(1)

    async def call(method: str, **params: object) -> dict:
        number = next(numbers)
        await tab.send_json({"id": number, "method": method, "params": params})
        while (reply := await tab.receive_json()).get("id") != number:
            pass
        return reply.get("result", {})

    async def evaluate(expression: str) -> object:
        return (await call("Runtime.evaluate", expression=expression)).get("result", {}).get("value")

    async def until(expression: str) -> object:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (value := await evaluate(expression)):
            if time.monotonic() > deadline:
                SCREENSHOT.write_bytes(base64.b64decode((await call("Page.captureScreenshot"))["data"]))
                sys.exit(f"{expression} stayed false; see {SCREENSHOT}:\n{await evaluate('document.body.innerText')}")
            await asyncio.sleep(0.5)
        return value

    async with aiohttp.ClientSession() as session:
        tab = await open_tab(session, port)
        # The status bar shows the kernel's state only for a notebook that has the focus, which a headless tab lacks.
        await call("Emulation.setFocusEmulationEnabled", enabled=True)
        await call("Emulation.setDeviceMetricsOverride", width=1400, height=900, deviceScaleFactor=1, mobile=False)
        await call("Page.navigate", url=url)
        await until(f"({NEW_NOTEBOOK}.click(), true)")
        await until(f"({EDITOR}.focus(), {IDLE})")
        await call("Input.insertText", text=code)
        for kind in ("rawKeyDown", "keyUp"):
            await call("Input.dispatchKeyEvent", type=kind, key="Enter", windowsVirtualKeyCode=13, modifiers=SHIFT)
        print(await until(OUTPUT))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
