"""Results and clinicians' decisions as CSV that is safe to open in a spreadsheet."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime
from zoneinfo import ZoneInfo

from sqlalchemy import select
from sqlalchemy.orm import selectinload

from maculink.audit import record_audit_entry
from maculink.db.models.studies import Decision, Study
from maculink.domain.findings import FINDING_LABELS, FLUID_DEFINITIONS
from maculink.domain.formatting import format_model_versions, list_corrections
from maculink.domain.reference_reads import ReferenceRead
from maculink.domain.results import Eye, EyeDecision
from maculink.domain.review import get_latest_eye_decisions
from maculink.domain.summary import EyeSummary, StudySummary
from maculink.site import Site
from maculink.studies.reference_reads import ReferenceReads, load_reference_reads
from maculink.worklist.filters import build_visit_date_conditions
from maculink_models.types import EtdrsThickness

_BATCH_SIZE = 500
EYE_BY_COLUMN_PREFIX = {"right": Eye.RIGHT, "left": Eye.LEFT, "unknown_eye": None}
_FLUID_COLUMNS = [f"{fluid.key}_{unit}" for unit in ("nl", "mm2") for fluid in FLUID_DEFINITIONS]
# Also after a semicolon, a tab or a line break: in some locales a spreadsheet starts a cell there.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")

CsvRow = dict[str, object]


def export_csv(
    site: Site,
    actor: str,
    since: date | None = None,
    until: date | None = None,
    *,
    decisions: bool = False,
) -> Iterator[bytes]:
    """Audit the export, and return its UTF-8 chunks: a row per study, or per decision.

    `since` and `until` are inclusive visit dates in the site's time zone.
    """
    row_kind = "decisions" if decisions else "studies"
    with site.write() as session:
        record_audit_entry(
            session, actor, "export", detail=f"{row_kind}, {since or 'first'} to {until or 'last'}"
        )
    return _iter_chunks(site, since, until, decisions)


def escape_formula(cell: str) -> str:
    """Insert an apostrophe before any text that a spreadsheet would evaluate as a formula."""
    return _FORMULA_START.sub("'", cell)


def _iter_chunks(
    site: Site, since: date | None, until: date | None, decisions: bool
) -> Iterator[bytes]:
    zone = site.config.zone
    # Without a byte order mark, Excel decodes UTF-8 with the system's legacy code page.
    yield codecs.BOM_UTF8 + _encode_rows([list(_build_row(None, None, (), {}))], zone)
    for studies, reads in _iter_study_batches(site, since, until):
        if decisions:
            rows = [
                _build_row(s, d.reviewed_summary, [d], _get_decision_reads(d))
                for s in studies
                for d in s.decisions
            ]
        else:
            rows = [_build_row(s, s.summary, s.decisions, reads[s.id]) for s in studies]
        yield _encode_rows((row.values() for row in rows), zone)


def _iter_study_batches(
    site: Site, since: date | None, until: date | None
) -> Iterator[tuple[Sequence[Study], dict[int, ReferenceReads]]]:
    """Read each batch in its own transaction, so that a slow client holds none open."""
    query = select(Study).where(*build_visit_date_conditions(since, until, site.config.zone))
    query = query.options(selectinload(Study.decisions)).order_by(Study.id).limit(_BATCH_SIZE)
    last_id = 0
    while True:
        with site.read() as session:
            studies = session.scalars(query.where(Study.id > last_id)).all()
            reads = load_reference_reads(session, studies)
        if not studies:
            return
        yield studies, reads
        last_id = studies[-1].id


def _build_row(
    study: Study | None,
    summary: StudySummary | None,
    decisions: Sequence[Decision],
    reads: ReferenceReads,
) -> CsvRow:
    """Without a study, the keys of the result are the header row. `decisions` is oldest first."""
    decision = decisions[-1] if decisions else None
    patient = study and study.identity.patient
    row: CsvRow = {
        "study_instance_uid": study and study.study_instance_uid,
        "accession_number": study and study.identity.accession_number,
        "patient_id": patient and patient.id,
        "issuer": patient and patient.issuer,
        "patient_name": patient and patient.name,
        "birth_date": patient and patient.birth_date,
        "sex": patient and patient.sex,
        "visited_at": study and study.visited_at,
        "received_at": study and study.received_at,
        "state": study and study.state,
        "open": study and study.is_open,
        "withdrawn": study and study.withdrawn_at is not None,
        "urgency": study and study.urgency,
        "new_fluid": study and study.new_fluid,
        "machine_urgency": summary and summary.urgency,
        "machine_reason": summary and summary.reason,
        "models": summary and format_model_versions(summary.models),
        "decision": decision and ("override" if decision.override_reason else "acknowledge"),
        "decided_by": decision and decision.username,
        "decided_at": decision and decision.decided_at,
        "decided_urgency": decision and decision.urgency,
        "override_reason": decision and decision.override_reason,
    }
    for prefix, eye in EYE_BY_COLUMN_PREFIX.items():
        row |= _build_eye_columns(prefix, summary.get_eye(eye) if summary else None)
    # Columns are only ever appended, for programs that read them by position.
    eye_decisions = get_latest_eye_decisions([made.details for made in decisions])
    for prefix, eye in EYE_BY_COLUMN_PREFIX.items():
        eye_summary = summary.get_eye(eye) if summary else None
        columns = _build_follow_up_columns(eye_summary) | _build_decision_columns(
            eye_decisions.get(eye)
        )
        row |= {f"{prefix}_{name}": value for name, value in columns.items()}
        row |= _build_label_columns(prefix, eye_summary, reads.get(eye))
    return row


def _get_decision_reads(decision: Decision) -> ReferenceReads:
    return {eye.eye: ReferenceRead.from_decision(eye) for eye in decision.details.eyes}


def _build_label_columns(prefix: str, eye: EyeSummary | None, read: ReferenceRead | None) -> CsvRow:
    """The clinician's labels, which `maculink evaluate` scores by device."""
    return {
        f"{prefix}_devices": eye and " + ".join(sorted({device.name for device in eye.devices})),
        f"{prefix}_label_source": read and read.source,
        f"{prefix}_label_urgency": read and read.urgency,
        **{f"{prefix}_label_{key}": read and read.findings.get(key) for key in FINDING_LABELS},
    }


