"""Evaluates a fundus bundle on labelled photographs, with the grader that the service uses."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from maculink_models.arrays import Pixels
from maculink_models.fundus import areds
from maculink_models.fundus.config import AMD, OTHER_DISEASE, UNGRADABLE, WET_AMD
from maculink_models.fundus.field_of_view import find_field_of_view
from maculink_models.fundus.grader import FundusGrader
from maculink_models.fundus.postprocessing import compute_margins, grade_characteristics
from maculink_models.fundus.preprocessing import PAPER_PREPROCESSING, crop_field
from maculink_models.fundus.quality import RejectionReason
from maculink_models.fundus.training.labels import (
    LABELS,
    get_label,
    get_source,
    get_step,
    is_dry_amd,
    is_normal,
)
from maculink_models.fundus.training.pseudo_labels import detect_landmarks_by_rule
from maculink_models.fundus.training.synthetic_lesions import generate_composite
from maculink_models.fundus.training.transforms import add_optical_artefacts
from maculink_models.runtime.bundle import Bundle
from maculink_models.runtime.engine import count_usable_cores
from maculink_models.training.image_loader import ImageLoader
from maculink_models.training.manifest import ManifestRow
from maculink_models.training.metrics import BinaryCase
from maculink_models.training.split_metrics import OrdinalCase, ScoredCase
from maculink_models.types import MIN_AMD_AREDS_STEP, Finding, FundusGrade, get_findings

__all__ = ["LABELS", "WET_TASK", "tasks"]

WET_TASK = "Wet AMD against eyes without AMD"
_AMD_TASK = "AMD against all other eyes, graded only"
_AMD_FLAGGED_TASK = "Any finding or a rejection: AMD against normal eyes"
_OTHER_FLAGGED_TASK = "Any finding or a rejection: other disease against normal eyes"
_PER_SOURCE_TASKS = (_AMD_TASK, _AMD_FLAGGED_TASK, _OTHER_FLAGGED_TASK)
_COMPOSITES_PER_EYE = 4

type _TaskCase = tuple[str, ScoredCase]


@dataclass(frozen=True)
class _Result:
    grade: FundusGrade
    scales: Mapping[str, int] = field(default_factory=dict)
    """The ordinal heads' grades, even where the step is withheld."""
    margins: Mapping[str, float] = field(default_factory=dict)


def tasks(
    bundle: Bundle, rows: Sequence[ManifestRow], images: ImageLoader, device: str
) -> Mapping[str, Sequence[ScoredCase]]:
    """Grade `rows`, and return the cases of each task. The main tasks are also split by source."""
    grader = FundusGrader(bundle, device, threads=1)
    has_several_sources = len({get_source(row) for row in rows}) > 1

    def score_row(row: ManifestRow) -> list[_TaskCase]:
        rgb = images.load_photograph(row)
        result = _grade_image(grader, rgb)
        cases = [
            *_iter_triage_cases(row, result),
            *_iter_finding_cases(row, result.grade),
            *_iter_step_cases(row, result),
        ]
        if has_several_sources and (source := get_source(row)):
            cases += [
                (f"{task}, {source}", case) for task, case in cases if task in _PER_SOURCE_TASKS
            ]
        if grader.thresholds.step_is_estimate and is_normal(row):
            cases += _iter_composite_cases(grader, row, rgb)
        return cases

    cases_by_task: dict[str, list[ScoredCase]] = {}
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        for row_cases in pool.map(score_row, rows):
            for task, case in row_cases:
                cases_by_task.setdefault(task, []).append(case)
    return dict(sorted(cases_by_task.items()))


def _grade_image(grader: FundusGrader, rgb: Pixels) -> _Result:
    prediction = grader.predict(rgb)
    if isinstance(prediction, RejectionReason):
        return _Result(FundusGrade(unusable=prediction.value))
    outputs, thresholds = prediction.outputs, grader.thresholds
    if areds.STEP in outputs:
        scales = {areds.STEP: 1 + int(outputs[areds.STEP].argmax())}
    else:
        areds_grade = grade_characteristics(outputs, is_estimate=thresholds.step_is_estimate)
        scales = {name: getattr(areds_grade, name) for name in areds.CHARACTERISTICS}
        scales[areds.STEP] = areds_grade.step
    return _Result(prediction.grade, scales, compute_margins(outputs, thresholds))


