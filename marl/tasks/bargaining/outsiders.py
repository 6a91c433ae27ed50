"""A negotiator of NegMAS as a tactic. It sits in a mechanism of NegMAS's own, to which our offers are relayed."""

from typing import Any

from marl.errors import UsageError, in_one_line
from marl.tasks.bargaining.tactics import AGREE, NOTHING, Brief, Tactic


class Outsider(Tactic):
    def __init__(self, kind: type, brief: Brief) -> None:
        import negmas
        from negmas.preferences import LinearAdditiveUtilityFunction, TableFun

        super().__init__(brief)
        scenario = brief.scenario
        sizes = scenario.sizes.tolist()
        space = negmas.make_os([negmas.make_issue(size) for size in sizes])
        tables = [
            TableFun(dict(enumerate(own[:size].tolist())))
            for own, size in zip(scenario.worths[brief.seat], sizes, strict=True)
        ]
        ufun = LinearAdditiveUtilityFunction(
            tables, [1.0] * len(sizes), outcome_space=space, reserved_value=float(self.reservation)
        )
        self._negmas: Any = negmas
        self._outcomes = list(map(tuple, scenario.outcomes.tolist()))
        self._relay = negmas.sao.ControlledSAONegotiator()  # never asked, since it is always told what to say
        self._mechanism = negmas.SAOMechanism(outcome_space=space, n_steps=brief.turns, one_offer_per_step=True)
        try:
            both = [kind(ufun=ufun), self._relay]
        except TypeError as error:
            raise UsageError(f"A negotiator's class must need no argument but ufun: {in_one_line(error)}") from error
        for negotiator in both if brief.opens else both[::-1]:
            self._mechanism.add(negotiator)

    def move(self, turn: int, offer: int) -> int:
        negmas = self._negmas
        if offer != NOTHING:
            self._mechanism.step(
                {self._relay.id: negmas.SAOResponse(negmas.ResponseType.REJECT_OFFER, self._outcomes[offer])}
            )
        state = self._mechanism.step()
        if state.agreement is not None:
            return AGREE
        is_new = state.current_proposer != self._relay.id and state.current_offer is not None and not state.broken
        return self._outcomes.index(tuple(state.current_offer)) if is_new else NOTHING
