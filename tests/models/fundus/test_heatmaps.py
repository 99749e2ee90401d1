import numpy as np

from maculink_models.fundus.heatmaps import compute_heatmap


def build_corner_evidence(peak_logit=8):
    evidence = np.zeros((8, 8), np.float32)
    evidence[0, 0] = peak_logit
    return evidence


def build_lesion_logits(peak_logit):
    logits = np.full((4, 16, 16), -10, np.float32)
    logits[0, 10, 10] = peak_logit
    return logits


def test_segmented_lesion_takes_precedence_over_evidence():
    cells = compute_heatmap(build_corner_evidence(), build_lesion_logits(-2))
    assert cells[10, 10] > 0.99
    assert np.count_nonzero(cells) == 1


def test_evidence_is_shown_without_segmented_lesion():
    cells = compute_heatmap(build_corner_evidence(), build_lesion_logits(-10))
    assert cells[0, 0] > 0.99
    assert not cells[4:, 4:].any()


def test_weak_evidence_is_scaled_to_its_peak():
    cells = compute_heatmap(build_corner_evidence(0.5))
    assert (cells[0, 0], np.count_nonzero(cells)) == (1, 1)
