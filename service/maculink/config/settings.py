"""A site's settings: one TOML file, validated completely before anything starts."""

import ipaddress
import os
import tomllib
from datetime import date, time
from pathlib import Path
from typing import Literal, Self, get_args
from zoneinfo import ZoneInfo

import platformdirs
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    IPvAnyNetwork,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from maculink.config.errors import format_syntax_error, format_validation_error
from maculink.config.field_types import (
    AeTitle,
    ConfigPath,
    DatabaseUrl,
    DeviceSpec,
    ExistingFile,
    Host,
    PeerName,
    Port,
    TimeoutSeconds,
    ViewerUrlTemplate,
)
from maculink_models.errors import MaculinkError

DATABASE_URL_VARIABLE = "MACULINK_DATABASE_URL"

ReportObject = Literal["sr", "summary", "pdf", "heatmap", "segmentation"]
REPORT_OBJECTS: tuple[ReportObject, ...] = get_args(ReportObject)
"""The roles of a report's files, in sending order."""
MessageCause = Literal[
    "urgent", "raised", "overdue", "corrected", "withdrawn", "decision", "result"
]


class ConfigError(MaculinkError):
    """The config file is unreadable or invalid. The message never contains a secret."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_empty_or_boolean(cls, value: object, info: ValidationInfo) -> object:
        """Reject values that pydantic would coerce to something unintended."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        allowed_types = (annotation, *get_args(annotation))
        if isinstance(value, str) and not value.strip():
            raise ValueError("it is empty; give a value, or remove the line")
        if (
            isinstance(value, bool) and bool not in allowed_types
        ):  # retention_days = true is not 1 day
            raise ValueError("it takes a value, not true or false")
        return value


class ServerTls(ConfigSection):
    certificate: ExistingFile
    key: ExistingFile
    client_ca: ExistingFile | None = None
    """When set, a client must present a certificate signed by this CA."""


class ClientTls(ConfigSection):
    ca: ExistingFile | None = None
    """The CA that signed the peer's certificate; by default, the system's trust store."""
    certificate: ExistingFile | None = None
    key: ExistingFile | None = None

    @model_validator(mode="after")
    def _require_certificate_with_key(self) -> Self:
        if self.key and not self.certificate:
            raise ValueError("a key needs its certificate")
        return self


class ListenerSettings(ConfigSection):
    host: Host = "127.0.0.1"
    port: Port = 11112
    ae_title: AeTitle = "MACULINK"
    max_associations: int = Field(64, ge=1)
    tls: ServerTls | None = None


class SenderSettings(ConfigSection):
    ae_title: AeTitle
    host: IPvAnyNetwork
    """An address, or a network such as 10.1.2.0/24."""
    port: Port | None = None
    """The port for Storage Commitment reports (N-EVENT-REPORT)."""
    secondary_capture: bool = False
    """Grade its Secondary Capture images as photographs."""


class WebSettings(ConfigSection):
    host: Host = "127.0.0.1"
    port: Port = 8080
    tls: ServerTls | None = None
    proxy: IPvAnyNetwork | None = None
    """The address of a reverse proxy that terminates TLS in front of this server."""
    viewer_url: ViewerUrlTemplate | None = None
    overdue_working_days: float = Field(1, gt=0, le=365)

    @model_validator(mode="after")
    def _require_loopback_or_tls(self) -> Self:
        if not (is_loopback(self.host) or self.tls or self.proxy):
            raise ValueError("a host other than loopback needs [web.tls] or web.proxy")
        return self


class PeerSettings(ConfigSection):
    """A remote endpoint: either `host` and `port`, or `url`."""

    name: PeerName
    host: Host | None = None
    port: Port | None = None
    url: HttpUrl | None = None
    tls: ClientTls | None = None
    timeout_seconds: TimeoutSeconds = 30

    @model_validator(mode="after")
    def _require_single_address(self) -> Self:
        if bool(self.host) != bool(self.port) or bool(self.host) == bool(self.url):
            raise ValueError("give either host and port, or url")
        if self.tls and self.url and self.url.scheme != "https":
            raise ValueError("tls needs a url that starts with https://")
        return self


