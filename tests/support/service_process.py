"""`maculink serve` and DCMTK, as real processes on loopback."""

import json
import subprocess
import sys
import uuid
from collections import defaultdict
from contextlib import contextmanager, suppress

import httpx
import psutil
from pydicom import dcmread

from maculink.config.settings import load_config
from maculink.db.models.operations import ProcessHeartbeat
from maculink.db.models.studies import ReportFile
from maculink.demo.datasets import save_dataset
from maculink.site import Site
from maculink.worklist.listing import list_studies
from tests.support.external_tools import find_free_port, find_program, is_listening, wait_until

MACULINK_COMMAND = [sys.executable, "-m", "maculink"]


def run_maculink(*arguments, **options):
    command = [*MACULINK_COMMAND, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def format_toml_value(value):
    if isinstance(value, dict):
        pairs = (f"{key} = {format_toml_value(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(format_toml_value, value))}]"
    return json.dumps(value)


class StoreScpProcess:
    """DCMTK's storescp. It may be started and stopped on the same port."""

    def __init__(self, directory):
        self.directory, self.port = directory, find_free_port()
        self.destination = {"name": "pacs", "host": "127.0.0.1", "port": self.port}
        self.destination["ae_title"] = "PACS"
        directory.mkdir()

    @contextmanager
    def run_server(self):
        command = [find_program("storescp"), "+B", "-od", self.directory, str(self.port)]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                wait_until(lambda: is_listening(self.port), "storescp")
                yield self
            finally:
                process.terminate()

    def read_datasets_by_study(self):
        studies = defaultdict(list)
        for file in self.directory.iterdir():
            dataset = dcmread(file, stop_before_pixels=True)
            studies[dataset.StudyInstanceUID].append(dataset)
        return studies


class ServiceProcess:
    def __init__(self, directory, **settings):
        self.directory, self.port, self.web_port = directory, find_free_port(), find_free_port()
        self.config_file, self.log_file = directory / "maculink.toml", directory / "log"
        defaults = {
            "data_dir": "data",
            "quiet_seconds": 0.5,
            "listener": {"port": self.port},
            "web": {"port": self.web_port},
            "storage": {"reserve_mb": 0},
        }
        lines = [
            f"{key} = {format_toml_value(value)}\n" for key, value in (defaults | settings).items()
        ]
        self.config_file.write_text("".join(lines))
        self.site = Site(load_config(self.config_file))

    def initialize_site(self):
        """Create the tables, for a test that needs them before the first start."""
        Site.open(self.site.config).close()

    def start(self, *roles, command_prefix=()):
        command = [*command_prefix, *MACULINK_COMMAND, "serve", "--config", self.config_file]
        with self.log_file.open("a") as log:
            return subprocess.Popen([*command, *(f"--role={role}" for role in roles)], stderr=log)

    @contextmanager
    def run_service(self, *roles, command_prefix=()):
        start_count = self.read_log().count("Data is kept in")
        process = self.start(*roles, command_prefix=command_prefix)
        try:
            wait_until(
                lambda: self.read_log().count("Data is kept in") > start_count or process.poll()
            )
            assert process.poll() is None, self.read_log()
            yield process
        except BaseException:
            print(self.read_log()[-5000:])
            raise
        finally:
            with suppress(psutil.NoSuchProcess):
                supervisor = psutil.Process(process.pid)
                (supervisor.children()[0] if command_prefix else supervisor).terminate()
            process.wait()
            self.site.close()

    def read_log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    def run_command(self, *arguments):
        result = run_maculink(*arguments, "--config", self.config_file)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def is_healthy(self):
        url = f"http://127.0.0.1:{self.web_port}/healthz"
        return httpx.get(url, trust_env=False).status_code == 200

    def save_datasets(self, *datasets):
        return [
            save_dataset(dataset, self.directory / f"{uuid.uuid4().hex}.dcm")
            for dataset in datasets
        ]

    def try_send_files(self, *files, proposing=()):
        """Return whether DCMTK's storescu received Success for every file."""
        command = [find_program("storescu"), "-R", *proposing, "-aec", "MACULINK", "127.0.0.1"]
        result = subprocess.run(
            [*command, str(self.port), *files], capture_output=True, check=False
        )
        return result.returncode == 0

    def send_datasets(self, *datasets):
        assert self.try_send_files(*self.save_datasets(*datasets))

    def get_studies_by_uid(self):
        return {line["study_instance_uid"]: line for line in list_studies(self.site)}

    def wait_for_studies(self, *identities, states=("done", "failed")):
        """Wait until these studies are in one of `states`, and return their `studies` lines."""

        def get_finished_lines():
            studies = self.get_studies_by_uid()
            matches = [studies.get(identity.study_instance_uid) for identity in identities]
            return all(line and line["state"] in states for line in matches) and matches

        return wait_until(get_finished_lines, f"studies to be {states}")

    def assert_reports_received(self, pacs):
        """Assert that `pacs` holds exactly the stored report files, and that there are some."""
        studies = pacs.read_datasets_by_study().values()
        received_uids = {dataset.SOPInstanceUID for datasets in studies for dataset in datasets}
        with self.site.read() as session:
            stored_uids = {file.sop_instance_uid for file in session.query(ReportFile)}
        assert received_uids == stored_uids != set()

    def list_processes(self, role=None):
        with self.site.read() as session:
            return [
                process
                for process in session.query(ProcessHeartbeat).order_by(ProcessHeartbeat.role)
                if role in (None, process.role)
            ]
