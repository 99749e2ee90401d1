"""The table of findings, and how a finding's score is displayed against its threshold.

To add a finding: give the grade in `maculink_models.types` a field named by its key, add a row to
`FINDING_DEFINITIONS`, and add its rule to `domain.triage`. Reports and pages loop over the table.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from maculink_models.types import BScanGrade, Finding, FluidLabel, FundusGrade, Kind, OctGrade

type Colour = tuple[int, int, int]
type AnyGrade = OctGrade | FundusGrade | BScanGrade

PRIVATE_SCHEME = "99MACULINK"
THRESHOLD_SCORE = 50
"""The display score of every finding's threshold, on a scale of 0 to 100."""


class CodedConcept(NamedTuple):
    """A DICOM coded concept (PS3.3 section 8.8)."""

    value: str
    scheme_designator: str
    meaning: str


@dataclass(frozen=True)
class FindingDefinition:
    """One finding that one modality's model can report."""

    key: str
    """The name of the grade's field, which is also the public name in JSON and CSV."""
    modality: Kind
    label: str
    sr_code: CodedConcept
    colour: Colour
    """RGB, for heatmaps and legends."""
    triage_rule: str
    """The `code` of the triage reason that this finding gives when it is present."""


# Fluid and the signs of wet AMD are findings: no code here is the diagnosis "exudative AMD".
_FLUID = CodedConcept("FLUID", PRIVATE_SCHEME, "Retinal fluid")
_WET_AMD = CodedConcept("WET_AMD_SIGNS", PRIVATE_SCHEME, "Signs of wet AMD")
_AMD = CodedConcept("267718000", "SCT", "Age-related macular degeneration")
_OTHER = CodedConcept("OTHER_DISEASE", PRIVATE_SCHEME, "Signs of another disease")

# Blue and amber stay distinct in the common colour vision deficiencies; pink differs in lightness.
_BLUE, _AMBER, _PINK = (0, 150, 255), (255, 176, 0), (255, 214, 245)

FINDING_DEFINITIONS = (
    FindingDefinition("fluid", Kind.OCT, "Fluid", _FLUID, _BLUE, "fluid"),
    FindingDefinition("wet_amd", Kind.OCT, "Signs of wet AMD", _WET_AMD, _BLUE, "wet_amd"),
    FindingDefinition("amd", Kind.OCT, "AMD", _AMD, _AMBER, "amd"),
    FindingDefinition("other_disease", Kind.OCT, "Other disease", _OTHER, _PINK, "other_disease"),
    FindingDefinition("wet_amd", Kind.FUNDUS, "Signs of wet AMD", _WET_AMD, _BLUE, "wet_amd"),
    FindingDefinition("amd", Kind.FUNDUS, "AMD", _AMD, _AMBER, "amd"),
    FindingDefinition(
        "other_disease", Kind.FUNDUS, "Other disease", _OTHER, _PINK, "other_disease"
    ),
)
"""In display order: within a modality, the most urgent first."""

FINDING_LABELS = {definition.key: definition.label for definition in FINDING_DEFINITIONS}
FINDING_COLOURS = {definition.key: definition.colour for definition in FINDING_DEFINITIONS}


@dataclass(frozen=True)
class FluidDefinition:
    """One segmented compartment."""

    mask_label: FluidLabel
    name: str
    colour: Colour

    @property
    def abbreviation(self) -> str:
        return self.mask_label.name

    @property
    def key(self) -> str:
        """The prefix of its measurements' names, such as `irf` in `irf_nl`."""
        return self.mask_label.name.lower()

    @property
    def sr_code(self) -> CodedConcept:
        return CodedConcept(self.abbreviation, PRIVATE_SCHEME, self.name)


FLUID_DEFINITIONS = (
    FluidDefinition(FluidLabel.IRF, "Intraretinal fluid", (255, 72, 40)),
    FluidDefinition(FluidLabel.SRF, "Subretinal fluid", (30, 170, 255)),
    FluidDefinition(FluidLabel.PED, "Pigment epithelial detachment", (240, 205, 20)),
)


class FindingStatus(StrEnum):
    """What a report says of a finding, strongest first."""

    FOUND = "found"
    POSSIBLE = "possible"
    NOT_FOUND = "not found"
    NOT_ASSESSED = "not assessed"


@dataclass(frozen=True)
class FindingRow:
    """A finding as it is displayed."""

    definition: FindingDefinition
    status: FindingStatus
    probability: float | None = None
    score: int | None = None
    """See `compute_display_score`."""
    is_corrected: bool = False
    """A clinician changed `status`. `probability` is still the model's."""

    @property
    def key(self) -> str:
        return self.definition.key

    @property
    def label(self) -> str:
        return self.definition.label

    @property
    def is_flagged(self) -> bool:
        """Whether the finding is found or possible. Only such a finding is drawn on an image."""
        return self.status in (FindingStatus.FOUND, FindingStatus.POSSIBLE)

    @property
    def strength(self) -> tuple[int, float]:
        """A sort key: by status, then by probability."""
        return -list(FindingStatus).index(self.status), self.probability or 0.0


def list_finding_definitions(modality: Kind | None) -> list[FindingDefinition]:
    """Return the rows of the table for `modality`, in display order; none for None."""
    return [definition for definition in FINDING_DEFINITIONS if definition.modality is modality]


def build_finding_row(definition: FindingDefinition, grade: AnyGrade | None) -> FindingRow:
    """Return the status and score of one finding in `grade`; None is an ungraded image."""
    finding: Finding | None = getattr(grade, definition.key) if grade else None
    if finding is None:
        return FindingRow(definition, FindingStatus.NOT_ASSESSED)
    score = compute_display_score(finding)
    if finding.present:
        status = FindingStatus.FOUND
    elif definition.key == "fluid" and isinstance(grade, OctGrade) and grade.lone_fluid:
        status, score = FindingStatus.POSSIBLE, None if score is None else THRESHOLD_SCORE
    else:
        status = FindingStatus.NOT_FOUND
    return FindingRow(definition, status, finding.probability, score)


def compute_display_score(finding: Finding) -> int | None:
    """Rescale a finding's probability so that its threshold is `THRESHOLD_SCORE`.

    Thresholds differ between findings, so raw probabilities cannot be compared on a page. The
    score is the probability's odds divided by the threshold's odds, as a percentage.

    Returns:
        51 to 99 if the finding is present, otherwise 1 to 49. None if the stored result has no
        threshold.
    """
    if finding.threshold is None:
        return None
    above = finding.probability * (1 - finding.threshold)
    below = (1 - finding.probability) * finding.threshold
    score = round(100 * above / (above + below)) if above + below else THRESHOLD_SCORE
    # A volume's decision also depends on neighbouring B-scans, so `present` takes precedence.
    low, high = (THRESHOLD_SCORE + 1, 99) if finding.present else (1, THRESHOLD_SCORE - 1)
    return min(max(score, low), high)
