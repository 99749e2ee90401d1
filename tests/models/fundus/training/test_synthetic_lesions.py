import cv2
import numpy as np

from maculink_models.fundus.training.synthetic_lesions import generate_composite


def test_composite_changes_only_lesion_pixels(crop):
    rng = np.random.default_rng(0)
    for _ in range(12):
        composite = generate_composite(crop, rng)
        change = np.abs(composite.crop.pixels.astype(int) - crop.pixels).max(axis=2)
        lesions = (composite.coverage.sum(axis=0) > 0).astype(np.uint8)
        assert not change[cv2.dilate(lesions, np.ones((41, 41))) == 0].any()
        assert not lesions.any() or change[lesions > 0].mean() > 1


def test_composites_reach_every_grade_of_every_characteristic(crop):
    rng = np.random.default_rng(0)
    grades = np.array([generate_composite(crop, rng).grades for _ in range(70)])
    assert [len(set(column)) for column in grades.T] == [6, 2, 2, 4]
