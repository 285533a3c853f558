"""What each job of `hpk up --as-job` runs: `python -m hpk.cli.control_job HOME TOOLS TOKEN [PREDECESSOR]`."""

import logging
import os
import sys
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.commands.control_job import serve
from hpk.commands.home import Home

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        serve(Home(Path(sys.argv[1]), Path(sys.argv[2])), os.environ["SLURM_JOB_ID"], *sys.argv[3:5])
    except HpkError as error:
        sys.exit(f"error: {error}")
