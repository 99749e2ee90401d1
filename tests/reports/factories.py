"""Results built by hand, with the pixels, heatmaps and masks that go with them."""

import io
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
from pydicom import dcmread, uid

from maculink.demo.scan_patterns import build_raster_lines
from maculink.domain.history import EyeHistory, HistoryPoint, Injection, PreviousAcquisition
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.domain.results import (
    Acquisition,
    BScan,
    Eye,
    EyeDecision,
    GradeStatus,
    InstanceMetadata,
    InstanceResult,
    ModelVersion,
    TriageReason,
)
from maculink.domain.trend import EyeTrend, FluidTrend
from maculink.domain.triage import triage_study
from maculink.reports.builder import build_report
from maculink.reports.types import ReportVersion
from maculink_models.arrays import SEGMENTATION_KEY
from maculink_models.types import (
    AredsGrade,
    BScanGrade,
    EtdrsThickness,
    Finding,
    FluidAreas,
    FluidLabel,
    FluidVolumes,
    FoveaPosition,
    FundusGrade,
    Kind,
    Measurements,
    OctGrade,
    PixelSpacing,
    ScanPattern,
)

PATIENT = PatientIdentity("4711", "HEYEX", "Müller^Käthe", "19450302", "F")
IDENTITY = StudyIdentity("1.2.3.4", PATIENT, "20260112", "093000", "no id", "", "", "Makula")
VISIT_DATE = date(2026, 1, 12)
REPORT_VERSION = ReportVersion(1, datetime(2026, 1, 12, 9, 31, 5, tzinfo=ZoneInfo("Europe/Berlin")))
DECIDED_AT = datetime(2026, 1, 12, 10, 15, tzinfo=UTC)
OCT_MODEL = ModelVersion("oct-default", "3f9c2b7a51de")
FUNDUS_MODEL = ModelVersion("fundus-default", "a04e77c19b32")
PRESENT, ABSENT = Finding(True, 0.97, 0.5), Finding(False, 0.02, 0.5)
AREDS = AredsGrade(3, 0, 1, 0, 5, (4, 6), estimate=True)
OPT, OP = uid.OphthalmicTomographyImageStorage, uid.OphthalmicPhotography8BitImageStorage
BSCAN_SHAPE = (496, 512)
SPACING = PixelSpacing(0.00387, 6 / 512)
MEASUREMENTS = Measurements(
    irf_nl=41.0,
    srf_nl=112.5,
    ped_nl=380.2,
    irf_mm2=0.04,
    srf_mm2=0.11,
    ped_mm2=0.31,
    thickness_um=EtdrsThickness(319, 342, 352, 351, 344, 299, 286, 271, None),
    within_1mm=FluidVolumes(2.5, 30.0, 95.0),
    within_3mm=FluidVolumes(33.0, 101.0, 350.0),
    within_6mm=FluidVolumes(41.0, 112.5, 380.2),
)


def make_heat_spot(row, column, shape=(16, 32)):
    y, x = np.indices(shape)
    return (255 * np.exp(-((y - row) ** 2 + (x - column) ** 2) / 8)).astype(np.uint8)


def make_fluid_mask():
    """Return a label mask at half the resolution of a B-scan, with one rectangle of each type."""
    mask = np.zeros((248, 256), np.uint8)
    mask[60:80, 40:70] = FluidLabel.IRF
    mask[100:115, 100:160] = FluidLabel.SRF
    mask[130:160, 170:230] = FluidLabel.PED
    return mask


