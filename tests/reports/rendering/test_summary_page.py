"""What the summary shows. The `pages` fixture also checks that no text overlaps."""

from dataclasses import replace

import numpy as np
import pytest

from maculink.domain.formatting import DISCLAIMER
from maculink.domain.results import Eye, GradeStatus, Outcome, TriageReason, Urgency
from maculink.reports.builder import build_retraction
from maculink.reports.rendering.canvas import Canvas, TextShape
from maculink.reports.rendering.components import format_patient_details, format_renderable_name
from maculink.reports.rendering.measurements import draw_measurements
from maculink.reports.rendering.theme import SCREEN_THEME, URGENCY_COLOURS
from maculink.reports.types import ReportVersion
from maculink_models.types import Finding, Measurements
from tests.reports.factories import (
    AREDS,
    IDENTITY,
    MEASUREMENTS,
    PATIENT,
    PRESENT,
    REPORT_VERSION,
    read_dataset,
)


def get_lines_after(lines, text, count):
    return lines[lines.index(text) + 1 :][:count]


def test_shows_patient_urgency_reason_and_unassessed_signs(study, pages):
    study.add_scan(wet=[24])
    image = read_dataset(study.build_file("summary")).pixel_array
    assert tuple(image[60, 5]) == URGENCY_COLOURS[Urgency.URGENT][0]
    assert {"Müller, Käthe", "4711", "URGENT", "Not received", "B-scan 25 of 49"} <= set(
        pages.summary
    )
    assert f"Right eye: {study.result.eyes[0].reason}." in pages.summary
    assert "Not looked for: atrophy, pseudodrusen, haemorrhage." in " ".join(pages.summary)


def test_unflagged_study_names_missing_eye(study, pages):
    study.add_scan()
    study.build_report()
    assert "Left eye: not received." in pages.summary
    assert "healthy" not in str(vars(pages)).lower()


def test_every_page_has_patient_disclaimer_and_version(study, pages):
    study.add_scan(wet=[23, 24])
    study.add_photograph()
    version = ReportVersion(3, REPORT_VERSION.created_at)
    references = [file.reference for file in study.build_report(report_version=version)]
    build_retraction(IDENTITY, version, references, "wrong patient")
    assert (len(pages.summaries), len(pages.heatmaps), len(pages.pdfs)) == (2, 3, 2)
    for page in (*pages.summaries, *pages.heatmaps, *pages.pdfs):
        assert {"4711", DISCLAIMER, "Report version 3, 12 Jan 2026 09:31 CET"} <= set(page)


def test_shows_scan_with_most_urgent_finding(study, pages):
    study.add_scan(count=97, dry=[40])
    study.add_scan(count=1, wet=[0])
    study.add_ungraded(GradeStatus.UNGRADABLE, "blank")
    study.build_report()
    assert "OCT line scan (1 of 3 shown)" in pages.summary
    assert pages.summary.count("Found") == 2
    assert "1 of 3 could not be graded" in " ".join(pages.summary)


def test_unassessed_fluid_reads_not_assessed(study, pages):
    study.add_scan(fluid=None)
    study.build_report()
    assert get_lines_after(pages.summary, "Fluid", 1) == ["Not assessed"]
    assert "Fluid: not assessed" in pages.heatmaps[0]


def test_found_scores_above_not_found_whatever_the_probabilities(study, pages):
    study.add_photograph(amd=Finding(True, 0.10, 0.05), other_disease=Finding(False, 0.68, 0.8))
    study.build_report()
    for page in (pages.summary, pages.heatmaps[0]):
        assert get_lines_after(page, "Found", 1) == ["68"]
        assert get_lines_after(page, "Other disease", 2) == ["Not found", "35"]
        assert "%" not in str(page)


def test_finding_without_stored_threshold_has_no_score(study, pages):
    study.add_photograph(amd=Finding(True, 0.10))
    study.build_report()
    assert get_lines_after(pages.summary, "AMD", 2) == ["Found", "Other disease"]


@pytest.mark.parametrize(
    ("estimate", "title"), [(True, "Estimated AREDS step"), (False, "AREDS step")]
)
def test_areds_title_marks_estimate(study, pages, estimate, title):
    study.add_photograph(areds=replace(AREDS, estimate=estimate))
    study.build_report()
    for page in (pages.summary, pages.heatmaps[0]):
        assert {title, "Plausible: 4 to 6"} <= set(page)
    characteristics = {"Drusen area", "Geographic atrophy", "Increased pigment", "Depigmentation"}
    assert characteristics <= set(pages.heatmaps[0])


