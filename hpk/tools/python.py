"""How a job calls hpk's own Python."""

import sys
from pathlib import Path

import hpk

PACKAGE = Path(hpk.__file__).parent


def python_command(module: str) -> list[str]:
    """Calls a module's `main` with this Python and this hpk, whatever the environment, and without `site`."""
    code = f"import sys; sys.path.append(sys.argv.pop(1)); from {module} import main; sys.exit(main())"
    return [sys.executable, "-ISXutf8", "-c", code, str(PACKAGE.parent)]
