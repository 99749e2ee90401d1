"""Grading an instance from a site's spool, for first grades and re-grades."""

import time

from maculink.db.models.studies import Instance
from maculink.domain.results import InstanceResult
from maculink.grading.graders import Graders, grade_file
from maculink.site import Site
from maculink_models.arrays import Heatmaps


def grade_stored_instance(
    site: Site, graders: Graders, instance: Instance
) -> tuple[InstanceResult, Heatmaps, float]:
    """Return the result of `instance`, its heatmaps, and the elapsed seconds. Stores nothing."""
    assert instance.file, "retention removes only graded instances"
    start_time = time.perf_counter()
    result, heatmaps = grade_file(
        site.data_directory.get_path(instance.file),
        str(instance.id),
        graders,
        secondary_capture=instance.secondary_capture,
    )
    return result, heatmaps, time.perf_counter() - start_time
