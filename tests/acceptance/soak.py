"""Injects overlapping faults while studies are sent, then verifies every acknowledged study.

python -m tests.acceptance.soak --faults 1000 --seed 1 [--database-url URL]
"""

import argparse
import functools
import itertools
import math
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from maculink.db.models.studies import Report
from maculink.demo import datasets, synthetic_oct
from maculink.demo.scan_patterns import build_raster_lines
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.domain.results import Eye
from tests.acceptance.faults import CHILD_ROLES, MAX_REPLACEMENT_SECONDS, FaultInjector
from tests.support.external_tools import wait_until
from tests.support.factories import load_rows
from tests.support.job_runner import make_synthetic_scan
from tests.support.service_process import ServiceProcess, StoreScpProcess

# A restart costs seconds of CPU time, and a supervisor's restart the most.
FAULT_WEIGHTS = {
    "kill": 10,
    "stop": 8,
    "pause": 42,
    "abort transfer": 15,
    "interrupt PACS": 20,
    "stop supervisor": 4,
    "kill supervisor": 0.6,
}
CONCURRENT_FAULTS = 20
VOLUME_BSCAN_COUNT = 19


@dataclass(frozen=True)
class SentStudy:
    identity: StudyIdentity
    expected_urgency: str | None
    """None for a partial volume."""


def run_soak(directory, fault_count, seed, max_minutes=math.inf, **settings):
    """Return the counts of faults and of outcomes, and the longest time to replace a process."""
    pacs = StoreScpProcess(directory / "pacs")
    destination = pacs.destination | {"objects": ["sr", "summary"]}
    service = ServiceProcess(
        directory, destinations=[destination], quiet_seconds=0.2, workers={"threads": 1}, **settings
    )
    service.initialize_site()
    plan, stop_event, sent_studies = _plan_faults(fault_count, seed), threading.Event(), []
    deadline, fault_counts = time.monotonic() + 60 * max_minutes, Counter()
    with FaultInjector(service, pacs) as injector, ThreadPoolExecutor(1) as sender:
        sending = sender.submit(_send_studies, service, stop_event, random.Random(seed))
        try:
            with ThreadPoolExecutor(CONCURRENT_FAULTS) as pool:
                inject = functools.partial(_inject_fault, injector, seed)
                faults = itertools.takewhile(lambda _: time.monotonic() < deadline, enumerate(plan))
                results = pool.map(inject, faults, buffersize=2 * CONCURRENT_FAULTS)
                for count, study in enumerate(results, start=1):
                    fault_counts[plan[count - 1]] += 1
                    sent_studies += [study] if study else []
                    if count % 100 == 0:
                        print(f"{count} faults", flush=True)
        finally:
            stop_event.set()
        sent_studies += sending.result()
        _wait_for_backlog(service)
    outcomes = _verify_results(service, pacs, sent_studies)
    return fault_counts, outcomes, max(injector.replacement_seconds, default=0)


def _plan_faults(fault_count, seed):
    """Return one fault of each kind, then a weighted random sample."""
    kinds, rng = list(FAULT_WEIGHTS), random.Random(seed)
    sample = rng.choices(kinds, list(FAULT_WEIGHTS.values()), k=max(0, fault_count - len(kinds)))
    return kinds[:fault_count] + sample


def _inject_fault(injector, seed, numbered_fault):
    """Apply one fault. Return the study that it sent, if any."""
    index, kind = numbered_fault
    rng = random.Random(f"{seed}-{index}")
    if kind == "abort transfer":
        identity = datasets.create_study(PatientIdentity(f"PARTIAL-{index}"))
        injector.abort_transfer(_make_partial_volume(identity, rng), rng)
        return SentStudy(identity, None)
    role = rng.choice(CHILD_ROLES)
    inject = {
        "kill": functools.partial(injector.kill_process, role),
        "stop": functools.partial(injector.stop_process, role),
        "pause": functools.partial(injector.pause_process, role),
        "interrupt PACS": injector.interrupt_pacs,
        "stop supervisor": injector.stop_supervisor,
        "kill supervisor": injector.kill_supervisor,
    }[kind]
    while True:
        try:
            return inject(rng)
        except psutil.NoSuchProcess:
            continue  # another fault ended the target first


@functools.cache
def _generate_normal_volume():
    return synthetic_oct.generate_volume("normal", VOLUME_BSCAN_COUNT)


