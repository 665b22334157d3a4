"""A bank that takes the money each time it is asked, whatever the key, and is often out of order.

Its ledger is a file, so it outlives a process that is killed.
"""

import json
import random
from collections import Counter

from harness import NoEffect
from harness.testing import effect


class Bank:
    """`faults` is a list of what goes wrong with the next requests, or the share that go wrong."""

    def __init__(self, ledger, faults=(), on_request=lambda: None):
        self._ledger, self._faults, self._on_request = ledger, faults, on_request
        ledger.touch()

    def _fails(self, *faults):
        self._on_request()
        if isinstance(self._faults, float):
            return random.choice(faults) if random.random() < self._faults else None
        return self._faults.pop(0) if self._faults and self._faults[0] in faults else None

    @effect
    def charge(self, key, what):
        fault = self._fails("refused", "request lost", "reply lost")
        if fault == "refused":
            raise NoEffect("the bank refused the connection")
        id = f"ch_{random.SystemRandom().getrandbits(48):x}"
        if fault != "request lost":
            with self._ledger.open("a") as file:  # One short write, which a kill can't tear.
                file.write(json.dumps({"id": id, "key": key, "what": what}) + "\n")
        if fault:
            raise TimeoutError("the bank didn't answer")
        return id

    @effect
    def find(self, key):
        if self._fails("search down"):
            raise ConnectionError("the bank's search is down")
        lines = self._ledger.read_text().splitlines()
        return next((json.loads(line)["id"] for line in lines if key in line), None)

    def charges(self):
        return [json.loads(line) for line in self._ledger.read_text().splitlines()]

    def audit(self, receipts):
        """Check that the bank has one charge for each receipt, with its id, and no other."""
        charges = self.charges()
        twice = [what for what, n in Counter(each["what"] for each in charges).items() if n > 1]
        assert not twice, f"charged more than once: {twice}"
        taken = {each["what"]: each["id"] for each in charges}
        assert taken == receipts, f"the books differ: {taken.items() ^ receipts.items()}"
