"""Every round of one step, as plain data."""

from typing import Any

import numpy as np
import torch

from marl.envs.spec import EnvSpec
from marl.nn import Actor, ActorInput, ActorOutput, Noise
from marl.policy.memory import State
from marl.policy.negotiation.sending import were_sent


@torch.no_grad()
def overhear(actor: Actor, inputs: ActorInput, state: State, noise: Noise) -> np.ndarray:
    """Rerun the exchange. [copy] of records that `trace_of` reads, which are small enough to keep."""
    return _records(actor, inputs, noise, actor(inputs, state, noise)[0])


def _records(actor: Actor, inputs: ActorInput, noise: Noise, output: ActorOutput) -> np.ndarray:
    exchange = actor.network.exchange
    alive = inputs.alive
    fields = {
        "alive": alive,  # [copy, agent]
        "proposals": actor.proposals(output, inputs.masks).permute(1, 2, 0, 3),  # [copy, agent, round + 1, action]
        "rates": noise.rates,  # [copy, agent, round]
        "sent": were_sent(noise),  # [copy, agent, round]
    }
    if output.speakers is not None:
        fields["speakers"] = output.speakers.expand(*alive.shape, -1)  # [copy, agent, slot]
        fields["messages"] = torch.stack(output.offers, 2)[..., exchange.proposed : exchange.offer_size]
        fields["heard"] = torch.stack(output.audible, 2)  # [copy, agent, round, slot]
        fields["lost"] = torch.stack(output.expected, 2) & ~fields["heard"]
    records = np.empty(len(alive), [(name, each.numpy().dtype, each.shape[1:]) for name, each in fields.items()])
    for name, each in fields.items():
        records[name] = each.numpy()
    return records


def trace_of(spec: EnvSpec, record: np.void) -> dict[str, dict[str, Any]]:
    """By round, what each live agent said and heard."""
    agents = spec.agents
    rounds = range(record["rates"].shape[1])
    real = np.concatenate([spec.layout.in_use, spec.layout.exists.reshape(len(agents), -1)], 1)

    def names(agent: int, field: str) -> list[list[str]]:
        return [[agents[each] for each in record["speakers"][agent][record[field][agent, turn]]] for turn in rounds]

    return {
        agents[i]: {
            "proposals": record["proposals"][i][:, real[i]].tolist(),
            "messages": [record["messages"][i, turn].tolist() for turn in rounds],
            "sent": record["sent"][i].tolist(),
            "heard": names(i, "heard"),
            "lost": names(i, "lost"),
            "rates": record["rates"][i].tolist(),
        }
        for i in np.flatnonzero(record["alive"]).tolist()
    }


@torch.no_grad()
def trace(actor: Actor, inputs: ActorInput, state: State, noise: Noise) -> dict[str, dict[str, Any]]:
    """That of a batch of one copy, with the choices of any mechanism and the weights of any attention."""
    output, _ = actor(inputs, state, noise)
    traces = trace_of(actor.spec, _records(actor, inputs, noise, output)[0])
    if (chooser := actor.network.chooser) is not None:
        for name, own in traces.items():
            samples = {choice: output.choices[choice].sample[0, actor.spec.index(name)] for choice in chooser.options}
            own["choices"] = {choice: int(sample.argmax()) for choice, sample in samples.items()}
    if (encoder := actor.network.encoder).attention is not None:
        own_steps = encoder.attention_weights(actor.preprocessor(inputs), state)[0]
        for name, own in traces.items():
            i = actor.spec.index(name)
            rounds = zip(own["heard"], output.attention, output.audible, strict=False)
            theirs = [dict(zip(names, each[0, i, heard[0, i]].tolist(), strict=True)) for names, each, heard in rounds]
            own["attention"] = {"time": own_steps[i].tolist(), "neighbours": theirs}
    return traces
