"""What the Structured Report says, read back from its saved bytes."""

import io
from dataclasses import replace
from pathlib import Path

import highdicom
import numpy as np
import pytest
from pydicom import uid
from pydicom.sr.codedict import codes as standard

from maculink.domain.findings import (
    FINDING_DEFINITIONS,
    FLUID_DEFINITIONS,
    PRIVATE_SCHEME,
    CodedConcept,
)
from maculink.domain.results import BScan, Eye, GradeStatus, Outcome, TriageReason, Urgency
from maculink.reports import sr_codes
from maculink.reports.builder import build_retraction
from maculink.reports.types import ReportVersion
from maculink_models.types import Finding, Kind, Measurements
from tests.reports.factories import (
    AREDS,
    IDENTITY,
    OCT_MODEL,
    PRESENT,
    REPORT_VERSION,
    read_dataset,
    select_files,
)


def iter_items(dataset):
    for item in dataset.get("ContentSequence", ()):
        yield item
        yield from iter_items(item)


def list_named_values(file):
    """Return the concept name and the value of each item, in document order."""

    def get_value(item):
        match item.ValueType:
            case "CODE":
                return item.ConceptCodeSequence[0].CodeMeaning
            case "NUM":
                return float(item.MeasuredValueSequence[0].NumericValue)
            case "IMAGE":
                image = item.ReferencedSOPSequence[0]
                return image.ReferencedSOPInstanceUID, image.get("ReferencedFrameNumber")
        return item.get("TextValue")

    return [
        (i.ConceptNameCodeSequence[0].CodeMeaning, get_value(i))
        for i in iter_items(read_dataset(file))
    ]


def list_values(study, name):
    return [
        value
        for item_name, value in list_named_values(study.build_report()[0])
        if item_name == name
    ]


def list_references(hierarchy):
    (study,) = hierarchy
    return [
        (series.SeriesInstanceUID, instance.ReferencedSOPInstanceUID)
        for series in study.ReferencedSeriesSequence
        for instance in series.ReferencedSOPSequence
    ]


def test_document_is_unverified_preliminary_tid_1500(study):
    study.add_scan()
    file = study.build_report()[0]
    document = read_dataset(file)
    assert document.SOPClassUID == uid.ComprehensiveSRStorage
    assert document.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    flags = document.CompletionFlag, document.VerificationFlag, document.PreliminaryFlag
    assert flags == ("COMPLETE", "UNVERIFIED", "PRELIMINARY")
    assert (document.ContentDate, document.ContentTime) == ("20260112", "093105")
    assert dict(list_named_values(file))["Observer Type"] == "Device"
    assert dict(list_named_values(file))["Comment"].startswith("Unverified machine result")


def test_urgency_and_reason_come_first(study):
    study.add_scan(Eye.LEFT, wet=[24])
    entries = list_named_values(study.build_report()[0])
    first = entries.index(("Qualitative Evaluations", None)) + 1
    assert entries[first : first + 5] == [
        ("Urgency", "Urgent"),
        ("Reason", "Left eye: fluid on OCT."),
        ("Urgency of the right eye", "Not received"),
        ("Urgency of the left eye", "Urgent"),
        ("Left eye", "Fluid on OCT."),
    ]
    assert first < entries.index(("Imaging Measurements", None))


def test_highdicom_reads_one_group_per_acquisition(study):
    study.add_scan(Eye.RIGHT, wet=[24])
    study.add_photograph(Eye.LEFT)
    report = highdicom.sr.srread(io.BytesIO(study.build_report()[0].content)).content
    scan, photograph = report.get_image_measurement_groups()
    assert scan.finding_sites[0].value == standard.SCT.Retina
    assert scan.finding_sites[0].laterality == standard.SCT.Right
    assert photograph.finding_sites[0].laterality == standard.SCT.Left
    assert [m.value for m in scan.get_measurements(standard.DCM.Probability)] == [97, 2]


def test_unknown_eye_has_no_laterality(study):
    study.add_scan(None)
    assert list_values(study, "Laterality") == []
    assert list_values(study, "Urgency of an unknown eye") == ["Review"]


def test_group_names_model_and_unassessed_signs(study):
    study.add_scan()
    assert list_values(study, "Algorithm Name") == [OCT_MODEL.bundle]
    assert list_values(study, "Algorithm Version") == [OCT_MODEL.version]
    study.add_photograph()
    assert list_values(study, "Not looked for") == ["atrophy, pseudodrusen, haemorrhage", "fluid"]


