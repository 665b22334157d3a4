"""The earlier effects that retried work has yet to ask for. Until it has, nothing unsafe begins."""

from collections.abc import Iterable

from msgspec import Struct

from harness.rules import keys, retries
from harness.rules.records import Record
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.node import Node
from harness.runtime.core.table import Table


class Account(Struct):
    """What one retry has yet to ask for."""

    effects: dict[str, None]
    # What a run started that has since been cut off or blocked. The code may have been mended, and
    # no longer want it, so nothing unsafe begins there until the next run asks for it too.
    unconfirmed: dict[str, None] = {}
    nested: dict[retries.Twin, str] = {}  # See `retries.nested_effects`.
    keyed: set[str] = set()  # The names of the safe work that has used its idempotency key.


def account_of(top: Record, below: list[Record]) -> Account:
    """The account of reopened work, from the records below it."""
    effects = dict.fromkeys(each.id for each in below if each.unaccounted)
    keyed = {each.name for each in below if each.used_key}
    return Account(effects, nested=retries.nested_effects(top, below), keyed=keyed)


class Accounts:
    """One account for each piece of work that is `accounting`, by its id."""

    def __init__(self, table: Table, agenda: Agenda) -> None:
        self._table, self._agenda = table, agenda
        self.open: dict[str, Account] = {}
        self._stopped: dict[Node, None] = {}

    def start(self, node: Node, below: Iterable[Record]) -> None:
        """Open the account of some work, from the records below it."""
        self.open[node.record.id] = account_of(node.record, list(below))

    def unconfirm(self, owners: Iterable[Node]) -> None:
        """Hold back what the present visit of each of these has started, as it will run again."""
        visits = {node.record.id: node.record.visit for node in owners}
        for node in self._table.nodes.values() if self.open else ():
            record = node.record
            current = record.owner_visit == visits.get(record.parent or "")
            if current and record.has_code and record.space == "body" and record.ended_ms is None:
                for _, account in self._above(record.id):
                    account.unconfirmed[record.id] = None

    def unconfirmed_below(self, node: Node) -> list[str]:
        """What an earlier run of some work started, and its present one hasn't asked for."""
        id = node.record.id
        accounts = (account for _, account in self._above(id + "/"))
        return [each for a in accounts for each in a.unconfirmed if each.rpartition("/")[0] == id]

    def _above(self, id: str) -> list[tuple[str, Account]]:
        return [(top, self.open[top]) for top in keys.above(id) if top in self.open]

    def allow(self, node: Node, has_effect: bool) -> bool:
        """Whether a body may begin. If not, it is advanced again when that may change."""
        id, above, name = node.record.id, node, node.record.name
        if not has_effect and not any(name in account.keyed for _, account in self._above(id)):
            return True
        while above.record.space == "body" and above.owner is not None:
            above = above.owner
        # A hook's or a handler's calls have new keys each time, so they can't be earlier ones.
        for top, account in self._above(id) if above.record.space == "body" else ():
            others = (each for each in account.effects if not each.startswith(id + "/"))
            earlier = next(others, None) or account.nested.get(retries.twin_of(node.record))
            if earlier is not None:
                self._block(node, top, earlier)
            if earlier is not None or account.unconfirmed.keys() & {id, *keys.above(id)}:
                self._stopped[node] = None
                return False
        self._table.unblock(node, "effect")
        return True

    def _block(self, node: Node, top: str, earlier: str) -> None:
        why = (
            f"{earlier} had an effect, and the retry hasn't asked for it, so {node.record.id} may "
            "repeat it: restore the code that made that call or, if this is a new one, `retry` "
            f"{top} again with `ignore_unaccounted`"
        )
        for each in filter(None, (node, self._table.live(top))):
            if each.record.blocked is None:
                self._table.block(each, "effect", why)

    def confirm(self, id: str) -> None:
        """Note that some work has been asked for again, or has ended."""
        for top, account in self._above(id):
            if id in account.effects or id in account.unconfirmed:
                account.effects.pop(id, None)
                account.unconfirmed.pop(id, None)
                self.review(top)

    def review(self, top: str) -> None:
        """Close an account that is empty, and let go on what it no longer stops."""
        account = self.open[top]
        if (left := next(iter(account.effects), None)) is not None and not any(
            # What is below a stopped call doesn't stop it, so that may be all that is left.
            self._table.nodes.get(id) in self._stopped
            for id in keys.above(left)
        ):
            return
        node = self._table.node_of(self._table.existing(top))
        if account.effects or account.unconfirmed or account.nested:
            self._table.unblock(node, "effect")
            self._look_again()
        else:
            self.close(node)

    def close(self, node: Node) -> None:
        """Stop accounting for some work."""
        self._table.save(node, retries.close_account(node.record))
        self.forget(node.record.id)

    def ignore_effects(self, top: str) -> None:
        """Let new calls begin whatever the earlier ones did."""
        self.open[top].effects.clear()
        self.open[top].nested.clear()
        self.review(top)

    def forget(self, id: str) -> None:
        """Drop the account of work that has ended."""
        if self.open.pop(id, None) is not None:
            self._look_again()

    def _look_again(self) -> None:
        stopped, self._stopped = self._stopped, {}
        for node in stopped:
            self._table.unblock(node, "effect")
            self._agenda.advance(node)
