"""Clinicians' labels as a manifest for `maculink train`."""

import csv
import hashlib
import io
from collections.abc import Iterator, Mapping
from datetime import date

from maculink.audit import commit_audit_entry
from maculink.domain.findings import FINDING_LABELS
from maculink.domain.results import Acquisition, BScan, GradeStatus, InstanceResult
from maculink.quality.queries import iter_labelled_studies
from maculink.site import Site
from maculink.studies.results import load_study_result
from maculink.worklist.csv_export import escape_formula
from maculink_models.errors import MaculinkError
from maculink_models.types import Kind, get_findings

_COLUMNS = ("path", "frame", "kind", "patient", "split", "eye", *FINDING_LABELS, "source")
_SPLIT_BY_DECILE = ("train",) * 6 + ("val",) * 2 + ("test",) * 2
_EVENLY_SPACED_BSCAN_COUNT = 3

type _Labels = Mapping[str, bool]
type _LabelledImage = tuple[InstanceResult, int | None, _Labels]
"""An instance, the frame number (from 1) of a B-scan, and the labels of that image."""


def export_training_manifest(
    site: Site, actor: str, since: date | None, until: date | None
) -> bytes:
    """Return a CSV with a row for each labelled photograph and for selected B-scans.

    Paths are absolute, and patients are named by their row id. The export is audited. Raises
    `MaculinkError` if no stored image has a label.
    """
    period = f"{since or 'first'} to {until or 'last'}"
    commit_audit_entry(site, actor, "export", detail=f"training manifest, {period}")
    rows = list(_iter_rows(site, since, until))
    if not rows:
        raise MaculinkError(
            f"No stored image of the visits from {period} has a clinician's decision or read."
        )
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def assign_split(patient_id: int) -> str:
    """Return a patient's split. It is a hash, so it stays the same in every later export."""
    digest = hashlib.sha256(str(patient_id).encode()).digest()
    return _SPLIT_BY_DECILE[int.from_bytes(digest) % len(_SPLIT_BY_DECILE)]


def _iter_rows(site: Site, since: date | None, until: date | None) -> Iterator[dict[str, object]]:
    for study, reads in iter_labelled_studies(site, since, until):
        with site.read() as session:
            study = session.merge(study, load=False)
            acquisitions = load_study_result(session, study).acquisitions
            files = {str(instance.id): instance.file for instance in study.instances}
        for acquisition in acquisitions:
            # An image of unknown laterality shares its labels with images of another eye.
            read = reads.get(acquisition.eye) if acquisition.eye else None
            if not read or acquisition.status is not GradeStatus.GRADED:
                continue
            for instance, frame, labels in _iter_labelled_images(acquisition, read.findings):
                if labels and (file := files[instance.key]):
                    device = f"{instance.source.manufacturer} {instance.source.model}"
                    yield {
                        "path": site.data_directory.get_path(file).absolute(),
                        "frame": frame,
                        "kind": acquisition.kind,
                        "patient": f"patient-{study.patient_id}",
                        "split": assign_split(study.patient_id),
                        "eye": acquisition.eye,
                        "source": escape_formula(device.strip()),
                    } | {key: int(is_present) for key, is_present in labels.items()}


def _iter_labelled_images(
    acquisition: Acquisition, eye_labels: _Labels
) -> Iterator[_LabelledImage]:
    """Turn an eye's labels into labels of single images.

    An absent finding is absent from every B-scan. A present one is assigned to the B-scan that
    scored highest for it, and is unknown in the others.
    """
    labels = {key: value for key, value in eye_labels.items() if key in acquisition.findings}
    if acquisition.kind is not Kind.OCT:
        yield acquisition.instances[0], None, labels
        return
    bscans = [bscan for bscan in acquisition.bscans if not bscan.grade.unusable]
    highest = {
        key: max(range(len(bscans)), key=lambda index: _get_probability(bscans[index], key))
        for key in labels
    }
    count = _EVENLY_SPACED_BSCAN_COUNT
    evenly_spaced = ((2 * step + 1) * len(bscans) // (2 * count) for step in range(count))
    for index in sorted({*highest.values(), *evenly_spaced}):
        bscan_labels = {k: value for k, value in labels.items() if not value or highest[k] == index}
        yield bscans[index].instance, bscans[index].frame + 1, bscan_labels


def _get_probability(bscan: BScan, key: str) -> float:
    finding = get_findings(bscan.grade).get(key)
    return finding.probability if finding else 0.0