@pytest.mark.parametrize(
    ("grade", "expected"),
    [
        ({"fluid": PRESENT}, "Present"),
        ({}, "Absent"),
        ({"lone_fluid": True}, "Undetermined"),
        ({"fluid": None}, "Not Evaluated"),
    ],
)
def test_fluid_is_absent_only_if_assessed(study, grade, expected):
    study.add_scan(**grade)
    assert list_values(study, "Retinal fluid") == [expected]


@pytest.mark.parametrize("status", [GradeStatus.UNGRADABLE, GradeStatus.FAILED])
def test_ungraded_image_has_no_absent_finding(study, status):
    study.add_ungraded(status, "it is blank", Kind.FUNDUS)
    entries = list_named_values(study.build_report()[0])
    assert ("Age-related macular degeneration", "Not Evaluated") in entries
    assert "Absent" not in [value for _, value in entries]
    assert "it is blank" in list_values(study, "Reason")[-1]


def test_report_never_says_healthy_or_exudative(study):
    study.add_scan(Eye.RIGHT)
    study.add_photograph(Eye.RIGHT)
    study.add_scan(Eye.LEFT, wet=[24], dry=[24])
    text = str(list_named_values(study.build_report()[0])).lower()
    assert not any(word in text for word in ("healthy", "normal", "exudative"))


def test_key_bscan_frame_numbers_start_at_one(study):
    scan = study.add_scan(wet=[0, 48])
    assert list_values(study, "Key B-scan") == [
        (scan.metadata.sop_instance_uid, n) for n in (1, 49)
    ]


def test_key_bscan_index_is_spatial(study):
    scan = study.add_scan(wet=[0])
    study.replace_last(bscans=scan.bscans[::-1], oct=replace(scan.oct, key_bscans=(48,)))
    assert list_values(study, "Key B-scan") == [(scan.metadata.sop_instance_uid, 1)]


def test_single_frame_instances_form_one_group(study):
    slices = [study.add_scan(count=1, wet=[0], localizer=False).instances[0] for _ in range(5)]
    del study.acquisitions[:-1]
    study.replace_last(instances=tuple(slices), bscans=tuple(BScan(i, 0) for i in slices))
    assert list_values(study, "Key B-scan") == [(slices[0].source.sop_instance_uid, None)]
    assert (
        len(
            list_references(
                read_dataset(study.build_report()[0]).CurrentRequestedProcedureEvidenceSequence
            )
        )
        == 5
    )


def test_every_source_is_listed_once_as_evidence(study):
    study.add_scan()
    study.acquisitions.append(study.acquisitions[-1])
    sources = [
        (a.metadata.series_instance_uid, a.metadata.sop_instance_uid) for a in study.acquisitions
    ]
    assert (
        list_references(
            read_dataset(study.build_report()[0]).CurrentRequestedProcedureEvidenceSequence
        )
        == sources[:2]
    )
    assert list_values(study, "Received and not graded") == ["a localizer"]


def test_malformed_source_uid_is_given_as_text(study):
    study.add_ungraded(GradeStatus.FAILED, "cut short", sop_instance_uid="1.02.x")
    assert list_values(study, "Source with a malformed UID") == ["1.02.x"]


def test_numpy_scalars_are_encoded_as_numbers(study):
    study.add_scan(fluid=Finding(np.True_, np.float32(0.875)), key_bscans=(np.int64(3),))
    study.add_photograph(Eye.LEFT, areds=replace(AREDS, step=np.int64(5), drusen_area=np.uint8(3)))
    assert list_values(study, "Probability")[0] == 87.5
    assert list_values(study, "Estimated AREDS step") == [5]


@pytest.mark.parametrize(
    ("estimate", "name"), [(True, "Estimated AREDS step"), (False, "AREDS step")]
)
def test_areds_step_has_range_and_characteristics(study, estimate, name):
    study.add_photograph(amd=PRESENT, areds=replace(AREDS, estimate=estimate))
    entries = list_named_values(study.build_report()[0])
    assert entries[entries.index((name, 5)) :][1:7] == [
        ("Lowest plausible AREDS step", 4),
        ("Highest plausible AREDS step", 6),
        ("Drusen area, AREDS grade 0 to 5", 3),
        ("Depigmentation, AREDS grade 0 to 3", 0),
        ("Geographic atrophy", "Absent"),
        ("Increased pigment", "Present"),
    ]