def test_reason_replaces_withheld_step_and_characteristics(study, pages):
    study.add_photograph(amd=PRESENT, no_step="atrophy is suspected at the fovea")
    study.build_report()
    for page in (pages.summary, pages.heatmaps[0], pages.pdfs[0]):
        text = " ".join(page).lower()
        assert "not given, because atrophy is suspected at the fovea" in text
        assert "plausible" not in text
        assert "geographic atrophy" not in text


def test_atrophy_on_a_photograph_that_is_not_shown_is_stated(study, pages):
    study.add_photograph(amd=PRESENT, wet_amd=PRESENT)
    study.add_photograph(amd=PRESENT, suspects_central_atrophy=True)
    (document, *_) = study.build_report()
    assert "atrophy is suspected at the fovea" in " ".join(pages.summary)
    assert document.content.count(b"CENTRAL_ATROPHY") == 1


def test_shows_measurements_with_units(study, pages):
    study.add_measured_scan(wet=[24])
    study.build_report()
    table = pages.summary[pages.summary.index("Max. area") :]
    assert get_lines_after(table, "IRF", 3) == ["41 nL", "2.5 nL", "0.04 mm²"]
    assert get_lines_after(table, "PED", 3) == ["380 nL", "95 nL", "0.31 mm²"]
    assert get_lines_after(table, "Central thickness", 1) == ["319 µm"]


def test_line_scan_shows_areas_only(study, pages):
    study.add_measured_scan(count=1, wet=[0], measurements=Measurements(srf_mm2=0.11))
    study.build_report()
    assert "0.11 mm²" in pages.summary
    assert not {"Volume", "ETDRS, µm", "Central thickness"} & set(pages.summary)


def test_reason_replaces_withheld_measurements(study, pages):
    study.add_measured_scan(
        wet=[24], measurements=None, measurement_withheld_reason="the scale is assumed"
    )
    study.build_report()
    assert "Withheld: the scale is assumed." in pages.summary
    assert not any(unit in str(pages.summary) for unit in ("nL", "mm²", "µm"))


@pytest.mark.parametrize(
    ("eye", "expected"),
    [
        (Eye.RIGHT, ["271", "351", "319", "342", "299"]),
        (Eye.LEFT, ["299", "342", "319", "351", "271"]),
    ],
)
def test_etdrs_grid_puts_nasal_towards_the_disc(eye, expected):
    canvas = Canvas(SCREEN_THEME)
    draw_measurements(canvas, 0, 0, 580, MEASUREMENTS, eye)
    positions = {s.text: s.bounds for s in canvas.shapes if isinstance(s, TextShape)}
    assert sorted(expected, key=lambda text: positions[text].x) == expected
    assert positions["286"].y < positions["352"].y < positions["319"].y < positions["344"].y
    assert (positions["N"].x > positions["T"].x) == (eye is Eye.RIGHT)


def test_shows_trend_chart_and_previous_bscan(study, pages):
    study.add_measured_scan(wet=[30])
    previous = study.add_history()
    study.build_report()
    assert {
        "under treatment",
        "Fluid increased since 1 Dec 2025 (6 weeks)",
        "IRF increased, SRF stable, central thickness +45 µm.",
        "1 Dec 2025, B-scan 31 of 49",
        "This visit, B-scan 31 of 49",
    } <= set(pages.summary)
    assert pages.summary.count("▼") == 4
    assert "no measurements" not in str(pages.summary)
    assert (previous.instances[0].key, 30) in study.requested_frames


def test_chart_says_that_this_study_is_unmeasured(study, pages):
    study.add_scan(wet=[24])
    study.add_history()
    study.build_report()
    assert "This study has no measurements to plot." in pages.summary


def test_resolved_fluid_is_compared_where_it_was(study, pages):
    study.add_measured_scan(key_bscans=(10,))
    study.add_history()
    study.build_report()
    assert "This visit, B-scan 25 of 49" in pages.summary


def test_chart_of_100_visits_fits(study, pages):
    study.add_measured_scan(wet=[24])
    study.add_history(
        visit_count=100, presence_only=True, presence_only_reason="the devices differ"
    )
    study.build_report()
    assert "Compared by presence only, because the devices differ." in pages.summary
    assert pages.summary.count("▼") < 30


