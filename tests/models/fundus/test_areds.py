from itertools import product

import numpy as np
import pytest

from maculink_models.fundus import areds

# The scale again, as the (drusen area, pigment abnormality) pairs that make up grades step.
NONE, INCREASED_OR_SMALL, MEDIUM = range(3)
MEMBERS = {
    1: [(0, NONE)],
    2: [(1, NONE), (0, INCREASED_OR_SMALL)],
    3: [(2, NONE)],
    4: [(3, NONE), (1, INCREASED_OR_SMALL), (2, INCREASED_OR_SMALL), (0, MEDIUM), (1, MEDIUM)],
    5: [(4, NONE), (3, INCREASED_OR_SMALL), (2, MEDIUM)],
    6: [(5, NONE), (4, INCREASED_OR_SMALL), (3, MEDIUM)],
    7: [(5, INCREASED_OR_SMALL), (4, MEDIUM)],
    8: [(5, MEDIUM)],
}


def get_expected_step(drusen, atrophy, pigment, depigmentation):
    if atrophy:
        return 9
    if depigmentation == 3:
        return 8
    abnormality = MEDIUM if depigmentation == 2 else int(pigment or depigmentation)
    return next(step for step, pairs in MEMBERS.items() if (drusen, abnormality) in pairs)


def build_probabilities(**probabilities):
    certain = {name: np.eye(grades)[0] for name, grades in areds.CHARACTERISTICS.items()}
    return certain | {name: np.array(values) for name, values in probabilities.items()}


def test_table_gives_step_of_all_96_combinations():
    combinations = list(product(range(6), range(2), range(2), range(4)))
    assert len(combinations) == 96
    assert [areds.compute_step(*grades) for grades in combinations] == [
        get_expected_step(*grades) for grades in combinations
    ]


def test_paper_example_is_step_2():
    assert areds.compute_step(1, 0, 0, 0) == 2


@pytest.mark.parametrize(
    ("diameter_um", "drusen", "depigmentation"),
    [(0, 0, 0), (124, 0, 1), (125, 1, 1), (250, 2, 1), (354, 3, 2), (650, 4, 2), (1061, 5, 3)],
)
def test_area_is_graded_against_standard_circles(diameter_um, drusen, depigmentation):
    area = areds.compute_circle_area(diameter_um)
    assert areds.grade_lesion_areas(area, 0, 0, area) == (drusen, 0, 0, depigmentation)


def test_certain_heads_give_range_of_one_step():
    grade = areds.compute_areds_grade(
        build_probabilities(drusen_area=[0, 0, 0, 0, 1, 0]), is_estimate=True
    )
    assert (grade.drusen_area, grade.step, grade.step_range) == (4, 5, (5, 5))


@pytest.mark.parametrize(("estimate", "drusen_area", "step"), [(True, 2, 3), (False, 0, 1)])
def test_estimate_is_median_step_not_mode(estimate, drusen_area, step):
    grade = areds.compute_areds_grade(
        build_probabilities(drusen_area=[0.3, 0.1, 0.2, 0.25, 0.15, 0]), is_estimate=estimate
    )
    assert (grade.drusen_area, grade.step, grade.step_range) == (drusen_area, step, (1, 5))


def test_uncertainty_in_two_heads_widens_range():
    uncertain = build_probabilities(
        drusen_area=[0, 0, 0.3, 0.7, 0, 0], increased_pigment=[0.6, 0.4]
    )
    grade = areds.compute_areds_grade(uncertain, is_estimate=True)
    assert (grade.step, grade.step_range) == (4, (3, 5))
