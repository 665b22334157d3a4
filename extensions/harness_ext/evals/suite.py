"""A suite, and all that can be found wrong with it before anything is spent."""

import copy
import difflib
import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

import attrs

from harness import DefinitionError, Extension, Retry, Tool
from harness.agent import Agent, Handoff, agent_of, delegate_of, handoff_to
from harness.extend import Definition
from harness_ext.evals.cases import Candidate, Case, Command, listed

# The modules whose lifespans install no tools, and so needn't put off the check of names.
_INSTALL_NOTHING = ("harness.", "harness_ext.process.", "harness_ext.codemode.")


def _candidates(given: Iterable[Candidate | Agent[Any]]) -> tuple[Candidate, ...]:
    each_one = listed(given, "candidates")
    return tuple(Candidate(c.name, c) if isinstance(c, Agent) else c for c in each_one)


def _cases(given: Iterable[Case]) -> tuple[Case, ...]:
    return listed(given, "cases")


def _extensions(given: Iterable[Extension]) -> tuple[Extension, ...]:
    return listed(given, "extensions")


def _facts_of(agent: Agent[Any]) -> tuple[object, ...]:
    # A function goes by its name, since its `repr` is another in each process.
    instructions, tools = (
        getattr(each, "__qualname__", type(each).__name__) if callable(each) else each
        for each in (agent.instructions, agent.choose_tools or agent.tools)
    )
    return agent.model.name, instructions, tools, *(model.name for model in agent.fallbacks)


def _guess(name: str, tools: set[str]) -> str:
    return "".join(f" Is it {near}?" for near in difflib.get_close_matches(name, tools, 1))


