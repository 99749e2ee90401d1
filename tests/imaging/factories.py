"""Factories of small DICOM files, and conversion between transfer syntaxes with external tools."""

import functools
import itertools
import struct
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np

from maculink.demo import datasets, synthetic_oct
from maculink.grading.warm_up import load_sample_photograph
from tests.support.external_tools import find_program

STUDY = datasets.create_study()
build_item, build_code = datasets._build_item, datasets._build_code
_file_numbers = itertools.count()

LOSSLESS_CONVERSIONS = {
    "implicit": "dcmconv +ti",
    "big-endian": "dcmconv +tb",
    "deflated": "dcmconv +td",
    "undefined-lengths": "dcmconv -e",
    "group-lengths": "dcmconv +g",
    "no-preamble": "dcmconv -F +ti",
    "rle": "dcmcrle",
    "jpeg-lossless-sv1": "dcmcjpeg +e1",
    "jpeg-lossless": "dcmcjpeg +el",
    "jpeg-lossless-in-fragments": "dcmcjpeg +e1 +fs 1 -ot",
    "jpeg-lossless-by-gdcm": "gdcmconv --jpeg",
    "jpeg-ls": "dcmcjpls",
    "jpeg-ls-by-plane": "dcmcjpls +in",
    "jpeg-2000": "gdcmconv --j2k",
}


@functools.cache
def generate_bscans():
    """Return three small frames whose maximum is 255."""
    frames = synthetic_oct.generate_volume("drusen", 3)[:, 170:330:2, ::4].copy()
    frames[:, 0, 0] = 255
    return frames


@functools.cache
def load_rgb_pixels(side=96):
    return cv2.resize(load_sample_photograph(), (side + 8, side), interpolation=cv2.INTER_AREA)


def build_opt(pixels=None, **attributes):
    scan = datasets.build_spectralis_opt(generate_bscans() if pixels is None else pixels, STUDY)
    return set_attributes(scan, **attributes)


def build_photo(pixels=None, lossless=True, **attributes):
    photograph = datasets.build_photograph(
        load_rgb_pixels() if pixels is None else pixels, STUDY, lossless=lossless
    )
    return set_attributes(photograph, **attributes)


def set_attributes(dataset, **attributes):
    """Set `attributes` on `dataset` and return it. A value of None removes the attribute."""
    for keyword, value in attributes.items():
        if value is None:
            dataset.pop(keyword, None)
        else:
            setattr(dataset, keyword, value)
    return dataset


def replace_samples(dataset, samples, bits_stored=None, **attributes):
    """Replace the Pixel Data of `dataset` with the raw bytes of `samples`."""
    allocated = 8 * samples.itemsize
    bits = bits_stored or allocated
    dataset.add_new("PixelData", "OB" if allocated == 8 else "OW", samples.tobytes())
    depth = {"BitsAllocated": allocated, "BitsStored": bits, "HighBit": bits - 1}
    return set_attributes(dataset, **depth | attributes)


def save_dicom(directory, dataset):
    return datasets.save_dataset(dataset, directory / f"{next(_file_numbers)}.dcm")


def write_file(directory, content, suffix=".dcm"):
    path = directory / f"{next(_file_numbers)}{suffix}"
    path.write_bytes(content)
    return path


def convert_dicom(path, command):
    name, *options = command.split()
    # python-gdcm installs its programs next to the interpreter.
    executable = Path(sys.executable).with_name(name) if name == "gdcmconv" else find_program(name)
    output_path = path.with_name(f"{next(_file_numbers)}.dcm")
    subprocess.run([executable, *options, path, output_path], check=True, capture_output=True)
    return output_path


def build_nested_sequence(depth):
    """Return `depth` nested sequences of undefined length, in Explicit VR Little Endian."""
    opening = struct.pack("<HH2s2xLHHL", 8, 0x1110, b"SQ", 2**32 - 1, 0xFFFE, 0xE000, 2**32 - 1)
    closing = struct.pack("<HHLHHL", 0xFFFE, 0xE00D, 0, 0xFFFE, 0xE0DD, 0)
    return opening * depth + closing * depth


def insert_before_patient_elements(path, extra):
    name = b"\x10\x00\x10\x00PN"
    return write_file(path.parent, path.read_bytes().replace(name, extra + name, 1))


def compute_mean_difference(actual, expected):
    return np.abs(actual.astype(int) - expected).mean()
