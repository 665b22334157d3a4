"""An MCP server as an extension."""

import copy
import functools
import logging
import os
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec

from harness import Call, Context, DefinitionError, Extension, Harness, HarnessError
from harness.extend import Duration, needs_extra, seconds_of
from harness.journal import Event
from harness_ext.mcp.connection import Connection
from harness_ext.mcp.errors import ServerUnavailable
from harness_ext.mcp.http import http
from harness_ext.mcp.names import Names
from harness_ext.mcp.on_demand import on_demand
from harness_ext.mcp.remote import Policy, RemoteTool
from harness_ext.mcp.stdio import stdio
from harness_ext.process import supervise

with needs_extra("mcp"):
    import anyio
    import httpx2
    from mcp import types

log = logging.getLogger("harness.mcp")


class McpServer(Extension):
    """Pass it to `open_harness`, which connects and installs the server's tools before work runs.

    Each is installed as `prefix` and its own name. `only`, `safe` and `approval` take the server's
    own names. A tool is unsafe unless it is in `safe` or, with `trust_hints`, the server says that
    it is read-only or idempotent.
    """

    def __init__(
        self,
        name: str,
        *,
        command: Sequence[str | os.PathLike[str]] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        prefix: str | None = None,
        only: Collection[str] | None = None,
        safe: Collection[str] = (),
        trust_hints: bool = False,
        approval: Collection[str] | bool = False,
        timeout: Duration | None = None,
        start_timeout: Duration = 60,
        required: bool = True,
    ) -> None:
        super().__init__(name)
        if command is not None and (url, headers, auth) == (None, None, None):
            self._transport = _stdio(name, command, env, cwd)
        elif url is not None and (command, env, cwd) == (None, None, None):
            self._transport = _http(name, url, headers or {}, auth)
        else:
            raise DefinitionError(
                f"give {name} `command=` (with `env`, `cwd`) or `url=` (with `headers`, `auth`)"
            )
        self._only = None if only is None else _names("only", only)
        self._safe, self._trust_hints = _names("safe", safe), trust_hints
        self._approves_all = approval is True
        self._approval = _names("approval", () if isinstance(approval, bool) else approval)
        self._timeout, self._required = timeout, required
        self._start_seconds = seconds_of(start_timeout, "`start_timeout`")
        self.on_demand = [self.add(tool) for tool in on_demand(name, self._tools_of)]
        """For an agent's `tools=`, in place of a long list: a search, and a call by name."""
        self._names = Names(f"{name}_" if prefix is None else prefix, self.definitions)
        if command is not None:
            self.lifespan(supervise)
        self.lifespan(self._stay_connected)

    def call(self, tool: str, /, **args: Any) -> Call[Any]:
        """Describe a call, by the server's own name for the tool."""
        return Call(self._names.of(tool), args)

    def _tools_of(self, ctx: Context) -> dict[str, RemoteTool]:
        return _remote_tools(ctx.harness.registry.extensions.get(self.name, self))

    async def _stay_connected(self, h: Harness) -> AsyncIterator[None]:
        async def entries(name: str) -> list[Event]:
            return await h.read(lambda journal: [*journal.entries(name)])

        stream = f"harness_ext.mcp {self.name}"
        asking = {msgspec.json.decode(each.detail) for each in await entries(stream)}
        listed: list[types.Tool] = []

        names_stream, named = f"harness_ext.mcp.names {self.name}", dict[str, str]()
        for event in await entries(names_stream):
            self._names.recall(given := msgspec.json.decode(event.detail))
            named |= given

        async def install(tools: list[types.Tool]) -> None:
            self._names.learn(tool.name for tool in tools)
            names = {self._names.of(tool.name): tool.name for tool in tools if self._takes(tool)}
            # Durable first, or a stored call could reach another tool that takes its name later.
            if new := {name: tool for name, tool in names.items() if name not in named}:
                await h.append(names_stream, new)
                named.update(new)
            self._install(h, tools, asking, remote)
            listed[:] = tools

        async def note_question(tool: str) -> None:
            if tool not in asking:
                await h.append(stream, tool)  # The next open must install it in the same way.
                asking.add(tool)
                self._install(h, listed, asking, remote)

        def remote(tool: types.Tool, name: str) -> RemoteTool:
            on_question = None if tool.name in asking else lambda: note_question(tool.name)
            return RemoteTool(connection, tool, name, self._policy(tool), on_question)

        transport = functools.partial(self._transport, h)
        connection = Connection(self.name, transport, self._start_seconds, install)
        refusal = None
        async with anyio.create_task_group() as group:
            group.start_soon(connection.keep)
            try:
                await connection.open()
            except HarnessError as error:
                if self._required or not isinstance(error, ServerUnavailable):
                    refusal = error
                else:
                    log.warning("%s. Its tools are installed once it answers", error)
            if refusal is None:
                yield
            connection.close()
        if refusal is not None:
            raise refusal

    def _install(
        self,
        h: Harness,
        listed: list[types.Tool],
        asking: set[str],
        remote: Callable[[types.Tool, str], RemoteTool],
    ) -> None:
        installed = h.registry.extensions.get(self.name)
        if installed is None or installed.lifespans is not self.lifespans:
            return  # The host has uninstalled or replaced it.
        if installed is self:
            self._check_names({tool.name for tool in listed})
        # A copy, since one McpServer may serve many harnesses, each with its own connection.
        extension, before = copy.copy(self), _remote_tools(installed)
        extension.definitions = dict(self.definitions)
        taken = h.registry.definitions.keys() - before.keys()
        self._names.learn(tool.name for tool in listed)
        for tool in filter(self._takes, listed):
            if (name := self._names.of(tool.name)) in extension.definitions:
                log.warning("left out the tool %r of %s: its name is taken", tool.name, self.name)
            elif name in taken:
                raise DefinitionError(
                    f"the MCP server {self.name} has a tool {name}, and so has another extension: "
                    "give the server another `prefix=`, or leave the tool out of `only=`"
                )
            else:
                old = before.get(name)
                same = old and old.listed == tool and bool(old.round) == (tool.name in asking)
                new = extension.add(old if old and same else remote(tool, name))
                if new.round:
                    extension.add(new.round)
        h.registry.install(extension)

    def _takes(self, tool: types.Tool) -> bool:
        return self._only is None or tool.name in self._only

    def _check_names(self, offered: set[str]) -> None:
        # A misspelt name in `approval` would let its tool run unasked.
        options = {"only": self._only, "safe": self._safe, "approval": self._approval}
        for option, names in options.items():
            if unknown := sorted((names or set()) - offered):
                raise DefinitionError(
                    f"`{option}` names {unknown[0]!r}, which the MCP server {self.name} doesn't "
                    f"offer: it has {sorted(offered)!r:.1000}"
                )

    def _policy(self, tool: types.Tool) -> Policy:
        hints = (self._trust_hints and tool.annotations) or types.ToolAnnotations()
        return Policy(
            safe=tool.name in self._safe or bool(hints.read_only_hint or hints.idempotent_hint),
            read_only=bool(hints.read_only_hint),
            approval=self._approves_all or tool.name in self._approval,
            timeout=self._timeout,
        )