def test_missing_areds_step_has_reason(study):
    study.add_photograph(wet_amd=PRESENT, no_step="wet AMD is suspected")
    assert "AREDS step: not given, because wet AMD is suspected" in list_values(study, "Comment")


def test_limitations_are_stated_beside_complete_scan(study):
    study.add_scan()
    study.add_scan(off_macula="it is centred on the disc")
    assert list_values(study, "Urgency") == ["Not flagged"]
    assert "centred on the disc" in list_values(study, "Limits of this image")[0]


def test_study_reason_is_kept_beside_urgent_eye(study):
    study.add_scan(wet=[24])
    study.reasons = (
        TriageReason(Urgency.REVIEW, "shared_uid", "two patients share this study UID"),
    )
    assert "Two patients share this study UID." in list_values(study, "Comment")


def test_new_version_references_predecessor(study):
    study.add_scan()
    first = study.build_report()
    replaced = first[0].reference
    second = study.build_report(
        report_version=ReportVersion(2, REPORT_VERSION.created_at, replaced)
    )
    assert "PredecessorDocumentsSequence" not in read_dataset(first[0])
    assert list_references(read_dataset(second[0]).PredecessorDocumentsSequence) == [
        (replaced.series_instance_uid, replaced.sop_instance_uid)
    ]
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID", "SeriesNumber"):
        assert len({read_dataset(file)[keyword].value for file in (*first, *second)}) == 8


def test_new_version_references_all_replaced_reports(study):
    study.add_scan()
    delivered, cancelled = (study.build_report()[0].reference for _ in range(2))
    version = ReportVersion(3, REPORT_VERSION.created_at, cancelled, also_replaces=(delivered,))
    for document, *_ in (
        study.build_report(report_version=version),
        build_retraction(IDENTITY, version, (), ""),
    ):
        named = [
            uid for _, uid in list_references(read_dataset(document).PredecessorDocumentsSequence)
        ]
        assert named == [cancelled.sop_instance_uid, delivered.sop_instance_uid]


def test_retraction_lists_objects_and_no_findings(study):
    study.add_measured_scan(wet=[24])
    references = [file.reference for file in study.build_report()]
    version = ReportVersion(2, REPORT_VERSION.created_at, references[0])
    document, image, pdf = build_retraction(IDENTITY, version, references, "wrong patient")
    entries = list_named_values(document)
    assert (image.role, pdf.role) == ("summary", "pdf")
    assert ("Urgency", "Retracted") in entries
    assert dict(entries)["Reason"].endswith("Reason: wrong patient")
    assert all(reference.sop_instance_uid in str(entries) for reference in references)
    assert "Measurement Group" not in dict(entries)
    assert (
        list_references(read_dataset(document).PredecessorDocumentsSequence)[0][1]
        == references[0].sop_instance_uid
    )


def read_groups(file):
    report = highdicom.sr.srread(io.BytesIO(file.content)).content
    return report.get_image_measurement_groups()


def read_measurements(group):
    return {m.name.value: (m.value, m.unit.value) for m in group.get_measurements()}


def test_measurements_have_codes_and_units(study):
    study.add_measured_scan(wet=[24])
    measurements = read_measurements(*read_groups(study.build_file("sr")))
    expected = {
        "IRF_VOLUME": (41, "nL"),
        "SRF_VOLUME": (112.5, "nL"),
        "PED_VOLUME_3MM": (350, "nL"),
        "SRF_AREA": (0.11, "mm2"),
        "57109-1": (319, "um"),
        "57110-9": (352, "um"),
        "57111-7": (342, "um"),
        "57112-5": (344, "um"),
        "57113-3": (351, "um"),
        "57114-1": (286, "um"),
        "57115-8": (299, "um"),
        "57117-4": (271, "um"),
    }
    assert measurements.items() >= expected.items()
    assert "57116-6" not in measurements


