"""The tools that one agent offers its model."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from hashlib import sha256
from typing import Any

import msgspec

from harness.agent.calls import ANSWER, TOOL_NAME
from harness.agent.model import ToolSpec
from harness.agent.transcript import RUN_TAG
from harness.define.definition import Definition
from harness.define.errors import DefinitionError
from harness.define.schema import schema_of
from harness.define.task import Task
from harness.define.tool import Call, Tool
from harness.define.values import Codec

_HANDOFF = "transfer_to_"
_NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
_PROMPT_SCHEMA = {
    "type": "object",
    "properties": {"prompt": {"type": "string", "description": "The whole task, in words"}},
    "required": ["prompt"],
    "additionalProperties": False,
}


def name_of(tool: object, agent: str) -> str:
    """The name of something that an agent can list, once it is known to suit a model."""
    definition = getattr(tool, "__definition__", None) if isinstance(tool, type) else tool
    name = tool if isinstance(tool, str) else getattr(definition, "name", None)
    if not isinstance(name, str) or isinstance(tool, Call | Task):
        raise DefinitionError(
            f"{agent} lists {tool!r}: list a declared tool, task class, agent or Handoff, "
            "or its name"
        )
    if not TOOL_NAME.fullmatch(name) or name == ANSWER:
        raise DefinitionError(
            f"{agent} lists {name!r}, which a model can't call: use up to 64 letters, digits, "
            f"`_` and `-`, other than {ANSWER!r}"
        )
    if isinstance(tool, Tool) and tool.callers == "code":
        raise DefinitionError(f"{agent} lists {name}, which is declared with `callers='code'`")
    return name


def names_of(tools: object, agent: str) -> tuple[str, ...]:
    """The names of a list of tools, each once."""
    if isinstance(tools, str) or not isinstance(tools, Iterable):
        raise DefinitionError(f"the `tools` of {agent} must be a list, not {tools!r}")
    return tuple(dict.fromkeys(name_of(each, agent) for each in tools))


def agent_of(definition: Definition | None) -> Any:
    """The `Agent` whose runs a definition describes, or None."""
    cls = getattr(definition, "cls", None)
    return cls.agent if cls is not None and cls.__struct_config__.tag == RUN_TAG else None


class Handoff:
    """The tool `transfer_to_NAME`, by which a model hands the conversation to another agent.

    Give the agent's name where two agents hand off to each other.
    """

    def __init__(self, agent: Any) -> None:
        self.agent: str = getattr(agent, "name", agent)
        if isinstance(agent, Definition) or not isinstance(self.agent, str):
            raise DefinitionError(f"a Handoff is to an agent or its name, not {agent!r}")
        self.name = _HANDOFF + self.agent

    def __repr__(self) -> str:
        return f"Handoff({self.agent!r})"


def handoff_to(tool: str, definitions: Mapping[str, Definition]) -> Any:
    """The installed `Agent` that the tool with this name hands off to, or None."""
    if tool in definitions or not tool.startswith(_HANDOFF):
        return None
    return agent_of(definitions.get(tool.removeprefix(_HANDOFF)))


class Toolbox:
    """Listed names, as the installed code defines them. Those that it lacks are `missing`.

    With `handoffs`, those are offered too, although they have no definition.
    """

    def __init__(
        self,
        names: Iterable[str],
        definitions: Mapping[str, Definition],
        answer: Codec | None,
        *,
        handoffs: bool = False,
    ) -> None:
        self.source = definitions
        self.definitions: dict[str, Definition] = {}
        self.missing: list[str] = []
        self.specs: list[ToolSpec] = []
        for name in names:
            if name in definitions:
                self.definitions[name] = definitions[name]
                self.specs.append(_spec_of(definitions[name]))
            elif handoffs and (agent := handoff_to(name, definitions)):
                about = f"Hand the conversation to {agent.name}, who answers from then on."
                self.specs.append(ToolSpec(name, f"{about} {agent.description}".strip(), _NOTHING))
            else:
                self.missing.append(name)
        if answer is not None:
            about = "Give your answer. This ends the run, and is the only way to. Call it alone."
            self.specs.append(ToolSpec(ANSWER, about, schema_of(answer.annotation)))
        self.names = {spec.name for spec in self.specs}

    def guesses(self) -> str:
        """Sentences that ask whether the missing names are misspellings of unlisted ones."""
        unlisted = [name for name in self.source if name not in self.names]
        near = (each for name in self.missing for each in get_close_matches(name, unlisted, 1))
        return "".join(f" Is it {each}?" for each in near)

    @functools.cached_property
    def described(self) -> "Described":
        """The specs as they are stored."""
        return Described(self.specs)

    def call_of(self, name: str, arguments: str) -> Call[Any]:
        """The work for a model's call of a listed tool."""
        return work_of(self.definitions[name], arguments)


class Described:
    """Tools' specs as JSON, by their digests, and the digests by the tools' names."""

    def __init__(self, specs: Sequence[ToolSpec]) -> None:
        texts = {spec.name: msgspec.json.encode(spec) for spec in specs}
        self.digests = {name: sha256(text).hexdigest()[:24] for name, text in texts.items()}
        self.texts = dict(zip(self.digests.values(), texts.values(), strict=True))
        self.chars = sum(map(len, texts.values()))


def work_of(definition: Definition, arguments: str) -> Call[Any]:
    """The work for a model's call."""
    args = msgspec.json.decode(arguments)
    if agent_of(definition):
        # Nothing else gets through, or the model could name somebody else's conversation.
        args = {"prompt": args["prompt"]} if isinstance(args.get("prompt"), str) else {}
    return Call(definition.name, args, by_model=True)


def _spec_of(definition: Definition) -> ToolSpec:
    if isinstance(definition, Tool):
        schema = definition.schema
    else:
        schema = _PROMPT_SCHEMA if agent_of(definition) else schema_of(definition.input.annotation)
    return ToolSpec(definition.name, definition.description, schema)
