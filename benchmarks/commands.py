"""The command line, from the start of the process to its exit."""

import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.inputs import Inputs
from benchmarks.timing import measure_medians, measure_seconds, print_measurement, print_ratio
from maculink.demo.datasets import save_dataset
from tests.support.service_process import MACULINK_COMMAND, ServiceProcess

type _Arguments = Sequence[str | Path]


def benchmark_commands(inputs: Inputs, directory: Path) -> None:
    """Time the common commands, beside the baseline release if there is one."""
    programs = {directory / "current": MACULINK_COMMAND}
    if inputs.baseline_executable:
        programs[directory / "baseline"] = [inputs.baseline_executable]
    for site_directory in programs:
        site_directory.mkdir()
        ServiceProcess(site_directory)

    def time_command(site_directory: Path, arguments: _Arguments) -> float:
        command = [*programs[site_directory], *arguments]
        return measure_seconds(
            lambda: subprocess.run(command, check=True, capture_output=True, cwd=site_directory)
        )

    volume = save_dataset(inputs.create_scan(), directory / "volume.dcm")
    photograph = save_dataset(inputs.create_photograph(), directory / "photograph.dcm")
    commands: dict[str, _Arguments] = {
        "--help": ["--help"],
        "studies": ["studies", "--config", "maculink.toml"],
        "models list": ["models", "list", "--config", "maculink.toml"],
        "grade, one volume": ["grade", volume, "--json"],
        "grade, one photograph": ["grade", photograph, "--json"],
    }
    for name, arguments in commands.items():
        measures = (partial(time_command, site_directory, arguments) for site_directory in programs)
        seconds, *baseline = measure_medians(7, *measures)
        print_ratio(f"maculink {name}", seconds, "the baseline release", *baseline)

    (line_directory := directory / "lines").mkdir()
    for index in range(1000):
        save_dataset(inputs.create_scan(1), line_directory / f"{index}.dcm")
    time_once = partial(time_command, directory / "current")
    seconds = time_once(["grade", line_directory, "--json"])
    print_measurement("maculink grade, 1,000 line scans", seconds, "s")
    print_measurement("maculink demo", time_once(["demo"]), "s")