class Destination(PeerSettings):
    """Receives reports: by C-STORE at a host, or by STOW-RS at a URL."""

    ae_title: AeTitle | None = None
    token: SecretStr | None = None
    commitment: bool = False
    objects: tuple[ReportObject, ...] = Field(REPORT_OBJECTS, min_length=1)

    @model_validator(mode="after")
    def _validate_protocol_settings(self) -> Self:
        if self.host and not self.ae_title:
            raise ValueError("a DICOM destination needs an ae_title")
        if self.url and self.commitment:
            raise ValueError("commitment needs a DICOM destination, not a url")
        if self.host and self.token:
            raise ValueError("a token goes with a url; a DICOM destination is protected by tls")
        return self


class AlertChannel(PeerSettings):
    """Receives alerts: as HL7 over MLLP at a host, or as a signed webhook at a URL."""

    secret: SecretStr | None = None
    causes: tuple[MessageCause, ...] = Field(
        ("urgent", "raised", "overdue", "corrected", "withdrawn"), min_length=1
    )
    senders: tuple[str, ...] | None = Field(None, min_length=1)
    """Calling AE titles or STOW-RS token names. None matches every sender."""
    sending_facility: str | None = None
    receiving_application: str | None = None
    receiving_facility: str | None = None

    @model_validator(mode="after")
    def _validate_protocol_settings(self) -> Self:
        if self.url and not self.secret:
            raise ValueError("a webhook needs a secret to be signed with")
        if self.url and (
            self.sending_facility or self.receiving_application or self.receiving_facility
        ):
            raise ValueError("the facility and application settings are for HL7, not for a url")
        if self.host and self.secret:
            raise ValueError("a secret goes with a url; HL7 is not signed, so protect it by tls")
        return self


class ArchiveSettings(ConfigSection):
    """The PACS that earlier studies are retrieved from."""

    host: Host
    port: Port
    ae_title: AeTitle
    retrieve: Literal["get", "move"] = "get"
    secondary_capture: bool = False
    tls: ClientTls | None = None
    timeout_seconds: TimeoutSeconds = 60


class WorkerSettings(ConfigSection):
    count: int = Field(1, ge=0, le=256)
    """The number of CPU grading processes. With GPUs, there is one process for each device."""
    device: DeviceSpec = "auto"
    threads: int | None = Field(None, ge=1)
    timeout_seconds: TimeoutSeconds = 300
    """A job that runs longer counts as hung, and its worker is restarted."""

    @property
    def devices(self) -> list[str]:
        """`device` as a list: "cuda:0,1" gives ["cuda:0", "cuda:1"]."""
        kind, _, indices = self.device.partition(":")
        return [f"{kind}:{index}" for index in indices.split(",")] if indices else [kind]


class RegradeSettings(ConfigSection):
    enabled: bool = True
    cron: str = "0 1 * * *"
    until: time = time(6)

    @field_validator("cron")
    @classmethod
    def _validate_cron(cls, cron: str) -> str:
        from apscheduler.triggers.cron import CronTrigger

        try:
            CronTrigger.from_crontab(cron, timezone="UTC")
        except ValueError:
            raise ValueError('give minute, hour, day, month and weekday: "0 1 * * *"') from None
        # APScheduler counts weekdays from Monday, and cron from Sunday.
        if any(character.isdigit() for character in cron.split()[-1]):
            raise ValueError("name the days of the week, as in mon-fri")
        return cron

    @field_validator("until", mode="before")
    @classmethod
    def _reject_numeric_time(cls, until: object) -> object:
        if isinstance(until, int | float):  # pydantic would read it as seconds after midnight
            raise ValueError('give a time of day, as in "06:00"')
        return until

    @field_validator("until")
    @classmethod
    def _reject_utc_offset(cls, until: time) -> time:
        if until.tzinfo:
            raise ValueError("give the time alone, with no UTC offset; timezone applies")
        return until


