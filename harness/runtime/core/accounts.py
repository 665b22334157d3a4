"""The earlier effects that retried work has yet to ask for. Until it has, nothing unsafe begins."""

from harness.rules import keys, retries
from harness.rules.records import Record
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.node import Node
from harness.runtime.core.table import Table


class Accounts:
    """One account for each piece of work that is `accounting`, by its id."""

    def __init__(self, table: Table, agenda: Agenda) -> None:
        self._table, self._agenda = table, agenda
        self.open: dict[str, dict[str, None]] = {}
        self._blocked: dict[Node, None] = {}

    def start(self, node: Node, below: list[Record]) -> None:
        """Open the account of some work, from the records below it."""
        self.open[node.record.id] = {record.id: None for record in below if record.unaccounted}
        if not self.open[node.record.id]:
            self.close(node)

    def allow(self, node: Node) -> bool:
        """Whether an unsafe body may begin. If not, it is blocked, and so is the retried work."""
        id, above = node.record.id, node
        while above.record.space == "body" and above.owner is not None:
            above = above.owner
        # A hook's or a handler's calls have new keys each time, so they can't be earlier ones.
        for top in keys.above(id) if above.record.space == "body" else ():
            others = (each for each in self.open.get(top, ()) if not each.startswith(id + "/"))
            if (earlier := next(others, None)) is not None:
                self._block(node, top, earlier)
                return False
        self._table.unblock(node, "effect")
        return True

    def _block(self, node: Node, top: str, earlier: str) -> None:
        why = (
            f"{earlier} had an effect, and the retry hasn't asked for it, so {node.record.id} may "
            "repeat it: restore the code that made that call or, if this is a new one, `retry` "
            f"{top} again with `ignore_unaccounted`"
        )
        self._blocked[node] = None
        for each in filter(None, (node, self._table.live(top))):
            if each.record.blocked is None:
                self._table.block(each, "effect", why)

    def settle(self, id: str) -> None:
        """Note that an earlier effect has been asked for."""
        for top in keys.above(id):
            if (account := self.open.get(top)) is not None and account.pop(id, 1) is None:
                if not account and (node := self._table.live(top)):
                    self.close(node)
                elif next(iter(account), "").startswith(tuple(self._prefixes())):
                    self._look_again()

    def _prefixes(self) -> list[str]:
        """What is below a blocked call doesn't block it, so it may be all that is left."""
        return [node.record.id + "/" for node in self._blocked if node.record.round]

    def close(self, node: Node) -> None:
        """Stop accounting for some work."""
        self._table.save(node, retries.close_account(node.record))
        self.forget(node.record.id)

    def forget(self, id: str) -> None:
        """Drop the account of work that has ended."""
        if self.open.pop(id, None) is not None:
            self._look_again()

    def _look_again(self) -> None:
        blocked, self._blocked = self._blocked, {}
        for node in blocked:
            self._table.unblock(node, "effect")
            self._agenda.advance(node)
