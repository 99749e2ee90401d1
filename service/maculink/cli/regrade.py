"""`maculink regrade`."""

import time
import uuid
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from maculink.cli.options import ConfigFile, get_operator_name, open_site
from maculink_models.errors import MaculinkError

if TYPE_CHECKING:
    from maculink.db.models.operations import SummaryChange
    from maculink.site import Site

_MAX_LISTED_STUDIES = 50
_OUTCOME_DESCRIPTIONS = {
    "unchanged": "unchanged",
    "changed": "changed, at the same urgency",
    "lowered": "lowered",
    "raised": "raised",
    "reopened": "raised and reopened",
    "failed": "could not be graded again",
}


def regrade(
    config: ConfigFile = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change; store and send nothing.")
    ] = False,
    bundle_names: Annotated[
        list[str] | None,
        typer.Option("--bundle", help="With --dry-run: try this name, version or directory."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="With --dry-run: only the newest studies.")
    ] = None,
    wait: Annotated[bool, typer.Option(help="Wait until the run has ended.")] = True,
) -> None:
    """Grade again, now, the stored studies that are out of date or that failed."""
    if (bundle_names or limit) and not dry_run:
        raise MaculinkError(
            "--bundle and --limit go with --dry-run. To switch: maculink models activate BUNDLE."
        )
    site = open_site(config)
    if dry_run:
        _run_dry_run(site, bundle_names or [], limit)
    else:
        _run_regrade(site, wait)


def _run_regrade(site: Site, wait: bool) -> None:
    from maculink.audit import commit_audit_entry
    from maculink.db.heartbeats import list_live_processes
    from maculink.db.types import get_utc_now
    from maculink.regrade.runs import load_active_configuration, start_run
    from maculink.regrade.staleness import count_stale_studies

    with site.read() as session:
        total = count_stale_studies(session, load_active_configuration(site, session))
        has_workers = any(process.role == "grader" for process in list_live_processes(session))
    if total and wait and not (has_workers or site.config.workers.count):
        raise MaculinkError("No grading worker is running, and workers.count is 0. Start one.")
    commit_audit_entry(site, get_operator_name(), "regrade", detail=f"{total} studies")
    run_id = start_run(site, f"by hand {uuid.uuid4().hex}", get_utc_now())
    if not total or not wait:
        print(f"Queued {total} studies." if total else "Every study is up to date.")
        return
    _wait_for_run(site, run_id, total, has_workers)
    _print_run(site, run_id)


def _wait_for_run(site: Site, run_id: int, total: int, has_workers: bool) -> None:
    from maculink.cli.console import create_progress_display
    from maculink.processes.supervisor import Supervisor
    from maculink.regrade.queries import count_outcomes, get_run
    from maculink.studies.progress import has_pending_work

    with create_progress_display() as progress:
        bar = progress.add_task("Re-grading", total=total)

        def is_finished() -> bool:
            with site.read() as session:
                run = get_run(session, run_id)
                assert run is not None
                progress.update(bar, completed=sum(count_outcomes(session, run).values()))
                return bool(run.finished_at) and (has_workers or not has_pending_work(session))

        if has_workers:
            while not is_finished():
                time.sleep(0.25)
        else:
            with Supervisor(site, ["worker"]).run_processes() as supervisor:
                supervisor.monitor_processes(until=is_finished)


def _print_run(site: Site, run_id: int) -> None:
    from maculink.regrade.queries import get_run, get_run_counts, list_flagged_items

    with site.read() as session:
        run = get_run(session, run_id)
        assert run is not None
        counts = get_run_counts(session, run)
        items = list_flagged_items(session, run, _MAX_LISTED_STUDIES + 1)
    for item, study in items[:_MAX_LISTED_STUDIES]:
        notes = ["Reopened."] * item.is_reopened + ["Alerted."] * item.is_alerted
        notes += [f"Not graded again: {item.detail.rstrip('.')}."] if item.detail else []
        _print_study(study.study_instance_uid, item.change, notes)
    if len(items) > _MAX_LISTED_STUDIES:
        print(
            f"These are the first {_MAX_LISTED_STUDIES}. The worklist has all: /regrades/{run_id}"
        )
    for outcome, description in _OUTCOME_DESCRIPTIONS.items():
        if outcome in counts.outcomes:
            print(f"{counts.outcomes[outcome]:>7} {description}")
    if counts.alerted_count:
        print(f"{counts.alerted_count:>7} of these alerted")


def _print_study(study_instance_uid: str, change: SummaryChange | None, notes: list[str]) -> None:
    from maculink.cli.console import replace_control_characters
    from maculink.regrade.outcomes import describe_change

    sentences = []
    if change:
        sentences.append(
            f"{change.before.urgency} -> {change.after.urgency}. {change.after.reason}"
        )
        sentences += (f"[{sentence.rstrip('.')}]" for sentence in describe_change(change))
    print(replace_control_characters(f"{study_instance_uid}: {' '.join([*sentences, *notes])}"))


def _run_dry_run(site: Site, bundle_names: list[str], limit: int | None) -> None:
    from maculink.cli.console import show_progress
    from maculink.domain.results import Urgency
    from maculink.grading.graders import Graders
    from maculink.grading.model_registry import find_site_bundle, load_active_bundles
    from maculink.regrade.dry_run import iter_dry_run_results, list_dry_run_study_ids
    from maculink.regrade.outcomes import classify_change
    from maculink_models.runtime.devices import resolve_device

    requested = [find_site_bundle(site, name) for name in bundle_names]
    bundles = load_active_bundles(site) | {bundle.kind: bundle for bundle in requested}
    graders = Graders(bundles, resolve_device(site.config.workers.devices[0]))
    study_ids = list_dry_run_study_ids(site, graders, limit)

    counts: Counter[str] = Counter()
    with show_progress("Re-grading (dry run)", len(study_ids)) as advance_progress:
        for result in iter_dry_run_results(site, graders, study_ids):
            advance_progress()
            outcome, decided = classify_change(result.change), result.clinician_urgency
            if outcome != "unchanged":
                notes = [f"A clinician said {decided}."] if decided else []
                _print_study(result.study_instance_uid, result.change, notes)
            counts[outcome] += 1
            counts.update(
                incomplete=not result.is_complete,
                decided=decided is not None,
                agreed_before=decided is result.change.before.urgency,
                agreed_after=decided is result.change.after.urgency,
                missed=decided is Urgency.URGENT and result.change.after.urgency is not decided,
            )
    _print_dry_run_totals(len(study_ids), counts)


def _print_dry_run_totals(study_count: int, counts: Counter[str]) -> None:
    changed_count = counts["raised"] + counts["lowered"] + counts["changed"]
    print(
        f"Of {study_count} studies, {changed_count} would change: {counts['raised']} raised, "
        f"{counts['lowered']} lowered. Nothing was stored or sent."
    )
    if counts["decided"]:
        print(
            f"Of {counts['decided']} that a clinician decided, the urgency would agree in "
            f"{counts['agreed_after']} (now {counts['agreed_before']}). "
            f"Urgent ones that it would miss: {counts['missed']}."
        )
    if counts["incomplete"]:
        print(
            f"In {counts['incomplete']}, an image is missing or unreadable, and its stored grade "
            "was used."
        )
