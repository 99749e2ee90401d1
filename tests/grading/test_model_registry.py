from pathlib import Path

import pytest
from typer.testing import CliRunner

from maculink.cli import app
from maculink.db.models.studies import AuditEntry
from maculink.grading import model_registry
from maculink.grading.amendments import get_thresholds
from maculink_models.errors import MaculinkError
from maculink_models.runtime.bundle import Bundle, open_default_bundle
from maculink_models.types import Kind
from tests.support.factories import load_rows

RELEASED_BUNDLES = Path(__file__).parents[1] / "golden/fixtures/bundles"
AUDIT_FIELDS = {"actor": "admin", "reason": "Silent trial of May"}


@pytest.mark.parametrize("kind", Kind)
def test_set_threshold_adds_audited_inactive_version(site, kind):
    base = model_registry.load_active_bundles(site)[kind]
    bundle = model_registry.set_threshold(site, base, "amd", 0.625, **AUDIT_FIELDS)
    assert get_thresholds(bundle) == pytest.approx(get_thresholds(base) | {"amd": 0.625})
    assert model_registry.find_site_bundle(site, bundle.version) == bundle
    assert model_registry.load_active_bundles(site)[kind].version == base.version != bundle.version
    entry = load_rows(site, AuditEntry)[-1]
    assert (entry.actor, entry.action) == ("admin", "set threshold")
    for expected_text in (base.version, bundle.version, "to 0.625", "Silent trial of May"):
        assert expected_text in entry.detail


def test_amendments_accumulate(site):
    bundle = open_default_bundle(Kind.OCT)
    bundle = model_registry.approve_device(site, bundle, "Topcon", "Maestro2", **AUDIT_FIELDS)
    bundle = model_registry.set_threshold(site, bundle, "fluid", 0.05, **AUDIT_FIELDS)
    assert bundle.is_checked_on("TOPCON Corporation", "3DOCT-1 Maestro2")
    assert not bundle.is_checked_on("Topcon", "Triton")
    assert (bundle.name, len(model_registry.list_amendments(bundle))) == ("oct-default-local", 2)
    assert model_registry.get_trained_version(bundle) == open_default_bundle(Kind.OCT).version


@pytest.mark.parametrize(
    ("amend", "arguments", "message"),
    [
        (model_registry.approve_device, ("Heidelberg Engineering", "Spectralis"), "already"),
        (model_registry.approve_device, ("*", ""), "no Latin letter"),
        (model_registry.approve_device, ("Topcon", "-"), "no Latin letter"),
        (model_registry.set_threshold, ("drusen", 0.5), "Its findings are"),
        (model_registry.set_threshold, ("fluid", 15), "between 0 and 1"),
        (model_registry.set_threshold, ("fluid", float("nan")), "between 0 and 1"),
    ],
)
def test_invalid_amendment_adds_nothing(site, amend, arguments, message):
    with pytest.raises(MaculinkError, match=message):
        amend(site, open_default_bundle(Kind.OCT), *arguments, **AUDIT_FIELDS)
    assert list(site.data_directory.bundles.iterdir()) == []


def test_shared_name_resolves_to_shipped_bundle(site):
    model_registry.add_bundle(site, Bundle.open(RELEASED_BUNDLES / "oct-default"))
    bundle = model_registry.find_site_bundle(site, "oct-default")
    assert bundle.version == open_default_bundle(Kind.OCT).version


def test_commands_amend_show_and_activate(tmp_path):
    (config := tmp_path / "site.toml").write_text('data_dir = "data"')

    def run_models(*arguments):
        command = ["models", *arguments, "--config", str(config)]
        return CliRunner().invoke(app, command, catch_exceptions=False)

    version = run_models("approve-device", "Topcon", "--reason", "Trial").stdout.split()[-1]
    output = run_models(
        "set-threshold", "oct", "amd", "0.123", "--from", version, "--reason", "Trial"
    )
    version = output.stdout.split()[-1]
    assert "Threshold of amd: 0.123\n" in run_models("show", version).stdout
    assert "Checked device: Topcon\n" in run_models("show", version).stdout
    assert run_models("activate", version).stderr == ""
    assert f"{version}  active" in run_models("list").stdout
    assert "Review list" in run_models("activate", "oct-motozawa").stderr
