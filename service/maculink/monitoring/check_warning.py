"""How a check reports a warning."""

from maculink_models.errors import MaculinkError


class CheckWarningError(MaculinkError):
    """The service would run, but an administrator should review this."""
