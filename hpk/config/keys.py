"""These are now in hpk.config.document."""

from hpk.config.document import all_fields as all_fields
from hpk.config.document import choices as choices
