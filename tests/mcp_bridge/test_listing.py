"""Which of a server's tools are installed, and how a model finds them."""

import json
import sys
from pathlib import Path

import pytest
import trio

from harness import Call, DefinitionError, Extension, Failed, open_harness
from harness.agent import Agent
from harness.testing import ScriptedModel
from harness_ext.codemode import CodeMode
from harness_ext.mcp import McpServer, ServerUnavailable

BARE = [sys.executable, Path(__file__).with_name("bare_server.py")]


def tool(name, description="", hints=None, **schema):
    listed = {"name": name, "description": description, "inputSchema": {"type": "object"} | schema}
    return listed | ({"annotations": hints} if hints else {})


@pytest.fixture
def offering(tmp_path):
    def offer(*tools, **options):
        (tmp_path / "tools.json").write_text(json.dumps(tools))
        return McpServer("s", command=[*BARE, tmp_path / "tools.json"], **options)

    return offer


def installed(h):
    return [
        name for name in h.registry.definitions if name not in ("s_search_tools", "s_call_tool")
    ]


async def test_a_malformed_schema_costs_only_its_own_tool(offering, path, caplog):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    counts = {
        "type": "array",
        "items": {"properties": {"n": {"type": "integer"}, "x": {"$ref": 1}}},
    }
    flawed = [
        {"name": "no_schema"},
        {"name": "text_schema", "inputSchema": "object"},
        tool("array", type="array"),
        tool("odd_properties", properties=["a"]),
        tool("odd_type", properties={"a": {"type": "str"}}),
        tool("dangling", properties={"a": {"$ref": "#/$defs/gone"}}),
        tool("elsewhere", properties={"a": {"$ref": "other.json"}}),
        tool("circular", **{"$ref": "#"}),
    ]
    server = offering(
        *flawed,
        None,
        tool("count") | {"outputSchema": {"type": "object", "properties": {"result": counts}}},
        tool("tree", properties={"root": {"$ref": "#/$defs/node"}}, **{"$defs": {"node": node}}),
        {"name": "untyped", "inputSchema": {}, "outputSchema": {"type": "nonsense"}},
        tool("letters", properties={"a": {"pattern": r"\p{L}", "default": {"$ref": "x"}}}),
    )
    script = server.add(CodeMode(["s_tree", "s_count"]))
    async with open_harness(path, server) as h:
        assert installed(h) == ["run_python", "s_count", "s_tree", "s_untyped", "s_letters"]
        assert await h.call(server.call("untyped")) == "untyped {}"
        assert 'def s_tree(root: {"next": ...} = ...)' in script.description
        assert 'def s_count() -> list[{"n": int, "x": Any}]:' in script.description
        assert (await h.call(script("await s_tree({})"))).value == 'tree {"root": {}}'
    assert all(f"left out the tool {each['name']!r}" in caplog.text for each in flawed)


async def test_hints_count_only_if_they_are_trusted(offering, path):
    tools = tool("a", hints={"readOnlyHint": True}), tool("b"), tool("c")
    for trust_hints, replay in ((False, "unsafe"), (True, "safe")):
        server = offering(*tools, safe=["c"], trust_hints=trust_hints)
        async with open_harness(path, server) as h:
            found = [h.registry.definitions[name].replay for name in installed(h)]
            assert found == [replay, "unsafe", "safe"]


async def test_names_are_made_fit_for_a_model(offering, path):
    server = offering(tool("files.read"), tool("x" * 100), tool("x" * 101), tool("call_tool"))
    async with open_harness(path, server) as h:
        assert sorted(map(len, installed(h))) == [
            len("s_files_read"),
            len("s_call_tool_12345678"),
            64,
            64,
        ]
        assert await h.call(Call("s_files_read")) == "files.read {}"
        assert await h.call(server.call("x" * 101)) == "x" * 101 + " {}"


TWINS = ["user.delete", "user_delete", "user/delete", "删除", "查询", "call_tool"]


@pytest.mark.parametrize("listed", [TWINS, TWINS[::-1], *([each] for each in TWINS[:4])])
@pytest.mark.parametrize("early", [False, True])
async def test_a_call_reaches_the_tool_that_it_names_or_none(offering, path, listed, early):
    server = offering(*map(tool, listed))
    described = {name: server.call(name) for name in TWINS * early}
    async with open_harness(path, server) as h:
        assert len(installed(h)) == len(listed)
        for name, call in [*described.items(), *((name, server.call(name)) for name in TWINS)]:
            if call.name in h.registry.definitions:
                assert await h.call(call) == name + " {}"
        assert all(server.call(name).name in installed(h) for name in listed)


