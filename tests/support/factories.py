"""Builds results without models or pixels, and stores studies that have them."""

import itertools
import uuid
from dataclasses import replace
from datetime import timedelta

from maculink.acquisitions.assembly import assemble_acquisitions
from maculink.db.models.studies import Alert, Instance, Study
from maculink.db.types import get_utc_now
from maculink.dicom.digest import compute_dataset_digest
from maculink.domain.identity import InstanceHeader, PatientIdentity, StudyIdentity
from maculink.domain.results import (
    Acquisition,
    BScan,
    Eye,
    GradeStatus,
    InstanceMetadata,
    InstanceResult,
    ModelVersion,
)
from maculink.studies import decisions, progress
from maculink.studies.ingest import ReceivedInstance, ingest_instance
from maculink_models.types import (
    AredsGrade,
    BScanGrade,
    BScanProfile,
    EtdrsThickness,
    Finding,
    FluidAreas,
    FundusGrade,
    Kind,
    Measurements,
    OctGrade,
    PixelSpacing,
    ScanPattern,
    get_findings,
)

DEFAULT_PATIENT = PatientIdentity("P1", "CLINIC", "Test^Anna", "19450302", "F")
_uid_counter = itertools.count(1)


def generate_uid():
    return f"2.25.{next(_uid_counter)}"


def make_finding(present):
    return None if present is None else Finding(present, 0.99 if present else 0.01)


def make_instance_result(
    kind=None, eye=Eye.RIGHT, status=GradeStatus.GRADED, reason=None, **grades
):
    spacing = PixelSpacing(0.00387, 0.0116) if kind is Kind.OCT else None
    source = InstanceMetadata(
        "1.2", generate_uid(), generate_uid(), kind, eye, "Maker", "Model", spacing=spacing
    )
    model = ModelVersion("made-to-order", "0") if status is GradeStatus.GRADED else None
    return InstanceResult(generate_uid(), source, status, reason, model, **grades)


def make_line_scan(eye=Eye.RIGHT, amd=False, fluid=False, wet=None, other=None, **fields):
    """A finding that is None was not assessed."""
    grade = BScanGrade(
        amd=make_finding(amd),
        fluid=make_finding(fluid),
        wet_amd=make_finding(wet),
        other_disease=make_finding(other),
    )
    return make_instance_result(Kind.OCT, eye, bscans=(grade,), **fields)


def make_measured_line_scan(irf_mm2, eye=Eye.RIGHT, **metadata):
    """Return a segmented line scan of an eye with wet AMD, with this area of fluid."""
    result = make_line_scan(eye, amd=True, fluid=irf_mm2 > 0, wet=True, other=False)
    profile = BScanProfile(thickness_um=(300,) * 64)
    grade = replace(
        result.bscans[0], areas=FluidAreas(irf_mm2, 0, 0), profile=profile, shows_fovea=True
    )
    return replace(result, source=replace(result.source, columns=512, **metadata), bscans=(grade,))


def make_measured_volume(irf_nl=0.0, srf_nl=0.0, eye=Eye.RIGHT, central_um=300, **metadata):
    """Return the acquisition of a raster scan of an eye with wet AMD, with these measurements."""
    result = make_line_scan(eye, amd=True, fluid=irf_nl + srf_nl > 0, wet=True, other=False)
    result = replace(result, source=replace(result.source, columns=512, **metadata))
    measurements = Measurements(
        irf_nl, srf_nl, 0.0, irf_nl / 1000, srf_nl / 1000, 0.0, EtdrsThickness(central_um)
    )
    grade = OctGrade(**get_findings(result.bscans[0]), measurements=measurements)
    return Acquisition(
        (result,),
        GradeStatus.GRADED,
        oct=grade,
        pattern=ScanPattern.RASTER,
        bscans=(BScan(result, 0),),
    )


def make_photograph(eye=Eye.RIGHT, amd=False, wet=False, other=False, step=None, rules_out=False):
    areds = AredsGrade(0, 0, 0, 0, step, (step, step), True) if step else None
    grade = FundusGrade(
        None, make_finding(amd), make_finding(wet), make_finding(other), areds, rules_out
    )
    return make_instance_result(Kind.FUNDUS, eye, photograph=grade)


def make_acquisition(instance_result):
    (acquisition,) = assemble_acquisitions([instance_result])
    return acquisition


def make_study_identity(patient=DEFAULT_PATIENT, date=""):
    return StudyIdentity(generate_uid(), patient, date)


def receive_instance(site, identity, sop_instance_uid=None, digest=None, **options):
    """Ingest an instance. Returns the newest row, which is its row unless it was a resend."""
    header = InstanceHeader(identity, "1.2", sop_instance_uid or generate_uid())
    content = f"not an image: {digest or uuid.uuid4().hex}".encode()  # equal digests, equal files
    file = site.data_directory.write_file("spool", content)
    digest = compute_dataset_digest(site.data_directory.get_path(file))
    ingest_instance(site, ReceivedInstance(header, file, digest, len(content), "DEVICE", **options))
    with site.read() as session:
        return session.query(Instance).order_by(Instance.id.desc()).first()


def create_graded_study(site, identity, *results, **options):
    """Receive and grade instances one by one. Returns the study's id."""
    for result in results:
        instance = receive_instance(site, identity, result.source.sop_instance_uid, **options)
        with site.write() as session:
            keyed = replace(result, key=str(instance.id))
            progress.record_first_grade(site, session, instance.id, keyed, {})
    return instance.study_id


def format_days_ago(day_count):
    return f"{get_utc_now() - timedelta(days=day_count):%Y%m%d}"


def decide_study(site, study_id, override=None, reason="", *, eyes=(), username="dr"):
    """Record a decision with a current findings token."""
    token = decisions.compute_findings_token(load_study(site, study_id))
    decisions.record_decision(site, study_id, username, token, override, reason, eyes=eyes)


def list_alert_causes(site):
    return [alert.cause for alert in load_rows(site, Alert)]


def load_study(site, study_id):
    with site.read() as session:
        return session.get_one(Study, study_id)


def load_rows(site, table):
    with site.read() as session:
        return session.query(table).order_by(table.id).all()
