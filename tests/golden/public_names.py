"""Collects every public name by serving the released site.

Only public interfaces are used, so the same code describes the release and the current version.
"""

import json
import re
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import httpx
import typer
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from maculink.cli import app
from tests.golden.receivers import run_receivers
from tests.golden.released_site import API_TOKEN

try:
    from maculink.config.settings import Config
except ModuleNotFoundError:  # `generate.py` runs this module with the release
    from maculink.config import Config

# JSON keys whose values are enumerations or codes, which programs compare.
CODED_KEYS = {"cause", "code", "eye", "kind", "role", "scope", "state", "status", "urgency"}
# Label values that are fixed words.
CODED_LABELS = {"role", "queue", "urgency", "quantile"}
# HL7 fields whose values do not depend on the wording, the clock or the grades.
CODED_HL7_FIELDS = {"MSH-3", "MSH-9", "MSH-11", "MSH-12", "MSH-18", "OBR-18", "OBR-25", "OBX-11"}
CODED_HL7_FIELDS |= {"PID-3", "PID-5", "PID-7", "PID-8", "OBR-3"}

UNFINISHED_ROW_COUNT = """
    SELECT (SELECT count(*) FROM studies WHERE state = 'grading')
         + (SELECT count(*) FROM deliveries WHERE state = 'pending' AND commitment_uid IS NULL)
         + (SELECT count(*) FROM regrade_items WHERE outcome IS NULL)
"""


def collect_public_names(directory):
    """Serve the site extracted into `directory` until it is idle. Return names by interface."""
    stored_uids = {uid for (uid,) in _query(directory, "SELECT sop_instance_uid FROM report_files")}
    with run_receivers() as receivers:
        config_file, web_port = _write_config(directory, receivers)
        with _run_service(config_file, web_port) as client:
            _wait_until_idle(directory)
            studies = client.get("/api/studies", params={"show": "all"}).json()
            details = [client.get(f"/api/studies/{s['id']}").json() for s in studies["studies"]]
            names = {
                "openapi": _iter_openapi_names(client.get("/openapi.json").json()),
                "api_responses": _iter_json_names(
                    {"list": studies, "study": details, "healthz": client.get("/healthz").json()}
                ),
                "metrics": _iter_metric_names(client.get("/metrics").text),
                "command_output": list(_iter_output_names(directory, config_file)),
            }
    new_reports = [d for d in receivers.datasets if d.SOPInstanceUID not in stored_uids]
    log_lines = re.findall(r"(?m)^\{.*\}$", config_file.with_name("log").read_text())
    names |= {
        "commands": _iter_command_names(typer.main.get_command(app), "maculink"),
        "settings": _iter_schema_names(schema := Config.model_json_schema(), schema, "config"),
        "csv_columns": _run_command("export", "--config", config_file).split()[0].split(","),
        "hl7": (name for message in receivers.hl7_messages for name in _iter_hl7_names(message)),
        "webhook": _iter_webhook_names(receivers.webhook_requests),
        "sr_codes": (name for dataset in new_reports for name in _iter_codes(dataset)),
        "log_fields": set.intersection(*(set(json.loads(line)) for line in log_lines)),
    }
    return {interface: sorted(set(values)) for interface, values in names.items()}


def _write_config(directory, receivers):
    with socket.socket() as first, socket.socket() as second:
        for probe in (first, second):
            probe.bind(("127.0.0.1", 0))
        listener_port, web_port = first.getsockname()[1], second.getsockname()[1]
    config_file = directory / "maculink.toml"
    config_file.write_text(
        f'data_dir = "data"\nquiet_seconds = 0\ntimezone = "Europe/London"\n'
        f"listener.port = {listener_port}\nweb.port = {web_port}\nworkers.threads = 1\n"
        f"regrade.enabled = false\nstorage.reserve_mb = 0\n{receivers.format_settings()}"
    )
    return config_file, web_port


@contextmanager
def _run_service(config_file, web_port):
    command = [sys.executable, "-m", "maculink", "serve", "--config", config_file]
    log_file = config_file.with_name("log")
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{web_port}",
        headers={"Authorization": f"Bearer {API_TOKEN}"},
        trust_env=False,
        timeout=120,
    )
    with (
        log_file.open("w") as log,
        subprocess.Popen([*command, "--role=worker", "--role=web"], stderr=log) as process,
        client,
    ):
        try:
            while "Data is kept in" not in log_file.read_text():
                assert process.poll() is None, log_file.read_text()
                time.sleep(0.1)
            yield client
        finally:
            process.terminate()


