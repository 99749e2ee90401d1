"""Durable intake against Orthanc, and a large backlog."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from pydicom import Dataset
from sqlalchemy import func, select

from benchmarks.dcmtk import send_files
from benchmarks.inputs import Inputs
from benchmarks.timing import (
    measure_medians,
    measure_seconds,
    print_measurement,
    print_ratio,
    read_peak_memory_mb,
)
from maculink.db.models.studies import Study, StudyState
from maculink.demo.datasets import split_into_instances
from tests.support.orthanc import run_orthanc
from tests.support.service_process import ServiceProcess, StoreScpProcess

_SENDER_COUNT = 20


def benchmark_intake(inputs: Inputs, directory: Path) -> None:
    """Time intake with no worker. Both receivers sync each object before they respond."""
    service = ServiceProcess(directory)
    batches = {
        "Intake of 20 volumes": lambda: [inputs.create_scan() for _ in range(20)],
        "Intake of 490 B-scans": lambda: [
            dataset for _ in range(10) for dataset in split_into_instances(inputs.create_scan())
        ],
    }

    def time_batch(create_datasets: Callable[[], list[Dataset]], port: int, ae_title: str) -> float:
        files = service.save_datasets(*create_datasets())
        os.sync()
        seconds = send_files(port, files, ae_title)
        for file in files:
            file.unlink()
        return seconds

    with service.run_service("listener"), run_orthanc(SyncStorageArea=True) as orthanc:
        for name, create_datasets in batches.items():
            seconds, orthanc_seconds = measure_medians(
                5,
                partial(time_batch, create_datasets, service.port, "MACULINK"),
                partial(time_batch, create_datasets, orthanc.port, orthanc.ae_title),
            )
            print_ratio(name, seconds, "Orthanc", orthanc_seconds)


def benchmark_backlog(inputs: Inputs, directory: Path, study_count: int = 5000) -> None:
    """Fill the queue with line scans from concurrent senders, then drain it with one worker."""
    pacs = StoreScpProcess(directory / "pacs")
    service = ServiceProcess(directory, destinations=[pacs.destination], quiet_seconds=0)
    files = [service.save_datasets(inputs.create_scan(1))[0] for _ in range(study_count)]
    batches = [files[start::_SENDER_COUNT] for start in range(_SENDER_COUNT)]
    with service.run_service("listener"), ThreadPoolExecutor(_SENDER_COUNT) as senders:
        seconds = measure_seconds(
            lambda: list(senders.map(partial(send_files, service.port), batches))
        )
        print_measurement(f"Intake of {study_count} studies", study_count / seconds, "a second")
        _print_peak_memory(service, "intake")

    def count_done_studies() -> int:
        with service.site.read() as session:
            return session.scalar(select(func.count()).where(Study.state == StudyState.DONE)) or 0

    with pacs.run_server(), service.run_service("worker"):
        started = time.perf_counter()
        for done_count in (study_count // 10, study_count):
            while count_done_studies() < done_count:
                time.sleep(0.5)
            _print_peak_memory(service, f"{done_count} studies")
        rate = study_count / (time.perf_counter() - started)
        print_measurement("Graded, reported and delivered", rate, "a second")


def _print_peak_memory(service: ServiceProcess, stage: str) -> None:
    for process in service.list_processes():
        name = f"Peak memory of the {process.role} after {stage}"
        print_measurement(name, read_peak_memory_mb(process.pid), "MB")
