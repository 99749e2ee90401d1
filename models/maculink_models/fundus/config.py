"""The architecture and thresholds that a fundus bundle's manifest stores.

Field names are manifest keys and are checksummed: a new field needs a default.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from maculink_models.calibration import OperatingPoint
from maculink_models.fundus.areds import CHARACTERISTICS, STEP, STEP_COUNT
from maculink_models.fundus.preprocessing import (
    MACULA_PREPROCESSING,
    PAPER_PREPROCESSING,
    PreprocessingConfig,
)

AMD, WET_AMD, OTHER_DISEASE = "amd", "wet_amd", "other_disease"
FINDINGS = (AMD, WET_AMD, OTHER_DISEASE)
"""The findings that training can learn. Grading reads a bundle's own list from its manifest."""

ABNORMAL, LATE_AMD = "abnormal", "late_amd"
CENTRAL_ATROPHY, UNGRADABLE = "central_atrophy", "ungradable"
SIGNS = (ABNORMAL, LATE_AMD, CENTRAL_ATROPHY, UNGRADABLE)
"""Binary outputs that postprocessing uses, but that are not reported as findings."""


class NetworkLayout(StrEnum):
    COMPACT = "compact"
    MULTI_TASK = "multi-task"
    SINGLE_TASK = "single-task"
    DIRECT = "direct"


@dataclass(frozen=True)
class FundusArchitecture:
    layout: NetworkLayout
    trunk: str
    """The timm name of the backbone."""
    findings: tuple[str, ...] = FINDINGS
    terms: tuple[str, ...] = ()
    """Diagnoses that are auxiliary training tasks. They are not exported."""
    signs: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        names = (tuple(stored.get(key, ())) for key in ("findings", "terms", "signs"))
        return cls(NetworkLayout(stored["layout"]), stored["trunk"], *names)

    @property
    def binary_outputs(self) -> tuple[str, ...]:
        """The outputs with one logit, in the order of the channels of `evidence`."""
        return (*self.findings, *self.signs)

    @property
    def scales(self) -> dict[str, int]:
        """The ordinal outputs, with the number of grades of each."""
        return {STEP: STEP_COUNT} if self.layout == NetworkLayout.DIRECT else CHARACTERISTICS

    @property
    def outputs(self) -> tuple[str, ...]:
        """Logits, then maps: `evidence` by binary output, and `lesions` by characteristic."""
        lesions = () if self.layout == NetworkLayout.DIRECT else ("lesions",)
        return (*self.binary_outputs, *self.scales, "evidence", *lesions)

    @property
    def preprocessing(self) -> PreprocessingConfig:
        """The preprocessing of a newly trained bundle. Grading reads it from the manifest."""
        return MACULA_PREPROCESSING if self.layout == NetworkLayout.COMPACT else PAPER_PREPROCESSING


class StepCheck(StrEnum):
    """The reference that the bundle's AREDS step was validated against."""

    READING_CENTRE = "reading-centre grades"
    COMPOSITES = "composites and diagnoses"
    FAILED = "failed"
    """The step did not separate dry AMD from normal eyes on `val`, so none is issued."""


@dataclass(frozen=True)
class FundusThresholds:
    findings: Mapping[str, OperatingPoint]
    """A finding with no operating point is not assessed."""
    step_check: StepCheck
    rules_out_wet_amd: bool = False
    signs: Mapping[str, OperatingPoint] = field(default_factory=dict)
    """A sign with no operating point is ignored."""
    contrast_weight: float = 0.0
    """The learnt gate adds this multiple of the log vessel contrast to the `ungradable` logit."""

    @property
    def step_is_estimate(self) -> bool:
        return self.step_check != StepCheck.READING_CENTRE

    @property
    def operating_points(self) -> dict[str, OperatingPoint]:
        return {**self.findings, **self.signs}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        findings, signs = (
            {
                name: OperatingPoint.from_manifest(entry)
                for name, entry in stored.get(key, {}).items()
            }
            for key in ("findings", "signs")
        )
        step_check, rules_out_wet_amd = StepCheck(stored["step_check"]), stored["rules_out_wet_amd"]
        return cls(findings, step_check, rules_out_wet_amd, signs, stored.get("contrast_weight", 0))