def test_absent_measurements_are_omitted_not_zero(study):
    study.add_measured_scan(count=1, wet=[0], measurements=Measurements(irf_mm2=0.04))
    study.add_measured_scan(measurements=None, measurement_withheld_reason="the scale is assumed")
    line_scan, withheld = map(read_measurements, read_groups(study.build_file("sr")))
    assert set(line_scan) - set(withheld) == {"IRF_AREA", "SRF_AREA", "PED_AREA"}
    assert set(withheld) == {standard.DCM.Probability.value, "THRESHOLD"}
    assert list_values(study, "Measurements withheld") == ["the scale is assumed"]


def test_group_links_source_heatmap_and_segmentation(study):
    scan = study.add_measured_scan(wet=[24])
    files = study.build_report()
    (source,) = read_groups(files[0])[0].source_images
    assert source.referenced_sop_instance_uid == scan.metadata.sop_instance_uid
    links = {
        item.ConceptNameCodeSequence[0].CodeValue: item.ReferencedSOPSequence[0]
        for item in iter_items(read_dataset(files[0]))
        if item.ValueType == "IMAGE"
    }
    derived = [select_files(files, role)[0].reference for role in ("heatmap", "segmentation")]
    expected = [reference.sop_instance_uid for reference in derived]
    assert [links[code].ReferencedSOPInstanceUID for code in ("130401", "121191")] == expected
    evidence = list_references(read_dataset(files[0]).PertinentOtherEvidenceSequence)
    assert [instance_uid for _, instance_uid in evidence] == expected


def test_trend_is_coded_in_group_of_primary_scan(study):
    study.add_scan(count=1)
    study.add_measured_scan(wet=[24])
    study.add_history()
    line_scan, raster = read_groups(study.build_file("sr"))
    coded = {e.name.value: e.value.value for e in raster.get_qualitative_evaluations()}
    assert (coded["FLUID_TREND"], coded["SRF_TREND"]) == ("FLUID_INCREASED", "FLUID_STABLE")
    expected = {"INTERVAL": (42, "d"), "THICKNESS_CHANGE": (45, "um")}
    assert read_measurements(raster).items() >= expected.items()
    assert "INTERVAL" not in read_measurements(line_scan)
    (text,) = list_values(study, "Trend of the right eye")
    assert text.startswith("Fluid increased since 1 Dec 2025 (6 weeks). IRF increased")


def test_decision_gives_verified_final_report(study):
    study.add_scan(wet=[24])
    study.add_decision(Urgency.NONE, outcome=Outcome.DISCHARGE, corrected_findings={"fluid": False})
    file = study.build_file("sr")
    document, entries = read_dataset(file), list_named_values(file)
    assert (document.VerificationFlag, document.PreliminaryFlag) == ("VERIFIED", "FINAL")
    (observer,) = document.VerifyingObserverSequence
    assert observer.VerifyingObserverName.family_name == "dr.lee"
    assert observer.VerificationDateTime == "20260112101500+0000"
    assert {
        ("Urgency", "Not flagged"),
        ("Outcome for the right eye", "Discharge"),
        ("Retinal fluid", "Absent"),
        ("Corrected by the clinician", "Retinal fluid"),
    } <= set(entries)
    assert "Unverified" not in str(entries)


def test_decision_for_one_of_two_eyes_leaves_report_unverified(study):
    study.add_scan()
    study.add_scan(Eye.LEFT)
    study.add_decision(Urgency.NONE, is_verified=False)
    document = read_dataset(study.build_file("sr"))
    assert document.VerificationFlag == "UNVERIFIED"
    assert "VerifyingObserverSequence" not in document
    assert "dr.lee" in list_values(study, "Decision for the right eye")[0]


def iter_codes(value):
    if isinstance(value, CodedConcept):
        yield value
    elif isinstance(value, dict):
        for child in value.values():
            yield from iter_codes(child)


def test_private_codes_are_declared_and_documented(study):
    (scheme,) = read_dataset(study.build_file("sr")).CodingSchemeIdentificationSequence
    assert scheme.CodingSchemeDesignator == PRIVATE_SCHEME
    manual = (Path(__file__).parents[2] / "docs/report-formats.md").read_text()
    codes = {d.sr_code for d in (*FINDING_DEFINITIONS, *FLUID_DEFINITIONS)}
    codes.update(iter_codes({k: v for k, v in vars(sr_codes).items() if k.isupper()}))
    private = [code.value for code in codes if code.scheme_designator == PRIVATE_SCHEME]
    assert len(private) == len(set(private)) > 0
    assert [value for value in private if f"`{value}`" not in manual or len(value) > 16] == []
