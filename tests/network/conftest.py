from tests.intake.fixtures import start_listener, tls  # noqa: F401
