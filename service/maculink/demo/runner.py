"""A temporary site on free loopback ports, with a mock PACS."""

import re
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from maculink.config.settings import Config
from maculink.db.models.studies import Study, StudyState
from maculink.demo import png_export
from maculink.demo.mock_pacs import MockPacs, run_mock_pacs, send_datasets
from maculink.demo.samples import SampleStudy
from maculink.domain.results import Eye
from maculink.network.associations import RemoteEntity
from maculink.processes.supervisor import Supervisor
from maculink.site import Site
from maculink.studies import decisions, treatment
from maculink.worklist.listing import StudyListRow, list_studies
from maculink.worklist.lookup import find_study_id

USERNAME = "demo"

_OUTPUT_FILE_PATTERN = re.compile(r"study-\d+-((summary|heatmap)-\d+\.png|report\.pdf)")


@dataclass(frozen=True)
class DemoSite:
    site: Site
    supervisor: Supervisor
    pacs: MockPacs
    first_reports: dict[str, list[bytes]] = field(default_factory=dict)
    """By study UID, the files that the PACS had received before any clinician's decision."""

    def process_samples(
        self, samples: Sequence[SampleStudy], on_progress: Callable[[int], None]
    ) -> list[StudyListRow]:
        """Send `samples` visit by visit, and return the worklist once all are reported.

        `on_progress` is called repeatedly with the number of reported studies.
        """
        for visit_index in sorted({sample.visit_index for sample in samples}):
            batch = [sample for sample in samples if sample.visit_index == visit_index]
            self._send_and_wait(batch, on_progress)
            for sample in batch:
                uid = sample.identity.study_instance_uid
                self.first_reports[uid] = list(self.pacs.received[uid])
                if sample.injected_eye:
                    self._record_treatment(sample, sample.injected_eye)
        return list(list_studies(self.site))

    def save_reports(self, rows: Sequence[StudyListRow], output_directory: Path) -> list[Path]:
        """Save each study's images and PDF, replacing the output of a previous run."""
        for path in list(output_directory.iterdir()):
            if _OUTPUT_FILE_PATTERN.fullmatch(path.name):
                path.unlink()
        paths = []
        for row in rows:
            contents, stem = self.first_reports[row["study_instance_uid"]], f"study-{row['id']}"
            paths += png_export.save_report_images(contents, output_directory, stem)
            paths += png_export.save_report_pdf(contents, output_directory / f"{stem}-report.pdf")
        return paths

    def _send_and_wait(
        self, samples: Sequence[SampleStudy], on_progress: Callable[[int], None]
    ) -> None:
        listener = self.site.config.listener
        remote = RemoteEntity(listener.host, listener.port, listener.ae_title)
        expected_count = len(self.first_reports) + len(samples)
        with ThreadPoolExecutor(1) as device:
            transfers = [
                device.submit(send_datasets, sample.datasets, remote) for sample in samples
            ]

            def is_finished() -> bool:
                sent = [transfer.result() for transfer in transfers if transfer.done()]
                states = [row["state"] for row in list_studies(self.site)]
                reported_count = states.count(StudyState.DONE) + states.count(StudyState.FAILED)
                on_progress(max(reported_count, len(self.first_reports)))
                return len(sent) == len(samples) and reported_count == expected_count

            self.supervisor.monitor_processes(until=is_finished)

    def _record_treatment(self, sample: SampleStudy, eye: Eye) -> None:
        """Do what a clinician would do on the study page."""
        study_id = find_study_id(self.site, sample.identity.study_instance_uid)
        with self.site.read() as session:
            token = decisions.compute_findings_token(session.get_one(Study, study_id))
        decisions.record_decision(self.site, study_id, USERNAME, token)
        treatment.set_treatment_status(self.site, study_id, eye, True, USERNAME)
        visit_date = date.fromisoformat(sample.identity.date)
        treatment.record_injection(self.site, study_id, eye, visit_date, "aflibercept", USERNAME)


@contextmanager
def run_demo_site(roles: Sequence[str]) -> Iterator[DemoSite]:
    """Run the processes of `roles` on a new site, and delete the site afterwards."""
    with tempfile.TemporaryDirectory(prefix="maculink-demo-") as directory, run_mock_pacs() as pacs:
        listener_port, web_port = find_free_ports(2)
        destination = {"name": "pacs", "host": "127.0.0.1", "port": pacs.port, "ae_title": "PACS"}
        config = Config.model_validate(
            {
                "data_dir": Path(directory),
                "quiet_seconds": 1,
                "log_format": "text",
                "listener": {"port": listener_port},
                "web": {"port": web_port},
                "destinations": [destination],
                "storage": {"reserve_mb": 16},
            }
        )
        with (
            closing(Site.open(config)) as site,
            Supervisor(site, roles).run_processes() as supervisor,
        ):
            yield DemoSite(site, supervisor, pacs)


def find_free_ports(count: int) -> list[int]:
    """Return `count` distinct loopback ports that are free now."""
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [item.getsockname()[1] for item in sockets]
