"""Every round of one step, as plain data."""

import dataclasses
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from marl.envs.spec import EnvSpec
from marl.nn import Actor, ActorInput, ActorOutput, Noise
from marl.policy.memory import State
from marl.policy.negotiation.claims.contest import Contest
from marl.policy.negotiation.claims.outcomes import contests_in
from marl.policy.negotiation.deals.terms import Terms
from marl.policy.negotiation.sending import were_sent
from marl.runs.tapes import as_records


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
    if isinstance(exchange, Contest):
        fields |= _of_claims(exchange, actor.preprocessor(inputs).options, noise, output)
    elif output.speakers is not None:
        fields["speakers"] = output.speakers.expand(*alive.shape, -1)  # [copy, agent, slot]
        fields["messages"] = torch.stack(output.offers, 2)[..., exchange.proposed : exchange.offer_size]
        fields["heard"] = torch.stack(output.audible, 2)  # [copy, agent, round, slot]
        fields["lost"] = torch.stack(output.expected, 2) & ~fields["heard"]
    if output.deal is not None:
        fields |= vars(output.deal)
    if unused := noise.rates.shape[2] - len(output.offers):  # all of a film's records must have one shape
        for name in fields.keys() & {"proposals", "messages", "heard", "lost"}:
            fields[name] = torch.cat([fields[name], fields[name][:, :, [-1] * unused]], 2)
    return as_records({name: each.numpy() for name, each in fields.items()})


def _of_claims(contest: Contest, options: Any, noise: Noise, output: ActorOutput) -> dict[str, Tensor]:
    """An agent's message is that of its likeliest option."""
    fields = {"claims": options.claims, "bids": output.bids, **vars(contests_in(contest, options, output))}
    if output.offers:
        offers = torch.stack(output.offers, 2).unflatten(3, (contest.protocol.said, -1))  # ..., round, value, option
        likeliest = offers[..., :1, :].argmax(4, keepdim=True)
        fields["messages"] = offers[..., 1:, :].take_along_dim(likeliest, 4).squeeze(4)
        fields["delivered"] = noise.delivered[:, :, : noise.rates.shape[2]].all(3)  # [copy, agent, round]
    return fields


def trace_of(spec: EnvSpec, record: np.void) -> dict[str, dict[str, Any]]:
    """By round, what each live agent said and heard."""
    agents = spec.agents
    rounds = int(record["rates"].any(0).sum())
    real = np.concatenate([spec.layout.in_use, spec.layout.exists.reshape(len(agents), -1)], 1)
    contenders = _contenders(record["claims"]) if spec.has_claims else []

    def names(agent: int, field: str, turn: int) -> list[str]:
        if spec.has_claims:
            return [agents[each] for each in contenders[agent] if record["delivered"][each, turn] == (field == "heard")]
        return [agents[each] for each in record["speakers"][agent][record[field][agent, turn]]]

    traces: dict[str, dict[str, Any]] = {}
    for i in np.flatnonzero(record["alive"]).tolist():
        traces[agents[i]] = {
            "proposals": record["proposals"][i][[*range(rounds), -1]][:, real[i]].tolist(),
            "messages": [record["messages"][i, turn].tolist() for turn in range(rounds)],
            "sent": record["sent"][i, :rounds].tolist(),
            "heard": [names(i, "heard", turn) for turn in range(rounds)],
            "lost": [names(i, "lost", turn) for turn in range(rounds)],
            "rates": record["rates"][i, :rounds].tolist(),
        }
        if spec.has_claims:
            own = traces[agents[i]]
            own |= {name: record[name][i].item() for name in ("proposed", "asked_for", "granted")}
            own["bids"] = record["bids"][i, real[i]].tolist()
            own["yielded_to"] = agents[winner] if (winner := record["yielded_to"][i]) >= 0 else None
        if "is_chair" in (record.dtype.names or ()):
            traces[agents[i]]["deal"] = _deal_in(spec, record, i)
    return traces


def _deal_in(spec: EnvSpec, record: np.void, seat: int) -> dict[str, Any] | None:
    if not record["is_party"][seat] or record["is_party"].sum() < 2:
        return None
    terms = Terms(*(record[field.name][None] for field in dataclasses.fields(Terms)))
    vote = _vote_in_words(*(record[name][seat] for name in ("delivered", "is_allowed", "accepts")))
    return _clause_of(spec, terms, seat, vote, bool(record["is_bound"][seat]))


def _clause_of(spec: EnvSpec, terms: Terms, seat: int, vote: str, binds: bool) -> dict[str, Any]:
    """What a deal means for one of its parties. The `terms` have one row, in numpy."""
    action = spec.layout.to_flat(terms.actions)[0, seat, spec.layout.has_entry[seat]]
    return {
        "chair": spec.agents[terms.is_chair.argmax()],
        "action": int(action[0]) if isinstance(spec.action_spaces[seat], spaces.Discrete) else action.tolist(),
        "payment": float(terms.payments[0, seat]),
        "vote": vote,
        "binds": binds,
    }


def _vote_in_words(delivered: bool, is_allowed: bool, accepts: bool) -> str:
    if not delivered:
        return "lost"
    if not is_allowed:
        return "forbidden"
    return "accepts" if accepts else "refuses"


def _contenders(claims: np.ndarray) -> list[list[int]]:
    """For each agent, the seats of the others whose claims [agent, option, claim] overlap its own."""
    resources = [set(own.ravel().tolist()) - {0} for own in claims]
    claimants = defaultdict(set)
    for seat, own in enumerate(resources):
        for resource in own:
            claimants[resource].add(seat)
    return [sorted(set().union(*map(claimants.__getitem__, own)) - {seat}) for seat, own in enumerate(resources)]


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
