"""Released bundles keep their versions, and their tensors still match the networks."""

import json

import pytest
from safetensors import safe_open

from maculink_models.fundus.networks.factory import load_networks
from maculink_models.oct.predictors.factory import load_network
from maculink_models.runtime.bundle import find_bundle
from maculink_models.types import Kind
from tests.golden.released_site import BUNDLE_VERSIONS, BUNDLES

RELEASED_VERSIONS = json.loads(BUNDLE_VERSIONS.read_text())


@pytest.mark.parametrize("name", RELEASED_VERSIONS)
def test_released_bundle_keeps_version_and_tensor_names(name):
    bundle = find_bundle(BUNDLES / name if (BUNDLES / name).exists() else name)

    network = load_network(bundle) if bundle.kind is Kind.OCT else load_networks(bundle)

    assert bundle.version == RELEASED_VERSIONS[name]
    with safe_open(bundle.path / "weights.safetensors", "np") as weights:
        assert set(weights.keys()) == set(network.state_dict())
