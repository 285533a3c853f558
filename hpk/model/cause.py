"""Why a pod or a container waits, failed or was refused."""

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen


@frozen
class Cause:
    """A Kubernetes reason, such as ErrImagePull, and its explanation."""

    reason: str
    message: str = ""


class RefusedError(HpkError):
    """The pod cannot run as written. The message names the field."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.cause = Cause(reason, message)


# The wait of a pod whose turn is so near that a status which says so would only delay the pods ahead of it.
BRISK_WAIT = Cause("PoolFull", "waiting for room in a pool, whose pods are ending quickly")