def _remote_tools(extension: Extension) -> dict[str, RemoteTool]:
    return {name: d for name, d in extension.definitions.items() if isinstance(d, RemoteTool)}


def _names(option: str, names: Collection[str]) -> set[str]:
    listed = isinstance(names, Collection) and not isinstance(names, str)
    if not listed or not all(isinstance(name, str) for name in names):
        raise DefinitionError(f"`{option}` takes a list of tools' names, not {names!r}")
    return set(names)


def _stdio(
    name: str,
    command: Sequence[str | os.PathLike[str]],
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str] | None,
) -> Callable[..., Any]:
    if isinstance(command, str) or not isinstance(command, Sequence) or not command:
        raise DefinitionError(f"`command` of {name} is a list: the program, and then its arguments")
    if not all(isinstance(value, str) for value in (env or {}).values()):
        raise DefinitionError(f"each value in `env` of {name} must be text")
    folder = None if cwd is None else os.fspath(cwd)
    return functools.partial(stdio, [os.fspath(each) for each in command], dict(env or {}), folder)


def _http(
    name: str, url: str, headers: Mapping[str, str], auth: httpx2.Auth | None
) -> Callable[..., Any]:
    # Neither is quoted, since either may hold a token.
    if not isinstance(url, str) or urlsplit(url).scheme not in ("http", "https"):
        raise DefinitionError(f"`url` of {name} must start with http:// or https://")
    for key, value in headers.items():
        if not (isinstance(value, str) and value.isprintable() and value == value.strip()):
            raise DefinitionError(f"the header {key} of {name} must be one line, with no padding")
    return functools.partial(http, url, headers, auth)
