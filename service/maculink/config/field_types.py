"""The value types of settings, with their validators."""

import ipaddress
import re
import unicodedata
from pathlib import Path, PureWindowsPath
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationInfo

_VIEWER_URL_FIELDS = ("study_instance_uid", "accession_number", "patient_id", "issuer")
PLACEHOLDER = re.compile(r"\{(\w+)\}")


def _validate_posix_path(path: object) -> object:
    """Reject Windows paths and variables, which would name a new, empty directory."""
    if isinstance(path, str) and (
        "\\" in path or not path.isprintable() or PureWindowsPath(path).drive.endswith(":")
    ):
        raise ValueError("write a path of this machine, with / and with no drive letter")
    if isinstance(path, str) and re.match(r"\$[\w{]|%\w+%", path):
        raise ValueError("variables are not expanded; write the path out, or start it with ~")
    return path


def _resolve_config_relative_path(path: Path, info: ValidationInfo) -> Path:
    base_directory: Path = info.context["base_directory"] if info.context else Path.cwd()
    try:
        return base_directory / path.expanduser()
    except RuntimeError:
        raise ValueError("there is no such home directory") from None


def _require_existing_file(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path


def _validate_ae_title(title: str) -> str:
    title = title.strip()
    if not (0 < len(title) <= 16 and title.isascii() and title.isprintable()) or "\\" in title:
        raise ValueError("an AE title is 1 to 16 ASCII characters, with no backslash")
    return title


def _validate_host(host: str) -> str:
    if not re.fullmatch(r"[\w.-]+", host):
        try:
            ipaddress.IPv6Address(host)
        except ValueError:
            raise ValueError("give a host name or an IP address alone, with no port") from None
    return host


def _build_pattern_validator(pattern: str, message: str) -> AfterValidator:
    def validate_pattern(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(message)
        return text

    return AfterValidator(validate_pattern)


def _validate_placeholders(template: str) -> str:
    """A misspelt placeholder would open no study in the viewer, or every study."""
    if not set(PLACEHOLDER.findall(template)) <= set(_VIEWER_URL_FIELDS):
        raise ValueError(f"the names in braces can be {', '.join(_VIEWER_URL_FIELDS)}")
    return template


def _reject_unescaped_at_sign(url: SecretStr) -> SecretStr:
    """The text after the @ would be parsed as the host, and so appear in error messages."""
    if re.match(r"\w[\w+]*://[^:/]*:[^@]*@[^/?]*@", url.get_secret_value()):
        raise ValueError("write an @ in the password as %40")
    return url


ConfigPath = Annotated[
    Path, BeforeValidator(_validate_posix_path), AfterValidator(_resolve_config_relative_path)
]
ExistingFile = Annotated[ConfigPath, AfterValidator(_require_existing_file)]
Port = Annotated[int, Field(ge=1, le=65535)]
Host = Annotated[str, AfterValidator(_validate_host)]
AeTitle = Annotated[str, AfterValidator(_validate_ae_title)]
PeerName = Annotated[
    str,
    AfterValidator(lambda name: unicodedata.normalize("NFC", name)),
    _build_pattern_validator(r"\w[\w .-]{0,63}", "use up to 64 letters, digits, spaces, . _ -"),
]
ViewerUrlTemplate = Annotated[
    str,
    _build_pattern_validator(r"https?://.+", "give a URL that starts with https:// or http://"),
    AfterValidator(_validate_placeholders),
]
DeviceSpec = Annotated[
    str,
    _build_pattern_validator(
        r"auto|cpu|cuda(:\d+(,\d+)*)?", "give auto, cpu, cuda, cuda:0 or cuda:0,1"
    ),
]
TimeoutSeconds = Annotated[float, Field(gt=0, le=86_400)]
DatabaseUrl = Annotated[SecretStr, AfterValidator(_reject_unescaped_at_sign)]
