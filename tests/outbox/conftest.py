from tests.delivery.conftest import any_site, pacs, site  # noqa: F401