def _build_eye_columns(prefix: str, eye: EyeSummary | None) -> CsvRow:
    row: CsvRow = {f"{prefix}_urgency": eye and eye.urgency, f"{prefix}_reason": eye and eye.reason}
    for name in FINDING_LABELS:
        finding = eye.findings.get(name) if eye else None
        row[f"{prefix}_{name}"] = finding and finding.present
        row[f"{prefix}_{name}_probability"] = finding and f"{finding.probability:.4f}"
    row[f"{prefix}_areds_step"] = eye and eye.areds_step
    return row


def _build_follow_up_columns(eye: EyeSummary | None) -> CsvRow:
    measurements, trend = (eye.measurements, eye.trend) if eye else (None, None)
    row: CsvRow = {name: measurements and getattr(measurements, name) for name in _FLUID_COLUMNS}
    thickness = measurements.thickness_um if measurements else EtdrsThickness()
    row |= {f"thickness_um_{subfield}": value for subfield, value in vars(thickness).items()}
    return row | {
        "fluid_trend": trend and trend.fluid,
        "irf_trend": trend and trend.irf,
        "srf_trend": trend and trend.srf,
        "central_thickness_change_um": trend and trend.central_thickness_change_um,
        "interval_days": trend and trend.interval_days,
        "presence_only": trend and trend.presence_only,
        "under_treatment": eye and eye.is_under_treatment,
        "review_kind": eye and eye.review_kind,
    }


def _build_decision_columns(decision: EyeDecision | None) -> CsvRow:
    corrections = list_corrections(decision).items() if decision else ()
    return {
        "decided_by": decision and decision.clinician,
        "decided_urgency": decision and decision.urgency,
        "outcome": decision and decision.outcome,
        "corrected_findings": " ".join(
            f"{key}:{'yes' if is_present else 'no'}" for key, is_present in corrections
        ),
    }


def _encode_rows(rows: Iterable[Iterable[object]], zone: ZoneInfo) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([_format_cell(value, zone) for value in row] for row in rows)
    return text.getvalue().encode(errors="replace")


def _format_cell(value: object, zone: ZoneInfo) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int() | float():
            return str(value)  # a negative number is not a formula
        case datetime():
            return value.astimezone(zone).isoformat(timespec="seconds")
    return escape_formula(str(value))
