"""Finds Apptainer. This is apart from keeper.py so that each rank and keeper need not import it."""

import glob
import os
import shutil
from pathlib import Path

from hpk.agent.runtime.apptainer.keeper import Apptainer
from hpk.model.variables import job_variables
from hpk.tools.paths import Tools


def find_apptainer(tools: Tools) -> Apptainer:
    """The one that the batch script chose."""
    job = job_variables()
    name, path = job.apptainer, os.environ["PATH"]
    if name == str(tools.program("apptainer")):
        return Apptainer(name, {"PATH": f"{tools.runtime_bin}:{path}"}, setuid=False)
    program = shutil.which(name) or name
    prefix = glob.escape(str(Path(os.path.realpath(program)).parent.parent))
    setuid = any(glob.glob(f"{prefix}/lib*/{middle}*/bin/starter-suid") for middle in ("", "*/"))
    return Apptainer(program, {"PATH": path, "LD_LIBRARY_PATH": job.library_path}, setuid)