def _iter_triage_cases(row: ManifestRow, result: _Result) -> Iterator[_TaskCase]:
    """Yield whether the photograph would clear its eye, and whether it is rejected."""

    def build_case(is_positive: bool, is_predicted: bool, margin: float) -> BinaryCase:
        score = 0.5 + 0.5 * math.tanh(margin / 2)
        return BinaryCase(row.patient, is_positive, Finding(is_predicted, score))

    grade = result.grade
    is_rejected = grade.unusable is not None
    is_flagged = is_rejected or any(finding.present for finding in get_findings(grade).values())
    margin = max(result.margins.values(), default=math.inf)
    has_amd = get_label(row, AMD)
    if has_amd or is_normal(row):
        yield _AMD_FLAGGED_TASK, build_case(bool(has_amd), is_flagged, margin)
    if (row.labels[OTHER_DISEASE] and not has_amd) or is_normal(row):
        yield _OTHER_FLAGGED_TASK, build_case(not is_normal(row), is_flagged, margin)
    if (gradable := row.labels["gradable"]) is not None:
        margin = math.inf if is_rejected else result.margins.get(UNGRADABLE, -math.inf)
        yield (
            "Rejection: ungradable against gradable",
            build_case(not gradable, is_rejected, margin),
        )


def _iter_finding_cases(row: ManifestRow, grade: FundusGrade) -> Iterator[_TaskCase]:
    has_amd, is_wet = get_label(row, AMD), bool(row.labels[WET_AMD])
    if has_amd is not None:
        case = BinaryCase(row.patient, bool(has_amd), grade.amd)
        yield "AMD against all other eyes", case
        if not grade.unusable:
            yield _AMD_TASK, case
            if has_amd or is_normal(row):
                yield "AMD against normal eyes, graded only", case
    if (grade.wet_amd and (is_wet or has_amd == 0)) or (grade.unusable and is_wet):
        yield WET_TASK, BinaryCase(row.patient, is_wet, grade.wet_amd)
    if grade.other_disease and (row.labels[OTHER_DISEASE] or is_normal(row)):
        case = BinaryCase(row.patient, bool(row.labels[OTHER_DISEASE]), grade.other_disease)
        yield "Other disease against normal eyes, graded only", case


def _iter_step_cases(row: ManifestRow, result: _Result) -> Iterator[_TaskCase]:
    references = {name: row.labels[name] for name in areds.CHARACTERISTICS}
    references[areds.STEP] = get_step(row)
    for name, predicted in result.scales.items():
        if (reference := references[name]) is not None:
            yield name, OrdinalCase(reference, predicted)

    is_withheld = result.grade.areds is None
    if get_label(row, AMD) and (is_wet := row.labels[WET_AMD]) is not None:
        withheld = BinaryCase(row.patient, bool(is_wet), Finding(is_withheld, float(is_withheld)))
        yield "Step withheld: wet against dry AMD", withheld
    if result.scales and get_step(row) is None and (is_dry_amd(row) or is_normal(row)):
        step = result.scales[areds.STEP]
        is_high = Finding(step >= MIN_AMD_AREDS_STEP, (step - 1) / (areds.STEP_COUNT - 1))
        case = BinaryCase(row.patient, is_dry_amd(row), is_high)
        yield "Step 4 or more, dry AMD against normal eyes, graded only", case
        if not is_withheld:
            yield "Step 4 or more, dry AMD against normal eyes, where a step is issued", case


def _iter_composite_cases(
    grader: FundusGrader, row: ManifestRow, rgb: Pixels
) -> Iterator[_TaskCase]:
    """Composites use the rule-based landmarks, so the detector's errors count against the step."""
    field_of_view = find_field_of_view(rgb)
    if field_of_view is None:
        return
    pseudo_landmarks = detect_landmarks_by_rule(field_of_view)
    if not pseudo_landmarks.is_confident:
        return
    crop = crop_field(field_of_view, pseudo_landmarks.landmarks, PAPER_PREPROCESSING)
    rng = np.random.default_rng(list(row.path.name.encode()))
    for index in range(_COMPOSITES_PER_EYE):
        composite = generate_composite(crop, rng)
        image = add_optical_artefacts(composite.crop, rng) if index == 0 else composite.crop
        references = dict(zip(areds.CHARACTERISTICS, composite.grades, strict=True))
        references[areds.STEP] = areds.compute_step(*composite.grades)
        for name, predicted in _grade_image(grader, image.pixels).scales.items():
            yield f"{name}, on composites", OrdinalCase(references[name], predicted)
