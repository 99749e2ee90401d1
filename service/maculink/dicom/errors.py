"""The errors that parsing raises. They are those of every image format."""

from maculink_models.images.errors import ImageTooLargeError, UnreadableImageError

__all__ = ["ImageTooLargeError", "UnreadableImageError"]