@attrs.define(kw_only=True)
class Suite:
    """Each case, by each candidate, `repetitions` times, and `concurrency` cells at once.

    `extensions` hold the agents and their tools. `retry` is for infrastructure errors.
    `event_loop` is what the command and `as_test` run the suite on.
    """

    cases: tuple[Case, ...] = attrs.field(converter=_cases)
    candidates: tuple[Candidate, ...] = attrs.field(converter=_candidates)
    extensions: tuple[Extension, ...] = attrs.field(default=(), converter=_extensions)
    repetitions: int = 1
    concurrency: int = 4
    retry: Retry = attrs.field(default=Retry(3))
    event_loop: Literal["trio", "asyncio"] = "trio"
    definitions: dict[str, Definition] = attrs.field(init=False, factory=dict, repr=False)
    # The tools of its commands, which a case may name even in a copy without those candidates.
    _tools: set[str] = attrs.field(init=False, factory=set, repr=False)

    def __attrs_post_init__(self) -> None:
        for kind in (Case, Candidate, Extension):
            members = getattr(self, option := f"{kind.__name__.lower()}s")
            if not all(isinstance(each, kind) for each in members):
                raise DefinitionError(f"`{option}` of a suite takes only {kind.__name__} objects")
            for name, count in Counter(each.name for each in members).items():
                if count > 1:
                    raise DefinitionError(f"{count} {option} are named {name!r}: rename one")
        if not self.cases or not self.candidates:
            raise DefinitionError("a suite needs at least one case and one candidate")
        if not all(type(n) is int and n >= 1 for n in (self.repetitions, self.concurrency)):
            raise DefinitionError("`repetitions` and `concurrency` must be whole numbers from 1")
        if not isinstance(self.retry, Retry) or self.event_loop not in ("trio", "asyncio"):
            raise DefinitionError("`retry` takes a Retry, and `event_loop` 'trio' or 'asyncio'")
        for extension in self.extensions:
            if both := sorted(self.definitions.keys() & extension.definitions.keys()):
                raise DefinitionError(f"two of the suite's extensions define {both[0]}: rename one")
            self.definitions.update(extension.definitions)
        for candidate in self.candidates:
            subject = candidate.subject
            if isinstance(subject, Command):
                self._tools |= subject.tools
            elif self.agent_named(subject.name) is not subject:
                raise DefinitionError(f"add the extension that has {subject!r} to `extensions`")
            for agent in self._agents_of(candidate):
                agent.check_budget(candidate.budget)
        # A lifespan can install tools, as an MCP server's does. Each attempt checks after that.
        homes = (getattr(f, "__module__", "") for ext in self.extensions for f in ext.lifespans)
        late = any(not home.startswith(_INSTALL_NOTHING) for home in homes)
        late &= any(isinstance(each.subject, Agent) for each in self.candidates)
        self.check_names(self.cases, self.candidates, more_to_come=late)

    def with_installed(self, definitions: Mapping[str, Definition]) -> "Suite":
        """A copy that also knows what an open harness has."""
        whole = copy.copy(self)
        whole.definitions = {**self.definitions, **definitions}
        return whole

    def check_names(
        self, cases: Iterable[Case], candidates: Iterable[Candidate], *, more_to_come: bool = False
    ) -> None:
        """Refuse unknown arguments and, unless there are `more_to_come`, unknown tools."""
        tools = self._tools | self.definitions.keys()
        tools |= {Handoff(name).name for name in self.definitions if self.agent_named(name)}
        for agent in (agent for each in candidates for agent in self._agents_of(each)):
            for name in () if more_to_come else agent.tools:
                if name not in self.definitions and not self.delegate_of(name):
                    raise DefinitionError(
                        f"{agent!r} lists {name}: add its extension to the suite."
                        + _guess(name, tools)
                    )
        for case in cases:
            self._check_tools(case, tools, more_to_come)

    def _check_tools(self, case: Case, tools: set[str], more_to_come: bool) -> None:
        for name in sorted({*(call.name for call in case.calls), *case.allow, *case.moments}):
            if name not in tools and not more_to_come:
                near = _guess(name, tools)
                raise DefinitionError(f"{case!r} names {name!r}, which no candidate has.{near}")
            found = self.definitions.get(name)
            if name in case.moments and found and not isinstance(found, Tool):
                raise DefinitionError(
                    f"{case!r} can't act during {name}: name a tool that it calls"
                )
        for name, arguments in case.calls:
            if isinstance(tool := self.definitions.get(name), Tool):
                known = tool.schema.get("properties", arguments)
                if unknown := sorted(arguments.keys() - known.keys()):
                    raise DefinitionError(f"{case!r} gives {name} `{unknown[0]}`, which it lacks")

    def agent_named(self, name: str) -> Agent[Any] | None:
        """The agent that one of the extensions has under this name."""
        agent = agent_of(self.definitions.get(name))
        return agent if isinstance(agent, Agent) else None

    def delegate_of(self, tool: str) -> Agent[Any] | None:
        """The agent that a tool runs, in the foreground or the background, or hands off to."""
        return delegate_of(self.definitions.get(tool)) or handoff_to(tool, self.definitions)

    def _agents_of(self, candidate: Candidate) -> list[Agent[Any]]:
        agents = [candidate.subject] if isinstance(candidate.subject, Agent) else []
        for agent in agents:
            for name in agent.tools:
                if (below := self.delegate_of(name)) and below not in agents:
                    agents.append(below)
        return agents

    def narrowed(self, cases: Collection[str] = (), candidates: Collection[str] = ()) -> "Suite":
        """A copy with only the cases and candidates of these names. No names means all."""
        part = copy.copy(self)
        for option, names in (("cases", cases), ("candidates", candidates)):
            members = {each.name: each for each in getattr(self, option)}
            if unknown := sorted(set(names) - members.keys()):
                raise DefinitionError(f"{unknown[0]!r} isn't among the {option}: {list(members)}")
            setattr(part, option, [m for m in members.values() if not names or m.name in names])
        return part

    def check_machine(self) -> None:
        """Refuse to begin if a credential or a program is missing here."""
        for candidate in self.candidates:
            models = [model for agent in self._agents_of(candidate) for model in agent.models]
            needs = [name for model in models for name in getattr(model, "credentials", ())]
            given = {**os.environ, **getattr(candidate.subject, "env", {})}
            for name in (*candidate.credentials, *needs):
                if not given.get(name, "").strip():
                    raise DefinitionError(f"{candidate!r} needs {name}, which isn't set: export it")
            command = candidate.subject
            if isinstance(command, Command) and not shutil.which(
                command.argv[0], path=given.get("PATH")
            ):
                raise DefinitionError(f"{candidate!r} runs {command.argv[0]!r}, which isn't found")

    def digest(self) -> str:
        """Changes with what is asked, of whom, and what is expected. It can't see into code."""
        facts: list[object] = [self.repetitions]
        for case in self.cases:
            checks = [getattr(check, "__name__", "") for check in case.checks]
            text = [(getattr(each, "pattern", each), type(each)) for each in case.text]
            facts.append((case.name, case.turns, case.calls, case.allow, text, checks))
            facts += [case.metadata] if case.metadata else []
        for candidate in self.candidates:
            agents = [_facts_of(agent) for agent in self._agents_of(candidate)]
            argv = getattr(candidate.subject, "argv", None)
            facts.append((candidate.name, candidate.budget, agents, argv))
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
