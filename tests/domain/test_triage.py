from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maculink.domain.findings import FINDING_DEFINITIONS
from maculink.domain.results import Eye, GradeStatus
from maculink.domain.triage import FINDING_RULES, VisitContext, triage_single_eye, triage_study
from maculink_models.types import Kind
from tests.support.factories import (
    make_acquisition,
    make_finding,
    make_instance_result,
    make_line_scan,
    make_photograph,
)


def make_scan(*arguments, **options):
    return make_acquisition(make_line_scan(*arguments, **options))


def make_photo(*arguments, **options):
    return make_acquisition(make_photograph(*arguments, **options))


def make_ungraded(kind, status, eye=Eye.RIGHT):
    return make_acquisition(make_instance_result(kind, eye, status, "the cause"))


def replace_oct_grade(acquisition, **changes):
    return replace(acquisition, oct=replace(acquisition.oct, **changes))


CLEAR, FLUID = make_scan(), make_scan(fluid=True)
OFF_MACULA = replace_oct_grade(CLEAR, off_macula="centred on the disc")
HALF = replace(CLEAR, incomplete_reason="10 of 25")
UNCHECKED = make_scan(device_checked=False)
FLUID_NOT_ASSESSED = make_scan(fluid=None)
BLURRED_OCT = make_ungraded(Kind.OCT, GradeStatus.UNGRADABLE)
BLURRED_PHOTO = make_ungraded(Kind.FUNDUS, GradeStatus.UNGRADABLE)
SKIPPED_OCT = make_ungraded(Kind.OCT, GradeStatus.SKIPPED)
LOCALIZER = make_ungraded(None, GradeStatus.SKIPPED)
PDF = make_ungraded(None, GradeStatus.SKIPPED, eye=None)

RULES = {
    "a clear OCT": ([CLEAR], "none"),
    "a clear photograph": ([make_photo()], "none"),
    "dry AMD on OCT": ([make_scan(amd=True)], "routine"),
    "fluid with AMD": ([make_scan(amd=True, fluid=True)], "urgent"),
    "fluid without AMD": ([FLUID], "urgent"),
    "fluid beside a clear scan of the same eye": ([CLEAR, FLUID], "urgent"),
    "fluid in half a volume": ([replace(FLUID, incomplete_reason="10 of 25")], "urgent"),
    "fluid on an unchecked device": ([make_scan(fluid=True, device_checked=False)], "urgent"),
    "fluid in an unknown eye": ([make_scan(None, fluid=True)], "urgent"),
    "one slice of fluid in a dense raster": ([replace_oct_grade(CLEAR, lone_fluid=True)], "review"),
    "a wet photograph alone": ([make_photo(wet=True)], "urgent"),
    "a wet photograph beside a dry OCT": ([make_photo(wet=True), CLEAR], "review"),
    "a wet photograph beside one slice of fluid": (
        [make_photo(wet=True), CLEAR, replace_oct_grade(CLEAR, lone_fluid=True)],
        "urgent",
    ),
    "an unchecked device beside a clear OCT": ([UNCHECKED, CLEAR], "review"),
    "an OCT whose bundle does not look for AMD": ([make_scan(amd=None)], "review"),
    "the same, beside a clear photograph": ([make_scan(amd=None), make_photo()], "none"),
    "a wet photograph, and the other eye's OCT": (
        [make_photo(wet=True), make_scan(Eye.LEFT)],
        "urgent",
    ),
    "a wet photograph and an OCT, both of no known eye": (
        [make_photo(None, wet=True), make_scan(None)],
        "urgent",
    ),
    "another disease": ([make_photo(other=True), CLEAR], "review"),
    "AMD on a photograph alone": ([make_photo(amd=True)], "review"),
    "the same, from a bundle that finds wet eyes": (
        [make_photo(amd=True, rules_out=True)],
        "routine",
    ),
    "AMD on a photograph beside a dry OCT": ([make_photo(amd=True), CLEAR], "routine"),
    "step 3": ([make_photo(step=3)], "none"),
    "step 4": ([make_photo(step=4), CLEAR], "routine"),
    "step 1 beside fluid": ([make_photo(step=1), FLUID], "urgent"),
    "an unknown eye": ([make_scan(None)], "review"),
    "an unusable photograph alone": ([BLURRED_PHOTO], "review"),
    "an unusable photograph beside a clear OCT": ([BLURRED_PHOTO, CLEAR], "none"),
    "an unusable OCT that was taken again": ([BLURRED_OCT, CLEAR], "none"),
    "a failure beside a clear OCT": ([make_ungraded(None, GradeStatus.FAILED), CLEAR], "review"),
    "a failure that names no eye": (
        [make_ungraded(None, GradeStatus.FAILED, None), CLEAR],
        "review",
    ),
    "a localizer alone": ([LOCALIZER], "review"),
    "a PDF alone": ([PDF], "review"),
    "a localizer and a PDF beside a clear OCT": ([LOCALIZER, PDF, CLEAR], "none"),
    "only a localizer of the second eye": ([LOCALIZER, make_scan(Eye.LEFT)], "review"),
    "a reused UID": ([replace(CLEAR, has_reused_uid=True)], "review"),
    "a neovascular lesion without fluid": ([make_scan(amd=True, wet=True)], "review"),
    "another disease on OCT": ([make_scan(other=True)], "review"),
    "another disease with fluid": ([make_scan(other=True, fluid=True)], "urgent"),
    "a skipped OCT beside a clear photograph": ([SKIPPED_OCT, make_photo()], "review"),
    "an OCT of no eye that was skipped, beside a clear photograph": (
        [make_ungraded(Kind.OCT, GradeStatus.SKIPPED, None), make_photo()],
        "review",
    ),
    "nothing at all": ([], "review"),
}


