import re
import tomllib
from datetime import time
from pathlib import Path

import pytest
import tzlocal.unix

from maculink.config.errors import iter_setting_paths
from maculink.config.settings import Config, ConfigError, load_config

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "deploy" / "maculink.toml"
SECRET = "hunter2"
CLEAN = f"""\
data_dir = "données"
database_url = "postgresql://maculink:{SECRET}@db/maculink"

[listener]
port = 104

[[destinations]]
name = "pacs"
url = "https://pacs.example/dicom-web"
token = "{SECRET}"
"""
PACS = '[[destinations]]\nname = "pacs"\nhost = "pacs"\nport = 104\nae_title = "PACS"\n'


@pytest.fixture
def load_text(tmp_path):
    def save_and_load(content):
        path = tmp_path / "maculink.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return save_and_load


def test_defaults_are_loopback_only_with_no_peers_or_retention():
    config = load_config(None)
    assert config.listener.host == config.web.host == "127.0.0.1"
    assert config.destinations == config.alerts == ()
    assert config.storage.retention_days is None


def test_paths_are_relative_to_config_file(load_text, tmp_path):
    assert load_text(CLEAN).data_dir == tmp_path / "données"
    assert load_text('data_dir = "~/scans"').data_dir == Path.home() / "scans"


def test_environment_overrides_database_url(load_text, monkeypatch):
    monkeypatch.setenv("MACULINK_DATABASE_URL", "postgresql://other/maculink")
    assert load_text(CLEAN).database_url.get_secret_value() == "postgresql://other/maculink"


