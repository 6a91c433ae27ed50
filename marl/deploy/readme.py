"""The README of an exported agent's folder."""

from pathlib import Path

from marl.config.commands import ExportOptions
from marl.deploy.brains import Brain
from marl.deploy.portable.member import negotiator_for
from marl.runs.actors import load_saved
from marl.runs.wording import limits_in_words, score_of
from marl.viz.report.record import Record, as_text

MOST_NAMED = 8
_TEXT = """\
# {name}

One agent of a team of {count} that marl trained on `{env}`. It needs Python 3.11 and `pip install numpy onnxruntime`.

| | |
|---|---|
| Observes | `{observation}` |
| Acts in | `{action}` |
| Hears | {neighbours} |
| Rounds on each step | {rounds} |
| Plays | {manner} |
| Score | {score} |

In this folder, with `robot` and `radio` standing for your own:

```python
from agent import load

agent = load()
agent.reset()  # before each episode
observation, reward, info = robot.start()
while observation is not None:
    offer = agent.propose(observation, reward, info)
    for _ in range(agent.rounds):
        radio.send(offer)  # bytes, which are empty if it has nothing to say
        offer = agent.revise(radio.receive())  # whatever has arrived, as a dict by sender
    observation, reward, info = robot.step(agent.commit())
```

Observations and actions are as the environment has them. The reward may be `None` {reward}.
Its teammates must come from the same checkpoint, whether they are folders like this or from `marl.load_agent`.
An observation or an offer that does not fit raises `agent.UsageError`, and changes nothing.
"""


def readme_of(run: Path, options: ExportOptions, brain: Brain) -> str:
    role = brain.role
    spec = brain.actor.spec
    record = Record.read(run)
    negotiator = negotiator_for(role, None, 0)
    heard = negotiator.neighbours
    observed = " ".join(str(spec.observation_spaces[role.seat]).split())
    return _TEXT.format(
        name=role.name,
        count=len(role.agents),
        env=as_text(record.config.get("env")),
        observation=observed.replace("Box(-inf, inf, ", "Box("),  # a run does not keep those bounds
        action=" ".join(str(spec.action_spaces[role.seat]).split()),
        neighbours=(", ".join(heard) or "Nobody") if len(heard) <= MOST_NAMED else f"Up to {len(heard)} others",
        rounds=negotiator.rounds + role.idle_rounds,
        manner="Greedily" if role.deterministic else "By sampling",
        score=_score(record, load_saved(run, options.checkpoint, parts=())["step"], options, role.deterministic),
        reward="only on an episode's first step" if role.needs_rewards else "on any step",
    )


def _score(record: Record, step: int, options: ExportOptions, deterministic: bool) -> str:
    """Only one that was measured for these weights, played in this way."""
    closing = record.reports if record.result and record.result["step"] == step else []
    reports = closing or [row for row in record.evaluations if row["step"] == step]
    reports = [report for report in reports if report.get("deterministic", True) == deterministic]
    if options.changes or not reports:
        return f"The checkpoint of step {step:,} has not been scored as it plays here. `marl eval` can do that."
    words = (
        f"{score_of(report):.4g} per agent, for the whole team, over {report['episodes']} episodes of `{report['env']}`"
        + (f", with its limits {limits_in_words(report)}" if "limits" in report else "")
        for report in reports
    )
    return f"{'; '.join(words)}. This is the checkpoint of step {step:,}."
