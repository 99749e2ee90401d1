from dataclasses import replace

import pytest

from maculink_models.runtime.bundle import (
    SHIPPED_BUNDLES_DIRECTORY,
    Bundle,
    BundleError,
    amend_bundle,
    list_shipped_bundles,
    open_default_bundle,
)
from maculink_models.training.export import write_bundle
from maculink_models.types import Kind


@pytest.mark.parametrize("name", ["weights.safetensors", "tiny.onnx"])
def test_rejects_damaged_or_missing_file(bundle, name):
    path = bundle.path / name
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(BundleError, match="checksum"):
        Bundle.open(bundle.path)
    path.unlink()
    with pytest.raises(BundleError, match=f"cannot read {name}"):
        Bundle.open(bundle.path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace("0.5", "0.9"), "checksum"),
        (lambda text: text[:40], "damaged manifest"),
        (lambda text: "[]", "damaged manifest"),
    ],
)
def test_rejects_edited_manifest(bundle, edit, message):
    path = bundle.path / "manifest.json"
    path.write_text(edit(path.read_text()))
    with pytest.raises(BundleError, match=message):
        Bundle.open(bundle.path)


def test_version_depends_on_thresholds_but_not_on_summary(bundle, network, spec, tmp_path):
    assert write_bundle(tmp_path / "again", network, spec).version == bundle.version
    assert amend_bundle(bundle, summary="New words.").version == bundle.version
    assert amend_bundle(bundle, thresholds={"fluid": 0.4}).version != bundle.version


def test_rejects_untrained_or_diverged_weights(bundle, network, spec, tmp_path):
    with pytest.raises(BundleError, match="never trained"):
        write_bundle(tmp_path / "a", network, replace(spec, trained_steps=0))
    with pytest.raises(BundleError, match="never trained"):
        amend_bundle(bundle, trained_steps=0)
    network.tiny[0].weight.data[0] = float("nan")
    with pytest.raises(BundleError, match="diverged"):
        write_bundle(tmp_path / "b", network, spec)


@pytest.mark.parametrize(
    ("manufacturer", "model", "checked"),
    [
        ("Heidelberg Engineering GmbH", "SPECTRALIS OCT2", True),
        ("Heidelberg Engineering", "Anterion", False),
        ("Carl Zeiss Meditec", "Cirrus", False),
        ("", "", False),
    ],
)
def test_matches_checked_device_by_words(bundle, manufacturer, model, checked):
    assert bundle.is_checked_on(manufacturer, model) is checked


def test_rejects_bundle_of_other_kind():
    with pytest.raises(BundleError, match="fundus-default"):
        open_default_bundle(Kind.OCT).require_kind(Kind.FUNDUS)


def test_shipped_bundles_fit_size_limit_with_current_cards():
    assert sum(path.stat().st_size for path in SHIPPED_BUNDLES_DIRECTORY.rglob("*")) < 60e6
    assert {"oct-default", "oct-motozawa"} <= {bundle.name for bundle in list_shipped_bundles()}
    for bundle in list_shipped_bundles():
        assert bundle.name == bundle.path.name
        assert bundle.version in (bundle.path / "CARD.md").read_text(encoding="utf-8")
        assert bundle.manifest["figures"]["test"]["tasks"]