def test_repr_hides_secrets(load_text):
    assert SECRET not in repr(load_text(CLEAN))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n\n  ").rstrip(),
        CLEAN.replace('"', "'"),
        CLEAN.replace("104", '"104"'),
        "# Anna\u2019s settings\n" + CLEAN,
    ],
    ids=["bom", "notepad", "cr", "blanks", "single quotes", "quoted number", "comment"],
)
def test_editor_variants_give_same_settings(load_text, content):
    assert load_text(content) == load_text(CLEAN)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "is not UTF-8 text"),
        (CLEAN.encode("cp1252"), "is not UTF-8 text"),
        (PACS.encode("utf-16-le"), "is not UTF-8 text"),
        ("Maculink settings\n" + CLEAN, "line 1 .* a title needs a # before it"),
        ("", "is empty"),
        ("\ufeff \r\n", "is empty"),
        ("# data_dir = '/srv/maculink'\n", "is empty"),
        ("; Maculink\n" + CLEAN, "line 1 .* a comment starts with #"),
        (CLEAN.replace(f'"{SECRET}"', f"\u201c{SECRET}\u201d"), "line 10 .* straight quotes"),
        (CLEAN.replace(f'{SECRET}"', f"{SECRET}\u201d"), "line 10 .* straight quotes"),
        (CLEAN.replace(f'"{SECRET}"', SECRET), "line 10 .* needs quotes"),
        (CLEAN.replace("port =", "port\u00a0="), "line 5 .* invisible character"),
        (CLEAN.replace("port =", "port:"), "line 5 .* name = value"),
        (CLEAN.replace("104", "104;"), "line 5 .* no semicolon"),
        (CLEAN.replace("port", "Port"), r"'listener.Port' \(did you mean 'port'\?\)"),
        (CLEAN.replace("listener", "LISTENER"), r"'LISTENER' \(did you mean 'listener'\?\)"),
        (CLEAN.replace("token", "tokn"), r"'destinations\[1\].tokn' \(did you mean 'token'\?\)"),
        (CLEAN + "quiet_seconds = 3", "quiet_seconds' .it belongs above all headings"),
        ("retention_days = 30", "'retention_days' .it belongs under storage"),
        (CLEAN + "[listener]", "line 11 .* set twice"),
        (CLEAN.replace("[[destinations]]", "[destinations]"), r"write \[\[destinations\]\]"),
        (CLEAN.replace("[listener]", "[[listener]]"), "listener is a section"),
        (r'data_dir = "C:\Users\anna"', "line 1 .* write paths with /"),
        (r'data_dir = "D:\new\tests"', "data_dir: write a path of this machine"),
        (r"data_dir = '\\server\scans'", "data_dir: write a path of this machine"),
        ('data_dir = "C:/scans"', "data_dir: write a path of this machine"),
        ('data_dir = "~nobody-at-all/scans"', "data_dir: there is no such home"),
        ('data_dir = ""', "data_dir: it is empty"),
        ('database_url = ""', "database_url: it is empty"),
        ("quiet_seconds = 2,5", "line 1 .* with a point"),
        ("quiet_seconds = nan", "quiet_seconds: should be"),
        ('timezone = "London"', "timezone: give a time zone such as"),
        ("[regrade]\nenabled = False", "line 2 .* in lowercase"),
        ("[regrade]\nuntil = 6", "regrade.until: give a time of day"),
        ('[regrade]\ncron = "nightly"', "regrade.cron: give minute, hour"),
        ('[regrade]\ncron = "0 1 * * 1-5"', "regrade.cron: name the days"),
        ("[storage]\nretention_days = true", "storage.retention_days: it takes a value"),
        ('[workers]\ndevice = "GPU"', "workers.device: give auto, cpu, cuda"),
        ("[listener]\nport = 70000", "listener.port: should be less than or equal to 65535"),
        ('[listener]\nae_title = "SEVENTEEN_LETTERS"', "an AE title is 1 to 16"),
        ('[listener]\nhost = "0.0.0.0"', r"needs \[\[senders\]\]"),
        ('[web]\nhost = "0.0.0.0"', r"needs \[web.tls\] or web.proxy"),
        (
            '[web.tls]\ncertificate = "a.pem"\nkey = "a.key"',
            "web.tls.certificate: there is no file",
        ),
        ('[[senders]]\nae_title = "OCT"\nhost = "oct-room"', "host: give an IP address"),
        ('[[senders]]\nhost = "127.0.0.1"', r"senders\[1\].ae_title is missing"),
        (PACS.replace('host = "pacs"', 'host = "pacs:104"'), "host: .* with no port"),
        (PACS.replace("port = 104", ""), "give either host and port, or url"),
        (PACS.replace('ae_title = "PACS"', ""), "needs an ae_title"),
        (PACS + PACS, "two destinations or alerts are named 'pacs'"),
        (PACS + 'tls.key = "maculink.toml"', "a key needs its certificate"),
        ('[[alerts]]\nname = "a"\nurl = "https://a.example"', "a webhook needs a secret"),
        (f'alerts = [{{name = "a", host = "a", port = 1, secret = "{SECRET}"}}]', "not signed"),
        (PACS + f'token = "{SECRET}"', "a token goes with a url"),
        ('data_dir = "$HOME/scans"', "data_dir: variables are not expanded"),
        (f'database_url = "postgresql://me:a@{SECRET}@db/name"', "database_url: .* as %40"),
        ('web.viewer_url = "https://pacs.example/{uid}"', "can be study_instance_uid"),
        ('regrade.until = "06:00+01:00"', "regrade.until: give the time alone"),
        ("listener.port = 8080", "listener.port and web.port must differ"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_file_gives_one_line_with_cause_and_no_secret(load_text, content, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        load_text(content)
    message = str(raised.value)
    assert "maculink.toml" in message
    assert "\n" not in message
    assert SECRET not in message


def test_unnamed_system_time_zone_requires_setting(load_text, monkeypatch):
    monkeypatch.setenv("TZ", "Europe/Londn")
    monkeypatch.setattr(tzlocal.unix, "_cache_tz", None)
    with pytest.raises(ConfigError, match="Set timezone in the config"):
        load_text("quiet_seconds = 5")
    assert load_text('timezone = "Europe/London"').zone.key == "Europe/London"


def test_unreadable_file_is_an_error(tmp_path):
    for path, cause in ((tmp_path / "none.toml", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(ConfigError, match=f"Cannot read the config file .*: {cause}"):
            load_config(path)


@pytest.mark.parametrize("until", ['"05:30"', "05:30:00"])
def test_until_accepts_text_or_toml_time(load_text, until):
    assert load_text(f"[regrade]\nuntil = {until}").regrade.until == time(5, 30)


def test_peer_names_are_unicode_normalized(load_text):
    assert load_text(PACS.replace("pacs", "Zoe\u0308", 1)) == load_text(
        PACS.replace("pacs", "Zo\u00eb", 1)
    )


def test_host_accepts_ipv6_address(load_text):
    assert load_text('[listener]\nhost = "::1"').listener.host == "::1"


def test_example_file_changes_only_data_dir():
    assert load_config(EXAMPLE) == Config(data_dir="/var/lib/maculink")


def test_example_file_lists_every_setting(load_text, tmp_path):
    text = re.sub(r"(?m)^#(?=\S)", "", EXAMPLE.read_text())
    (tmp_path / "tls").mkdir()
    for name in re.findall(r'"(tls/.+)"', text):
        (tmp_path / name).touch()

    assert len(load_text(text).destinations) == 2
    assert set(_iter_paths(tomllib.loads(text))) == set(iter_setting_paths(Config))


def test_manual_lists_every_setting_with_its_default():
    documented, prefixes = {}, [()]
    for line in (ROOT / "docs" / "configuration.md").read_text().splitlines():
        if line.startswith("#"):
            headings = re.findall(r"`\[+([\w.]+)\]+`", line)
            prefixes = [tuple(heading.split(".")) for heading in headings] or [()]
            documented |= {prefix: "" for prefix in prefixes if prefix}
        elif row := re.match(r"\| `(\w+)` \|(.*?)\|", line):
            documented |= {(*prefix, row[1]): row[2].strip() for prefix in prefixes}

    assert set(documented) == set(iter_setting_paths(Config))
    minimal_peer = {"host": "127.0.0.1", "port": 1, "ae_title": "A"}
    entries = {
        "senders": [minimal_peer],
        "archive": minimal_peer,
        "destinations": [minimal_peer | {"name": "a"}],
    }
    entries["alerts"] = [{"name": "b", "host": "b", "port": 1}]
    config = Config.model_validate(entries)
    for path, cell in documented.items():
        section = config
        for name in path[:-1]:
            section = getattr(section, name)
            section = section[0] if isinstance(section, tuple) else section
        default = section and type(section).model_fields[path[-1]].default
        if isinstance(default, str | int | float | time):
            documented_default = tomllib.loads(f"value = {cell.strip('`')}")["value"]
            assert documented_default == (
                f"{default:%H:%M}" if isinstance(default, time) else default
            ), path


def _iter_paths(settings, prefix=()):
    for name, value in settings.items():
        yield (*prefix, name)
        for entry in value if isinstance(value, list) else [value]:
            if isinstance(entry, dict):
                yield from _iter_paths(entry, (*prefix, name))
