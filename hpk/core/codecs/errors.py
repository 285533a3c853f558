"""What the codecs raise."""

from hpk.base.errors import HpkError


class ProtocolError(HpkError):
    """The client broke the protocol or passed a limit. Only its own connection ends."""
