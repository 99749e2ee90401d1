"""Writers of E2E, VOL, XML and image exports, built from the formats' layouts."""

import functools
import struct

import cv2
import numpy as np
from PIL import Image

from maculink.demo import synthetic_oct
from maculink.demo.datasets import AXIAL_MM
from maculink.demo.scan_patterns import LOCALIZER_CENTER, MM_PER_PIXEL

LOCALIZER = synthetic_oct.generate_localizer()


def to_intensity(bscans):
    """Invert the logarithmic display curve."""
    return (np.exp(bscans / 255 * 8.285 - 8.3) - 2.44e-4).astype("<f4")


def get_coordinates_mm(line):
    return [value * MM_PER_PIXEL for value in (*line.start[::-1], *line.end[::-1])]


def write_vol(path, bscans, lines, eye="OD", pattern=3):
    count, rows, columns = bscans.shape
    header = struct.pack(
        "<12s3L3d2L2dLd4sQlL16s",
        *(b"HSF-OCT-103", columns, count, rows, 5.9 / columns, 0.12, AXIAL_MM),
        *(768, 768, MM_PER_PIXEL, MM_PER_PIXEL, 30, 0, eye.encode(), 0, pattern, 256, b"7"),
    )
    parts = [header.ljust(2048, b"\0"), LOCALIZER.tobytes()]
    for bscan, line in zip(to_intensity(bscans), lines, strict=True):
        bscan_header = struct.pack("<12sL4d", b"HSF-BS-103", 256, *get_coordinates_mm(line))
        parts += [bscan_header.ljust(256, b"\0"), bscan.tobytes()]
    path.write_bytes(b"".join(parts))
    return path


def write_xml(path, bscans, lines, eye="OD", pattern=3):
    def build_image(name, image_type, pixels, scales, position=""):
        Image.fromarray(pixels).convert("RGB").save(path.with_name(name))
        return (
            f"<Image><ImageType><Type>{image_type}</Type></ImageType><OphthalmicAcquisitionContext>"
            f"<Width>{pixels.shape[1]}</Width><Height>{pixels.shape[0]}</Height>"
            f"<ScaleX>{scales[0]}</ScaleX><ScaleY>{scales[1]}</ScaleY>{position}"
            "</OphthalmicAcquisitionContext>"
            f"<ImageData><ExamURL>file:///C:\\Export\\{name}</ExamURL></ImageData></Image>"
        )

    position = (
        "<Start><Coord><X>{}</X><Y>{}</Y></Coord></Start>"
        "<End><Coord><X>{}</X><Y>{}</Y></Coord></End>"
    )
    images = [build_image("IR.tif", "LOCALIZER", LOCALIZER, [MM_PER_PIXEL] * 2)]
    scales = (5.9 / bscans.shape[2], AXIAL_MM)
    for index, (bscan, line) in enumerate(zip(bscans, lines, strict=True)):
        coordinates = position.format(*get_coordinates_mm(line))
        images.append(build_image(f"B{index}.tif", "OCT", bscan, scales, coordinates))
    path.write_text(
        "<HEDX><BODY><Patient><PatientID>P1</PatientID><LastName>Müller</LastName><Study><Series>"
        f"<ID>7</ID><Type>{'Circle' if pattern == 2 else 'Volume'}</Type>"
        f"<Laterality>{ {'OD': 'R', 'OS': 'L'}.get(eye, '') }</Laterality>{''.join(images)}"
        "</Series></Study></Patient></BODY></HEDX>"
    )
    return path


@functools.cache
def _get_e2e_codes():
    """Return the 16-bit float code that displays as each gray level."""
    from eyepy.io.he.e2e_format import Bscan

    order = np.argsort(Bscan.LUT)
    return order[np.searchsorted(Bscan.LUT[order], to_intensity(np.arange(256)))].astype("<u2")


def build_e2e_records(bscans, lines, eye="OD", pattern=3, series_id=7):
    """Return (series ID, slice ID, type, content) for each record of one series."""

    def build_image(image_type, samples):
        header = struct.pack("<5L", samples.nbytes, image_type, samples.size, *samples.shape)
        return header + samples.tobytes()

    count, rows, columns = bscans.shape
    records = [(-1, 0x40000000, build_image(0x02010201, LOCALIZER))]
    if eye:
        records.append((-1, 11, bytes(14) + {"OD": b"R", "OS": b"L"}[eye] + bytes(12)))
    for index, (bscan, line) in enumerate(zip(bscans, lines, strict=True)):
        center_mm = LOCALIZER_CENTER * MM_PER_PIXEL
        degrees = [(value - center_mm) / 0.2896 for value in get_coordinates_mm(line)]
        header = struct.pack(
            "<4x2L4f8xf20x4L", rows, columns, *degrees, AXIAL_MM, columns, count, index, pattern
        )
        records.append((2 * index, 10004, header.ljust(428, b"\0")))
        records.append((2 * index, 0x40000000, build_image(0x02200201, _get_e2e_codes()[bscan])))
    return [(series_id, *record) for record in records]


def write_e2e_records(path, records, records_per_chunk=4):
    def build_header(magic, entry_count):
        return struct.pack("<12sL20s4L", magic, 100, b"\xff" * 18, entry_count, 0, 0, 0)

    content = build_header(b"CMDb", 0)[:36] + build_header(b"MDbMDir", 512)
    for first in range(0, len(records), records_per_chunk):
        chunk = records[first : first + records_per_chunk]
        start = len(content) + 52 + 44 * len(chunk)
        directory = data = b""
        for series_id, slice_id, type_id, item in chunk:
            fields = struct.pack(
                "<2L4l2H2L", len(item), 0, 1, 1, series_id, slice_id, 0, 0, type_id, 0
            )
            directory += struct.pack("<2L", 0, start + len(data)) + fields
            data += struct.pack("<12s12x", b"MDbData") + fields + item
        content += build_header(b"MDbDir", len(chunk)) + directory + data
    path.write_bytes(content)
    return path


def write_e2e(path, *scan, **options):
    return write_e2e_records(path, build_e2e_records(*scan, **options))


def compose_export(bscan, localizer_side=496, banner_rows=100, background=0):
    """Lay out `bscan` as HEYEX does, with a green scan line and a banner."""
    canvas = np.full(
        (localizer_side + banner_rows, localizer_side + bscan.shape[1], 3), background, np.uint8
    )
    localizer = cv2.resize(LOCALIZER, (localizer_side, localizer_side))
    canvas[:localizer_side, :localizer_side] = localizer[..., np.newaxis]
    canvas[: len(bscan), localizer_side:] = bscan[..., np.newaxis]
    cv2.arrowedLine(canvas, (80, 250), (410, 250), (0, 255, 0), 3)
    cv2.putText(canvas, "12/01/2026, OD", (5, localizer_side + 30), 0, 0.6, (128, 128, 128))
    return canvas


EXPORT_WRITERS = {"e2e": write_e2e, "vol": write_vol, "xml": write_xml}
