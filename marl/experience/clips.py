"""An episode's frames, compressed as they arrive, in bounded memory."""

import imageio.v3 as imageio
import numpy as np
from PIL import Image

LONGEST_SIDE = 480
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
        self._size: tuple[int, int] | None = None

    @property
    def wants_frame(self) -> bool:
        return self.length % self.stride == 0

    def add(self, frame: np.ndarray | None) -> None:
        """Call on every step, with a picture if `wants_frame`."""
        self.length += 1
        if frame is None:
            return
        picture = Image.fromarray(frame)
        if self._size is None:
            shrink = min(1, LONGEST_SIDE / max(picture.size))
            self._size = (max(1, round(picture.width * shrink)), max(1, round(picture.height * shrink)))
        # Pillow picks a palette for RGBA with its fast method, and for RGB with its slow one.
        pixels = np.asarray(picture.resize(self._size, Image.Resampling.BOX).convert("RGBA"))
        self.frames.append(imageio.imwrite("<bytes>", pixels, extension=".gif"))
        if len(self.frames) > MAX_FRAMES or sum(map(len, self.frames)) > MAX_BYTES:
            self.frames, self.stride = self.frames[::2], self.stride * 2

    def seconds(self) -> np.ndarray:
        """[frame + 1]: when each frame starts, and when the last one ends."""
        return np.minimum(np.arange(len(self.frames) + 1) * self.stride, self.length) / self.fps