def _make_partial_volume(identity, rng):
    """Return the first B-scans of a normal volume, as instances with or without positions."""
    count = rng.choice([1, 1, 1, 2, 4, 7])
    lines = build_raster_lines(VOLUME_BSCAN_COUNT)[:count] if rng.random() < 0.5 else ()
    volume = datasets.build_spectralis_opt(_generate_normal_volume()[:count], identity, lines=lines)
    return datasets.split_into_instances(volume)


def _send_studies(service, stop_event, rng):
    """Send each study repeatedly until it is acknowledged, as a device does."""
    sent_studies = []
    while not sent_studies or not stop_event.wait(rng.uniform(0.5, 4)):
        identity = datasets.create_study(PatientIdentity(f"SOAK-{len(sent_studies)}"))
        condition = rng.choice(["normal", "fluid"])
        files = service.save_datasets(
            make_synthetic_scan(identity), make_synthetic_scan(identity, condition, Eye.LEFT)
        )
        wait_until(
            lambda files=files: service.try_send_files(*files) or time.sleep(0.5),
            "an acknowledgement",
            timeout=600,
        )
        sent_studies.append(SentStudy(identity, "urgent" if condition == "fluid" else "none"))
        for file in files:
            file.unlink()
    return sent_studies


def _wait_for_backlog(service):
    """Faults let a backlog build up, so only a lack of progress is a failure."""

    def count_unfinished():
        time.sleep(0.5)
        lines = service.get_studies_by_uid().values()
        open_transfers = service.site.data_directory.root.glob("transfers/*")
        return sum(line["state"] not in ("done", "failed") for line in lines) + len(
            list(open_transfers)
        )

    while remaining := count_unfinished():
        wait_until(lambda n=remaining: count_unfinished() < n, f"any of {remaining} to finish")


def _verify_results(service, pacs, sent_studies):
    lines, received = service.get_studies_by_uid(), pacs.read_datasets_by_study()
    newest_reports = {report.study_id: report for report in load_rows(service.site, Report)}
    outcomes = Counter()
    for study in sent_studies:
        line = lines[study.identity.study_instance_uid]
        outcomes[f"{study.expected_urgency or 'partial'}: {line['state']}, {line['urgency']}"] += 1
        if study.expected_urgency:
            assert line["instances"] == 2, line
        if study.expected_urgency != "none":
            assert line["urgency"] != "none", line
        if line["state"] == "failed":
            assert line["open"], f"a failure must be on the worklist: {line}"
            continue
        assert line["state"] == "done", line
        # A listener that is killed before it records the release cannot tell it from an abort.
        is_interrupted = line["urgency"] == "review" and "was interrupted" in line["reason"]
        if not (is_interrupted and study.expected_urgency == "none"):
            assert study.expected_urgency in (None, line["urgency"]), line
        assert newest_reports[line["id"]].instance_count == line["instances"], line
        (current_report,) = _find_current_reports(received[line["study_instance_uid"]])
        assert _get_reported_urgency(current_report) == line["urgency"], line
    return outcomes


def _find_current_reports(received_datasets):
    reports = [dataset for dataset in received_datasets if dataset.Modality == "SR"]
    replaced_uids = {
        instance.ReferencedSOPInstanceUID
        for report in reports
        for predecessor in report.get("PredecessorDocumentsSequence", [])
        for series in predecessor.ReferencedSeriesSequence
        for instance in series.ReferencedSOPSequence
    }
    return [report for report in reports if report.SOPInstanceUID not in replaced_uids]


def _get_reported_urgency(report):
    items = (
        item for parent in report.ContentSequence for item in parent.get("ContentSequence", [])
    )
    urgency = next(i for i in items if i.ConceptNameCodeSequence[0].CodeValue == "URGENCY")
    return urgency.ConceptCodeSequence[0].CodeValue.lower()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", dest="fault_count", type=int, default=100)
    parser.add_argument("--max-minutes", type=float, default=math.inf, help="then no more faults")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--database-url", default=argparse.SUPPRESS)
    arguments = vars(parser.parse_args())
    directory = tempfile.mkdtemp()
    print(f"The site and its log are in {directory}, which is deleted on success.", flush=True)
    faults, outcomes, replacement_seconds = run_soak(Path(directory), **arguments)
    print(f"{faults.total()} faults: {dict(faults)}")
    print(f"Studies (expected: state, urgency): {dict(outcomes)}")
    print(f"The slowest replacement of a stopped process took {replacement_seconds:.1f} s.")
    assert replacement_seconds < MAX_REPLACEMENT_SECONDS
    shutil.rmtree(directory)
    print("Every acknowledged study has one current report or a visible failure.")


if __name__ == "__main__":
    main()
