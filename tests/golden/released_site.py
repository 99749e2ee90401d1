"""The data directory, backup and bundles that release 0.1.0 wrote. `generate.py` creates them."""

import json
import shutil
import tarfile
from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
SITE_ARCHIVE = FIXTURES / "site.tar.xz"
PUBLIC_NAMES = FIXTURES / "public_names.json"
BUNDLES = FIXTURES / "bundles"
BUNDLE_VERSIONS = FIXTURES / "bundle_versions.json"

USERNAME = "zoë"
PASSWORD = "a long enough password"
API_TOKEN = "mcl_golden"
BACKUP_NAME = "maculink-2026-01-12-120000Z"


def extract_released_site(directory):
    """Write `data/` and `backups/` into `directory`, and return it."""
    with tarfile.open(SITE_ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    versions = json.loads(BUNDLE_VERSIONS.read_text())
    for root in (directory / "data", directory / "backups" / BACKUP_NAME):
        root.chmod(0o700)
        for bundle in BUNDLES.iterdir():
            shutil.copytree(bundle, root / "bundles" / versions[bundle.name])
    return directory
