import errno
import json
import os
from types import SimpleNamespace

import pytest

from maculink.grading.model_registry import activate_bundle
from maculink.monitoring import health, preflight
from maculink.processes import supervisor
from maculink_models.runtime import devices
from maculink_models.runtime.bundle import Bundle
from tests.golden.released_site import BUNDLE_VERSIONS, BUNDLES
from tests.web.helpers import register_processes


def run_check(site, name):
    """Run the checks up to `name`, and return that one's result."""
    return next(result for result in preflight.check_site(site.config, None) if result.name == name)


@pytest.mark.parametrize(
    ("total_inodes", "free_inodes", "expected_status"),
    [(9000, 0, "failed"), (9000, 100, "failed"), (9000, 200, "warning"), (0, 0, "ok")],
)
def test_inode_shortage_is_reported(
    make_site, monkeypatch, total_inodes, free_inodes, expected_status
):
    site = make_site(storage={"reserve_mb": 100})
    register_processes(site)
    blocks = dict.fromkeys(("f_blocks", "f_bfree", "f_bavail"), 2**20)
    usage = SimpleNamespace(f_frsize=4096, f_files=total_inodes, f_favail=free_inodes, **blocks)
    monkeypatch.setattr(os, "statvfs", lambda _: usage)

    assert run_check(site, "disk").verdict == expected_status
    assert site.has_free_space() is (expected_status != "failed")
    assert bool(health.get_readiness_errors(site)) is (expected_status == "failed")
    with site.read() as session:
        issues = health.list_health_issues(site, session)
    assert ["inodes" in issue.text for issue in issues] == [True] * (expected_status != "ok")


def test_read_only_data_directory_is_not_ready(site, monkeypatch):
    def reject_write(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    register_processes(site)
    monkeypatch.setattr("tempfile.TemporaryFile", reject_write)

    (error,) = health.get_readiness_errors(site)
    assert "Read-only file system" in error


def test_released_default_bundle_gets_advice_to_switch(site, monkeypatch):
    assert set(preflight._SUPERSEDED_BUNDLE_REASONS) < {
        *json.loads(BUNDLE_VERSIONS.read_text()).values()
    }
    activate_bundle(site, Bundle.open(BUNDLES / "oct-default"), "admin")
    shipped = SimpleNamespace(version="0123456789ab")
    monkeypatch.setattr(preflight, "open_default_bundle", lambda _: shipped)

    result = run_check(site, "oct bundle")

    assert result.verdict == "warning"
    assert "measures nothing" in result.text
    assert "maculink models activate 0123456789ab" in result.text


def test_gpu_without_cuda_extra_is_reported_in_check_and_log(site, monkeypatch, caplog):
    monkeypatch.setattr(devices, "_has_cuda_driver", lambda: True)
    monkeypatch.setattr(devices, "has_extra", lambda _: False)

    result = run_check(site, "device")
    supervisor.Supervisor(site)

    assert result.verdict == "warning"
    assert "maculink[cuda]" in result.text
    assert "maculink[cuda]" in caplog.text
