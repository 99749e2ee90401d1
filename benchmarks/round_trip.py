"""The running service: from starting the sender to the last result in the PACS."""

import os
import sqlite3
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import psutil
from pydicom import Dataset

from benchmarks.dcmtk import send_files
from benchmarks.inputs import Inputs, create_new_study
from benchmarks.timing import measure_medians, print_measurement, print_ratio, read_peak_memory_mb
from maculink.demo.datasets import split_into_instances
from tests.support.external_tools import find_program, wait_until
from tests.support.service_process import MACULINK_COMMAND, ServiceProcess, StoreScpProcess


@dataclass(frozen=True)
class _RunningService:
    """A service of any release, observed only through its database file and its PACS."""

    service: ServiceProcess
    pacs: StoreScpProcess
    supervisor: psutil.Process

    def time_round_trip(
        self, create_datasets: Callable[[], Sequence[Dataset]], compress: bool = False
    ) -> float:
        files = self.service.save_datasets(*create_datasets())
        for file in files if compress else ():
            subprocess.run([find_program("dcmcjpeg"), "+e1", file, file], check=True)
        self.clear_pacs()
        os.sync()
        started = time.time()
        send_files(self.service.port, files)
        self.wait_until_done()
        return max(file.stat().st_mtime for file in self.pacs.directory.iterdir()) - started

    def wait_until_done(self) -> None:
        query = "SELECT count(*) FROM studies WHERE state != 'done'"
        (database_path,) = self.service.site.data_directory.root.glob("*.db")
        with closing(sqlite3.connect(database_path)) as database:
            wait_until(lambda: database.execute(query).fetchone() == (0,), timeout=900)

    def clear_pacs(self) -> float:
        """Delete what the PACS holds, and return its size in MB."""
        files = list(self.pacs.directory.iterdir())
        size_bytes = sum(file.stat().st_size for file in files)
        for file in files:
            file.unlink()
        return size_bytes / 1e6

    def read_cpu_seconds(self) -> float:
        return sum(sum(child.cpu_times()[:2]) for child in self.supervisor.children())

    def read_peak_memory_mb(self) -> float:
        return max(read_peak_memory_mb(child.pid) for child in self.supervisor.children())


def benchmark_round_trip(inputs: Inputs, directory: Path) -> None:
    """Time typical studies, beside the baseline release if there is one."""

    def create_volume(frame_count: int = 49) -> list[Dataset]:
        return [inputs.create_scan(frame_count)]

    cases = {
        "A volume": (create_volume, 9),
        "A photograph": (lambda: [inputs.create_photograph()], 5),
        **{f"{n} B-scans": (partial(create_volume, n), 3) for n in (1, 97, 512)},
    }
    with ExitStack() as stack:
        current = stack.enter_context(_run_service(directory / "current", MACULINK_COMMAND))
        services = [current]
        if executable := inputs.baseline_executable:
            services.append(stack.enter_context(_run_service(directory / "baseline", [executable])))
        for name, (create, runs) in cases.items():
            measures = (partial(service.time_round_trip, create) for service in services)
            seconds, *baseline = measure_medians(runs, *measures)
            print_ratio(name, seconds, "the baseline release", *baseline)
        whole, split, compressed = measure_medians(
            5,
            partial(current.time_round_trip, create_volume),
            partial(current.time_round_trip, lambda: split_into_instances(inputs.create_scan())),
            partial(current.time_round_trip, create_volume, compress=True),
        )
        print_ratio("A volume as one instance", whole, "as 49 instances", split)
        print_measurement("A volume as JPEG Lossless", compressed, "s")
        print_measurement("Peak memory of the largest process", current.read_peak_memory_mb(), "MB")


def benchmark_scaling(inputs: Inputs, directory: Path) -> None:
    """Measure how CPU time and report size grow with a study."""
    with _run_service(directory / "lines", MACULINK_COMMAND, quiet_seconds=2) as running:
        study = create_new_study()
        running.time_round_trip(lambda: [inputs.create_scan(1, study) for _ in range(200)])
        print_measurement("The report of 200 line scans", running.clear_pacs(), "MB")
        print_measurement("Peak memory of the largest process", running.read_peak_memory_mb(), "MB")

        for frame_count in (49, 931):
            files = running.service.save_datasets(
                *split_into_instances(inputs.create_scan(frame_count))
            )
            cpu_seconds = running.read_cpu_seconds()
            for file in files:
                send_files(running.service.port, [file])
                time.sleep(0.05)
            running.wait_until_done()
            cpu_ms = 1000 * (running.read_cpu_seconds() - cpu_seconds) / frame_count
            print_measurement(f"CPU for each of {frame_count} B-scans sent slowly", cpu_ms, "ms")

    with _run_service(directory / "late", MACULINK_COMMAND) as running:
        study, sizes_mb = create_new_study(), []
        for _ in range(11):
            running.time_round_trip(lambda: [inputs.create_scan(study=study)])
            sizes_mb.append(running.clear_pacs())
        print_measurement("The report of one volume", sizes_mb[0], "MB")
        print_measurement("All reports after ten late volumes", sum(sizes_mb), "MB")


@contextmanager
def _run_service(
    directory: Path, command: Sequence[str | Path], quiet_seconds: float = 0
) -> Iterator[_RunningService]:
    directory.mkdir()
    pacs = StoreScpProcess(directory / "pacs")
    service = ServiceProcess(
        directory, destinations=[pacs.destination], quiet_seconds=quiet_seconds
    )

    def is_ready() -> bool:
        with suppress(httpx.TransportError):
            return service.is_healthy()
        return False

    arguments = [*command, "serve", "--config", service.config_file]
    with pacs.run_server(), subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(is_ready, "the service")
            yield _RunningService(service, pacs, psutil.Process(process.pid))
        finally:
            process.terminate()
