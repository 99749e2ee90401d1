"""Options and helpers that several commands share."""

import getpass
import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maculink_models.errors import MaculinkError

if TYPE_CHECKING:
    from maculink.config.settings import Config
    from maculink.grading.graders import Graders
    from maculink.site import Site

ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", envvar="MACULINK_CONFIG", help="The site's settings."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]


def load_site(config: Path | None) -> Site:
    """Return the site that the config file describes, without creating or migrating it."""
    from maculink.config.settings import load_config
    from maculink.site import Site

    return Site(load_config(config))


def open_site(config: Path | None) -> Site:
    """Return the site that the config file describes, created and migrated if necessary."""
    from maculink.config.settings import load_config
    from maculink.site import Site

    return Site.open(load_config(config))


def format_site_hint(settings: Config, config: Path | None) -> str:
    """Return a sentence ending that names the default site if --config was omitted."""
    return "." if config else f" in {settings.data_dir}. For another site, give --config."


def create_output_directory(path: Path) -> None:
    """Create the --out directory and test that it is writable, before any work is done."""
    from maculink.data_directory import require_writable

    try:
        path.mkdir(parents=True, exist_ok=True)
        require_writable(path)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise MaculinkError(
            f"Cannot write in {path}: {cause}. Give --out another directory."
        ) from None


def get_operator_name() -> str:
    """Return a command's actor for the audit trail. Under sudo, that is the invoking user."""
    return f"{os.environ.get('SUDO_USER') or getpass.getuser()} (command line)"


def create_graders(config: Path | None, bundle_names: list[str], device: str) -> Graders:
    """Return graders for `bundle_names`; other kinds get the active or default bundle."""
    from maculink.grading.graders import Graders
    from maculink_models.runtime.bundle import find_bundle, open_default_bundle
    from maculink_models.runtime.devices import resolve_device
    from maculink_models.types import Kind

    device = resolve_device(device)
    if config:
        from maculink.grading.model_registry import find_site_bundle, load_active_bundles

        with closing(open_site(config)) as site:
            bundles = load_active_bundles(site)
            requested = [find_site_bundle(site, name) for name in bundle_names]
    else:
        bundles, requested = {}, [find_bundle(name) for name in bundle_names]
    if len({bundle.kind for bundle in requested}) < len(requested):
        raise MaculinkError("Give --bundle once at most for OCT, and once for photographs.")
    bundles |= {bundle.kind: bundle for bundle in requested}
    return Graders({kind: bundles.get(kind) or open_default_bundle(kind) for kind in Kind}, device)
