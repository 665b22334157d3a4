"""Random trees of tasks and tools, as plain data. `cast.py` runs them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

# Short enough for real processes, and on both sides of the timeout.
SECONDS = (0.002, 0.01, 0.05)
TIMEOUT_SECONDS = 0.03
ATTEMPTS = 3
KINDS_AT_MOST = 6


class Gate(NamedTuple):
    """What a `Limit` is made from, and what the oracle holds it to."""

    count: int
    per: bool = False
    shared: bool = False  # One object is given to every definition that has the option.
    every_ms: int = 0
    unfinished: bool = False


GATES = {
    "limit": Gate(1),
    "wide": Gate(2),
    "per": Gate(1, per=True),
    "shared": Gate(2, shared=True),
    "hosts": Gate(1, per=True, shared=True),
    "cap": Gate(2, unfinished=True),
    "rate": Gate(1, every_ms=5),
    "quota": Gate(2, shared=True, every_ms=20),
}
# Each option of a definition, and the usual share of definitions that have it.
OPTIONS = {
    "retry": 0.4,
    "timeout": 0.2,
    "approval": 0.15,
    "exclusive": 0.4,
    "handler": 0.5,
    "lifespan": 0.2,
    "find": 0.5,  # A `reconcile`.
    "keep": 0.3,  # `on_doubt="hold"`.
    **dict.fromkeys(GATES, 0.2),
}
# What else a program can have, and the share of worlds that allow it.
TRAITS = {
    "hooks": 0.6,
    "edits": 0.9,  # Hooks change arguments.
    "threads": 0.3,
    "nested_keys": 0.7,  # Work with an exclusive key below other such work.
    "limited_waits": 0.8,  # Stored waits and nested calls in code that holds a slot.
    "pools": 0.5,
    "odd_errors": 0.3,
    "priorities": 0.4,
    "delays": 0.3,
    "steps": 0.4,
    "races": 0.6,
    "messages": 0.5,
}
CHILDREN = {
    "call": 1,
    "start": 1,
    "background": 1,
    "detach": 1,
    "gather": 2,
    "race": 2,
    "stagger": 2,
    "map": 3,
}


class Kind(Struct, frozen=True, array_like=True):
    """One definition."""

    form: str = "tool"  # "task", "tool", "thread", or "bare", which is a tool without a Context.
    replay: str = "safe"
    options: tuple[str, ...] = ()

    @property
    def name(self):
        return "_".join((self.replay, self.form, *(option[:3] for option in self.options)))


LASTING = Kind("task", options=("handler",))


class Op(Struct, omit_defaults=True):
    """One line of a body, hook or handler."""

    do: str
    nodes: "list[Node]" = []
    seconds: float | None = None
    keyed: bool = False
    careless: bool = False  # A child's failure is let through.
    variant: int = 0


class Phase(Struct, omit_defaults=True):
    ops: list[Op]
    step: str = "next"
    seconds: float | None = None


class Node(Struct, omit_defaults=True):
    """One task or call. It is started in one place only, so its label stands for its record."""

    label: str
    kind: Kind
    phases: list[Phase]
    handler: list[Op] = []
    before: list[Op] = []
    after: list[Op] = []
    mark: str = ""  # The argument that a hook gives it.
    lock: str = ""  # Its exclusive key.
    impatient: bool = False  # It fails if that key is held.
    host: str = ""  # Its key for limits with `per`.
    priority: int | None = None
    delay: float | None = None
    inline: bool = False  # It is called as a `ctx.step`.
    sequel: str = ""  # What an unsafe body does after its effect: "linger" or "boom".
    pooled: bool = False  # Its code holds a place in an outside pool that is as big as its limit.

    @property
    def form(self):
        return self.kind.form

    @property
    def replay(self):
        return self.kind.replay

    def has(self, option):
        return option in self.kind.options

    def gates(self):
        """Its limits and rates, by names that are equal for work which competes."""
        return {
            f"{option}/{'' if gate.shared else self.kind.name}/{self.host * gate.per}": gate
            for option in self.kind.options
            if (gate := GATES.get(option))
        }

    def limits(self):
        return {name: gate for name, gate in self.gates().items() if not gate.every_ms}

    def can_be_a_step(self):
        """A step has no handler or lifespan, and shares only the limits that are one object."""
        shared = all(gate.shared and not gate.every_ms for gate in self.gates().values())
        return self.form == "tool" and shared and not (self.has("handler") or self.has("lifespan"))

    def children(self) -> "Iterator[tuple[str, Node]]":
        """Each child, with its tie to this node. An "awaited" one is in the background too."""
        body = [op for phase in self.phases for op in phase.ops]
        peeks = any(op.do == "peek" for op in self.handler)
        loose = {"detach": "awaited", "background": "awaited" if peeks else "background"}
        for tie, ops in ("body", body), ("hook", self.before + self.after), ("abort", self.handler):
            for op in ops:
                for node in op.nodes:
                    yield loose.get(op.do, tie), node


def draw_kinds(rng, features):
    """A few definitions with any sets of options. Being few, they recurse and compete."""
    forms = ("tool", "task", "task", "tool", "bare", *["thread"] * ("threads" in features))
    # Some of a world's options are common in it, and so meet themselves and each other.
    shares = {each: rng.choice((share, share, 0.9)) for each, share in OPTIONS.items()}
    kinds = []
    for _ in range(rng.randint(1, KINDS_AT_MOST)):
        form, replay = rng.choice(forms), rng.choice(("safe", "safe", "unsafe"))
        allowed = features - {"approval"} if form == "task" else features
        if form == "task" or replay == "safe":
            allowed = allowed - {"find", "keep"}
        drawn = (each for each, share in shares.items() if rng.random() > 1 - share)
        kinds.append(Kind(form, replay, tuple(each for each in drawn if each in allowed)))
    return list(dict.fromkeys([Kind(), *kinds, *[LASTING] * ("retention" in features)]))


class Author:
    """Writes one tree of at most `size` nodes. Each first choice is the simplest, for shrinking."""

    def __init__(self, rng, label, kinds, features, *, size=8):
        self.pick = rng.choice
        self.labels = (f"{label}.{n}" for n in itertools.count())
        self.kinds, self.features, self.left = kinds, features, size

    def maybe(self, feature, *odds):
        return feature in self.features and self.pick((False, *odds))

    def node(self, above=(), in_hook=False):
        self.left -= 1
        node = Node(next(self.labels), self.kind(above, in_hook), [], host=self.pick("xxy"))
        if node.has("exclusive"):
            node.lock, node.impatient = self.pick("aaabbbc"), self.pick((False,) * 5 + (True,))
        # Work that may borrow a slot uses the place in the pool that came with that slot.
        lent = any(node.limits().keys() & each.limits().keys() for each in above)
        if node.limits() and not lent and node.form != "thread":
            node.pooled = self.maybe("pools", True)
        if self.maybe("priorities", False, True):
            node.priority = self.pick((1, -1, 2))
        if node.replay == "unsafe":
            node.sequel = self.pick(("", "linger", "linger", "boom"))
        line = (*above, node)
        for _ in range(self.pick((1, 2, 3)) if node.form == "task" else 1):
            ops = self.ops(self.body_verbs(node, in_hook), line)
            step = self.pick(("next", "sleep", "receive", "all", "any", "fail_fast"))
            step = "first" if self.maybe("races", False, False, False, True) else step
            node.phases.append(Phase(ops, step, self.pick((None, *SECONDS))))
        if node.has("handler"):
            verbs = ["tick", "busy", "sleep", "memo", "peek", *self.errors()]
            node.handler = self.ops(verbs + ["call", "call", "start"] * (not in_hook), line)
        if node.form != "task" and not in_hook and "hooks" in self.features:
            node.mark = "edited" if self.maybe("edits", True) else ""
            if self.pick((False, False, True)):
                verbs = ["tick", "busy", "call", "sleep", "ask", "block"]
                node.before = self.ops(verbs, line, in_hook=True)
                node.after = self.ops(["tick", "busy", "call"], line, in_hook=True)
        return node

    def lasting_task(self):
        """One that waits for the host, with old calls that its rerun or its handler asks for."""
        node = Node(next(self.labels), LASTING, [], [Op("peek")])
        for last in [], [Op(self.pick(("receive", "ask")))]:
            children = (self.node((node,)) for _ in range(2))
            calls = [
                Op("call", [child], keyed=self.pick((False, False, True))) for child in children
            ]
            node.phases.append(Phase(calls + last))
        return node

    def kind(self, above, in_hook):
        barred = {"approval"} if in_hook else set()
        if "nested_keys" not in self.features and any(each.lock for each in above):
            barred.add("exclusive")
        plain, *others = (kind for kind in self.kinds if barred.isdisjoint(kind.options))
        return self.pick((plain, *others * 3))

    def errors(self):
        return ["boom", *["odd"] * ("odd_errors" in self.features)]

    def body_verbs(self, node, in_hook):
        verbs = ["tick", "busy", "busy", *self.errors()]
        verbs += ["flaky"] * (4 if node.has("retry") else 0)
        if node.form == "bare":
            return verbs
        verbs += ["output", "append"]
        if node.limits() and "limited_waits" not in self.features:
            return verbs
        if node.form == "thread":
            return verbs + ["call"] * 3 * (not in_hook)
        verbs += ["memo", "details", "ask", "stubborn"]
        if node.replay == "safe" or node.form == "task":
            verbs += ["sleep", "receive", *["first"] * 2 * ("races" in self.features)]
        verbs += ["send"] * ("messages" in self.features)
        if not in_hook:
            verbs += ["call", "start"] * 4 + ["wait", "stagger"] * 2
            verbs += ["abort", "background", "detach", "gather", "map"]
            verbs += ["race"] * 2 * ("races" in self.features)
        return verbs

    def ops(self, verbs, line, in_hook=False):
        ops = []
        for _ in range(self.pick((1, 0, 2, 3, 4))):
            op = Op(self.pick(verbs), seconds=self.pick((None, None, *SECONDS)))
            op.keyed, op.careless = self.pick((False, True)), self.pick((False, False, True))
            if op.do in ("flaky", "odd"):
                op.variant = self.pick(range(60))
            count = CHILDREN.get(op.do, 0)
            op.nodes = [self.node(line, in_hook) for _ in range(count) if self.left > 0]
            for node in op.nodes:
                if op.do == "start" and self.maybe("delays", True):
                    node.delay = self.pick(SECONDS)
                if op.do == "call" and node.can_be_a_step() and line[-1].form != "thread":
                    node.inline = self.maybe("steps", True)
            if op.nodes or not count:
                ops.append(op)
        return ops
