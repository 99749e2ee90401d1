"""Expansion of command-line paths into the files to grade."""

import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from maculink.imaging.heidelberg.loader import detect_export_format
from maculink.imaging.heidelberg.xml_export import list_xml_image_files
from maculink_models.errors import MaculinkError
from maculink_models.images.errors import UnreadableImageError


def find_files(paths: Sequence[Path]) -> list[Path]:
    """Return `paths`, with each directory replaced by its files in name order.

    The image files of a Heidelberg XML export are left out, since its XML file represents them.

    Raises:
        MaculinkError: A path does not exist, is a special file, or is an empty directory.
    """
    files: list[Path] = []
    for path in paths:
        if path.is_file():
            files.append(path)
        elif not path.is_dir():
            cause = "is neither a file nor a directory" if path.exists() else "does not exist"
            raise MaculinkError(f"{path} {cause}. Check the path.")
        elif directory_files := list(_walk_files(path, set())):
            files += directory_files
        else:
            raise MaculinkError(f"There are no files in the directory {path}.")
    exported_images = {image for path in files for image in _list_exported_images(path)}
    return [path for path in files if path not in exported_images]


def _list_exported_images(path: Path) -> list[Path]:
    # Grading reports the error of an invalid export.
    with suppress(UnreadableImageError, OSError):
        if path.suffix.lower() == ".xml" and detect_export_format(path) == "xml":
            return [image for image in list_xml_image_files(path) if image != path]
    return []


def _walk_files(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield regular files and inaccessible paths. Skip a FIFO, since reading it would block."""
    try:
        mode = path.stat().st_mode
        children = sorted(path.iterdir()) if stat.S_ISDIR(mode) else []
    except OSError:
        yield path
        return
    if stat.S_ISREG(mode):
        yield path
    elif children and (resolved := path.resolve()) not in visited:
        visited.add(resolved)
        for child in children:
            yield from _walk_files(child, visited)
