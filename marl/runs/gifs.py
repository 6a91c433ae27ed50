"""Joins a clip's one-frame GIFs into an animation.

imageio's own animation writer holds every frame, uncompressed, until it closes.
"""

import re
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from marl.experience.clips import Clip
from marl.runs.folder import replacing

_NAME = re.compile(r"(.*)episode_(\d+)_step_(\d+)_return_(-?\d+\.\d+)\.gif")
_LOOP_FOR_EVER = b"\x21\xff\x0bNETSCAPE2.0\x03\x01\x00\x00\x00"
_HAS_PALETTE, _EXTENSION = 0x80, 0x21


class GifName(NamedTuple):
    step: int
    episode: int
    prefix: str
    score: float
    path: Path


def name_gif(prefix: str, episode: int, step: int, score: float) -> str:
    return f"{prefix}episode_{episode:07d}_step_{step:09d}_return_{score:.2f}.gif"


def list_gifs(folder: Path) -> list[GifName]:
    """A run's GIFs, in the order of training."""
    matches = [(_NAME.fullmatch(path.name), path) for path in (folder / "gifs").glob("*.gif")]
    return sorted(GifName(int(m[3]), int(m[2]), m[1], float(m[4]), path) for m, path in matches if m)


def write_gif(path: Path, clip: Clip) -> Path:
    # GIFs count in hundredths of a second. Rounding the clock, not each delay, keeps the total true.
    delays = np.diff(np.rint(100 * clip.seconds())).clip(2, 0xFFFF).astype(int)
    with replacing(path) as file:
        file.write(b"GIF89a" + clip.frames[0][6:10] + b"\x70\x00\x00" + _LOOP_FOR_EVER)
        for frame, delay in zip(clip.frames, delays, strict=True):
            file.write(struct.pack("<3sBH2x", b"\x21\xf9\x04", 0x04, delay) + _image_block(frame))
        file.write(b";")
    return path


def _image_block(gif: bytes) -> bytes:
    """The picture in a one-frame GIF, carrying that file's palette as its own."""
    size_code = gif[10] & 0x07
    at = 13 + (3 << (size_code + 1) if gif[10] & _HAS_PALETTE else 0)
    palette = gif[13:at]
    while gif[at] == _EXTENSION:  # a label, then length-prefixed pieces up to an empty one
        at += 2
        while gif[at]:
            at += gif[at] + 1
        at += 1
    flags = gif[at + 9]
    if flags & _HAS_PALETTE:
        return gif[at:-1]
    return gif[at : at + 9] + bytes([flags | _HAS_PALETTE | size_code]) + palette + gif[at + 10 : -1]