class StorageSettings(ConfigSection):
    reserve_mb: int = Field(1024, ge=0)
    retention_days: int | None = Field(None, ge=1)


class QualitySettings(ConfigSection):
    """The visit dates that drift is measured against. Default: the site's first 30 days."""

    baseline_since: date | None = Field(None, ge=date(1900, 1, 2), le=date(2999, 1, 1))
    baseline_until: date | None = Field(None, ge=date(1900, 1, 2), le=date(2999, 1, 1))

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        since, until = self.baseline_since, self.baseline_until
        if until and (since is None or until < since):
            raise ValueError("baseline_until needs a baseline_since on or before it")
        return self


class Config(ConfigSection):
    data_dir: ConfigPath = Field(default_factory=lambda: platformdirs.user_data_path("maculink"))
    database_url: DatabaseUrl | None = None
    mode: Literal["live", "silent"] = "live"
    quiet_seconds: float = Field(5, ge=0, le=3600)
    timezone: ZoneInfo | None = None
    """For the nightly schedule, working days and times on reports; by default, the system's."""
    log_format: Literal["auto", "text", "json"] = "auto"
    listener: ListenerSettings = ListenerSettings()
    web: WebSettings = WebSettings()
    senders: tuple[SenderSettings, ...] = ()
    destinations: tuple[Destination, ...] = ()
    alerts: tuple[AlertChannel, ...] = ()
    archive: ArchiveSettings | None = None
    workers: WorkerSettings = WorkerSettings()
    regrade: RegradeSettings = RegradeSettings()
    storage: StorageSettings = StorageSettings()
    quality: QualitySettings = QualitySettings()

    @model_validator(mode="after")
    def _validate_across_sections(self) -> Self:
        if not (is_loopback(self.listener.host) or self.senders):
            raise ValueError("a listener.host other than loopback needs [[senders]]")
        if (self.listener.host, self.listener.port) == (self.web.host, self.web.port):
            raise ValueError("listener.port and web.port must differ")
        names = [peer.name for peer in (*self.destinations, *self.alerts)]
        if duplicate := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two destinations or alerts are named {duplicate!r}")
        return self

    @property
    def zone(self) -> ZoneInfo:
        """`timezone`, or the system's. Raises `ConfigError` if neither is known."""
        if self.timezone:
            return self.timezone
        import tzlocal

        try:
            return tzlocal.get_localzone()
        except LookupError, ValueError:
            raise ConfigError(
                "This machine's time zone is not known by name. "
                "Set timezone in the config, or TZ, to one such as Europe/London."
            ) from None


def load_config(path: Path | None) -> Config:
    """Read the config file at `path`, or return the defaults if `path` is None.

    `MACULINK_DATABASE_URL` overrides `database_url`. Raises `ConfigError`.
    """
    settings: dict[str, object] = {}
    if path is not None:
        try:
            settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise ConfigError(f"{path}: {format_syntax_error(error)}.") from None
        if not settings:
            # A truncated file would otherwise select another data_dir and no destinations.
            raise ConfigError(
                f"{path} is empty: it contains no settings. Restore it, or omit --config and "
                "MACULINK_CONFIG to use the defaults."
            )
    if url := os.environ.get(DATABASE_URL_VARIABLE):
        settings["database_url"] = url
    base_directory = path.absolute().parent if path else Path.cwd()
    try:
        config = Config.model_validate(settings, context={"base_directory": base_directory})
    except ValidationError as error:
        messages = "; ".join(format_validation_error(detail, Config) for detail in error.errors())
        raise ConfigError(f"{path or DATABASE_URL_VARIABLE}: {messages}.") from None
    _ = config.zone  # fail at start-up, not while the first report is built
    return config
