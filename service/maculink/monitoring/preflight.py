"""The checks behind `maculink check`. They change nothing, and send no patient data."""

import errno
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path

from maculink.config.settings import Config, ListenerSettings, WebSettings
from maculink.data_directory import DataDirectory, require_writable
from maculink.db import migrations
from maculink.db.engine import parse_url
from maculink.db.heartbeats import list_live_processes
from maculink.db.revisions import list_known_revisions
from maculink.grading.model_registry import get_active_versions, get_trained_version
from maculink.logging_config import describe_error
from maculink.monitoring.check_warning import CheckWarningError
from maculink.monitoring.health import describe_disk_problem
from maculink.monitoring.peer_checks import check_archive, check_peer
from maculink.network.tls import create_server_context
from maculink.outbox import attempts
from maculink.site import Site
from maculink_models.errors import MaculinkError
from maculink_models.runtime.bundle import Bundle, open_default_bundle
from maculink_models.runtime.devices import UNUSED_GPU_MESSAGE, is_gpu_unused, resolve_device
from maculink_models.types import Kind

# Default bundles of earlier releases, by version, and why a site should replace each.
_SUPERSEDED_BUNDLE_REASONS = {
    "7b457adf9ca9": (
        "It learnt fluid from diagnoses, so it also calls fluid in eyes with drusen alone. It "
        "measures nothing, gives no trend in volume, and does not look for other diseases."
    ),
    "fd101f0895fa": "This release ships a newer one: compare their model cards.",
}