@dataclass
class StudyBuilder:
    """Collects acquisitions, and serves their pixels as a report's `ImageProvider`."""

    acquisitions: list = field(default_factory=list)
    pixels: dict = field(default_factory=dict)
    heatmaps: dict = field(default_factory=dict)
    requested_frames: list = field(default_factory=list)
    reasons: tuple = ()
    histories: dict = field(default_factory=dict)
    eye_changes: dict = field(default_factory=dict)
    verifier: str | None = None

    def read_frames(self, key, frames):
        self.requested_frames += [(key, frame) for frame in frames]
        return self.pixels[key][list(frames)]

    def read_heatmaps(self, key):
        return self.heatmaps[key]

    @property
    def result(self):
        result = triage_study(self.acquisitions, self.reasons)
        eyes = tuple(replace(eye, **self.eye_changes.get(eye.eye, {})) for eye in result.eyes)
        verified_at = DECIDED_AT if self.verifier else None
        return replace(result, eyes=eyes, verifier=self.verifier, verified_at=verified_at)

    def build_report(self, identity=IDENTITY, report_version=REPORT_VERSION, reusable=None):
        return build_report(
            identity, self.result, self, report_version, histories=self.histories, reusable=reusable
        )

    def build_file(self, role, identity=IDENTITY):
        return select_files(self.build_report(identity), role)[0]

    def add_scan(
        self, eye=Eye.RIGHT, count=49, *, wet=(), dry=(), lines=None, localizer=True, **grade
    ):
        """Add an OCT scan with fluid on the frames `wet` and AMD on the frames `dry`."""
        metadata = _make_metadata(
            OPT,
            Kind.OCT,
            eye,
            frames=count,
            rows=BSCAN_SHAPE[0],
            columns=BSCAN_SHAPE[1],
            spacing=SPACING,
            lines=build_raster_lines(count) if lines is None else lines,
            localizer_uid=self.add_localizer(eye).metadata.sop_instance_uid if localizer else None,
        )
        is_segmented = "measurements" in grade
        bscans = tuple(
            BScanGrade(
                amd=PRESENT if index in dry else ABSENT,
                fluid=PRESENT if index in wet else ABSENT,
                areas=FluidAreas(*[0.1 * (index in wet)] * 3) if is_segmented else None,
            )
            for index in range(count)
        )
        pixels = np.broadcast_to(np.uint8(90), (count, *BSCAN_SHAPE))
        instance = self._make_instance(
            metadata, GradeStatus.GRADED, pixels, model=OCT_MODEL, bscans=bscans
        )
        maps = {name: np.zeros((count, 16, 32), np.uint8) for name in ("amd", "fluid")}
        maps["fluid"][list(wet)] = make_heat_spot(6, 10)
        maps["amd"][list(dry)] = make_heat_spot(9, 22)
        if is_segmented:
            maps[SEGMENTATION_KEY] = np.zeros((count, 248, 256), np.uint8)
            maps[SEGMENTATION_KEY][list(wet)] = make_fluid_mask()
        self.heatmaps[instance.key] = maps
        default_grade = OctGrade(
            amd=PRESENT if dry else ABSENT,
            fluid=PRESENT if wet else ABSENT,
            key_bscans=tuple(wet or dry)[:3] or (count // 2,),
        )
        return self._add_acquisition(
            instance,
            oct=replace(default_grade, **grade),
            pattern=ScanPattern.RASTER if count > 1 else ScanPattern.LINE,
            bscans=tuple(BScan(instance, frame) for frame in range(count)),
        )

    def add_measured_scan(self, eye=Eye.RIGHT, count=49, **options):
        """Add a scan from a model that segments, with `make_fluid_mask` on the frames `wet`."""
        defaults = {
            "measurements": replace(MEASUREMENTS, fovea=FoveaPosition(count // 2, 0.5)),
            "thickness_map": ((290,) * 32,) * count,
            "wet_amd": ABSENT,
            "other_disease": ABSENT,
        }
        return self.add_scan(eye, count, **defaults | options)

    def add_history(self, eye=Eye.RIGHT, visit_count=5, **trend_changes):
        """Give `eye` visits at intervals of six weeks, with an injection at each earlier one."""
        previous = self.add_measured_scan(eye, wet=[24], localizer=False)
        self.acquisitions.pop()
        dates = [VISIT_DATE - timedelta(weeks=6 * n) for n in reversed(range(visit_count))]
        points = tuple(
            HistoryPoint(index, day, True, replace(MEASUREMENTS, irf_nl=41.0 * (index % 3 + 1)))
            for index, day in enumerate(dates)
        )
        injections = tuple(Injection(i, day, "", "dr.lee") for i, day in enumerate(dates[:-1]))
        earlier = PreviousAcquisition(visit_count - 2, dates[-2], previous)
        self.histories[eye] = EyeHistory(eye, points, injections, True, earlier)
        trend = EyeTrend(
            earlier.study_id,
            earlier.visit_date,
            previous.fingerprint,
            42,
            fluid=FluidTrend.INCREASED,
            irf=FluidTrend.INCREASED,
            srf=FluidTrend.STABLE,
            central_thickness_change_um=45,
        )
        changes = self.eye_changes.setdefault(eye, {})
        changes |= {"trend": replace(trend, **trend_changes), "is_under_treatment": True}
        return previous

    def add_decision(self, urgency, eye=Eye.RIGHT, clinician="dr.lee", is_verified=True, **fields):
        """Record a decision on the eye's acquisitions so far."""
        seen = tuple(a.fingerprint for a in self.acquisitions if a.eye is eye)
        decision = EyeDecision(
            eye, urgency, clinician, DECIDED_AT, reviewed_fingerprints=seen, **fields
        )
        reason = TriageReason(urgency, "override", f"set by {clinician}")
        self.eye_changes.setdefault(eye, {}).update(decision=decision, reasons=(reason,))
        self.verifier = clinician if is_verified else None

    def add_photograph(self, eye=Eye.RIGHT, **grade):
        grade = replace(FundusGrade(amd=ABSENT, wet_amd=ABSENT, other_disease=ABSENT), **grade)
        pixels = np.broadcast_to(np.uint8([180, 90, 40]), (1, 600, 800, 3))
        metadata = _make_metadata(OP, Kind.FUNDUS, eye, rows=600, columns=800)
        instance = self._make_instance(metadata, GradeStatus.GRADED, pixels, model=FUNDUS_MODEL)
        acquisition = self._add_acquisition(instance, photograph=grade)
        self.heatmaps[instance.key] = {
            key: make_heat_spot(8, 8, (16, 16))[np.newaxis] for key in acquisition.findings
        }
        return acquisition

    def add_localizer(self, eye=Eye.RIGHT):
        return self.add_ungraded(GradeStatus.SKIPPED, "a localizer", None, eye)

    def add_ungraded(self, status, reason, kind=Kind.OCT, eye=Eye.RIGHT, **uids):
        metadata = replace(_make_metadata(OPT if kind is Kind.OCT else OP, kind, eye), **uids)
        pixels = np.broadcast_to(np.uint8(150), (1, 768, 768))
        return self._add_acquisition(self._make_instance(metadata, status, pixels, reason=reason))

    def replace_last(self, **changes):
        self.acquisitions[-1] = replace(self.acquisitions[-1], **changes)
        return self.acquisitions[-1]

    def _make_instance(self, metadata, status, pixels, **fields):
        key = f"instance-{len(self.pixels)}"
        self.pixels[key] = pixels
        return InstanceResult(key, metadata, status, **fields)

    def _add_acquisition(self, instance, **fields):
        acquisition = Acquisition((instance,), instance.status, instance.reason, **fields)
        self.acquisitions.append(acquisition)
        return acquisition


def _make_metadata(sop_class, kind, eye, **fields):
    return InstanceMetadata(sop_class, uid.generate_uid(), uid.generate_uid(), kind, eye, **fields)


def select_files(files, role):
    return [file for file in files if file.role == role]


def read_dataset(file):
    return dcmread(io.BytesIO(file.content))
