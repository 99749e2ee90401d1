"""Segmentation masks as TIFF files, for `maculink grade --masks`."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from maculink.domain.results import InstanceResult
from maculink.imaging.bscan_export import Region
from maculink_models.arrays import SEGMENTATION_KEY, Heatmaps, resize_mask
from maculink_models.errors import MaculinkError
from maculink_models.runtime.bundle import Bundle
from maculink_models.types import FluidLabel


class MaskWriter:
    """Writes one multi-page TIFF for each OCT input, never two under one name."""

    def __init__(self, directory: Path, input_files: Sequence[Path], bundle: Bundle) -> None:
        """Raise `MaculinkError` if `bundle` does not segment, or a mask could replace an input."""
        if bundle.architecture["method"] != "segmentation":
            raise MaculinkError(
                f"--masks needs an OCT bundle that segments fluid, and {bundle.name} "
                f"{bundle.version} does not. Add --bundle oct-default."
            )
        self._directory = directory
        self._used_names: set[str] = set()
        for path in input_files:
            if path.suffix == ".tif" and path.resolve().parent == directory.resolve():
                raise MaculinkError(
                    f"A mask could overwrite the input {path}. Give --masks another directory."
                )

    def write_masks(
        self,
        stem: str,
        result: InstanceResult,
        heatmaps: Heatmaps,
        region: Region | None,
        has_fluid: bool,
    ) -> Path:
        """Write a page of `FluidLabel` values per frame, at the input's size and in its order.

        Unless the acquisition `has_fluid`, IRF and SRF are left out, as they are from its
        measurements and its report.
        """
        # The grader returns no masks if no B-scan was usable.
        masks = heatmaps.get(SEGMENTATION_KEY, np.zeros((len(result.bscans), 1, 1), np.uint8))
        masks = masks if has_fluid else masks * (masks == FluidLabel.PED)
        masks = resize_mask(masks, (result.source.rows, result.source.columns))
        first, *others = map(Image.fromarray, region.pad(masks) if region else masks)
        path = self._directory / self._reserve_name(stem)
        first.save(path, save_all=True, append_images=others, compression="tiff_adobe_deflate")
        return path

    def _reserve_name(self, stem: str) -> str:
        names = (f"{stem}-{number}.tif" if number > 1 else f"{stem}.tif" for number in count(1))
        name = next(name for name in names if name not in self._used_names)
        self._used_names.add(name)
        return name