def _wait_until_idle(directory):
    deadline = time.monotonic() + 200
    while _query(directory, UNFINISHED_ROW_COUNT) != [(0,)]:
        assert time.monotonic() < deadline, (directory / "log").read_text()[-5000:]
        time.sleep(0.2)


def _query(directory, statement):
    with closing(sqlite3.connect(directory / "data" / "maculink.db", timeout=60)) as database:
        return database.execute(statement).fetchall()


def _run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.stdout.removeprefix("\ufeff")


def _iter_output_names(directory, config_file):
    ((image,),) = _query(directory, "SELECT file FROM instances WHERE id = 1")
    for command in ("studies", "check", "users list", "users token list", "grade"):
        paths = [directory / "data" / image] if command == "grade" else []
        output = _run_command(*command.split(), *paths, "--json", "--config", config_file)
        lines = [json.loads(line) for line in output.splitlines()]
        yield from _iter_json_names(lines, command)
        if command == "check":
            yield from (f"check.name={line['name']}" for line in lines)


def _iter_command_names(command, path):
    yield path
    positional = [p for p in command.params if p.param_type_name == "argument"]
    yield from (f"{path} argument {index}" for index in range(1, len(positional) + 1))
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        for flag in (*parameter.opts, *parameter.secondary_opts) if is_option else ():
            yield f"{path} {flag}"
            yield from (f"{path} {flag}={c}" for c in parameter.type_descriptor.choices or ())
        if parameter.envvar:
            yield f"{path} ${parameter.envvar}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _iter_command_names(subcommand, f"{path} {name}")


def _iter_schema_names(schema, document, path):
    """Yield the dotted property paths and enumeration values of a JSON Schema."""
    if reference := schema.get("$ref"):
        schema = document
        for key in reference.split("/")[1:]:
            schema = schema[key]
    yield path
    yield from (f"{path}={value}" for value in schema.get("enum", ()))
    for name, child in schema.get("properties", {}).items():
        yield from _iter_schema_names(child, document, f"{path}.{name}")
    children = (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties"))
    for child in children:
        if isinstance(child, dict):
            yield from _iter_schema_names(child, document, path)


def _iter_openapi_names(document):
    yield from (f"schema {name}" for name in document["components"]["schemas"])
    for route, operations in document["paths"].items():
        for method, operation in operations.items():
            path = f"{method.upper()} {route}"
            yield f"{path} operationId={operation['operationId']}"
            for parameter in operation.get("parameters", ()):
                name = f"{path} {parameter['in']} {parameter['name']}"
                yield from _iter_schema_names(parameter["schema"], document, name)
            bodies = {"request": operation.get("requestBody", {})} | operation["responses"]
            for name, body in bodies.items():
                for content in body.get("content", {}).values():
                    yield from _iter_schema_names(content["schema"], document, f"{path} {name}")


def _iter_json_names(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _iter_json_names(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (name := f"{path}.{key}".lstrip("."))
            if key in CODED_KEYS and isinstance(item, str):
                yield f"{name.partition('.')[0]} {key}={item}"
            yield from _iter_json_names(item, name)


def _iter_webhook_names(requests):
    for headers, body in requests:
        yield from (f"header {name}" for name in headers if name.startswith("Maculink-"))
        yield from _iter_json_names(body, "body")


def _iter_metric_names(text):
    for family in text_string_to_metric_families(text):
        yield f"{family.name} {family.type}"
        for sample in family.samples:
            for label, value in sample.labels.items():
                yield f"{family.name} {label}" + (f"={value}" if label in CODED_LABELS else "")


def _iter_hl7_names(message):
    for segment in filter(None, message.split("\r")):
        name, *values = segment.split("|")
        for number, value in enumerate(values, start=2 if name == "MSH" else 1):
            if value:
                field = f"{name}-{number}"
                yield f"{field}={value}" if field in CODED_HL7_FIELDS else field
                if code := re.fullmatch(r"([\w-]+)\^.*\^(99MACULINK|DCM)", value):
                    yield f"{field}={code[1]} ({code[2]})"


def _iter_codes(dataset):
    with suppress(AttributeError):
        value = dataset.get("CodeValue") or dataset.LongCodeValue
        yield f"{value} ({dataset.CodingSchemeDesignator})"
    for element in dataset:
        for item in element.value if element.VR == "SQ" else ():
            yield from _iter_codes(item)
