"""Builds test images and prints their archives' paths: `python -m tests.images stock.nginx workloads.kopf`."""

import pkgutil
import sys

for recipe in sys.argv[1:] or sys.exit(__doc__):
    print(pkgutil.resolve_name(f"tests.images.{recipe}").archive())
