"""Builds training examples from samples: a preprocessed image and its targets."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import cycle, islice

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from torch.utils.data import default_collate

from maculink_models.fundus import areds
from maculink_models.fundus.config import (
    ABNORMAL,
    AMD,
    CENTRAL_ATROPHY,
    LATE_AMD,
    UNGRADABLE,
    WET_AMD,
    FundusArchitecture,
    NetworkLayout,
)
from maculink_models.fundus.networks.compact import LESION_STRIDE
from maculink_models.fundus.preprocessing import FundusCrop, crop_field, normalise_colour
from maculink_models.fundus.training import transforms
from maculink_models.fundus.training.data_loader import Batch, Example
from maculink_models.fundus.training.labels import (
    get_label,
    get_possible_combinations,
    get_source,
    get_step,
    get_target,
    get_terms,
    is_normal,
)
from maculink_models.fundus.training.samples import FundusSample
from maculink_models.fundus.training.synthetic_lesions import Composite, generate_composite
from maculink_models.training.manifest import ManifestRow

_CLASS_SHARES = {
    "late_amd": 0.08,
    "amd": 0.16,
    "normal": 0.27,
    "other_disease": 0.26,
    "ungradable": 0.04,
    "unlabelled": 0.07,
}
_COMPOSITE_SHARE = 0.1
_DEGRADED_SHARE = 0.02
_MIN_COMPOSITE_AMD_STEP = 5
"""The `amd` target of a composite under this step is unknown."""
_FOVEA_JITTER_PX = 5


class _Synthesis(Enum):
    NONE = auto()
    LESIONS = auto()
    DEGRADATION = auto()


@dataclass(frozen=True)
class _Pool:
    samples: Sequence[FundusSample]
    share: float
    probabilities: NDArray[np.float64] | None = None
    synthesis: _Synthesis = _Synthesis.NONE


class FundusDataset:
    """Draws examples for one architecture.

    The paper's network on AREDS grades gets uniform sampling, rotations and flips. Every other
    run oversamples the rare classes, and composites lesions onto normal eyes.
    """

    def __init__(self, samples: Sequence[FundusSample], architecture: FundusArchitecture) -> None:
        self._samples = samples
        self._architecture = architecture
        self._is_compact = architecture.layout == NetworkLayout.COMPACT
        is_paper_recipe = not self._is_compact and any(get_step(sample.row) for sample in samples)
        self._pools = (
            [_Pool(samples, 1)] if is_paper_recipe else _build_pools(samples, architecture)
        )
        rows = [sample.row for sample in samples]
        self._source_terms = {(get_source(row), term) for row in rows for term in get_terms(row)}
        self._ignored_sources = {
            name: _find_positive_only_sources(rows, name) for name in architecture.binary_outputs
        }

    def draw_example(self, rng: Generator) -> Example:
        """Return one augmented example, which depends on `rng` alone."""
        shares = np.array([pool.share for pool in self._pools])
        pool = self._pools[rng.choice(len(shares), p=shares / shares.sum())]
        sample = pool.samples[rng.choice(len(pool.samples), p=pool.probabilities)]
        config, landmarks = self._architecture.preprocessing, sample.macula.landmarks
        if not self._is_compact:
            matrix = transforms.sample_affine_matrix(rng, 180)
            crop = crop_field(sample.macula.field, landmarks, config, matrix)
            return self._build_example(sample.row, crop, rng, pool.synthesis)
        matrix = transforms.sample_affine_matrix(rng, 180, zoom=1.15, stretch=1.15)
        x, y = rng.normal(landmarks.fovea, _FOVEA_JITTER_PX)
        crop = crop_field(sample.macula.field, replace(landmarks, fovea=(x, y)), config, matrix)
        # The zoom simulates anatomical variation, so composites keep the nominal scale.
        assert config.um_per_px is not None
        crop = replace(crop, landmarks=replace(crop.landmarks, um_per_px=config.um_per_px))
        return self._build_example(sample.row, crop, rng, pool.synthesis, augment=True)

    def iter_batches(self, batch_size: int, *, include_composites: bool) -> Iterator[Batch]:
        """Yield every sample once with no augmentation, then a third as many composites."""
        rng = np.random.default_rng(0)
        items = [(sample, _Synthesis.NONE) for sample in self._samples]
        for pool in self._pools:
            if pool.synthesis is _Synthesis.LESIONS and include_composites:
                backgrounds = islice(cycle(pool.samples), len(self._samples) // 3 + 1)
                items += [(sample, pool.synthesis) for sample in backgrounds]
        config = self._architecture.preprocessing
        for start in range(0, len(items), batch_size):
            examples = []
            for sample, synthesis in items[start : start + batch_size]:
                crop = crop_field(sample.macula.field, sample.macula.landmarks, config)
                examples.append(self._build_example(sample.row, crop, rng, synthesis))
            yield default_collate(examples)

    def _build_example(
        self,
        row: ManifestRow,
        crop: FundusCrop,
        rng: Generator,
        synthesis: _Synthesis,
        *,
        augment: bool = False,
    ) -> Example:
        """Return the image and its targets. An unknown target is NaN."""
        targets = {name: self._get_target(row, name) for name in self._architecture.binary_outputs}
        combinations = get_possible_combinations(row)
        terms = get_terms(row) if synthesis is _Synthesis.NONE else set()
        cell_count = len(crop.mask) // LESION_STRIDE
        coverage_shape = (len(areds.CHARACTERISTICS), cell_count, cell_count)
        coverage = np.full(coverage_shape, 0 if is_normal(row) else math.nan, np.float32)
        if synthesis is _Synthesis.LESIONS:
            composite = generate_composite(crop, rng)
            crop = composite.crop
            combinations = np.equal(areds.COMBINATIONS, composite.grades).all(axis=1)
            targets |= _get_composite_targets(composite)
            for channel, lesion_coverage in zip(coverage, composite.coverage, strict=True):
                channel[:] = cv2.resize(
                    lesion_coverage, channel.shape, interpolation=cv2.INTER_AREA
                )
        elif synthesis is _Synthesis.DEGRADATION:
            crop = transforms.degrade_to_ungradable(crop, rng)
            targets = dict.fromkeys(targets) | {UNGRADABLE: 1, WET_AMD: targets.get(WET_AMD)}
        if augment:
            crop = transforms.augment_camera(crop, rng)
        # Each source has its own vocabulary, and says nothing about a term that it never uses.
        term_targets = [
            term in terms if terms and (get_source(row), term) in self._source_terms else None
            for term in self._architecture.terms
        ]
        return {
            "image": normalise_colour(crop.pixels, crop.mask, self._architecture.preprocessing),
            **{
                name: np.array([targets[name]], np.float32)
                for name in self._architecture.binary_outputs
            },
            "terms": np.array(term_targets, np.float32),
            "combinations": combinations,
            "coverage": coverage.clip(0, 1),
            "is_composite": synthesis is _Synthesis.LESIONS,
        }

    def _get_target(self, row: ManifestRow, name: str) -> int | None:
        return None if get_source(row) in self._ignored_sources[name] else get_target(row, name)


def _find_positive_only_sources(rows: Sequence[ManifestRow], output: str) -> set[str]:
    """Return the sources that label positives of `output` and leave every other row blank.

    Their labels would train the output to detect their camera. They are kept if no source has
    both classes, since the output would otherwise have no positives.
    """
    targets_by_source: dict[str, set[int | None]] = {}
    for row in rows:
        targets_by_source.setdefault(get_source(row), set()).add(get_target(row, output))
    if not any(targets >= {0, 1} for targets in targets_by_source.values()):
        return set()
    return {source for source, targets in targets_by_source.items() if targets == {1, None}}


def _get_composite_targets(composite: Composite) -> dict[str, int | None]:
    amd = 1 if areds.compute_step(*composite.grades) >= _MIN_COMPOSITE_AMD_STEP else None
    column, row = np.rint(composite.crop.landmarks.fovea).astype(int)
    central_atrophy = int(composite.coverage[areds.ATROPHY_INDEX, row, column] > 0)
    return {AMD: amd, ABNORMAL: amd, CENTRAL_ATROPHY: central_atrophy, LATE_AMD: central_atrophy}


def _build_pools(samples: Sequence[FundusSample], architecture: FundusArchitecture) -> list[_Pool]:
    samples_by_class: dict[str, list[FundusSample]] = {}
    for sample in samples:
        samples_by_class.setdefault(_classify_row(sample.row), []).append(sample)
    pools = {
        name: _Pool(members, _CLASS_SHARES[name], _compute_sampling_probabilities(members))
        for name, members in samples_by_class.items()
    }
    if normal := pools.get("normal"):
        pools["composite"] = replace(normal, share=_COMPOSITE_SHARE, synthesis=_Synthesis.LESIONS)
        if UNGRADABLE in architecture.signs:
            pools["degraded"] = replace(
                normal, share=_DEGRADED_SHARE, synthesis=_Synthesis.DEGRADATION
            )
    return list(pools.values())


def _classify_row(row: ManifestRow) -> str:
    if get_label(row, UNGRADABLE):
        return "ungradable"
    if get_label(row, AMD):
        return "late_amd" if get_label(row, LATE_AMD) else "amd"
    if is_normal(row):
        return "normal"
    return "unlabelled" if get_label(row, AMD) is None else "other_disease"


def _compute_sampling_probabilities(samples: Sequence[FundusSample]) -> NDArray[np.float64]:
    """Weight each sample by the inverse square root of the size of its rarest diagnosis."""
    keys = [
        [(get_source(sample.row), term) for term in get_terms(sample.row) or [""]]
        for sample in samples
    ]
    counts = Counter(key for sample_keys in keys for key in sample_keys)
    # The floor keeps a diagnosis with a single image from dominating its class.
    weights = np.array([max(min(map(counts.__getitem__, key)), 30) ** -0.5 for key in keys])
    return np.asarray(weights / weights.sum())