@pytest.mark.parametrize(
    ("first", "later"), [(TWINS[0], TWINS[:2]), (TWINS[0], TWINS[2:3]), (TWINS[1], TWINS[:1])]
)
async def test_a_stored_call_never_reaches_a_tool_that_came_later(offering, path, first, later):
    async with open_harness(path, server := offering(tool(first), approval=True)) as h:
        await h.start(server.call(first), id="q")
        await h.idle()
    async with open_harness(path, server := offering(*map(tool, later))) as h:
        await h.idle()
        assert h.record("q").blocked
        for name in later:
            assert await h.call(server.call(name)) == name + " {}"
    async with open_harness(path, offering(tool(first))) as h:
        await h.answer(h.questions()[0].id, True)
        assert await (await h.handle("q")).result() == first + " {}"


async def test_a_model_finds_one_tool_among_hundreds_and_reaches_no_others(offering, path):
    app = Extension("app")

    @app.tool
    async def payroll() -> None:
        raise AssertionError("the model was not given this")

    many = [tool(f"report{n}", "Makes a report of issues.") for n in range(250)]
    wanted = tool("closeIssue", "Marks a ticket as done.", properties={"id": {"type": "integer"}})
    only = [each["name"] for each in (*many, wanted)]
    server = offering(*many, wanted, tool("hidden"), only=only, approval=["closeIssue"])
    search, call = server.on_demand
    model = ScriptedModel(
        search("closing issues", 2),
        [call("s_closeIssue", {"id": 7}), call("payroll"), call("s_hidden")],
        "Done.",
    )
    clerk = app.add(Agent("clerk", model=model, tools=server.on_demand))
    async with open_harness(path, app, server) as h:
        handle = await h.start(clerk("Close issue 7."))
        await h.idle()
        (question,) = h.questions()
        assert question.prompt == 'Approve s_closeIssue({"id":7})?'
        await h.answer(question.id, True)
        await handle.result()
    assert len(model.requests[0].tools) == 2
    best, _ = json.loads(model.requests[1].messages[-1].text)
    assert (best["name"], best["schema"]) == ("s_closeIssue", wanted["inputSchema"])
    closed, *refused = [message.text for message in model.requests[2].messages[-3:]]
    assert closed == 'closeIssue {"id": 7}'
    assert all("s has no tool" in text for text in refused)


async def test_the_tools_follow_the_servers_announcements(offering, path):
    server = offering(tool("announce"), tool("old"))
    async with open_harness(path, server) as h:
        offering(tool("announce"), tool("new"))
        await h.call(server.call("announce"))
        while installed(h) != ["s_announce", "s_new"]:
            await trio.sleep(0.01)
        h.registry.uninstall(server)
        assert not h.registry.definitions


async def test_one_server_serves_two_harnesses_apart(offering, path, tmp_path):
    server = offering(tool("a"))
    async with open_harness(path, server) as h:
        async with open_harness(tmp_path / "other.db", server) as other:
            assert await other.call(server.call("a")) == "a {}"
        assert await h.call(server.call("a")) == "a {}"


@pytest.mark.parametrize("option", ["only", "safe", "approval"])
async def test_a_misspelt_name_is_refused_at_the_open(offering, path, option):
    with pytest.raises(DefinitionError, match=f"`{option}` names 'dlete'.*'delete'"):
        async with open_harness(path, offering(tool("delete"), **{option: ["dlete"]})):
            pass


async def test_a_server_cannot_take_the_name_of_another_tool(offering, path):
    app = Extension("app")
    app.add(CodeMode([]))
    with pytest.raises(DefinitionError, match="another `prefix=`"):
        async with open_harness(path, app, offering(tool("run_python"), prefix="")):
            pass


@pytest.mark.parametrize(
    ("command", "seconds", "cause"),
    [
        (["no-such-mcp-server"], 60, "no-such-mcp-server"),
        ([sys.executable, "-c", "pass"], 60, "Connection closed"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], 0.1, "no answer in 0.1 s"),
    ],
)
async def test_a_server_that_does_not_start_stops_the_open(path, command, seconds, cause):
    with pytest.raises(ServerUnavailable, match=cause):
        async with open_harness(path, McpServer("s", command=command, start_timeout=seconds)):
            pass


async def test_a_server_that_is_not_required_joins_when_it_can(offering, path, tmp_path):
    server = offering(required=False)
    (tmp_path / "tools.json").unlink()
    async with open_harness(path, server) as h:
        with pytest.raises(Failed, match="unknown_tool"):
            await h.call(server.call("late"))
        offering(tool("late"))
        while not installed(h):
            await trio.sleep(0.01)
        assert await h.call(server.call("late")) == "late {}"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"command": "server --flag"},
        {"command": ["server"], "headers": {}},
        {"command": ["server"], "safe": "status"},
        {"command": ["server"], "env": {"TOKEN": None}},
        {"url": "secret@example.com"},
        {"url": "https://example.com", "headers": {"authorization": "secret\n"}},
    ],
)
def test_wrong_options_are_refused_without_quoting_secrets(options):
    with pytest.raises(DefinitionError) as refusal:
        McpServer("s", **options)
    assert "secret" not in str(refusal.value)
