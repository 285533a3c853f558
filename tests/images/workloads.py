"""The programs that examples/ runs. Each image stands in for the one that its example names, and takes that name."""

from pathlib import Path

from tests.images.build import image
from tests.images.root import Root


@image("quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z", Path(__file__).with_name("linux-64.toml"))
def minio(root: Root) -> None:
    root.conda("minio-server", "minio-client")
    root.debian("libc6")


@image("ghcr.io/dask/dask:2026.11.0")
def dask(root: Root) -> None:
    warm = "import dask.cli, distributed.cli.dask_scheduler, distributed.cli.dask_worker"
    root.python("dask[distributed]", warm=warm)


@image("quay.io/jupyter/base-notebook:python-3.11", User="1000", Env=["HOME=/home/jovyan"])
def jupyter(root: Root) -> None:
    root.python("jupyterlab", warm="import jupyterlab.labapp, ipykernel.kernelapp")
    root.user("jovyan", 1000, "/home/jovyan")
    root.folder("/home/jovyan/work")


@image("kopf:example")
def kopf(root: Root) -> None:
    root.python("kopf", warm="import kopf.cli")


@image("scikit-learn:example")
def scikit_learn(root: Root) -> None:
    root.python(
        "scikit-learn", "fastapi", "uvicorn", warm="import sklearn.datasets, sklearn.linear_model, fastapi, uvicorn"
    )