class CheckStatus(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


@dataclass(frozen=True)
class CheckResult:
    """The field names are the keys of `check --json`."""

    name: str
    verdict: CheckStatus
    text: str


def check_site(config: Config, config_file: Path | None) -> Iterator[CheckResult]:
    """Run every check, whatever the earlier ones found. Peers are checked concurrently."""
    site = Site(config)
    yield _run_check("config", partial(_check_config_file, config, config_file))
    yield _run_check("data folder", partial(_check_data_directory, config.data_dir))
    yield _run_check("disk", partial(_check_disk_space, config))
    with closing(site):
        yield _run_check("database", partial(_check_database, site))
        yield _run_check("listener", partial(_check_port, site, "listener", config.listener))
        yield _run_check("web", partial(_check_port, site, "web", config.web))
        for kind in Kind:
            yield _run_check(f"{kind} bundle", partial(_check_bundle, site, kind))
        yield _run_check("device", partial(_check_devices, site))
    checks = {f"destination {p.name}": partial(check_peer, config, p) for p in config.destinations}
    checks |= {f"alerts {p.name}": partial(check_peer, config, p) for p in config.alerts}
    if config.archive:
        checks["archive"] = partial(check_archive, config, config.archive)
    with ThreadPoolExecutor(len(checks) or 1) as pool:
        yield from pool.map(_run_check, checks, checks.values())


def _run_check(name: str, check: Callable[[], str]) -> CheckResult:
    try:
        return CheckResult(name, CheckStatus.OK, check())
    except CheckWarningError as warning:
        return CheckResult(name, CheckStatus.WARNING, str(warning))
    except Exception as error:
        return CheckResult(name, CheckStatus.FAILED, describe_error(error))


def _check_config_file(config: Config, file: Path | None) -> str:
    if file and file.stat().st_mode & 0o004 and _has_secrets(config, file):
        raise CheckWarningError(
            f"{file} holds a secret that every user can read. Run `chmod o-r` on it."
        )
    message = f"{file} is valid." if file else "No file was given, so the defaults apply."
    return message if config.destinations else f"{message} With no destination, results stay here."


def _has_secrets(config: Config, file: Path) -> bool:
    url = config.database_url.get_secret_value() if config.database_url else ""
    is_url_in_file = url and url.encode() in file.read_bytes()  # else it is from the environment
    return bool(
        (is_url_in_file and parse_url(url).password)
        or any(destination.token for destination in config.destinations)
        or any(channel.secret for channel in config.alerts)
        or any(peer.url and peer.url.password for peer in config.destinations)
    )


def _find_existing_ancestor(directory: Path) -> Path:
    return next(path for path in (directory, *directory.parents) if path.exists())


def _check_data_directory(root: Path) -> str:
    subdirectories = [path for path in root.iterdir() if path.is_dir()] if root.is_dir() else []
    for path in (_find_existing_ancestor(root), *subdirectories):
        try:
            require_writable(path)
        except OSError as error:
            raise MaculinkError(
                f"Cannot write in {path}: {error.strerror}. Change data_dir, or its owner."
            ) from None
    if not subdirectories:
        return f"{root} will be set up at the first start."
    if root.stat().st_mode & 0o077:
        raise MaculinkError(f"Other users can access {root}. Run `chmod 700` on it.")
    return f"{root} is writable and private."


def _check_disk_space(config: Config) -> str:
    directory = DataDirectory(_find_existing_ancestor(config.data_dir))
    disk = directory.get_disk_status(config.storage.reserve_mb)
    message = f"{disk.free_bytes >> 20:,} MB are free, and intake stops at {disk.reserve_mb:,} MB."
    if problem := describe_disk_problem(disk):
        error_type = MaculinkError if disk.is_full else CheckWarningError
        raise error_type(f"{problem} {message} Delete files, or set storage.retention_days.")
    return message


def _check_database(site: Site) -> str:
    database, root = site.database, site.data_directory.root
    revision = migrations.get_current_revision(database)
    if revision is None:
        site.require_no_images()
        parent = database.file.parent if database.file else root
        if parent != root and not parent.is_dir():
            raise MaculinkError(f"There is no directory {parent}. Correct database_url.")
        return f"{database} will be set up at the first start."
    if revision != list_known_revisions()[-1]:
        raise CheckWarningError(f"{database} will be upgraded at the next start. Back it up first.")
    if failed_count := attempts.count_failed_deliveries(site):
        raise CheckWarningError(
            f"It is up to date, but deliveries have failed: {failed_count}. The worklist says why, "
            "and `maculink retry` sends them again."
        )
    return f"{database} is up to date."


def _check_port(site: Site, role: str, settings: ListenerSettings | WebSettings) -> str:
    if settings.tls:
        create_server_context(settings.tls)
    host, port = settings.host, settings.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE and _is_running_on_this_host(site, role):
            return f"Maculink is running on {host}:{port}."
        causes = {
            errno.EADDRINUSE: f"another program has that port. Stop it, or change {role}.port",
            errno.EACCES: f"this user may not bind that port. Change {role}.port",
        }
        cause = causes.get(error.errno or 0, f"it is not a local address. Change {role}.host")
        raise MaculinkError(f"Cannot listen on {host}:{port}: {cause}.") from None
    return f"{host}:{port} is free{', and its certificate loads' if settings.tls else ''}."


def _is_running_on_this_host(site: Site, role: str) -> bool:
    with suppress(MaculinkError), site.read() as session:
        processes = list_live_processes(session)
        return any((p.role, p.host) == (role, socket.gethostname()) for p in processes)
    return False


def _open_active_bundle(site: Site, kind: Kind) -> Bundle:
    version = None
    with suppress(MaculinkError), site.read() as session:  # the database has its own check
        version = get_active_versions(session).get(kind)
    if version is None:
        return open_default_bundle(kind)
    return Bundle.open(site.data_directory.bundles / version)


def _check_bundle(site: Site, kind: Kind) -> str:
    bundle = _open_active_bundle(site, kind)
    if reason := _SUPERSEDED_BUNDLE_REASONS.get(get_trained_version(bundle)):
        shipped_version = open_default_bundle(kind).version
        if shipped_version != bundle.version:
            raise CheckWarningError(
                f"{bundle.name} {bundle.version} is the default of release 0.1.0. {reason} "
                f"Preview with `maculink regrade --dry-run --bundle {shipped_version}`, and "
                f"switch with `maculink models activate {shipped_version}`."
            )
    return f"{bundle.name} {bundle.version} matches its checksum."


def _check_devices(site: Site) -> str:
    from maculink.grading.graders import Graders

    workers = site.config.workers
    if not workers.count:
        raise CheckWarningError("workers.count is 0, so this host grades nothing.")
    devices = [resolve_device(device) for device in workers.devices]
    try:
        bundles = {kind: _open_active_bundle(site, kind) for kind in Kind}
    except MaculinkError:
        raise CheckWarningError(f"Found {', '.join(devices)}, but a bundle is damaged.") from None
    for device in devices:
        Graders(bundles, device, workers.threads).warm_up()
    message = f"The models load on {', '.join(devices)}."
    if is_gpu_unused(workers.device):
        raise CheckWarningError(f"{message} {UNUSED_GPU_MESSAGE}")
    has_no_gpu = (workers.device, devices) == ("auto", ["cpu"])
    return f"{message} No GPU was found." if has_no_gpu else message