@pytest.mark.parametrize(("acquisitions", "urgency"), RULES.values(), ids=RULES)
def test_urgency_follows_table(acquisitions, urgency):
    assert triage_study(acquisitions).urgency == urgency


@pytest.mark.parametrize(
    "inconclusive", [OFF_MACULA, HALF, UNCHECKED, FLUID_NOT_ASSESSED, BLURRED_OCT, SKIPPED_OCT]
)
def test_inconclusive_oct_does_not_clear_eye(inconclusive):
    assert triage_study([inconclusive]).urgency == "review"
    assert triage_study([inconclusive, make_photo()]).urgency == "review"
    assert triage_study([inconclusive, make_photo(wet=True)]).urgency == "urgent"


@pytest.mark.parametrize(
    "inconclusive", [OFF_MACULA, HALF, FLUID_NOT_ASSESSED, BLURRED_OCT, SKIPPED_OCT]
)
def test_second_oct_can_clear_eye(inconclusive):
    assert triage_study([inconclusive, CLEAR]).urgency == "none"


def test_reason_names_most_urgent_eye():
    study = triage_study([make_scan(Eye.RIGHT, amd=True), make_scan(Eye.LEFT, fluid=True)])
    assert [(eye.eye, eye.urgency) for eye in study.eyes] == [("R", "routine"), ("L", "urgent")]
    assert study.reason == "Left eye: fluid on OCT."


def test_review_reason_gives_cause():
    assert triage_study([BLURRED_PHOTO]).reason == "Right eye: no usable image (the cause)."


ALL_ACQUISITIONS = [
    acquisition for acquisitions, _ in RULES.values() for acquisition in acquisitions
]


@given(st.lists(st.sampled_from(ALL_ACQUISITIONS), max_size=6))
def test_triage_ignores_order_and_never_hides_fluid(acquisitions):
    study = triage_study(acquisitions)
    reversed_study = triage_study(acquisitions[::-1])
    assert (study.urgency, study.reason) == (reversed_study.urgency, reversed_study.reason)
    assert study.reason
    assert triage_study([*acquisitions, FLUID]).urgency == "urgent"
    if study.urgency == "none":
        assert all(any(a.status == "graded" for a in eye.acquisitions) for eye in study.eyes)
        assert not any(f.present for a in acquisitions for f in a.findings.values())


