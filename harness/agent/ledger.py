"""Holds a run's requests to every budget above it: reserves their cost, and then charges it."""

from typing import Any

from msgspec.structs import astuple

from harness.agent.budget import Account, Unit
from harness.agent.entries import Ended, Spend, Why
from harness.agent.log import Log, logs_of
from harness.agent.loops import new_event
from harness.agent.model import Model, Usage
from harness.agent.prices import cost_of, require_price
from harness.define.context import Context
from harness.define.redaction import redact
from harness.define.values import storable

_PLENTY = 2**40
_SAMPLE_TOKENS = 1000
# A request that may have others beside it reserves only a share, so that they needn't wait for it.
_SHARE = 8
_SHARE_TOKENS_MIN = 16_384


class Unanswered(Exception):
    """What a run fails with when it ends without an answer. `ended` has the reason."""

    def __init__(self, ended: Ended) -> None:
        super().__init__(ended.message)
        self.ended = ended


def stop(reason: Why, message: str) -> Unanswered:
    """What to raise to end a run without an answer."""
    return Unanswered(Ended("unanswered", reason, storable(redact(message))))


def _cap(payer: Log, unit: Unit) -> str:
    return f"the budget of {payer.id} in {'tokens' if unit == 'tokens' else 'dollars'}"


class _Quote:
    """What a request with this much input would cost, by the length of its output."""

    def __init__(self, model: Model, input_tokens: int) -> None:
        base = cost_of(model, Usage(input_tokens)) or 0
        sample = (cost_of(model, Usage(input_tokens, _SAMPLE_TOKENS)) or 0) - base
        self.model = model
        self._rates = {"tokens": (input_tokens, _SAMPLE_TOKENS), "nanodollars": (base, sample)}

    def cost(self, unit: Unit, output_tokens: int) -> int:
        base, sample = self._rates[unit]
        return base + output_tokens * sample // _SAMPLE_TOKENS

    def output_for(self, unit: Unit, amount: int) -> int:
        base, sample = self._rates[unit]
        if amount < base:
            return 0
        return (amount - base) * _SAMPLE_TOKENS // sample if sample > 0 else _PLENTY


class Ledger:
    """One run's dealings with the conversations that pay for it, its own among them."""

    def __init__(self, ctx: Context, log: Log) -> None:
        self._ctx, self._log = ctx, log
        self._payers: list[tuple[Log, str | None]] = [(log, None)]
        for id, tool in log.began.above if log.began else ():
            self._payers.append((logs_of(ctx.harness).load(ctx.harness, id), tool))
        self._held: dict[Unit, int] = {}
        self._woken: Any = None

    def _caps(self) -> list[tuple[int, Unit, Log]]:
        caps = []
        for payer, _ in self._payers:
            if budget := payer.budget:
                caps += [(left, unit, payer) for unit, left in payer.account.left(budget).items()]
        return caps

    def over_budget(self) -> Ended | None:
        """The stop that a budget calls for, if one does."""
        if not (caps := self._caps()):
            return None
        left, unit, payer = min(caps, key=lambda cap: cap[0])
        if left > 0:
            return None
        state = "exceeded" if left else "used up"
        message = f"{_cap(payer, unit)} is {state}: raise it to go on"
        return Ended("unanswered", "budget_exceeded" if left else "budget_reached", message)

    def is_untouched(self) -> bool:
        """Whether nothing has been spent or reserved under any of the caps."""
        caps = self._caps()
        return not (caps and any(p.account.spent[u] or p.account.reserved[u] for _, u, p in caps))

    async def reserve(
        self, model: Model, input_tokens: tuple[int, int], output_max: int | None, *, shares: bool
    ) -> tuple[int | None, bool]:
        """Set aside the most that a request can cost, waiting for others' requests if need be.

        `input_tokens` is the estimate, and a lower one to go by if that doesn't fit. Gives the
        limit on the output, and whether that is a mere share of what it could have waited for.
        """
        if not (caps := self._caps()):
            return None, False
        quote = _Quote(model, input_tokens[0])
        if any(quote.output_for(unit, left) < 1 for left, unit, _ in caps):
            quote = _Quote(model, input_tokens[1])
        queue: Account | None = None
        try:
            while isinstance(found := self._try(quote, output_max or _PLENTY, shares), Account):
                if found is not queue:
                    self._leave(queue)
                    (queue := found).waiters.append(self)
                self._woken = new_event()
                await self._woken.wait()
            return found
        finally:
            self._leave(queue)

    def _try(self, quote: _Quote, limit: int, shares: bool) -> tuple[int | None, bool] | Account:
        """Reserve, or give the account on which others have reserved too much."""
        if ended := self.over_budget():
            raise Unanswered(ended)
        most, free, tightest = _PLENTY, _PLENTY, self._log.account
        for left, unit, payer in self._caps():
            if unit == "nanodollars":
                require_price(quote.model)
            if (most := min(most, quote.output_for(unit, left))) < 1:
                why = "has too little left for the next request: raise it to go on"
                raise stop("budget_reached", f"{_cap(payer, unit)} {why}")
            if (room := quote.output_for(unit, left - payer.account.reserved[unit])) < free:
                free, tightest = room, payer.account
        if most == _PLENTY:
            limit = min(limit, _SHARE_TOKENS_MIN)  # Output is free, so only the input is reserved.
        wanted = whole = min(most, limit)
        if shares and (len(self._payers) > 1 or free < most):
            wanted = min(whole, max(_SHARE_TOKENS_MIN, free // _SHARE))
        if free < wanted:
            return tightest
        self._held = {unit: quote.cost(unit, wanted) for unit in self._log.account.reserved}
        for payer, _ in self._payers:
            for unit, amount in self._held.items():
                payer.account.reserved[unit] += amount
        return None if most == _PLENTY else wanted, wanted < whole

    def _leave(self, queue: Account | None) -> None:
        if queue is not None:
            queue.waiters.remove(self)
            _wake_first(queue)

    def _give_back(self, amounts: dict[Unit, int]) -> None:
        for unit, held in self._held.items():
            self._held[unit] -= (amount := min(held, amounts[unit]))
            for payer, _ in self._payers:
                payer.account.reserved[unit] -= amount

    def release(self) -> None:
        """The request is over, so others can have what is left of its reservation."""
        if self._held:
            self._give_back(dict(self._held))
            self._held = {}
            for payer, _ in self._payers:
                _wake_first(payer.account)

    def charge(self, agent: str, model: Model, total: Usage, *, estimated: bool = False) -> bool:
        """Add to each payer's ledger what this request has used beyond what is there, if any."""
        log, more = self._log, total
        if log.counted:
            pairs = zip(astuple(total), astuple(log.usage), strict=True)
            more = Usage(*(max(0, now - before) for now, before in pairs))
            if not any(astuple(more)):
                return False
            total = log.usage + more
        cost = cost_of(model, total)
        cost = None if cost is None else max(0, cost - log.cost)
        requests = int(not log.counted)
        for payer, tool in self._payers:
            payer.add(self._ctx, Spend(agent, model.name, more, cost, requests, estimated, tool))
        if self._held:
            self._give_back({"tokens": more.tokens, "nanodollars": cost or 0})
        return True


def _wake_first(account: Account) -> None:
    if account.waiters:
        account.waiters[0]._woken.set()
