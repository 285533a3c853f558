"""Runs benchmarks on a login node of the lab, as an ordinary user."""

import argparse
import pkgutil
import sys
import time
import traceback

from benchmarks import report
from benchmarks.cluster import FOLDER

BENCHMARKS = {
    "up": "start:up",
    "job": "start:job",
    "pool": "pools:start",
    "pool-tasks": "pools:tasks",
    "pool-scale": "pools:scale",
    "run": "start:run",
    "throughput": "overhead:throughput",
    "idle": "overhead:idle",
    "streams": "overhead:streams",
    "network": "network:run",
    "waiting": "scale:waiting",
    "finishing": "scale:finishing",
    "nfs": "nfs:operations",
}
USUAL = [name for name in BENCHMARKS if name != "nfs"]  # That one needs a guest.


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=f"Results replace those of the same name in {FOLDER}."
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)}; by default, all but nfs")
    parser.add_argument("--quick", action="store_true", help="a small size, only to see that each one works")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark called {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    FOLDER.mkdir(exist_ok=True)
    results, failed = report.load(FOLDER), []
    for name in arguments.names or USUAL:
        print(f"Running {name}", flush=True)
        start = time.monotonic()
        results.pop(name, None)
        try:
            results[name] = pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")(arguments.quick)
        except Exception:  # noqa: BLE001 - the others still run
            traceback.print_exc()
            failed.append(name)
        else:
            print(f"{report.table(results[name])}That took {time.monotonic() - start:.0f} s.\n", flush=True)
        report.save(FOLDER, {name: results[name] for name in BENCHMARKS if name in results})
    print(f"The results are in {FOLDER}." + (f" These failed: {', '.join(failed)}." if failed else ""))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
