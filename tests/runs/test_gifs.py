import numpy as np
import pytest
from PIL import Image, ImageSequence

from marl.experience import clips
from marl.runs.gifs import write_gif
from tests.helpers import BRIEF, rows
from tests.stage import Stage


def film(fps, steps, paint):
    clip = clips.Clip(fps)
    for step in range(steps):
        clip.add(paint(step) if clip.wants_frame else None)
    return clip


def play(path):
    with Image.open(path) as gif:
        return [(np.asarray(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]


def bar(step):
    picture = np.full((20, 256, 3), 255, np.uint8)
    picture[:, step % 256] = (200, 0, 0)
    return picture


@pytest.mark.parametrize(("fps", "steps"), [(2, 7), (30, 90), (50, 101), (60, 120), (500, 250)])
def test_a_gif_shows_its_frames_at_the_real_speed(tmp_path, fps, steps):
    frames = play(write_gif(tmp_path, film(fps, steps, bar), 0, 0, 0.0))
    delays = [delay for _, delay in frames]
    assert sum(delays) == pytest.approx(1000 * steps / fps, abs=20) and min(delays) >= 20
    for (picture, _), shown_at in zip(frames, np.cumsum([0, *delays]), strict=False):
        step = picture[0, :, 1].argmin()
        np.testing.assert_array_equal(picture, bar(step))
        assert shown_at == pytest.approx(1000 * step / fps, abs=10)


@pytest.mark.parametrize(("limit", "value"), [("MAX_FRAMES", 20), ("MAX_BYTES", 4000)])
def test_a_long_episode_takes_bounded_memory_and_keeps_its_speed(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(clips, limit, value)
    clip = film(25, 20_000, bar)
    assert 2 < len(clip.frames) <= clips.MAX_FRAMES and sum(map(len, clip.frames)) <= clips.MAX_BYTES
    assert sum(delay for _, delay in play(write_gif(tmp_path, clip, 0, 0, 0.0))) == 800_000


@pytest.mark.parametrize(("every", "workers"), [(1, 0), (3, 0), (1, 2)])
def test_gif_every_records_training_episodes_under_their_own_names(train, every, workers):
    run = train("marl/relay-v0", **BRIEF | {"copies": 1}, gifs=True, gif_every=every, workers=workers)
    episodes = rows(run, "episodes")[::every]
    names = [f"episode_{e['episode']:07d}_step_{e['step']:09d}_return_{e['return']:.2f}.gif" for e in episodes]
    assert sorted(path.name for path in run.path.glob("gifs/episode_*")) == names
    assert len(play(run.path / "gifs" / names[-1])) == 11


def test_an_environment_that_cannot_draw_trains_with_one_notice(train, capsys):
    run = train(Stage, **BRIEF, gifs=True, gif_every=1)
    assert run.steps >= 120 and not (run.path / "gifs").exists()
    assert capsys.readouterr().err.count("No GIFs") == 1


def test_a_render_that_raises_is_reported_and_the_run_goes_on(train, capsys):
    class Clumsy(Stage):
        def render(self):
            raise KeyError("brush")

    assert train(Clumsy, **BRIEF, gifs=True).steps >= 120
    assert "render() raised KeyError: 'brush' (test_gifs.py" in capsys.readouterr().err


def test_float_frames_and_numpy_metadata_work(train):
    class Painter(Stage):
        def __init__(self):
            super().__init__()
            self.metadata |= {"render_fps": np.int64(10), "topology": {"a": {"b"}}}

        def render(self):
            return np.full((4, 4, 3), 0.5)

    (path,) = train(Painter, **BRIEF, gifs=True).path.glob("gifs/*")
    assert [(picture.max(), delay) for picture, delay in play(path)] == [(127, 100)] * 7
