"""Trains the landmark detector. It needs photographs of about 45 degrees, and no labels."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch.nn import functional
from torch.utils.data import default_collate

from maculink_models.fundus.field_of_view import FIELD_PX, CvArray, find_field_of_view
from maculink_models.fundus.landmarks import THUMBNAIL_PX, Subject, build_thumbnail
from maculink_models.fundus.networks.landmark_detector import LandmarkDetector
from maculink_models.fundus.training import transforms
from maculink_models.fundus.training.data_loader import (
    Example,
    SeededBatchLoader,
    move_batch_to_device,
)
from maculink_models.fundus.training.pseudo_labels import PseudoLandmarks, detect_landmarks_by_rule
from maculink_models.fundus.training.synthetic_negatives import generate_negative_sample
from maculink_models.fundus.training.textures import (
    blur_image,
    choose_item,
    generate_gaussian_blob,
    generate_noise,
    sample_log_uniform,
    tint_layer,
    to_pixels,
)
from maculink_models.runtime.engine import count_usable_cores
from maculink_models.training.config import Hyperparameters, TrainingJob
from maculink_models.training.freezing import freeze_costly_layers
from maculink_models.training.manifest import ManifestError, ManifestRow, select_split
from maculink_models.training.trainer import fit_network, move_to_device

HYPERPARAMETERS = Hyperparameters(
    epochs=12, steps_per_epoch=200, batch_size=32, learning_rate=2e-3, weight_decay=0.02
)
_STORED_PX = 224
_VOTE_ERROR_SCALE = 0.015
"""The expected error of a vote, as a fraction of the field's side."""


@dataclass(frozen=True)
class _Photograph:
    pixels: CvArray
    pseudo_landmarks: PseudoLandmarks


def train_landmark_detector(
    job: TrainingJob, rows: Sequence[ManifestRow]
) -> tuple[LandmarkDetector, str]:
    """Return the trained network, and a model-card note on its agreement with the rule on `val`.

    Raises:
        ManifestError: The rule is confident of no photograph in `train`, or of none in `val`.
    """
    train, val = (_load_photographs(job, select_split(rows, name)) for name in ("train", "val"))
    labelled, val_labelled = (
        [photograph for photograph in split if photograph.pseudo_landmarks.is_confident]
        for split in (train, val)
    )
    if not labelled or not val_labelled:
        raise ManifestError("Both train and val need photographs with a distinct disc and fovea.")
    network = move_to_device(LandmarkDetector(pretrained=True), job.device)
    if job.device == "cpu":
        freeze_costly_layers(network.trunk, first_weights=62_000)
    hyperparameters = job.resolve_hyperparameters(HYPERPARAMETERS)
    loader = SeededBatchLoader(partial(_draw_example, train, labelled), hyperparameters, job.device)

    def compute_batch_loss() -> torch.Tensor:
        batch = loader.get_batch()
        subject, log_distance, logits, positions = network.predict_votes(batch["image"])
        errors = (positions - batch["positions"][..., None]).abs().sum(2) / _VOTE_ERROR_SCALE
        log_weights = logits[:, :, 0].log_softmax(2)
        # The mixture likelihood rewards the best vote; the second term penalises confident errors.
        position_loss = -(log_weights - errors).logsumexp(2)
        position_loss += 0.2 * (log_weights.exp() * errors).sum(2)
        scale_loss = (log_distance[:, 0] - batch["log_distance"]).abs()
        is_known = batch["is_known"]
        geometry_loss = (position_loss * is_known).sum(1) + 10 * scale_loss * is_known[:, 0]
        subject_loss = functional.cross_entropy(subject, batch["subject"])
        return 2 * subject_loss + 0.5 * geometry_loss.mean()

    def compute_val_score() -> float:
        """Return the negative median fovea error, in pixels of the field."""
        batch = default_collate([{"image": build_thumbnail(item.pixels)} for item in val_labelled])
        chunks = torch.split(move_batch_to_device(batch, job.device)["image"], 64)
        foveae = torch.cat([network(chunk)[1] for chunk in chunks]).cpu().numpy() * FIELD_PX - 0.5
        offsets = foveae - [item.pseudo_landmarks.fovea for item in val_labelled]
        return -float(np.median(np.hypot(*offsets.T)))

    history = fit_network(
        network, compute_batch_loss, compute_val_score, hyperparameters, job, stage="survey"
    )
    return network, (
        f"The landmark detector was trained on a rule's landmarks, in the {len(labelled)} `train` "
        f"photographs where the rule was confident. On {len(val_labelled)} such `val` photographs, "
        f"its median fovea error against the rule is {-history[-1].score / FIELD_PX:.1%} of the "
        "field's width."
    )


def _load_photographs(job: TrainingJob, rows: Sequence[ManifestRow]) -> list[_Photograph]:
    def load_photograph(row: ManifestRow) -> _Photograph | None:
        field = find_field_of_view(job.images.load_photograph(row))
        if field is None:
            return None
        pixels = cv2.resize(field.pixels, (_STORED_PX, _STORED_PX), interpolation=cv2.INTER_AREA)
        return _Photograph(pixels, detect_landmarks_by_rule(field))

    job.log(f"Reading {len(rows)} photographs")
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        return list(filter(None, pool.map(load_photograph, rows)))


