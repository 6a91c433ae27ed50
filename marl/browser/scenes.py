"""An episode's steps as the page's player takes them."""

import base64
import io
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from marl.envs.actions import to_native
from marl.tasks.games.game import colour_of
from marl.training.reruns import Rerun, Scene

LONGEST_SIDE = 720  # pixels
MOST_OBSERVED = 40  # values of an observation that are shown
LONGEST_TEXT = 200  # of a value in an info
DIGITS = 5


def described(rerun: Rerun) -> dict[str, Any]:
    spec = rerun.theatre.spec
    agents = [
        {"name": name, "colour": colour_of(seat), "continuous": int(spec.layout.in_use[seat].sum())}
        for seat, name in enumerate(spec.agents)
    ]
    facts = {"agents": agents, "fps": spec.fps, "has_negotiation": rerun.tape.talk[0] is not None}
    return {name: rerun.row.get(name) for name in ("step", "seed", "length", "return", "end")} | facts


def scenes_of(rerun: Rerun) -> Iterator[dict[str, Any]]:
    for scene in rerun.scenes(draw=True):
        picture = rerun.picture(scene)
        shown = {"score": rerun.score, "picture": None if picture is None else _as_address(picture)}
        yield plain(shown if scene.outcome is None else shown | _step_of(rerun, scene))


def plain(value: Any) -> Any:
    """As JSON data, rounded, and with None for a number that is not finite."""
    if isinstance(value, float):
        return float(f"{value:.{DIGITS}g}") + 0.0 if math.isfinite(value) else None
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(name): plain(part) for name, part in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def _step_of(rerun: Rerun, scene: Scene) -> dict[str, Any]:
    assert scene.before is not None and scene.actions is not None and scene.outcome is not None
    spec = rerun.theatre.spec
    layout = spec.observation_layout
    before = scene.before
    outcome = scene.outcome
    infos = {str(key): info for key, info in rerun.env.infos(0).items()}
    observations = layout.flat(before.leaves)[0] if spec.observation_size <= MOST_OBSERVED else None

    agents: list[dict[str, Any] | None] = [None] * len(spec.agents)
    for seat in np.flatnonzero(before.alive[0]).tolist():
        name = spec.agents[seat]
        own = {"reward": outcome.rewards[0, seat], "return": scene.returns[seat], "info": _as_text(infos.get(name))}
        if before.acts[0, seat]:
            own["action"] = to_native(spec.action_spaces[seat], scene.actions[seat])
        if before.acts[0, seat] and spec.has_claims:
            claims = before.leaves[layout.first_table][0, seat, own["action"]]
            own["claimed"] = claims[claims > 0] - 1
        if observations is not None:
            own["observation"] = observations[seat, : spec.observation_sizes[seat]]
        if outcome.terminated[0, seat] or outcome.truncated[0, seat]:
            own["end"] = "terminated" if outcome.terminated[0, seat] else "truncated"
        agents[seat] = own | {"talk": (scene.trace or {}).get(name)}
    shared = _as_text({key: info for key, info in infos.items() if key not in spec.agents})
    return {"agents": agents, "info": shared, "reward": outcome.rewards[0, rerun.scored()].mean()}


def _as_text(info: Any) -> dict[str, str]:
    items = info.items() if isinstance(info, Mapping) else ()
    return {str(name): str(plain(value))[:LONGEST_TEXT] for name, value in items}


def _as_address(pixels: np.ndarray) -> str:
    picture = Image.fromarray(pixels)
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.BOX)
    file = io.BytesIO()
    picture.quantize(method=Image.Quantize.FASTOCTREE).save(file, "PNG", compress_level=2)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
