"""For `marl analyse`: who proposed what, who refused, and who paid whom."""

from typing import Any

import numpy as np

from marl.envs.spec import EnvSpec
from marl.policy.negotiation.deals.terms import Deal

COMMONEST = 3  # terms that are listed for each chair


def who_dealt(spec: EnvSpec, deals: Deal, seats: list[int]) -> dict[str, Any]:
    """`deals` has a row for each decision, in numpy. Tables are [chair, party], over those `seats`."""
    deals = deals[deals.is_party.sum(1) > 1]
    chairs = deals.is_chair[:, seats].T.astype(float)
    asked = chairs @ deals.is_party[:, seats]
    refused = chairs @ (deals.is_party & deals.delivered & ~deals.accepts)[:, seats]
    bound = chairs @ deals.is_bound[:, seats]
    paid = chairs @ (deals.payments * deals.is_bound)[:, seats]
    return {
        "deal_rate": float(deals.is_bound.any(1).sum() / max(1, len(deals.is_bound))),
        "refusals": (refused / asked.clip(1)).tolist(),
        "payments": (paid / bound.clip(1)).tolist(),
        "proposals": {spec.agents[seat]: _commonest(spec, deals[deals.is_chair[:, seat]]) for seat in seats},
    }


def _commonest(spec: EnvSpec, deals: Deal) -> list[dict[str, Any]]:
    """Terms count as the same if their parties and their discrete choices are. The rest of them is a mean."""
    if not len(deals.actions):
        return []
    layout = spec.layout
    actions = layout.to_flat(deals.actions)  # [decision, agent, entry]
    kinds = np.hstack([deals.is_party, (actions * layout.is_discrete).reshape(len(actions), -1)])
    _, kind_of, counts = np.unique(kinds, axis=0, return_inverse=True, return_counts=True)
    listed = []
    for kind in np.argsort(-counts, stable=True)[:COMMONEST]:
        rows = kind_of == kind
        parties = np.flatnonzero(deals.is_party[rows][0]).tolist()
        means = actions[rows].mean(0, float).round(3)
        listed.append(
            {
                "share": float(rows.mean()),
                "deal_rate": float(deals.is_bound[rows].any(1).mean()),
                "actions": {spec.agents[seat]: means[seat, layout.has_entry[seat]].tolist() for seat in parties},
                "payments": {spec.agents[seat]: float(deals.payments[rows, seat].mean()) for seat in parties},
            }
        )
    return listed
