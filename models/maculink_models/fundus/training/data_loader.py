"""A reproducible batch loader that draws examples in worker processes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch.utils.data import DataLoader, Dataset

from maculink_models.runtime.engine import count_usable_cores
from maculink_models.training.config import Hyperparameters

type Example = Mapping[str, Any]
"""Arrays by name. `image` is uint8 (rows, columns, 3)."""
type Batch = dict[str, torch.Tensor]
type DrawFunction = Callable[[Generator], Example]


class _SeededDataset(Dataset[Example]):
    def __init__(self, draw_example: DrawFunction) -> None:
        self._draw_example = draw_example

    def __getitem__(self, seed: int) -> Example:
        return self._draw_example(np.random.default_rng(seed))


class SeededBatchLoader:
    """Each example depends on its seed alone, and each epoch's seeds come from torch.

    A run therefore gets the same batches with any number of workers, and after resuming.
    """

    def __init__(
        self, draw_example: DrawFunction, hyperparameters: Hyperparameters, device: str
    ) -> None:
        self._seeds = [0] * (hyperparameters.steps_per_epoch * hyperparameters.batch_size)
        self._device = device
        worker_count = 0 if device == "cpu" else count_usable_cores()
        self._loader = DataLoader(
            _SeededDataset(draw_example),
            hyperparameters.batch_size,
            sampler=self._seeds,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=worker_count > 0,
            worker_init_fn=_disable_opencv_threads,
            # Any other start method would copy every photograph into each worker.
            multiprocessing_context="fork" if worker_count else None,
            generator=torch.Generator(),
        )
        self._batches = self._iter_batches()

    def get_batch(self) -> Batch:
        """Return the next batch, on the loader's device."""
        return move_batch_to_device(next(self._batches), self._device)

    def _iter_batches(self) -> Iterator[Batch]:
        while True:
            self._seeds[:] = torch.randint(2**62, (len(self._seeds),)).tolist()
            yield from self._loader


def move_batch_to_device(batch: Batch, device: str) -> Batch:
    """Return `batch` on `device`, with `image` as float (N, 3, rows, columns)."""
    moved = {name: value.to(device, non_blocking=True) for name, value in batch.items()}
    return moved | {"image": moved["image"].permute(0, 3, 1, 2).float()}


def _disable_opencv_threads(_worker_id: int) -> None:
    cv2.setNumThreads(0)
