"""What lies below a user's own settings: the site's file, and below that the variables that Slurm's guides export."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from hpk.base.errors import HpkError
from hpk.config.settings import Settings, SlurmSettings
from hpk.model.flags import parse_flags

CLUSTERS = "SLURM_CLUSTERS"
VARIABLES = {f"SBATCH_{key.upper()}": key for key in ("account", "partition", "qos", "reservation", "constraint")}
VARIABLES[CLUSTERS] = "cluster"


class Defaults(BaseModel, frozen=True):
    exported: dict[str, str] = {}
    site_file: Path | None = None
    site_text: str = ""


def exported_in(environment: Mapping[str, str]) -> dict[str, str]:
    exported = {name: value for name in VARIABLES if (value := environment.get(name, "").strip())}
    if CLUSTERS in exported:
        names = list(dict.fromkeys(exported[CLUSTERS].replace(",", " ").split()))
        if "SLURM_JOB_ID" in environment and (len(names) > 1 or names == ["all"]):  # Slurm has chosen among them.
            names = environment.get("SLURM_CLUSTER_NAME", "").split() or names
        exported[CLUSTERS] = ",".join(names)
    return exported


def taken(settings: SlurmSettings, exported: Mapping[str, str]) -> dict[str, str]:
    """The variables for which neither a setting nor slurm.flags has a value."""
    flags = parse_flags(settings.flags)
    keys = {name: VARIABLES[name] for name in exported if name in VARIABLES}
    return {name: exported[name] for name, key in keys.items() if not getattr(settings, key) and key not in flags}


def with_exported(settings: Settings, exported: Mapping[str, str]) -> Settings:
    slurm = settings.slurm
    for name, value in taken(slurm, exported).items():
        if name == CLUSTERS and ("," in value or value.lower() == "all"):
            raise HpkError(f"{name}={value} names several clusters, and hpk uses one; choose it with slurm.cluster")
        try:
            slurm = SlurmSettings.model_validate(slurm.model_dump() | {VARIABLES[name]: value})
        except ValidationError as error:
            raise HpkError(f"{name}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    return settings.model_copy(update={"slurm": slurm})


def check_rest(settings: Settings) -> None:
    """Refuse what cannot work through slurmrestd."""
    slurm = settings.slurm
    if not slurm.rest_url:
        return
    if not (slurm.rest_token_file or slurm.rest_token_command):
        raise HpkError("slurm.rest_url needs slurm.rest_token_file or slurm.rest_token_command")
    if slurm.cluster:
        raise HpkError(
            f"slurm.rest_url already names a cluster, so slurm.cluster and {CLUSTERS} cannot be used with it"
        )
    if settings.pools.auto:
        raise HpkError("pools.auto cannot be used with slurm.rest_url: pools need srun")
