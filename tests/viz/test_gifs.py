import functools
import itertools

import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image, ImageColor, ImageSequence

import marl
from marl.envs.spec import EnvSpec
from marl.viz import recordings, strip
from marl.viz.camera import Footage
from marl.viz.recordings import write_gif, write_mp4
from tests.helpers import BRIEF, make_team, rows
from tests.stage import BOX, Stage

HOLD = 500  # milliseconds, of the last frame


def film(fps, steps, paint):
    clip = recordings.Clip(fps)
    for step in range(steps):
        clip.add(paint(step) if clip.wants_frame else None)
    if clip.lacks_ending:
        clip.end_on(paint(steps - 1))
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
    frames = play(write_gif(tmp_path / "a.gif", film(fps, steps, bar)))
    delays = [delay for _, delay in frames]
    assert sum(delays[:-1]) == pytest.approx(1000 * (steps - 1) / fps, abs=20) and min(delays) >= 20
    assert delays[-1] == HOLD
    for (picture, _), shown_at in zip(frames, np.cumsum([0, *delays]), strict=False):
        step = picture[0, :, 1].argmin()
        np.testing.assert_array_equal(picture, bar(step))
        assert shown_at == pytest.approx(1000 * step / fps, abs=10)


@pytest.mark.parametrize(("limit", "value"), [("MAX_FRAMES", 20), ("MAX_BYTES", 4000)])
def test_a_long_episode_takes_bounded_memory_and_keeps_its_speed(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(recordings, limit, value)
    clip = film(25, 20_000, bar)
    assert 2 < len(clip.frames) <= recordings.MAX_FRAMES + 1  # the ending comes on top
    assert sum(map(len, clip.frames[:-1])) <= recordings.MAX_BYTES
    assert sum(delay for _, delay in play(write_gif(tmp_path / "a.gif", clip))) == 799_960 + HOLD


def steps_shown(frames):
    return [picture[0, :, 1].argmin() for picture, _ in frames]


@pytest.mark.parametrize(
    ("fps", "limit", "value", "shown"),
    [
        (50, "MAX_FRAMES", 1000, [0, 2, 4, 6, 7]),
        (10, "MAX_FRAMES", 7, [0, 2, 4, 6, 7]),  # the last step itself sets off the thinning
        (10, "MAX_FRAMES", 3, [0, 4, 7]),
        (10, "MAX_BYTES", 1, [0, 7]),  # which thins only as it is drawn
    ],
)
def test_footage_ends_on_its_last_step(tmp_path, monkeypatch, fps, limit, value, shown):
    monkeypatch.setattr(recordings, limit, value)
    footage = Footage(fps, lambda pose: bar(pose[0]), None)
    for step in range(8):
        footage.add(np.array([step]), 0.0, {})
    frames = play(write_gif(tmp_path / "a.gif", footage.drawn()))
    assert steps_shown(frames) == shown
    assert [delay for _, delay in frames] == [*(np.diff(shown) * 1000 / fps), HOLD]


class Timed(Stage):
    """It draws its clock, at 50 frames a second."""

    def __init__(self, length):
        super().__init__({"a": (0, length, "terminated")})
        self.metadata["render_fps"] = 50

    def render(self):
        return bar(self.time)


class TimedTogether(marl.VectorEnv):
    """The first copy ends on step 3, and is stepped on while the others finish."""

    def setup(self, copies):
        self.possible_agents = ["a"]
        self.metadata = {"render_fps": 50}
        self.clocks = np.zeros(copies, int)
        self.lengths = 3 + 2 * np.arange(copies)

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    action_space = observation_space

    def reset(self, copies, seeds):
        self.clocks[copies] = 0
        return {"a": np.zeros((len(self.clocks), 1))}, {}

    def step(self, actions):
        self.clocks += 1
        zeros = np.zeros(len(self.clocks))
        return {"a": zeros[:, None]}, {"a": zeros}, {"a": self.clocks == self.lengths}, {"a": zeros > 0}, {}

    def render(self, copy):
        return bar(self.clocks[copy])


@pytest.mark.parametrize(
    ("env", "shown"),
    [(functools.partial(Timed, 3), [0, 2, 3]), (functools.partial(Timed, 4), [0, 2, 4]), (TimedTogether, [0, 2, 3])],
    ids=["between strides", "on a stride", "in lockstep"],
)
def test_a_runs_gifs_end_on_the_last_step_and_hold_it(train, env, shown):
    run = train(env, **BRIEF | {"steps": 20}, gifs=True, gif_every=100, eval_gifs=True, gif_strip=False, workers=0)
    for kind in ("episode", "eval", "best"):
        frames = play(min(run.path.glob(f"gifs/{kind}_*")))
        assert steps_shown(frames) == shown
        assert frames[-1][1] == HOLD


def test_an_mp4_ends_on_the_last_step_and_holds_it(tmp_path):
    clip = film(50, 6, lambda step: np.full((16, 16, 3), 40 * step, np.uint8))
    facts, *frames = imageio_ffmpeg.read_frames(write_mp4(tmp_path / "a.mp4", clip))
    assert facts["fps"] == 25
    assert [round(frame[0] / 40) for frame in frames] == [0, 2, 4] + [5] * 13


@pytest.mark.slow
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

    (path,) = train(Painter, **BRIEF, gifs=True, gif_strip=False).path.glob("gifs/best_*")
    assert [(picture.max(), delay) for picture, delay in play(path)] == [(128, 100)] * 6 + [(128, HOLD)]


def test_the_strip_goes_under_the_picture_unless_it_is_turned_off(train):
    (with_strip,), (without,) = (
        train("marl/relay-v0", **BRIEF, gifs=True, gif_strip=on).path.glob("gifs/best_*") for on in (True, False)
    )
    frames, (height, _, _) = [picture for picture, _ in play(with_strip)], play(without)[0][0].shape
    assert len(frames[0]) == height + strip.HEIGHT and (frames[1][height:] != frames[2][height:]).any()


def drawn(proposals=((0, 0), (0, 0)), heard=(), lost=(), message=(0,), sent=True, agents=2):
    own = {"proposals": proposals, "heard": [heard], "lost": [lost], "messages": [message], "sent": [sent]}
    return np.asarray(strip.draw_strip(480, make_team(agents).spec, {"agent_0": own}, "", ""))


def shows(colour, **step):
    """Under the legend."""
    return (np.abs(drawn(**step)[strip.TOP :] - np.array(ImageColor.getrgb(colour))).max(-1) < 12).any()


def test_the_strip_draws_a_proposal_moving_to_its_commitment():
    rows, columns = np.nonzero((drawn([[-1, 0], [1, 0]]) == ImageColor.getrgb(strip.COLOURS[0])).all(-1))
    rows, columns = rows[rows >= strip.TOP], columns[rows >= strip.TOP]
    assert columns.max() < 240  # in the first agent's panel
    assert rows[columns.argmin()] > strip.BOTTOM - 8 and rows[columns.argmax()] < strip.TOP + 8


def test_the_strip_draws_an_arrow_only_for_who_was_heard():
    def has_wires(heard):
        return (drawn(heard=heard)[strip.WIRES + 2 :] != ImageColor.getrgb(strip.PAPER)).any()

    assert has_wires(["agent_1"]) and not has_wires([])


@pytest.mark.parametrize("agents", [2, 12, 200])
def test_the_strip_shows_lost_offers_and_the_messages_that_were_sent(agents):
    assert shows(strip.LOST, agents=agents, lost=["agent_1"]) and not shows(
        strip.LOST, agents=agents, heard=["agent_1"]
    )
    assert shows(strip.LOW, agents=agents, message=[-1]) and not shows(strip.LOW, agents=agents, message=[1])
    assert not shows(strip.LOW, agents=agents, message=[-1], sent=False)
    assert shows(strip.HEARD, agents=agents, heard=["agent_1"]) == (agents > 10)


def lettering(monkeypatch, width, agents):
    """The texts of a strip in columns, each with its left, top and right."""
    texts = []

    def note(pen, left, top, text, colour):
        texts.append((text, left, top, left + strip._font().getlength(text)))

    monkeypatch.setattr(strip._Pen, "text", note)
    spec = EnvSpec.of(dict.fromkeys(agents, (BOX, BOX)))
    strip.draw_strip(width, spec, {}, "", "", links=99)
    return texts


def numbered(stem, count):
    return [f"{stem}_{number}" for number in range(count)]


@pytest.mark.parametrize(
    ("width", "agents", "labels"),
    [
        (420, numbered("car", 10), numbered("car", 10)),
        (420, numbered("car", 20), [str(number) for number in range(20)]),
        (320, numbered("car", 120), [str(number) for number in range(0, 120, 11)]),
        (320, ["adversary_0", "agent_0"], ["adve0", "agen0"]),
        (320, ["WWWWWWWW", "MMMMMMMM"], ["WWW", "MMM"]),
        (320, ["the_robot_north", "the_robot_south"], ["_north", "_south"]),
    ],
)
def test_labels_are_whole_tell_the_agents_apart_and_never_overlap(monkeypatch, width, agents, labels):
    names = [each for each in lettering(monkeypatch, width, agents) if each[2] > strip.WIRES]
    assert [text for text, *_ in names] == labels
    assert all(first[3] + 3 < second[1] for first, second in itertools.pairwise(names))
    assert names[-1][3] < width


def test_the_columns_begin_clear_of_the_names_of_their_rows():
    picture = drawn(heard=["agent_1"], agents=12)
    first_column = (picture[strip.WIRES - 5] == ImageColor.getrgb(strip.HEARD)).all(-1).argmax()
    assert (picture[strip.TOP : strip.WIRES, first_column - 3 : first_column] == ImageColor.getrgb(strip.PAPER)).all()


def test_every_evaluation_can_leave_a_gif_too(train):
    run = train("marl/relay-v0", **BRIEF | {"eval_every": 60}, gifs=True, eval_gifs=True, gif_every=100)
    assert [path.name.split("episode")[0] for path in sorted(run.path.glob("gifs/*"))] == [
        "best_",
        "",
        "eval_",
        "eval_",
        "highest_",
        "lowest_",
    ]
