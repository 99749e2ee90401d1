"""No form of database_url may put a secret into a message or a log."""

import pytest
from sqlalchemy import make_url

from maculink.config.settings import Config
from maculink.db.engine import Database, parse_url
from maculink.monitoring.preflight import check_site
from maculink.site import Site
from maculink_models.errors import MaculinkError
from tests.support.external_tools import find_free_port

SECRET = "hunter2"


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://maculink:{secret}@{server}/name",
        "postgresql://maculink@{server}/name?password={secret}",
        "postgresql://{server}/name?user=maculink&password={secret}&sslmode=disable",
        "postgresql://{server}/name?password=other&password={secret}",
        "postgresql://{server}/name?PASSWORD={secret}",
        "postgresql://{server}/name?pass%77ord={secret}",
        "postgresql://{server}/name?sslpassword={secret}",
        "postgresql://{server}/name?oauth_client_secret={secret}",
        "postgresql://{server}/name?password=a@{secret}",
        "postgresql://{server}/name?sslmode=require?password={secret}",
        "postgresql://{server}/name;password={secret}",
        "postgresql://{server}/name&password={secret}",
        "postgresql://127.0.0.1?password={secret}@a",
        "host=127.0.0.1 password={secret}",
    ],
)
def test_error_omits_secret(template, tmp_path):
    url = template.format(secret=SECRET, server=f"127.0.0.1:{find_free_port()}")
    config = Config(data_dir=tmp_path, database_url=url)

    with pytest.raises(MaculinkError) as raised, Site(config).read() as session:
        session.connection()

    assert SECRET not in str(raised.value)


def test_password_parameter_still_authenticates():
    url = parse_url("postgresql://me@db/name?password=a%40b&sslmode=require&sslpassword=c")
    assert (url.password, dict(url.query)) == ("a@b", {"sslmode": "require", "sslpassword": "c"})
    expected = "postgresql+psycopg://me:***@db/name?sslmode=require&sslpassword=***"
    assert str(Database(url)) == expected


def test_check_omits_secret_and_warns_of_readable_file(postgres_url, tmp_path):
    url = f"{postgres_url}?password={SECRET}"
    (config_file := tmp_path / "site.toml").write_text(f'database_url = "{url}"')
    config_file.chmod(0o644)
    config = Config(data_dir=tmp_path / "data", database_url=url, workers={"count": 0})
    results = check_site(config, config_file)

    texts = {result.name: result.text for _, result in zip(range(4), results, strict=False)}

    assert "every user can read" in texts["config"]
    assert make_url(postgres_url).database in texts["database"]
    assert SECRET not in str(texts)