def test_verified_summary_names_clinician_and_correction(study, pages):
    study.add_measured_scan(wet=[24])
    study.add_decision(
        Urgency.ROUTINE, outcome=Outcome.MONITOR, corrected_findings={"fluid": False}
    )
    study.build_report()
    assert {"ROUTINE", "Decided by dr.lee, 12 Jan 2026 11:15 CET"} <= set(pages.summary)
    assert get_lines_after(pages.summary, "Fluid", 2) == ["Not found", "by the clinician"]
    assert "Measurements by the machine, uncorrected" in pages.summary
    assert "Outcome: Monitor." in " ".join(pages.summary)
    assert DISCLAIMER not in pages.summary
    assert any(line.startswith("Verified by dr.lee.") for line in pages.summary)


def test_correction_does_not_hide_fluid_in_later_scan(study, pages):
    study.add_scan(wet=[24])
    study.add_decision(Urgency.ROUTINE, is_verified=False, corrected_findings={"fluid": False})
    study.add_scan(count=1, wet=[0])
    study.build_report()
    assert "OCT line scan (1 of 2 shown)" in pages.summary
    assert get_lines_after(pages.summary, "Fluid", 1) == ["Found"]
    assert DISCLAIMER in pages.summary


def test_unreadable_images_are_reported_missing(study, pages):
    study.add_scan(wet=[24])
    study.pixels.clear()
    assert [file.role for file in study.build_report()] == ["sr", "summary", "pdf", "heatmap"]
    assert {"URGENT", "Picture missing", "Schematic: localizer missing"} <= set(pages.summary)
    assert "Picture missing" in pages.heatmaps[0]


@pytest.mark.parametrize("maps", [None, {}, {"fluid": np.zeros((2, 4, 4), np.uint8)}])
def test_unreadable_heatmap_is_not_shown_as_empty(study, pages, maps):
    key = study.add_scan(wet=[24]).instances[0].key
    study.heatmaps = {} if maps is None else {key: maps}
    study.build_report()
    assert "B-scan 25 of 49, heatmap missing" in pages.summary
    assert "Heatmap missing" in pages.heatmaps[0]


def test_long_text_does_not_overlap(study, pages):
    long_text = "a very long reason " * 60
    study.add_scan(wet=[1], dry=[1], off_macula=long_text, measurement_withheld_reason=long_text)
    study.replace_last(incomplete_reason=long_text)
    study.add_photograph(amd=PRESENT, wet_amd=PRESENT, other_disease=PRESENT, no_step=long_text)
    study.add_photograph(None, wet_amd=None, areds=replace(AREDS, drusen_area=4, depigmentation=2))
    study.add_ungraded(GradeStatus.UNGRADABLE, "W" * 900, eye=Eye.LEFT)
    study.reasons = (TriageReason(Urgency.REVIEW, "conflict", long_text),)
    patient = replace(PATIENT, name="W" * 300, id="W" * 64, birth_date="19450328")
    identity = replace(IDENTITY, patient=patient)
    files = study.build_report(identity)
    references = [replace(files[0].reference, series_instance_uid=f"1.{n}") for n in range(40)]
    build_retraction(identity, REPORT_VERSION, references, long_text)
    assert any(line.endswith("W…") for line in pages.summary[:2])
    assert read_dataset(files[1]).Rows < 2400
    assert "and 16 more, listed in the Structured Report" in pages.summaries[1]


@pytest.mark.parametrize("shape", [(1, 1), (3, 4000, 3), (4000, 3, 3), (600, 800)])
@pytest.mark.parametrize("intensity", [0, 200])
def test_image_of_any_shape_is_shown(study, pages, shape, intensity):
    study.add_scan(count=1)
    study.add_photograph()
    study.pixels = {key: np.full((1, *shape), intensity, np.uint8) for key in study.pixels}
    assert len(study.build_report()) == 5
    assert "missing" not in str(vars(pages))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Müller^Käthe^Maria^Dr", "Müller, Dr Käthe Maria"),
        ("Иванов^Пётр", "Иванов, Пётр"),
        ("Mu\u0308ller", "Mu\u0308ller"),
        ("Yamada^Tarou=山田^太郎", "Yamada, Tarou"),
        ("", "No name"),
        ("^^", "No name"),
    ],
)
def test_name_is_formatted_for_reading(name, expected):
    assert format_renderable_name(name) == expected


@pytest.mark.parametrize("name", ["山田^太郎", "Li^小东", "כהן^דוד", "Ann\u202ea^B", "=王"])
def test_name_is_never_partly_drawn(name):
    assert format_renderable_name(name).startswith("Name not shown")


def test_id_is_never_partly_drawn():
    identity = replace(IDENTITY, patient=replace(PATIENT, id="北4711"))
    expected = {"ID": "not shown", "Born": "2 Mar 1945", "Study": "12 Jan 2026"}
    assert dict(format_patient_details(identity)) == expected
