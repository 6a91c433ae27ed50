"""A clip as an MP4."""

import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from marl.errors import require_extra
from marl.experience.clips import Clip
from marl.runs.folder import replacing


def require_mp4() -> None:
    require_extra("mp4", "An MP4", "imageio_ffmpeg")


def write_mp4(path: Path, clip: Clip) -> Path:
    import imageio_ffmpeg

    width, height = Image.open(io.BytesIO(clip.frames[0])).size
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "clip.mp4")
        size = (width + width % 2, height + height % 2)  # H.264 needs even sides
        writer = imageio_ffmpeg.write_frames(draft, size, fps=clip.fps / clip.stride, quality=8, macro_block_size=2)
        writer.send(None)
        for frame in clip.frames:
            pixels = np.asarray(Image.open(io.BytesIO(frame)).convert("RGB"))
            writer.send(np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge"))
        writer.close()
        with replacing(path) as file:
            file.write(draft.read_bytes())
    return path