@pytest.mark.parametrize("definition", FINDING_DEFINITIONS, ids=lambda d: f"{d.modality}-{d.key}")
def test_every_finding_has_rule_that_flags_eye(definition):
    assert (definition.modality, definition.triage_rule) in FINDING_RULES
    field = "oct" if definition.modality is Kind.OCT else "photograph"
    clear = CLEAR if definition.modality is Kind.OCT else make_photo()
    grade = replace(getattr(clear, field), **{definition.key: make_finding(True)})
    (eye,) = triage_study([replace(clear, **{field: grade})]).eyes
    assert (eye.urgency != "none", eye.reasons[0].code) == (True, definition.triage_rule)


@given(st.lists(st.sampled_from(ALL_ACQUISITIONS), min_size=1, max_size=5), st.integers(0, 5))
def test_eye_urgency_ignores_how_visit_is_split_into_studies(acquisitions, split_index):
    whole = {eye.eye: eye.urgency for eye in triage_study(acquisitions).eyes}
    visit = VisitContext(other_acquisitions=acquisitions[split_index:])
    for eye in triage_study(acquisitions[:split_index], visit=visit).eyes:
        assert eye.eye is None or eye.urgency == whole[eye.eye]


@pytest.mark.parametrize(
    ("acquisitions", "reason"),
    [
        ([make_scan(fluid=True, amd=True, wet=True)], "fluid on OCT with signs of AMD"),
        ([make_scan(fluid=True, wet=False, other=True)], "fluid on OCT without signs of AMD"),
        ([make_scan(amd=True), make_scan(fluid=True, wet=False)], "fluid on OCT with signs of AMD"),
        (
            [make_scan(amd=True, wet=True, other=True)],
            "signs of wet AMD on OCT, with no fluid found",
        ),
        ([BLURRED_OCT, make_photo(other=True)], "signs of another disease on the photograph"),
    ],
)
def test_eye_has_one_reason(acquisitions, reason):
    assert triage_study(acquisitions).reason == f"Right eye: {reason}."


def test_wet_eye_has_no_reason_that_denies_fluid():
    (eye,) = triage_study([make_scan(amd=True), FLUID]).eyes
    assert [reason.text for reason in eye.reasons] == ["fluid on OCT", "AMD on OCT"]


@pytest.mark.parametrize(
    ("acquisitions", "kind"),
    [
        ([BLURRED_OCT, SKIPPED_OCT], "technical"),
        ([BLURRED_OCT, make_photo(amd=True)], "suspected_disease"),
        ([make_scan(other=True)], "suspected_disease"),
        ([FLUID], None),
    ],
)
def test_review_kind(acquisitions, kind):
    assert triage_study(acquisitions).review_kind == kind


@pytest.mark.parametrize(
    "other",
    [
        FLUID,
        replace_oct_grade(CLEAR, lone_fluid=True),
        make_scan(amd=True, wet=True),
        make_scan(other=True),
        make_photo(wet=True),
        replace(make_photo(), photograph=replace(make_photo().photograph, suspects_late_amd=True)),
    ],
)
def test_step_is_withheld_if_visit_suggests_late_or_other_disease(other):
    photo, visit = make_photo(amd=True, step=8), VisitContext(other_acquisitions=[other])
    for study in (triage_study([photo, other]), triage_study([photo], visit=visit)):
        assert study.acquisitions[0] == study.eyes[0].acquisitions[0]
        assert (study.acquisitions[0].areds, bool(study.acquisitions[0].photograph.no_step)) == (
            None,
            True,
        )


def test_step_is_kept_beside_disease_in_fellow_eye():
    study = triage_study([make_photo(step=6), make_scan(amd=True), make_scan(Eye.LEFT, fluid=True)])
    assert study.acquisitions[0].areds_step == 6


def test_single_file_without_laterality_can_be_none():
    eye = triage_single_eye([make_scan(None)])
    assert (eye.eye, eye.urgency) == (None, "none")
