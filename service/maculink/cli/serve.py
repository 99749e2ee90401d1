"""`maculink serve`."""

import logging
import signal
import threading
from enum import StrEnum
from typing import Annotated

import typer

from maculink.cli.options import ConfigFile

log = logging.getLogger(__name__)


class ServiceRole(StrEnum):
    LISTENER = "listener"
    WORKER = "worker"
    WEB = "web"


def run_service(
    config: ConfigFile = None,
    role: Annotated[
        list[ServiceRole] | None, typer.Option(help="Run only this role. May be repeated.")
    ] = None,
) -> None:
    """Run the service: receive, grade, report, and show the worklist."""
    from maculink.auth.accounts import has_users
    from maculink.config.settings import load_config
    from maculink.logging_config import configure_logging
    from maculink.processes.supervisor import Supervisor
    from maculink.site import Site

    stop_event = install_stop_handler()
    settings, roles = load_config(config), role or list(ServiceRole)
    configure_logging("serve", settings.log_format)
    site = Site.open(settings)
    with Supervisor(site, roles).run_processes(should_stop=stop_event.is_set) as supervisor:
        if stop_event.is_set():
            return
        listener, web = settings.listener, settings.web
        log.info("Data is kept in %s", settings.data_dir)
        if ServiceRole.LISTENER in roles:
            log.info("Receiving as %s at %s:%d", listener.ae_title, listener.host, listener.port)
        if ServiceRole.WEB in roles:
            scheme = "https" if web.tls else "http"
            log.info("The worklist is at %s://%s:%d", scheme, web.host, web.port)
        if ServiceRole.WEB in roles and not has_users(site):
            log.warning(
                "Nobody can log in yet. Run: maculink users add NAME --role administrator%s",
                f" --config {config}" if config else "",
            )
        supervisor.monitor_processes(until=stop_event.is_set)
        log.info("Stopping: waiting for running jobs")


def install_stop_handler() -> threading.Event:
    """Return an event that SIGTERM and SIGINT set."""
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    return stop_event