def _draw_example(
    photographs: Sequence[_Photograph], labelled: Sequence[_Photograph], rng: Generator
) -> Example:
    selector = rng.random()
    positions, is_known = np.array([[0.0, 0.0], [1.0, 0.0]]), [False, False]
    if selector < 0.12:
        subject, pixels = Subject.NOT_RETINA, generate_negative_sample(rng, THUMBNAIL_PX)
    elif selector < 0.27:
        subject = Subject.MACULA
        pixels, _ = _warp_photograph(choose_item(rng, photographs), rng, np.full(2, 0.5), 1)
    else:
        subject = Subject.OTHER_RETINA if selector < 0.42 else Subject.MACULA
        photograph = choose_item(rng, labelled)
        pixels, positions = _warp_photograph(
            photograph, rng, *_sample_viewport(photograph.pseudo_landmarks, subject, rng)
        )
        if subject == Subject.MACULA:
            is_known = [True, np.hypot(*(positions[1] - 0.5)) < 0.5]
            pixels = _occlude_fovea(pixels, positions[0] * THUMBNAIL_PX, rng)
    pixels = transforms.augment_colour(blur_image(pixels, sample_log_uniform(rng, 0.2, 0.9)), rng)
    return {
        "image": build_thumbnail(_apply_aperture(pixels, rng)),
        "subject": int(subject),
        "positions": positions.astype(np.float32),
        "is_known": np.array(is_known, np.float32),
        "log_distance": np.float32(np.log(np.hypot(*(positions[0] - positions[1])))),
    }


def _sample_viewport(
    pseudo_landmarks: PseudoLandmarks, subject: Subject, rng: Generator
) -> tuple[CvArray, float]:
    """Return a centre and a zoom that keep the fovea well inside the field, or exclude it."""
    fovea = (np.array(pseudo_landmarks.fovea) + 0.5) / FIELD_PX
    for _ in range(50):
        is_whole_field = subject == Subject.MACULA and rng.random() < 0.6
        zoom = (
            sample_log_uniform(rng, 0.72, 1.2)
            if is_whole_field
            else sample_log_uniform(rng, 1, 2.2)
        )
        max_offset = max(0.5 - 0.5 / zoom, 0) + 0.07
        centre = 0.5 + rng.uniform(-max_offset, max_offset, 2)
        off_centre = np.hypot(*(fovea - centre)) * zoom
        if off_centre < 0.42 if subject == Subject.MACULA else off_centre > 0.54:
            return centre, zoom
    return (fovea, 1.0) if subject == Subject.MACULA else (fovea + np.array([0, 0.3]), 2.0)


def _warp_photograph(
    photograph: _Photograph, rng: Generator, centre: CvArray, zoom: float
) -> tuple[CvArray, CvArray]:
    """Return the thumbnail, and its fovea and disc positions as fractions of its side."""
    linear = zoom * transforms.sample_affine_matrix(
        rng, 180 if rng.random() < 0.15 else 20, 1.04, 1.1
    )
    shift = (0.5 - linear @ centre) * THUMBNAIL_PX
    affine = np.column_stack([linear * THUMBNAIL_PX / _STORED_PX, shift])
    pixels = cv2.warpAffine(photograph.pixels, affine, (THUMBNAIL_PX, THUMBNAIL_PX))
    pseudo_landmarks = (
        np.array([photograph.pseudo_landmarks.fovea, photograph.pseudo_landmarks.disc]) + 0.5
    ) / FIELD_PX
    return pixels, (pseudo_landmarks - centre) @ linear.T + 0.5


def _occlude_fovea(pixels: CvArray, fovea: CvArray, rng: Generator) -> CvArray:
    """Occlude the fovea, as scars, blood and shadows do in diseased eyes."""
    radiance = pixels.astype(np.float32)
    for _ in range(rng.choice(4, p=(0.45, 0.25, 0.2, 0.1))):
        sigmas = sample_log_uniform(rng, 3, 22) * rng.uniform(0.7, 1.4, 2)
        blob = generate_gaussian_blob(THUMBNAIL_PX, fovea + rng.normal(0, 10, 2), *sigmas)
        noisy_blob = blob * (1 + 0.3 * generate_noise(rng, THUMBNAIL_PX, rng.uniform(3, 12)))
        patch = blur_image((noisy_blob > 0.6).astype(np.float32), 1) if rng.random() < 0.6 else blob
        radiance *= 1 + tint_layer(
            patch, rng.uniform(-0.7, 1) * np.array([rng.uniform(0.4, 1), 1, 0.9])
        )
    return to_pixels(radiance)


def _apply_aperture(pixels: CvArray, rng: Generator) -> CvArray:
    """Apply a camera's circular mask, sometimes truncated at two sides."""
    x, y = np.abs(np.indices((THUMBNAIL_PX, THUMBNAIL_PX)) / (THUMBNAIL_PX - 1) - 0.5)
    cuts = np.where(rng.random(2) < 0.2, rng.uniform(0.33, 0.48, 2), 0.5)
    inside = (np.hypot(x, y) <= 0.5) & (x <= cuts[0]) & (y <= cuts[1])
    return cv2.copyTo(pixels, inside.astype(np.uint8))
