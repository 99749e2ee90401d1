"""Graph-search tracing of retinal surfaces in a flattened band, with no network.

It is accurate on normal retinas only. It centres the Motozawa crops and labels normal training
scans. Each function returns one fractional row for each column of the band.
"""

import cv2
import numpy as np

from maculink_models.arrays import Floats, Pixels
from maculink_models.oct.preprocessing import get_pixel_grid

_COLUMN_STRIDE = 4
_MAX_STEP_ROWS = 6
_SEARCH_ROWS = 24


def trace_rpe(band: Pixels) -> Floats:
    """Trace the deepest bright line, which is the retinal pigment epithelium (RPE).

    The nerve fibre layer can be as bright, but has almost no tissue above it.
    """
    smoothed = _smooth_band(band)
    tissue_above = (smoothed - 0.2).clip(0).cumsum(axis=0)
    depth_weight = (tissue_above / (tissue_above[-1] + 1e-6) / 0.45).clip(0, 1)
    reward = (smoothed - 0.45 * np.roll(smoothed, -9, axis=0)) * depth_weight
    return _find_best_path(reward, band.shape[1])


def trace_ilm(band: Pixels) -> Floats:
    """Trace the inner limiting membrane (ILM): the steepest rise from vitreous to retina."""
    smoothed = _smooth_band(band)
    capped = smoothed.clip(0, 0.5)
    edge = np.roll(capped, -3, axis=0) - np.roll(capped, 3, axis=0)
    depth_penalty = 0.08 * (smoothed - 0.25).clip(0).cumsum(axis=0).clip(0, 5)
    estimate = _find_best_path(edge - depth_penalty, band.shape[1])
    return _refine_edge(band, estimate, direction=1, column_sigma=1.0)


def trace_bruch_membrane(band: Pixels) -> Floats:
    """Trace Bruch's membrane: the steepest fall at the outer edge of the RPE complex."""
    rpe = _smooth_line(trace_rpe(band), 10)
    strip = cv2.GaussianBlur(_extract_strip(band, rpe), (0, 0), 6, sigmaY=0.8)
    # The 8-row windows span the ellipsoid zone and the RPE together, so the fall between those
    # two bands scores less than the fall into the choroid.
    window_mean = cv2.blur(strip, (1, 8))
    step = np.roll(window_mean, 4, axis=0) - np.roll(window_mean, -4, axis=0)
    fall = np.roll(strip, 2, axis=0) - np.roll(strip, -2, axis=0)
    reward = (step + 0.5 * fall)[_SEARCH_ROWS - 3 : _SEARCH_ROWS + 14, ::_COLUMN_STRIDE]
    estimate = _smooth_line(rpe - 3 + _find_best_path(reward, band.shape[1], 0.03), 5)
    return _refine_edge(band, estimate, direction=-1, column_sigma=5.0)


def _refine_edge(band: Pixels, estimate: Floats, direction: int, column_sigma: float) -> Floats:
    """Move `estimate` to the centroid of the gradient within 3 rows. `direction` is its sign."""
    strip = cv2.GaussianBlur(_extract_strip(band, estimate), (0, 0), column_sigma, sigmaY=0.6)
    gradient = direction * np.gradient(strip, axis=0)[_SEARCH_ROWS - 3 : _SEARCH_ROWS + 4]
    weights = gradient.clip(1e-3) ** 4
    offsets = np.arange(-3, 4, dtype=np.float32) @ weights / weights.sum(axis=0)
    return _smooth_line(estimate + offsets, column_sigma)


def _extract_strip(band: Pixels, centre_rows: Floats) -> Floats:
    columns, rows = get_pixel_grid(2 * _SEARCH_ROWS + 1, band.shape[1])
    source_rows = rows + (centre_rows - _SEARCH_ROWS)
    return np.asarray(cv2.remap(band / np.float32(255), columns, source_rows, cv2.INTER_LINEAR))


def _smooth_line(rows: Floats, sigma: float) -> Floats:
    # An odd reflection preserves the slope at both ends.
    padding = round(4 * sigma)
    padded = np.pad(rows.astype(np.float32), padding, "reflect", reflect_type="odd")
    return np.asarray(cv2.GaussianBlur(padded[None], (0, 0), sigma)[0, padding:-padding])


def _smooth_band(band: Pixels) -> Floats:
    size = (band.shape[1] // _COLUMN_STRIDE, len(band))
    narrowed = cv2.resize(band, size, interpolation=cv2.INTER_AREA).astype(np.float32) / 255
    return np.asarray(cv2.GaussianBlur(narrowed, (0, 0), 0.6, sigmaY=1.5))


def _find_best_path(reward: Floats, column_count: int, step_cost: float = 0.008) -> Floats:
    """Find the left-to-right path of maximum total reward, by dynamic programming."""
    steps = np.arange(-_MAX_STEP_ROWS, _MAX_STEP_ROWS + 1)
    rows = np.arange(len(reward))
    origins = (rows[:, None] + steps).clip(0, len(reward) - 1)
    costs = step_cost * steps**2
    totals, predecessors = reward[:, 0], []
    for column_reward in reward.T[1:]:
        candidates = totals[origins] - costs
        best = candidates.argmax(axis=1)
        predecessors.append(origins[rows, best])
        totals = candidates[rows, best] + column_reward
    path = [int(totals.argmax())]
    for predecessor in reversed(predecessors):
        path.append(predecessor[path[-1]])
    smoothed = cv2.GaussianBlur(np.array([path[::-1]], np.float32), (5, 1), 1)
    return np.asarray(cv2.resize(smoothed, (column_count, 1))[0])
