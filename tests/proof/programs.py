"""Random trees of tasks and tools, as plain data. `cast.py` runs them."""

import itertools
from collections.abc import Iterator

from msgspec import Struct

POLICIES = ("plain", "retry", "timeout", "limit", "rate", "exclusive", "approval")
# Short enough for real processes, and on both sides of the timeout.
SECONDS = (0.002, 0.01, 0.05)
TIMEOUT_SECONDS = 0.03
ATTEMPTS = 3


class Op(Struct, omit_defaults=True):
    """One line of a body, hook or handler."""

    do: str
    nodes: "list[Node]" = []
    seconds: float | None = None
    keyed: bool = False
    careless: bool = False  # A child's failure is let through.


class Phase(Struct, omit_defaults=True):
    ops: list[Op]
    step: str = "next"
    seconds: float | None = None


class Node(Struct, omit_defaults=True):
    """One task or call. It is started in one place only, so its label stands for its record."""

    label: str
    form: str  # "task", "tool", "thread", or "bare", which is a tool without a Context.
    replay: str
    policy: str
    phases: list[Phase]
    handler: list[Op] | None = None
    before: list[Op] = []
    after: list[Op] = []
    lock: str = ""

    @property
    def name(self):
        return name_of(self.form, self.replay, self.policy, self.handler is not None)

    def children(self) -> "Iterator[tuple[str, Node]]":
        """Each child, with how it is tied to this node."""
        body = [op for phase in self.phases for op in phase.ops]
        for tie, ops in ("body", body), ("hook", self.before + self.after), ("abort", self.handler):
            for op in ops or ():
                for node in op.nodes:
                    yield "background" if op.do == "background" else tie, node


def name_of(form, replay, policy, has_handler):
    return f"{replay}_{policy}_{form}" + ("_with_handler" if has_handler else "")


class Author:
    """Writes one tree of at most `size` nodes. Each first choice is the simplest, for shrinking."""

    def __init__(self, rng, label, *, size=8, hooks=True, threads=True):
        self.pick = rng.choice
        self.labels = (f"{label}.{n}" for n in itertools.count())
        self.left = size
        self.hooks = hooks
        self.forms = ("tool", "task", "task", "tool", "bare", *(["thread"] if threads else []))

    def node(self, locked=False, in_hook=False):
        self.left -= 1
        form = self.pick(self.forms)
        policy = self.pick(("plain", *POLICIES))
        # A holder that waited for another holder could wait for ever, which is the author's fault.
        if (policy, locked) == ("exclusive", True) or (
            policy == "approval" and (form == "task" or in_hook)
        ):
            policy = "plain"
        node = Node(next(self.labels), form, self.pick(("safe", "safe", "unsafe")), policy, [])
        if policy == "exclusive":
            node.lock, locked = self.pick(("a", "a", "b", "a, or fail")), True
        for _ in range(self.pick((1, 2, 3)) if form == "task" else 1):
            ops = self.ops(self.body_verbs(node, in_hook), locked)
            step = self.pick(("next", "sleep", "receive", "all", "any", "fail_fast"))
            node.phases.append(Phase(ops, step, self.pick((None, *SECONDS))))
        if self.pick((False, True)):
            verbs = ["tick", "busy", "sleep", "memo", "boom", "peek"]
            node.handler = self.ops(verbs + ["call", "call", "start"] * (not in_hook), locked)
        if self.hooks and form != "task" and not in_hook and self.pick((False, False, True)):
            verbs = ["tick", "busy", "call", "rewrite", "sleep", "ask", "block"]
            node.before = self.ops(verbs, locked, in_hook=True)
            node.after = self.ops(["tick", "busy", "call"], locked, in_hook=True)
        return node

    def body_verbs(self, node, in_hook):
        verbs = ["tick", "busy", "busy", "boom"]
        if node.form == "bare":
            return verbs
        verbs += ["output", "append"] + ["flaky"] * (4 if node.policy == "retry" else 0)
        if node.form == "thread":
            return verbs + ["call"] * 3 * (not in_hook)
        verbs += ["memo", "details", "ask", "stubborn"]
        if node.replay == "safe" or node.form == "task":
            verbs += ["sleep", "receive"]
        if not in_hook:
            verbs += ["call", "start"] * 4 + [
                "wait",
                "wait",
                "abort",
                "background",
                "gather",
                "map",
            ]
        return verbs

    def ops(self, verbs, locked, in_hook=False):
        ops = []
        for _ in range(self.pick((1, 0, 2, 3, 4))):
            op = Op(self.pick(verbs), seconds=self.pick((None, None, *SECONDS)))
            op.keyed, op.careless = self.pick((False, True)), self.pick((False, False, True))
            count = {"call": 1, "start": 1, "background": 1, "gather": 2, "map": 3}.get(op.do, 0)
            op.nodes = [self.node(locked, in_hook) for _ in range(count) if self.left > 0]
            if op.nodes or not count:
                ops.append(op)
        return ops
