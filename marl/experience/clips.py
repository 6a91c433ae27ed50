"""An episode's frames, compressed as they arrive, in bounded memory."""

from collections.abc import Callable
from typing import Any

import imageio.v3 as imageio
import numpy as np
from PIL import Image

LONGEST_SIDE = 480
NARROWEST_STRIP = 320
MAX_FPS = 30  # browsers slow down anything much faster
MAX_BYTES = 12 * 2**20
MAX_FRAMES = 1000


class Clip:
    """Keeps every `stride`-th frame as a one-frame GIF. When full, it drops half and doubles the stride."""

    def __init__(self, fps: float) -> None:
        self.fps = fps
        self.stride = int(np.ceil(fps / MAX_FPS))
        self.frames: list[bytes] = []
        self.length = 0  # frames that went by, kept or not
        self.problem = ""  # why drawing failed, if it did
        self.traces: list[Any] = []  # of each step, if they are kept
        self._size: tuple[int, int] | None = None

    @property
    def wants_frame(self) -> bool:
        return self.length % self.stride == 0

    @property
    def trouble(self) -> str:
        """Why there is nothing to show, if there is not."""
        if self.problem:
            return f"render() raised {self.problem}"
        return "" if self.frames else 'the environment draws no picture with render_mode="rgb_array".'

    def add(self, frame: np.ndarray | None, strip: Callable[[int], Image.Image] | None = None) -> None:
        """Call on every step, with a picture if `wants_frame`. `strip` draws what goes under it, given a width."""
        if frame is not None:
            self._keep(frame, strip)
        self.length += 1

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
        if len(self.frames) > MAX_FRAMES or sum(map(len, self.frames)) > MAX_BYTES:
            self.frames, self.stride = self.frames[::2], self.stride * 2

    def seconds(self) -> np.ndarray:
        """[frame + 1]: when each frame starts, and when the last one ends."""
        return np.minimum(np.arange(len(self.frames) + 1) * self.stride, self.length) / self.fps


def _stacked(picture: Image.Image, strip: Image.Image) -> Image.Image:
    both = Image.new("RGB", (strip.width, picture.height + strip.height), strip.getpixel((0, 0)))
    both.paste(picture, ((strip.width - picture.width) // 2, 0))
    both.paste(strip, (0, picture.height))
    return both
