"""Settings for the control plane."""

import shlex
from ipaddress import IPv4Address
from typing import Annotated

from pydantic import BeforeValidator, Field

from hpk.config.base import Duration, Section

Words = Annotated[tuple[str, ...], BeforeValidator(lambda text: shlex.split(text) if isinstance(text, str) else text)]


class ControlSettings(Section):
    lifetime: Duration = 7 * 86400
    """How long after the latest `hpk up` the cluster ends its jobs and stops, as with `hpk down`. 0 means never."""
    address: IPv4Address | None = None
    """The address at which compute nodes reach this host. By default, what `hpk doctor` found, or the host name's."""
    start_timeout: Duration = Field(default=300, ge=1)
    """How long `hpk up` waits for the components."""
    certificate_lifetime: Duration = Field(default=365 * 86400, ge=60, le=3650 * 86400)
    """How long certificates are valid. They are renewed when a third of that is left."""
    apiserver_flags: Words = ()
    """Flags to add to kube-apiserver's, each as `--name=value`."""
    controller_manager_flags: Words = ()
    """Flags to add to kube-controller-manager's."""
