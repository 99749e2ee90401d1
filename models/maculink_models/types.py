"""Frozen values that the graders return.

They are stored as JSON under their field names: a new field needs a default, and a rename needs
a migration.
"""

from dataclasses import dataclass
from enum import IntEnum, StrEnum

SPECTRALIS_AXIAL_MM = 0.00387
"""Axial pixel spacing of a Heidelberg Spectralis B-scan."""

MIN_AMD_AREDS_STEP = 4
"""The lowest AREDS step that counts as AMD."""


class Kind(StrEnum):
    """The modality of an image, and of the bundle that grades it."""

    OCT = "oct"
    FUNDUS = "fundus"


@dataclass(frozen=True)
class Finding:
    """One binary result, with its calibrated probability."""

    present: bool
    probability: float
    threshold: float | None = None
    """The probability from which the finding is present. None in results of release 0.1."""


@dataclass(frozen=True)
class PixelSpacing:
    axial_mm: float
    lateral_mm: float


class ScanPattern(StrEnum):
    LINE = "line"
    RADIAL = "radial"
    RASTER = "raster"


class FluidLabel(IntEnum):
    """Pixel values of a segmentation mask. The background is 0."""

    IRF = 1
    SRF = 2
    PED = 3


@dataclass(frozen=True)
class FluidAreas:
    """Cross-sectional area of each compartment in one B-scan."""

    irf_mm2: float
    srf_mm2: float
    ped_mm2: float


@dataclass(frozen=True)
class FluidVolumes:
    """Volume of each compartment within one region."""

    irf_nl: float
    srf_nl: float
    ped_nl: float


@dataclass(frozen=True)
class EtdrsThickness:
    """Mean distance from the ILM to Bruch's membrane in µm. None: the subfield is not covered."""

    central: int | None = None
    inner_nasal: int | None = None
    inner_superior: int | None = None
    inner_temporal: int | None = None
    inner_inferior: int | None = None
    outer_nasal: int | None = None
    outer_superior: int | None = None
    outer_temporal: int | None = None
    outer_inferior: int | None = None


@dataclass(frozen=True)
class FoveaPosition:
    bscan_index: int
    """The nearest B-scan, in spatial order, counted from 0."""
    column_fraction: float
    """From 0 at that B-scan's first column to 1 at its last."""


@dataclass(frozen=True)
class Measurements:
    """Measurements of one OCT acquisition.

    `*_nl` is the volume in the whole scan, for a complete raster only. `*_mm2` is the largest
    area in one B-scan. `within_*` are the volumes in circles of that diameter around the fovea.
    """

    irf_nl: float | None = None
    srf_nl: float | None = None
    ped_nl: float | None = None
    irf_mm2: float = 0.0
    srf_mm2: float = 0.0
    ped_mm2: float = 0.0
    thickness_um: EtdrsThickness = EtdrsThickness()
    within_1mm: FluidVolumes | None = None
    within_3mm: FluidVolumes | None = None
    within_6mm: FluidVolumes | None = None
    fovea: FoveaPosition | None = None
    """None if no fovea was found. The grid and the circles are then at the scan's centre."""


@dataclass(frozen=True)
class BScanProfile:
    """The segmentation of one B-scan, as mean heights in equal bins from its first column."""

    thickness_um: tuple[int, ...]
    """From the ILM to Bruch's membrane; 0 where unknown."""
    irf_um: tuple[int, ...] = ()
    """Like `srf_um` and `ped_um`, empty if the B-scan has none."""
    srf_um: tuple[int, ...] = ()
    ped_um: tuple[int, ...] = ()
    fovea_logit: float = 0.0
    fovea_fraction: float = 0.5
    """The most probable position of the fovea, as a fraction of the width."""
    doubt: str | None = None
    """Why this segmentation cannot be trusted."""


@dataclass(frozen=True)
class BScanGrade:
    """The grade of one B-scan on its own. A value that is None was not assessed."""

    unusable: str | None = None
    amd: Finding | None = None
    fluid: Finding | None = None
    central_disc: bool = False
    """The optic disc lies where a macular scan has the fovea."""
    wet_amd: Finding | None = None
    other_disease: Finding | None = None
    shows_fovea: bool | None = None
    areas: FluidAreas | None = None
    profile: BScanProfile | None = None


@dataclass(frozen=True)
class OctGrade:
    """The grade of one acquisition over all its B-scans. None means not assessed."""

    unusable: str | None = None
    amd: Finding | None = None
    fluid: Finding | None = None
    lone_fluid: bool = False
    """One confident B-scan of a dense raster shows fluid, and its neighbours do not."""
    off_macula: str | None = None
    """Why this scan cannot be taken to cover the macula."""
    key_bscans: tuple[int, ...] = ()
    """Indices of the few B-scans that show the result best, in descending order of evidence."""
    wet_amd: Finding | None = None
    other_disease: Finding | None = None
    measurements: Measurements | None = None
    measurement_withheld_reason: str | None = None
    """Why a bundle that segments gave no `measurements`."""
    thickness_map: tuple[tuple[int, ...], ...] = ()
    """Thickness in µm at equal steps along each B-scan, in spatial order; 0 where unknown."""


@dataclass(frozen=True)
class AredsGrade:
    """The four AREDS characteristics, and the step (1 to 9) that they give."""

    drusen_area: int
    geographic_atrophy: int
    increased_pigment: int
    depigmentation: int
    step: int
    step_range: tuple[int, int]
    estimate: bool
    """True until the bundle has been scored against reading-centre grades."""


@dataclass(frozen=True)
class FundusGrade:
    """The grade of one colour photograph. A finding that is None was not assessed."""

    unusable: str | None = None
    amd: Finding | None = None
    wet_amd: Finding | None = None
    other_disease: Finding | None = None
    areds: AredsGrade | None = None
    rules_out_wet_amd: bool = False
    """Whether the bundle finds enough wet eyes for an absent `wet_amd` to mean dry AMD."""
    no_step: str | None = None
    """Why a graded photograph has no `areds`, such as "wet AMD is suspected"."""
    suspects_late_amd: bool = False
    """Exudation, a scar or central atrophy is suspected, so the AREDS scale does not apply."""
    suspects_central_atrophy: bool = False
    """Atrophy is suspected at the fovea. `no_step` says so in words."""


def get_findings(grade: BScanGrade | OctGrade | FundusGrade) -> dict[str, Finding]:
    """Return the findings that `grade` assessed, by key."""
    return {key: value for key, value in vars(grade).items() if isinstance(value, Finding)}
