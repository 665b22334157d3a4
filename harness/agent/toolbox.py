"""The tools that one agent offers its model."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from harness.agent.calls import TOOL_NAME
from harness.agent.model import ToolSpec
from harness.agent.transcript import RUN_TAG
from harness.define.definition import Definition
from harness.define.errors import DefinitionError
from harness.define.schema import schema_of
from harness.define.task import Task
from harness.define.tool import Call, Tool
from harness.define.values import Codec

ANSWER = "final_answer"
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
            f"{agent} lists {tool!r}: list a declared tool, task class or agent, or its name"
        )
    if not TOOL_NAME.fullmatch(name) or name == ANSWER:
        raise DefinitionError(
            f"{agent} lists {name!r}, which a model can't call: use up to 64 letters, digits, "
            f"`_` and `-`, other than {ANSWER!r}"
        )
    if isinstance(tool, Tool) and tool.callers == "code":
        raise DefinitionError(f"{agent} lists {name}, which is declared with `callers='code'`")
    return name


def agent_of(definition: Definition | None) -> Any:
    """The `Agent` whose runs a definition describes, or None."""
    cls = getattr(definition, "cls", None)
    return cls.agent if cls is not None and cls.__struct_config__.tag == RUN_TAG else None


class Toolbox:
    """Listed names, as the installed code defines them. Those that it lacks are `missing`."""

    def __init__(
        self, names: Iterable[str], definitions: Mapping[str, Definition], answer: Codec | None
    ) -> None:
        self.source = definitions
        self.definitions = {name: definitions[name] for name in names if name in definitions}
        self.missing = [name for name in names if name not in definitions]
        self.specs = [_spec_of(each) for each in self.definitions.values()]
        if answer is not None:
            about = "Give your answer. This ends the run, and is the only way to."
            self.specs.append(ToolSpec(ANSWER, about, schema_of(answer.annotation)))
        self.chars = sum(len(repr(spec)) for spec in self.specs)

    def call_of(self, name: str, arguments: str) -> Call[Any]:
        """The work for a model's call of a listed tool."""
        args = msgspec.json.decode(arguments)
        if agent_of(self.definitions[name]):
            # Nothing else gets through, or the model could name somebody else's conversation.
            args = {"prompt": args["prompt"]} if isinstance(args.get("prompt"), str) else {}
        return Call(name, args, by_model=True)


def _spec_of(definition: Definition) -> ToolSpec:
    if isinstance(definition, Tool):
        schema = definition.schema
    else:
        schema = _PROMPT_SCHEMA if agent_of(definition) else schema_of(definition.input.annotation)
    return ToolSpec(definition.name, definition.description, schema)
