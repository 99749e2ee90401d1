"""The schema revisions that this code knows, found without importing Alembic or SQLAlchemy."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# The wheel carries a copy of the checkout's `alembic` directory.
MIGRATIONS_DIRECTORY = next(
    p for p in (_PACKAGE / "migrations", _PACKAGE.parents[1] / "alembic") if p.is_dir()
)


def list_known_revisions() -> list[str]:
    """Return the revisions, oldest first. Each migration's file name starts with its revision."""
    return sorted(
        file.name.split("_")[0] for file in (MIGRATIONS_DIRECTORY / "versions").glob("*.py")
    )
