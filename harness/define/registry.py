"""The installed extensions."""

from collections.abc import Callable, Iterable
from typing import ClassVar

from harness.define.definition import Definition
from harness.define.errors import DefinitionError
from harness.define.extension import Extension, OnQuestion
from harness.define.policies import Limit
from harness.define.schedule import Schedule


class Registry:
    """The code that a harness can run. Changes apply to phases and calls that begin after them."""

    common_question_hooks: ClassVar[list[OnQuestion]] = []
    """Hooks for every harness, from libraries whose users install no extension."""

    def __init__(self, extensions: Iterable[Extension] = ()) -> None:
        self.on_change: Callable[[set[str]], None] | None = None
        self.definitions: dict[str, Definition] = {}
        self.extensions: dict[str, Extension] = {}
        self._step_limits: dict[str, Limit] = {}
        self._adopt({})
        for extension in extensions:
            if self.extensions.get(getattr(extension, "name", ""), extension) is not extension:
                raise DefinitionError(f"two extensions are named {extension.name!r}: rename one")
            self.install(extension)

    def install(self, extension: Extension) -> None:
        """Add an extension, or replace the one of its name. Work blocked on it goes on."""
        if not isinstance(extension, Extension):
            raise DefinitionError(f"expected an Extension, not {extension!r}")
        self._adopt(self.extensions | {extension.name: extension})

    def uninstall(self, extension: Extension | str) -> None:
        """Remove an extension. Its running code finishes, and other work blocks when it is due."""
        name = extension if isinstance(extension, str) else extension.name
        if name not in self.extensions:
            raise DefinitionError(f"no extension named {name!r} is installed")
        self._adopt({key: each for key, each in self.extensions.items() if key != name})

    def add_limits(self, step: Definition) -> None:
        """Know the limits of a `ctx.step`, which no extension has declared."""
        for number, limit in enumerate(step.limits):
            self._step_limits[place := f"{step.place}/{number}"] = limit
            self._share(place, limit)

    def _share(self, place: str, limit: Limit) -> None:
        if place in self.limits:
            places = self.limits[place][1]
        else:
            places = next((places for other, places in self.limits.values() if other is limit), [])
            places.append(place)
        self.limits[place] = limit, places

    def _adopt(self, extensions: dict[str, Extension]) -> None:
        definitions: dict[str, Definition] = {}
        for extension in extensions.values():
            for name, definition in extension.definitions.items():
                if definitions.setdefault(name, definition) is not definition:
                    first = next(e.name for e in extensions.values() if name in e.definitions)
                    raise DefinitionError(
                        f"the extensions {first!r} and {extension.name!r} both define {name!r}: "
                        "give one of them another `name=`"
                    )
        self.schedules = _schedules(extensions)
        names = self.definitions.keys() | definitions.keys()
        changed = {
            name for name in names if definitions.get(name) is not self.definitions.get(name)
        }
        self.extensions, self.definitions = extensions, definitions
        self.before_hooks = [hook for each in extensions.values() for hook in each.before_hooks]
        self.after_hooks = [hook for each in extensions.values() for hook in each.after_hooks]
        self.wrappers = [wrapper for each in extensions.values() for wrapper in each.wrappers]
        hooks = (hook for each in extensions.values() for hook in each.question_hooks)
        self.question_hooks = list(dict.fromkeys(hooks))
        self.limits = _shared_limits(definitions)
        """For each place, as in `fetch/0`: its limit, and all the places that share that one."""
        for place, limit in self._step_limits.items():
            self._share(place, limit)
        if self.on_change:
            self.on_change(changed)


def _schedules(extensions: dict[str, Extension]) -> dict[str, Schedule]:
    found: dict[str, Schedule] = {}
    for extension in extensions.values():
        for name, schedule in extension.schedules.items():
            if found.setdefault(name, schedule) is not schedule:
                raise DefinitionError(
                    f"the extension {extension.name!r} and another both have a schedule {name!r}: "
                    "rename one"
                )
    return found


def _shared_limits(definitions: dict[str, Definition]) -> dict[str, tuple[Limit, list[str]]]:
    sharing: dict[int, list[str]] = {}
    found = {}
    for name in sorted(name for name, each in definitions.items() if each.limits):
        for number, limit in enumerate(definitions[name].limits):
            places = sharing.setdefault(id(limit), [])
            places.append(f"{name}/{number}")
            found[places[-1]] = limit, places
    return found
