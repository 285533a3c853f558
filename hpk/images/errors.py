"""The errors of pulling, importing and naming an image."""

from hpk.base.errors import HpkError


class PullError(HpkError):
    """The image could not be fetched, read or stored. A later attempt may succeed."""


class InvalidNameError(PullError):
    """The text names no image, so no attempt can succeed."""
