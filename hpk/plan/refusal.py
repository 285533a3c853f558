"""What hpk cannot honour."""

from hpk.errors import HpkError
from hpk.plan.model import Cause


class RefusedError(HpkError):
    """The pod cannot run as written. The message names the field."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.cause = Cause(reason, message)
