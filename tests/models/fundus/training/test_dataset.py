import numpy as np
import pytest

from maculink_models.fundus.config import SIGNS, FundusArchitecture, NetworkLayout
from maculink_models.fundus.quality import check_image_quality
from maculink_models.fundus.training.dataset import FundusDataset
from maculink_models.fundus.training.samples import FundusSample
from tests.models.fundus.factories import build_row

ARCHITECTURE = FundusArchitecture(NetworkLayout.COMPACT, "", terms=("dr", "myopia"), signs=SIGNS)
MYOPIC = build_row(source="a", finding="myopia", amd=0, other_disease=1)
NORMAL = build_row(source="a", finding="normal", amd=0, other_disease=0)
DIABETIC = build_row(source="b", finding="DR", other_disease=1)
UNLABELLED = build_row(source="b", finding="no DR")


@pytest.fixture(scope="module")
def build_dataset(grader, retina):
    macula = check_image_quality(retina, grader.landmark_engine)
    return lambda *rows: FundusDataset([FundusSample(row, macula) for row in rows], ARCHITECTURE)


def get_targets(dataset, name):
    return next(dataset.iter_batches(8, include_composites=False))[name].numpy()


def test_source_that_labels_only_positives_is_ignored(build_dataset):
    targets = get_targets(build_dataset(MYOPIC, NORMAL, DIABETIC, UNLABELLED), "other_disease")
    np.testing.assert_equal(targets[:, 0], [1, 0, np.nan, np.nan])


def test_only_source_of_positives_is_kept(build_dataset):
    targets = get_targets(build_dataset(NORMAL, DIABETIC, UNLABELLED), "other_disease")
    np.testing.assert_equal(targets[:, 0], [0, 1, np.nan])


def test_term_is_unknown_in_source_that_never_uses_it(build_dataset):
    targets = get_targets(build_dataset(MYOPIC, NORMAL, DIABETIC), "terms")
    np.testing.assert_equal(targets, [[np.nan, 1], [np.nan, 0], [1, np.nan]])


def test_example_depends_on_seed_alone(build_dataset):
    dataset = build_dataset(MYOPIC, NORMAL)
    first, repeated, other = (
        dataset.draw_example(np.random.default_rng(seed))["image"] for seed in (1, 1, 2)
    )
    assert (first == repeated).all()
    assert (first != other).any()
