"""Listing a site's bundles without importing SQLAlchemy, which would double the start-up time."""

from maculink.config.settings import Config
from maculink.data_directory import DataDirectory
from maculink.db.direct_sqlite import query_current_site
from maculink_models.runtime.bundle import Bundle, list_shipped_bundles
from maculink_models.types import Kind


def list_known_bundles(data_directory: DataDirectory) -> list[Bundle]:
    """Return the site's bundles, then the other shipped ones, without verifying checksums."""
    directories = sorted(data_directory.bundles.iterdir())
    stored = [Bundle.open(directory, verify=False) for directory in directories]
    versions = {bundle.version for bundle in stored}
    shipped = list_shipped_bundles(verify=False)
    return stored + [bundle for bundle in shipped if bundle.version not in versions]


def read_sqlite_active_versions(config: Config) -> set[str] | None:
    """Return the active versions of an initialized site on the default SQLite database.

    Return None for any other site, which the caller must then open with `Site.open`.
    """
    # The last activation of each kind replaces the earlier ones.
    rows = query_current_site(config, "SELECT kind, version FROM activations ORDER BY id")
    versions = {row[0]: row[1] for row in rows or ()}
    return set(versions.values()) if len(versions) == len(Kind) else None
