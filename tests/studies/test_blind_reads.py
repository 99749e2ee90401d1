import pytest

from maculink.db.models.care import BlindRead
from maculink.db.models.studies import AuditEntry, Study
from maculink.domain.decisions import (
    DecisionRejectedError,
    EyeDecisionRequest,
    InvalidDecisionError,
)
from maculink.domain.results import Eye, Urgency
from maculink.studies import blind_reads
from tests.support.factories import (
    create_graded_study,
    load_rows,
    make_line_scan,
    make_study_identity,
)


@pytest.fixture
def silent_site(make_site):
    """A visit of two studies: an urgent right eye, and a clear left eye."""
    site = make_site(mode="silent")
    for scan in (make_line_scan(fluid=True), make_line_scan(Eye.LEFT)):
        create_graded_study(site, make_study_identity(), scan)
    return site


def test_read_is_stored_once_reveals_visit_and_changes_no_urgency(silent_site):
    eyes = [EyeDecisionRequest(eye, Urgency.NONE, {"fluid": False}) for eye in Eye]
    for _ in range(2):
        blind_reads.record_blind_read(silent_site, 1, "dr", eyes)
    assert [(read.study_id, read.eye) for read in load_rows(silent_site, BlindRead)] == [
        (1, "R"),
        (2, "L"),
    ]
    studies = load_rows(silent_site, Study)
    assert [(s.is_awaiting_read, s.urgency) for s in studies] == [
        (False, "urgent"),
        (False, "none"),
    ]


def test_read_after_reveal_is_rejected(silent_site):
    blind_reads.reveal_result(silent_site, 2, "dr")
    with pytest.raises(DecisionRejectedError, match="no longer blind"):
        blind_reads.record_blind_read(
            silent_site, 1, "dr", [EyeDecisionRequest(Eye.RIGHT, Urgency.NONE)]
        )
    assert [entry.action for entry in load_rows(silent_site, AuditEntry)] == ["reveal result"]


def test_read_requires_urgency(silent_site):
    with pytest.raises(InvalidDecisionError, match="give an urgency"):
        blind_reads.record_blind_read(silent_site, 1, "dr", [EyeDecisionRequest(Eye.RIGHT)])
