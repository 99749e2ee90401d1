"""A study's images as JPEG: frames, with or without overlays, and scan maps."""

import base64
import io
import threading
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Response
from PIL import Image

from maculink import audit
from maculink.domain.formatting import list_flagged_keys
from maculink.domain.results import Acquisition, StudyResult
from maculink.reports.key_images import AcquisitionImages, find_localizer, index_instances
from maculink.reports.rendering import overlay
from maculink.reports.rendering.scan_map import has_thickness_map
from maculink.site import Site
from maculink.studies.results import load_effective_result
from maculink.web.dependencies import CurrentSite, CurrentUser, RowId, get_study_or_404
from maculink.web.entries import is_concealed
from maculink.web.study_images import StudyImages
from maculink.worklist.filters import MAX_ROW_ID
from maculink_models.arrays import Pixels

router = APIRouter(prefix="/studies/{study_id}")

SCAN_MAP_SIZE_PX = 320
_MAX_IMAGE_SIDE_PX = 1536
_decode_semaphore = threading.Semaphore(2)  # bounds the memory and CPU used for decoding


@router.get("/images/{instance_id}/{frame}")
def get_frame_image(
    site: CurrentSite,
    user: CurrentUser,
    study_id: RowId,
    instance_id: RowId,
    frame: Annotated[int, Path(ge=0, le=MAX_ROW_ID)],
    heatmap: bool = False,
    outlines: bool = False,
) -> Response:
    images, key = StudyImages(site, study_id), str(instance_id)
    with _decode_semaphore:
        pixels = images.read_frames(key, [frame])[0]
        if (scale := _MAX_IMAGE_SIDE_PX / max(pixels.shape[:2])) < 1:
            height, width = (max(round(side * scale), 1) for side in pixels.shape[:2])
            pixels = overlay.resize_image(pixels, width, height)
        if heatmap or outlines:
            _, _, flagged_keys = _load_acquisition(site, study_id, key)
            if flagged_keys is not None:
                layers = overlay.select_frame_overlay(
                    images.read_heatmaps(key), frame, flagged_keys
                )
                if heatmap and layers.heatmaps:
                    pixels = overlay.overlay_heatmaps(pixels, layers.heatmaps)
                if outlines and layers.mask is not None:
                    pixels = overlay.outline_fluid(pixels, layers.mask)
    audit.record_view(site, user.name, "view study", study_id)
    return Response(_encode_jpeg(pixels), media_type="image/jpeg")


@router.get("/maps/{instance_id}")
def get_scan_map(
    site: CurrentSite,
    user: CurrentUser,
    study_id: RowId,
    instance_id: RowId,
    thickness: bool = False,
) -> dict[str, object]:
    """Return the en face map of the scan that holds `instance_id`, with each B-scan's line."""
    result, scan, flagged_keys = _load_acquisition(site, study_id, str(instance_id))
    if not scan.bscans:
        raise HTTPException(404, "There is no such scan.")
    localizer = find_localizer(scan, index_instances(result))
    images = AcquisitionImages(scan, StudyImages(site, study_id), localizer, SCAN_MAP_SIZE_PX)
    with _decode_semaphore:
        if flagged_keys is None:
            scan_map = images.base_map
        elif thickness and has_thickness_map(scan):
            scan_map = images.base_map.draw_thickness(scan)
        else:
            scan_map = images.build_findings_map(flagged_keys)
    audit.record_view(site, user.name, "view study", study_id)
    encoded = base64.b64encode(_encode_jpeg(scan_map.image)).decode()
    return {
        "image": f"data:image/jpeg;base64,{encoded}",
        "caption": scan_map.caption,
        "lines": (scan_map.lines / SCAN_MAP_SIZE_PX).round(4).tolist(),
    }


def _load_acquisition(
    site: Site, study_id: int, instance_key: str
) -> tuple[StudyResult, Acquisition, list[str] | None]:
    """Return the result, the instance's acquisition, and the keys of the findings to draw on it.

    The keys are None while the study awaits a blind read: nothing may be drawn then.
    """
    with site.read() as session:
        study = get_study_or_404(session, study_id)
        result, conceal = load_effective_result(session, study), is_concealed(site.config, study)
    decisions = {eye.eye: eye.decision for eye in result.eyes}
    for acquisition in result.acquisitions:
        if any(instance.key == instance_key for instance in acquisition.instances):
            keys = (
                None if conceal else list_flagged_keys(acquisition, decisions.get(acquisition.eye))
            )
            return result, acquisition, keys
    raise HTTPException(404, "There is no such image.")


def _encode_jpeg(pixels: Pixels) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=92, subsampling=0)
    return buffer.getvalue()
