"""The bundles that a site holds, and which of them are active.

A bundle is copied into the data directory before use, so a package upgrade does not replace it.
"""

import shutil
import tempfile
import uuid
from pathlib import Path
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from maculink.audit import commit_audit_entry, record_audit_entry
from maculink.data_directory import fsync_path
from maculink.db.models.operations import BundleActivation
from maculink.grading.amendments import (
    Amendment,
    build_device_amendment,
    build_threshold_amendment,
)
from maculink.grading.bundle_catalog import list_known_bundles
from maculink.site import Site
from maculink_models.errors import MaculinkError
from maculink_models.runtime.bundle import (
    CARD_FILE,
    Bundle,
    amend_bundle,
    list_shipped_bundles,
    open_default_bundle,
)
from maculink_models.types import Kind

_AMENDED_NAME_SUFFIX = "-local"


def get_active_versions(session: Session) -> dict[Kind, str]:
    """Return the version of the active bundle of each kind that has been activated."""
    latest_ids = select(func.max(BundleActivation.id)).group_by(BundleActivation.kind)
    query = select(BundleActivation.kind, BundleActivation.version)
    return dict(session.execute(query.where(BundleActivation.id.in_(latest_ids))).all())


def load_active_bundles(site: Site, *, verify: bool = True) -> dict[Kind, Bundle]:
    """Return the active bundles, first activating the shipped default of a kind that has none."""
    with site.read() as session:
        versions = get_active_versions(session)
    return {
        kind: Bundle.open(site.data_directory.bundles / versions[kind], verify=verify)
        if kind in versions
        else activate_bundle(site, open_default_bundle(kind), "maculink")
        for kind in Kind
    }


def find_site_bundle(site: Site, identifier: str) -> Bundle:
    """Open and verify the bundle whose version, name or directory is `identifier`.

    A name that a shipped bundle shares with older copies means the shipped one.

    Raises:
        MaculinkError: No bundle matches, several do, or the bundle is damaged.
    """
    matches = [
        item
        for item in list_known_bundles(site.data_directory)
        if identifier in (item.name, item.version)
    ]
    shipped_versions = {bundle.version for bundle in list_shipped_bundles(verify=False)}
    matches = [bundle for bundle in matches if bundle.version in shipped_versions] or matches
    if len(matches) > 1:
        versions = ", ".join(bundle.version for bundle in matches)
        raise MaculinkError(f"Several bundles are named {identifier}. Give a version: {versions}.")
    if not matches and not Path(identifier).is_dir():
        raise MaculinkError(
            f"There is no bundle {identifier!r}. `maculink models list` names them."
        )
    return Bundle.open(matches[0].path if matches else identifier)


def add_bundle(site: Site, bundle: Bundle) -> Bundle:
    """Copy `bundle` durably into the data directory, and return the verified copy."""
    destination = site.data_directory.bundles / bundle.version
    if not destination.exists():
        staged = shutil.copytree(bundle.path, site.data_directory.incoming / uuid.uuid4().hex)
        for path in (*staged.rglob("*"), staged):
            fsync_path(path)
        try:
            staged.rename(destination)
        except OSError:  # Another host added it first; `Bundle.open` verifies that copy.
            shutil.rmtree(staged)
        fsync_path(destination.parent)
    return Bundle.open(destination)


def activate_bundle(site: Site, bundle: Bundle, actor: str) -> Bundle:
    """Add `bundle` and make it active for its kind, with an audit entry."""
    bundle = add_bundle(site, bundle)
    with site.write() as session:
        session.add(
            BundleActivation(
                kind=bundle.kind, bundle=bundle.name, version=bundle.version, actor=actor
            )
        )
        record_audit_entry(session, actor, "activate", detail=f"{bundle.name} {bundle.version}")
    return bundle


def approve_device(
    site: Site, base: Bundle, manufacturer: str, model: str, *, actor: str, reason: str
) -> Bundle:
    """Add a copy of the OCT bundle `base` with which scans of this device can clear an eye.

    The copy is a new version. It is audited, and is not activated.

    Raises:
        MaculinkError: The device is already checked, or `manufacturer` or `reason` is blank.
    """
    amendment = build_device_amendment(base, manufacturer, model)
    return _add_amended_bundle(site, base, amendment, actor, reason)


def set_threshold(
    site: Site, base: Bundle, finding: str, probability: float, *, actor: str, reason: str
) -> Bundle:
    """Add a copy of `base` in which `finding` is present from the calibrated `probability`.

    The copy is a new version. It is audited, and is not activated.

    Raises:
        MaculinkError: `finding` or `probability` is invalid for `base`, or `reason` is blank.
    """
    amendment = build_threshold_amendment(base, finding, probability)
    return _add_amended_bundle(site, base, amendment, actor, reason)


def list_amendments(bundle: Bundle) -> list[str]:
    """Return the descriptions of the changes made to `bundle` since training, oldest first."""
    return [entry["description"] for entry in bundle.manifest.get("amendments", ())]


def get_trained_version(bundle: Bundle) -> str:
    """Return the version that `bundle` had before any amendment."""
    amendments = bundle.manifest.get("amendments")
    return str(amendments[0]["base_version"]) if amendments else bundle.version


def _add_amended_bundle(
    site: Site, base: Bundle, amendment: Amendment, actor: str, reason: str
) -> Bundle:
    if not reason.strip():
        raise MaculinkError("The reason is blank. State the evidence for this change.")
    entry = {"base_version": base.version, "description": amendment.description}
    changes: dict[str, Any] = {
        "name": base.name.removesuffix(_AMENDED_NAME_SUFFIX) + _AMENDED_NAME_SUFFIX,
        "amendments": [*base.manifest.get("amendments", ()), entry],
    }
    with tempfile.TemporaryDirectory(dir=site.data_directory.incoming) as directory:
        path = Path(directory) / "bundle"
        path.mkdir()
        # Only the contents are copied: an installed package may be read-only.
        for file in filter(Path.is_file, base.path.iterdir()):
            shutil.copyfile(file, path / file.name)
        with (path / CARD_FILE).open("a", encoding="utf-8") as card:
            card.write(
                f"\nAmended after the figures above were measured: {entry['description']}.\n"
            )
        bundle = add_bundle(site, amend_bundle(Bundle.open(path), **changes, **amendment.changes))
    detail = f"{base.version} to {bundle.version}: {amendment.description}. {reason.strip()}"
    commit_audit_entry(site, actor, amendment.action, detail=detail)
    return bundle
