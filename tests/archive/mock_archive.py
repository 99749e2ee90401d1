"""An archive on pynetdicom's query/retrieve SCP, which returns no optional key by default."""

from contextlib import contextmanager

from pydicom import Dataset
from pynetdicom import AE, build_context, evt

from maculink.network.service_classes import STUDY_ROOT_FIND, STUDY_ROOT_GET, STUDY_ROOT_MOVE

_KEYS_BY_LEVEL = {
    "STUDY": ("StudyInstanceUID", "StudyDate"),
    "SERIES": ("SeriesInstanceUID", "Modality"),
    "IMAGE": ("SOPInstanceUID",),
}


@contextmanager
def run_mock_archive(datasets, *, listener_port=None, lists_classes=False, unavailable_uids=()):
    """Yield the settings for [archive]. The `unavailable_uids` are listed but not sent."""
    sop_classes = {dataset.SOPClassUID for dataset in datasets}

    def find_datasets(identifier):
        first_day, _, last_day = (identifier.get("StudyDate") or "0-9").partition("-")
        return [
            dataset
            for dataset in datasets
            if first_day <= dataset.StudyDate <= last_day
            and not identifier.get("StudyTime")
            and all(
                not identifier.get(key) or dataset.get(key) in identifier.get(key)
                for key in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
            )
        ]

    def on_find(event):
        level = event.identifier.QueryRetrieveLevel
        keys = _KEYS_BY_LEVEL[level] + (("SOPClassUID",) * (lists_classes and level == "IMAGE"))
        for dataset in {d.get(keys[0]): d for d in find_datasets(event.identifier)}.values():
            match = Dataset()
            match.update({key: dataset.get(key) for key in keys})
            yield 0xFF00, match

    def on_get(event):
        matches = find_datasets(event.identifier)
        yield len(matches)
        for dataset in matches:
            if dataset.SOPInstanceUID in unavailable_uids:
                yield 0xA702, None
                return
            yield 0xFF00, dataset

    def on_move(event):
        contexts = [build_context(sop_class) for sop_class in sop_classes]
        yield "127.0.0.1", listener_port, {"contexts": contexts}
        yield from on_get(event)

    entity = AE("ARCHIVE")
    for service_class in (STUDY_ROOT_FIND, STUDY_ROOT_GET, STUDY_ROOT_MOVE):
        entity.add_supported_context(service_class)
    for sop_class in sop_classes:
        entity.add_supported_context(sop_class, scu_role=True, scp_role=True)
    handlers = [(evt.EVT_C_FIND, on_find), (evt.EVT_C_GET, on_get), (evt.EVT_C_MOVE, on_move)]
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
    try:
        yield {"host": "127.0.0.1", "port": server.server_address[1], "ae_title": "ARCHIVE"}
    finally:
        entity.shutdown()
