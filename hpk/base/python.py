"""How hpk calls its own Python."""

import sys
from pathlib import Path

import hpk

PACKAGE = Path(hpk.__file__).parent


def python_command(module: str) -> list[str]:
    """Calls a module's `main` with this Python and this hpk, whatever the environment, and without `site`."""
    code = (
        "import gc, sys; gc.disable(); "  # Imports make no garbage, so collecting during them is wasted.
        f"sys.path.append(sys.argv.pop(1)); from {module} import main; "
        "gc.freeze(); gc.set_threshold(20000); gc.enable(); sys.exit(main())"
    )
    return [sys.executable, "-ISXutf8", "-c", code, str(PACKAGE.parent)]


def module_command(module: str, *arguments: object) -> tuple[str, ...]:
    """Runs a module, ignoring the working folder, and also PYTHONPATH and PYTHONHOME if this process does."""
    isolation = "-I" if sys.flags.isolated else "-EP" if sys.flags.ignore_environment else "-P"
    return (sys.executable, isolation, "-m", module, *map(str, arguments))
