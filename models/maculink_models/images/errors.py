"""Errors of image input. Messages are stored and shown, so they never quote a path or a file."""

from maculink_models.errors import MaculinkError


class UnreadableImageError(MaculinkError):
    """The file is corrupt, or is not in its declared format."""


class ImageTooLargeError(UnreadableImageError):
    """The file exceeds one of the documented limits."""
