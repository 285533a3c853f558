"""How hpk calls its own Python."""

import sys
from pathlib import Path

import hpk

PACKAGE = Path(hpk.__file__).parent


# Imports make no garbage, so collecting during them is wasted. A bundle only saves work, so one that has gone, or that
# another Python has compiled, is passed over. See bundle.py.
_START = """import gc, marshal, sys
gc.disable()
sys.path.append(sys.argv.pop(1))
try:
    with open(path := sys.argv.pop(1), "rb") as file: tag, loader, version, modules = marshal.loads(file.read())
    if tag == sys.implementation.cache_tag:
        exec(marshal.loads(loader), scope := dict()); scope["install"](path, version, modules)
except (OSError, EOFError, ValueError, TypeError): pass
from {module} import main
gc.freeze(); gc.set_threshold(20000); gc.enable(); sys.exit(main())"""


def python_command(module: str, bundle: Path | None = None) -> list[str]:
    """Calls a module's `main` with this Python and this hpk, whatever the environment, and without `site`.

    Modules come from `bundle`, or else from the bundle that this process has, or else from their own files.
    """
    source = str(bundle or "") or getattr(hpk.__spec__.loader, "bundle", "")
    return [sys.executable, "-ISXutf8", "-c", _START.format(module=module), str(PACKAGE.parent), source]


def module_command(module: str, *arguments: object) -> tuple[str, ...]:
    """Runs a module, ignoring the working folder, and also PYTHONPATH and PYTHONHOME if this process does."""
    isolation = "-I" if sys.flags.isolated else "-EP" if sys.flags.ignore_environment else "-P"
    return (sys.executable, isolation, "-m", module, *map(str, arguments))
