"""Loads the training photographs that pass the quality checks into a memory-mapped file."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from maculink_models.arrays import Pixels
from maculink_models.fundus.field_of_view import FIELD_PX
from maculink_models.fundus.quality import Macula, RejectionReason, check_image_quality
from maculink_models.runtime.engine import Engine, count_usable_cores
from maculink_models.training.config import TrainingJob
from maculink_models.training.manifest import ManifestRow


@dataclass(frozen=True)
class FundusSample:
    row: ManifestRow
    macula: Macula


def load_samples(
    job: TrainingJob, rows: Sequence[ManifestRow], landmark_engine: Engine
) -> list[FundusSample]:
    """Return a sample for each row that passes `check_image_quality`, and log the rest by cause.

    Each row takes 1 MB of temporary disk space in `job.output_directory`.
    """
    with tempfile.TemporaryFile(dir=job.output_directory) as file:
        storage = np.memmap(file, np.uint8, "w+", shape=(len(rows), 4 * FIELD_PX, FIELD_PX))

    def load_sample(row: ManifestRow, buffer: Pixels) -> FundusSample | RejectionReason:
        macula = check_image_quality(job.images.load_photograph(row), landmark_engine)
        if isinstance(macula, RejectionReason):
            return macula
        mask, pixels = buffer[:FIELD_PX], buffer[FIELD_PX:].reshape(macula.field.pixels.shape)
        mask[:], pixels[:] = macula.field.mask, macula.field.pixels
        field = replace(macula.field, pixels=pixels, mask=mask)
        return FundusSample(row, replace(macula, field=field))

    job.log(f"Reading {len(rows)} photographs")
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        results = list(pool.map(load_sample, rows, np.asarray(storage)))
    rejections = Counter(result for result in results if isinstance(result, RejectionReason))
    for reason, count in rejections.items():
        job.log(f"Leaving out {count}: {reason}")
    return [result for result in results if isinstance(result, FundusSample)]
