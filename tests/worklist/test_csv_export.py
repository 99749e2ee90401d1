import pytest
from typer.testing import CliRunner

from maculink.cli import app
from maculink.domain.results import Urgency
from maculink.studies.decisions import compute_findings_token, record_decision
from maculink.worklist import csv_export
from tests.support import factories
from tests.support.factories import DEFAULT_PATIENT
from tests.web.helpers import (
    create_scanned_study,
    list_audit_entries,
    make_patient,
)
from tests.worklist.helpers import parse_csv


@pytest.fixture
def run_command(site, tmp_path):
    config = tmp_path / "site.toml"
    config.write_text(f'data_dir = "{site.data_directory.root}"')

    def run_command(*arguments, stdin=None):
        return CliRunner().invoke(app, [*arguments, "--config", str(config)], input=stdin)

    return run_command


def test_export_writes_audited_study_and_decision_rows(site, run_command, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_export, "_BATCH_SIZE", 2)
    study = factories.load_study(
        site, create_scanned_study(site, DEFAULT_PATIENT, "20260112", fluid=True)
    )
    record_decision(site, study.id, "dr.lee", compute_findings_token(study))
    study = factories.load_study(site, study.id)
    record_decision(
        site, study.id, "dr.roy", compute_findings_token(study), Urgency.ROUTINE, "a cyst,\nno more"
    )
    create_scanned_study(site, make_patient(2), "20260113")
    factories.receive_instance(site, factories.make_study_identity(make_patient(3), "20260114"))
    wet, dry, ungraded = parse_csv(run_command("export").stdout_bytes)
    assert (wet["machine_urgency"], wet["urgency"]) == ("urgent", "routine")
    assert (wet["decided_by"], wet["override_reason"]) == ("dr.roy", "a cyst,\nno more")
    assert [row["right_fluid"] for row in (wet, dry, ungraded)] == ["yes", "no", ""]
    assert dry["left_fluid"] == dry["right_wet_amd"] == ""
    run_command("export", "--decisions", "--out", str(file := tmp_path / "out.csv"))
    assert [row["decision"] for row in parse_csv(file.read_bytes())] == ["acknowledge", "override"]
    one_day = run_command("export", "--since", "2026-01-13", "--until", "2026-01-13").stdout_bytes
    assert [row["patient_id"] for row in parse_csv(one_day)] == ["P2"]
    assert [action for _, action, _ in list_audit_entries(site)].count("export") == 3


@pytest.mark.parametrize(
    ("cell", "safe"),
    [
        ("-2", "'-2"),
        (" =1", "' =1"),
        ("\t=1", "'\t'=1"),
        ("a;=1", "a;'=1"),
        ("a\n@b", "a\n'@b"),
        ("\uff1d1", "'\uff1d1"),
        ("Smith-Jones; P-1", "Smith-Jones; P-1"),
    ],
)
def test_escape_formula_at_every_cell_boundary(cell, safe):
    assert csv_export.escape_formula(cell) == safe
