"""Selection of the predictor that a bundle's manifest names."""

from typing import TYPE_CHECKING

from maculink_models.oct.predictors.base import Predictor
from maculink_models.oct.predictors.full_width import FullWidthPredictor
from maculink_models.oct.predictors.motozawa import MotozawaPredictor
from maculink_models.oct.predictors.segmentation import SegmentationPredictor
from maculink_models.runtime.bundle import Bundle, BundleError

if TYPE_CHECKING:
    from torch import nn

PREDICTORS: dict[str, type[Predictor]] = {
    "segmentation": SegmentationPredictor,
    "full-width": FullWidthPredictor,
    "motozawa": MotozawaPredictor,
}


def get_predictor_class(bundle: Bundle) -> type[Predictor]:
    """Raises `BundleError` if this version has no predictor for the bundle's `method`."""
    method = bundle.architecture["method"]
    if method not in PREDICTORS:
        raise BundleError(
            f"The bundle {bundle.name} has method={method!r}, and this version of Maculink "
            f"supports {', '.join(PREDICTORS)}. Upgrade Maculink, or use another bundle."
        )
    return PREDICTORS[method]


def load_network(bundle: Bundle) -> "nn.Module":
    """Return the trained torch network of any OCT bundle, with one child for each graph."""
    return get_predictor_class(bundle).load_network(bundle)
