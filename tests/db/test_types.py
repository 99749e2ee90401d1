import json

import pytest
from pydantic import ValidationError

from maculink.db.types import PydanticJson
from maculink.domain.results import InstanceResult
from tests.support.factories import make_line_scan


@pytest.mark.parametrize("key", ["device_checked", "scale_assumed", "central_disc"])
def test_renamed_key_is_refused_at_any_depth(key):
    column, result = PydanticJson(InstanceResult), make_line_scan(device_checked=False)
    stored = column.process_bind_param(result, None)
    assert column.process_result_value(stored, None) == result
    with pytest.raises(ValidationError, match="old_name"):
        column.process_result_value(stored.replace(json.dumps(key), '"old_name"'), None)
