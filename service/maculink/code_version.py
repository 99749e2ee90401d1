"""Versions of the code that produces results, stored with each result to trigger re-grades.

A version is a digest of source files, so no change can go unversioned. Docstrings, comment lines
and blank lines are excluded.
"""

import hashlib
import re
from functools import cache
from pathlib import Path

import maculink_models

_SERVICE_ROOT = Path(__file__).parent
_MODELS_ROOT = Path(maculink_models.__file__).parent
_DOCUMENTATION = re.compile(rb'"""[\s\S]*?"""|^ *#.*$', re.MULTILINE)
_EXCLUDED_NAMES = {
    *("training", "extras"),
    *("alerts", "alert_rules", "deadlines", "decisions", "formatting", "report_rules"),
}
"""Packages and modules that cannot affect a stored result. A new module counts by default."""


@cache
def get_grading_version() -> str:
    """Return the version of the code that turns a file into the grade of an instance."""
    return compute_source_digest(
        *_list_sources(_SERVICE_ROOT, "dicom/*.py", "imaging/*.py", "grading/graders.py"),
        *_list_sources(_MODELS_ROOT, "*.py", "images/*.py", "oct/**/*.py", "fundus/**/*.py"),
    )


@cache
def get_triage_version() -> str:
    """Return the version of the code that turns stored grades into the result of a study."""
    return compute_source_digest(
        *_list_sources(_SERVICE_ROOT, "acquisitions/*.py", "domain/*.py"),
        *_list_sources(_MODELS_ROOT, "*.py", "oct/*.py"),
    )


def compute_source_digest(*paths: Path) -> str:
    """Return 12 hexadecimal digits that change whenever the code in `paths` does."""
    digest = hashlib.sha256()
    for path in paths:
        lines = _DOCUMENTATION.sub(b"", path.read_bytes()).splitlines()
        digest.update(b"\n".join(line for line in lines if line.strip()))
    return digest.hexdigest()[:12]


def _list_sources(root: Path, *patterns: str) -> list[Path]:
    paths = (path for pattern in patterns for path in sorted(root.glob(pattern)))
    return [
        path
        for path in paths
        if _EXCLUDED_NAMES.isdisjoint(path.relative_to(root).with_suffix("").parts)
    ]
