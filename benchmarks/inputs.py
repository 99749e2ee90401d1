"""The benchmarks' inputs. The B-scans are synthetic unless real ones are given."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from pydicom import Dataset

from benchmarks.photograph import create_large_photograph
from maculink.demo import datasets, synthetic_oct
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.domain.results import Eye
from maculink_models.arrays import Pixels


@dataclass(frozen=True, eq=False)
class Inputs:
    volume: Pixels
    photograph: Pixels
    baseline_executable: Path | None
    """The `maculink` program of another release, to time beside this one."""

    @classmethod
    def load(cls, bscan_directory: Path | None, baseline_executable: Path | None) -> Self:
        if bscan_directory:
            files = sorted(bscan_directory.iterdir())
            volume = np.stack([cv2.imread(str(file), cv2.IMREAD_GRAYSCALE) for file in files])
        else:
            volume = synthetic_oct.generate_volume("fluid")
        executable = baseline_executable.absolute() if baseline_executable else None
        return cls(volume, create_large_photograph(), executable)

    def sample_frames(self, count: int) -> Pixels:
        """Return `count` evenly spaced B-scans, with repeats if the volume has fewer."""
        return self.volume[((np.arange(count) + 0.5) * len(self.volume) / count).astype(int)]

    def create_scan(self, frame_count: int = 49, study: StudyIdentity | None = None) -> Dataset:
        """Return a scan with new UIDs, by default in a new patient's study."""
        return datasets.build_spectralis_opt(
            self.sample_frames(frame_count), study or create_new_study()
        )

    def create_photograph(self) -> Dataset:
        """Return the photograph with new UIDs, in a new patient's study."""
        return datasets.build_photograph(self.photograph, create_new_study(), Eye.LEFT)


def create_new_study() -> StudyIdentity:
    """Return a study of a patient who has no other."""
    patient_id = datasets.create_study().study_instance_uid[-12:]
    return datasets.create_study(PatientIdentity(patient_id))
