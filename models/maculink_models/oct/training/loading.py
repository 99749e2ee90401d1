"""What both OCT recipes start from: a manifest's B-scans, and an earlier bundle."""

from collections.abc import Iterator, Sequence

from torch import nn

from maculink_models.oct.predictors.factory import load_network
from maculink_models.oct.preprocessing import BandConfig, BScan, preprocess_bscan
from maculink_models.oct.quality import check_geometry
from maculink_models.runtime.bundle import Bundle
from maculink_models.training.config import TrainingJob
from maculink_models.training.manifest import ManifestRow
from maculink_models.training.trainer import TrainingError


def iter_bscans(
    job: TrainingJob, rows: Sequence[ManifestRow], config: BandConfig
) -> Iterator[BScan]:
    """Yield each row's preprocessed B-scan. Raises `ManifestError` for an impossible scale."""
    for index, row in enumerate(rows):
        if index % 1000 == 0:
            job.log(f"Reading B-scans: {index}/{len(rows)}")
        pixels, spacing = job.images.load_bscan(row)
        if reason := check_geometry(pixels.shape, spacing):
            raise row.build_error(f"{reason}. Check its scale, or remove the row.")
        yield preprocess_bscan(pixels, spacing, config)


def load_parent_network(bundle: Bundle, method: str) -> nn.Module:
    """Return the network of `bundle`. Raises `TrainingError` unless its method is `method`."""
    if bundle.architecture["method"] != method:
        raise TrainingError(
            f"The bundle {bundle.name} has method={bundle.architecture['method']!r}, and this "
            f"--recipe trains {method!r}. Use the matching --recipe, or start from oct-default."
        )
    return load_network(bundle)
