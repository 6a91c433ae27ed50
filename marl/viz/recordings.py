"""An episode's frames, compressed as they arrive in bounded memory, and written as a GIF or an MP4."""

import io
import math
import re
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import imageio.v3 as imageio
import numpy as np
from PIL import Image

from marl.errors import require_extra
from marl.runs.folder import replacing

LONGEST_SIDE = 480
NARROWEST_STRIP = 320
MAX_FPS = 30  # browsers slow down anything much faster
MAX_BYTES = 12 * 2**20
MAX_FRAMES = 1000
LAST_FRAME_SECONDS = 0.5  # at least, or a GIF would start again before anyone saw how the episode ended


class Reel:
    """Keeps every `stride`-th frame. When full, it drops half and doubles the stride."""

    def __init__(self, fps: float, keeps_all: bool = False) -> None:
        self.fps = fps
        self.stride = 1 if keeps_all else int(np.ceil(fps / MAX_FPS))
        self._keeps_all = keeps_all
        self.frames: list[Any] = []
        self.length = 0  # frames that went by, kept or not

    @property
    def wants_frame(self) -> bool:
        return self.length % self.stride == 0

    def _thin(self, size: int = 0) -> None:
        if (len(self.frames) > MAX_FRAMES or size > MAX_BYTES) and not self._keeps_all:
            self.frames = self.frames[::2]
            self.stride = self.stride * 2


class Clip(Reel):
    """A reel whose frames are one-frame GIFs.

    It ends on the episode's last step, even if that is less than a stride on.
    """

    def __init__(self, fps: float, keeps_all: bool = False) -> None:
        super().__init__(fps, keeps_all)
        self.problem = ""  # why drawing failed, if it did
        self.traces: list[Any] = []  # of each step, if they are kept
        self._size: tuple[int, int] | None = None

    @property
    def trouble(self) -> str:
        """Why there are no frames to show, or "" if there are some."""
        if self.problem:
            return f"render() raised {self.problem}"
        return "" if self.frames else 'the environment draws no picture with render_mode="rgb_array".'

    def add(self, frame: np.ndarray | None, strip: Callable[[int], Image.Image] | None = None) -> None:
        """Call on every step, with a picture if `wants_frame`. `strip` draws what goes under it, given a width."""
        if frame is not None:
            self._keep(frame, strip)
            self._thin(sum(map(len, self.frames)))
        self.length += 1

    @property
    def lacks_ending(self) -> bool:
        """Whether the latest step has no frame, because it fell between strides or was thinned away."""
        return (len(self.frames) - 1) * self.stride < self.length - 1

    def end_on(self, frame: np.ndarray | None, strip: Callable[[int], Image.Image] | None = None) -> None:
        """Call once the episode is over, with the picture of its last step, if `lacks_ending`."""
        if frame is not None:
            self._keep(frame, strip)

    def _keep(self, frame: np.ndarray, strip: Callable[[int], Image.Image] | None) -> None:
        picture = Image.fromarray(frame)
        if self._size is None:
            shrink = min(1, LONGEST_SIDE / max(picture.size))
            self._size = (max(1, round(picture.width * shrink)), max(1, round(picture.height * shrink)))
        picture = picture.resize(self._size, Image.Resampling.BOX)
        if strip is not None:
            picture = _stacked(picture, strip(max(picture.width, NARROWEST_STRIP)))
        # Pillow picks a palette for RGBA with its fast method, and for RGB with its slow one.
        pixels = np.asarray(picture.convert("RGBA"))
        self.frames.append(imageio.imwrite("<bytes>", pixels, extension=".gif"))

    def drawn(self) -> "Clip":
        return self

    def seconds(self) -> np.ndarray:
        """[frame + 1]: when each frame starts, and when the last one ends."""
        starts = np.minimum(np.arange(len(self.frames)) * self.stride, self.length - 1) / self.fps
        return np.append(starts, max(self.length / self.fps, starts[-1] + LAST_FRAME_SECONDS))


def _stacked(picture: Image.Image, strip: Image.Image) -> Image.Image:
    both = Image.new("RGB", (strip.width, picture.height + strip.height), strip.getpixel((0, 0)))
    both.paste(picture, ((strip.width - picture.width) // 2, 0))
    both.paste(strip, (0, picture.height))
    return both


_NAME = re.compile(r"(.*)episode_(\d+)_step_(\d+)_return_(-?\d+\.\d+)\.gif")
_LOOP_FOR_EVER = b"\x21\xff\x0bNETSCAPE2.0\x03\x01\x00\x00\x00"
_HAS_PALETTE = 0x80
_EXTENSION = 0x21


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
    """Write a clip by joining its one-frame GIFs. imageio's animation writer would hold every frame uncompressed."""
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


def require_mp4() -> None:
    require_extra("mp4", "An MP4", "imageio_ffmpeg")


def write_mp4(path: Path, clip: Clip) -> Path:
    import imageio_ffmpeg

    width, height = Image.open(io.BytesIO(clip.frames[0])).size
    fps = clip.fps / clip.stride
    # All of an MP4's frames last as long, so the last is held by repeating it.
    repeats = math.ceil(round(np.diff(clip.seconds())[-1] * fps, 6))
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "clip.mp4")
        size = (width + width % 2, height + height % 2)  # H.264 needs even sides
        writer = imageio_ffmpeg.write_frames(draft, size, fps=fps, quality=8, macro_block_size=2)
        writer.send(None)
        for frame in clip.frames[:-1] + clip.frames[-1:] * repeats:
            pixels = np.asarray(Image.open(io.BytesIO(frame)).convert("RGB"))
            writer.send(np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge"))
        writer.close()
        with replacing(path) as file:
            file.write(draft.read_bytes())
    return path
