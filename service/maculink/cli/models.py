"""`maculink models`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from maculink.cli.options import ConfigFile, get_operator_name, open_site

if TYPE_CHECKING:
    from maculink.site import Site
    from maculink_models.runtime.bundle import Bundle

app = typer.Typer(help="List, add, adjust and switch model bundles.", no_args_is_help=True)

_MOTOZAWA_WARNING = (
    "Warning: this bundle reproduces a paper's method, for comparison. It measures no fluid and "
    "raises many false alarms, so it will fill the Review list."
)

_BundleArgument = Annotated[
    str, typer.Argument(metavar="BUNDLE", help="A name, a version or a directory.")
]
_BaseOption = Annotated[
    str | None,
    typer.Option("--from", metavar="BUNDLE", help="Start from this bundle, not the active one."),
]
_ReasonOption = Annotated[str, typer.Option(help="The evidence; goes into the audit trail.")]


@app.command("list")
def list_bundles(config: ConfigFile = None) -> None:
    """List the site's bundles and the shipped ones."""
    from maculink.config.settings import load_config
    from maculink.data_directory import DataDirectory
    from maculink.grading.bundle_catalog import list_known_bundles, read_sqlite_active_versions

    settings = load_config(config)
    active_versions = read_sqlite_active_versions(settings)
    if active_versions is None:
        from maculink.grading.model_registry import load_active_bundles

        active = load_active_bundles(open_site(config), verify=False)
        active_versions = {bundle.version for bundle in active.values()}
    bundles = list_known_bundles(DataDirectory(settings.data_dir))
    for bundle in sorted(bundles, key=lambda bundle: (bundle.kind, bundle.name)):
        status = "active" if bundle.version in active_versions else ""
        print(f"{bundle.kind:<8}{bundle.name:<28}{bundle.version}  {status}".rstrip())


@app.command("show")
def show_bundle(identifier: _BundleArgument, config: ConfigFile = None) -> None:
    """Show a bundle's thresholds, checked devices and amendments."""
    from maculink.grading import amendments, model_registry

    bundle = model_registry.find_site_bundle(open_site(config), identifier)
    print(f"{bundle.name} {bundle.version}, in {bundle.path}")
    for finding, probability in amendments.get_thresholds(bundle).items():
        print(f"Threshold of {finding}: {probability:.3g}")
    for device in bundle.manifest["checked_devices"]:
        print(f"Checked device: {device['manufacturer']} {device['model']}".rstrip())
    for description in model_registry.list_amendments(bundle):
        print(f"Amendment: {description}")


@app.command("add")
def add_bundle(
    directory: Annotated[Path, typer.Argument(help="As `maculink train` wrote it.")],
    config: ConfigFile = None,
) -> None:
    """Check a bundle and copy it into the data directory, without using it yet."""
    from maculink.grading import model_registry
    from maculink_models.runtime.bundle import Bundle

    bundle = model_registry.add_bundle(open_site(config), _validate_bundle(Bundle.open(directory)))
    print(f"Added {bundle.name}. To grade with it: maculink models activate {bundle.version}")


@app.command("activate")
def activate_bundle(identifier: _BundleArgument, config: ConfigFile = None) -> None:
    """Check a bundle and grade with it from the next job on."""
    from maculink.grading import model_registry

    site = open_site(config)
    bundle = _validate_bundle(model_registry.find_site_bundle(site, identifier))
    previous = model_registry.load_active_bundles(site, verify=False)[bundle.kind]
    if previous.version == bundle.version:
        print(f"{bundle.name} {bundle.version} is active already.")
        return
    model_registry.activate_bundle(site, bundle, get_operator_name())
    print(f"{bundle.name} {bundle.version} is active. Stored studies follow at the next re-grade.")
    print(f"To go back: maculink models activate {previous.version}")
    if bundle.architecture.get("method") == "motozawa":
        print(_MOTOZAWA_WARNING, file=sys.stderr)


@app.command("approve-device")
def approve_device(
    manufacturer: Annotated[str, typer.Argument(help="As the device sends it.")],
    reason: _ReasonOption,
    model: Annotated[str, typer.Argument(help="As the device sends it. Default: all.")] = "",
    base_identifier: _BaseOption = None,
    config: ConfigFile = None,
) -> None:
    """Make a new OCT bundle version with which this device's scans can clear an eye."""
    from maculink.grading import model_registry

    site = open_site(config)
    base = _open_base_bundle(site, "oct", base_identifier)
    _print_next_steps(
        model_registry.approve_device(
            site, base, manufacturer, model, actor=get_operator_name(), reason=reason
        )
    )


@app.command("set-threshold")
def set_threshold(
    kind: Annotated[Literal["oct", "fundus"], typer.Argument(metavar="oct|fundus")],
    finding: Annotated[str, typer.Argument(help="As `models show` names it, such as fluid.")],
    probability: Annotated[float, typer.Argument(help="Between 0 and 1. Lower finds more.")],
    reason: _ReasonOption,
    base_identifier: _BaseOption = None,
    config: ConfigFile = None,
) -> None:
    """Make a new bundle version with another threshold for one finding."""
    from maculink.grading import model_registry

    site = open_site(config)
    base = _open_base_bundle(site, kind, base_identifier)
    _print_next_steps(
        model_registry.set_threshold(
            site, base, finding, probability, actor=get_operator_name(), reason=reason
        )
    )


def _open_base_bundle(site: Site, kind: str, identifier: str | None) -> Bundle:
    from maculink.grading.model_registry import find_site_bundle, load_active_bundles
    from maculink_models.types import Kind

    bundle = (
        find_site_bundle(site, identifier) if identifier else load_active_bundles(site)[Kind(kind)]
    )
    bundle.require_kind(Kind(kind))
    return bundle


def _print_next_steps(bundle: Bundle) -> None:
    from maculink.grading.model_registry import list_amendments

    changes = "; ".join(list_amendments(bundle)) or "no amendments"
    print(f"Added {bundle.name} {bundle.version} ({changes}). It is not active yet.")
    print(f"To see what it would change: maculink regrade --dry-run --bundle {bundle.version}")
    print(f"To grade with it: maculink models activate {bundle.version}")


def _validate_bundle(bundle: Bundle) -> Bundle:
    """Run one inference, so that a bundle that cannot run never reaches a worker."""
    from maculink.grading.graders import Graders

    Graders({bundle.kind: bundle}).warm_up()
    return bundle
