"""The installed extensions."""

from collections.abc import Callable, Iterable

from harness.define.definition import Definition
from harness.define.errors import DefinitionError
from harness.define.extension import Extension


class Registry:
    """The code that a harness can run. Changes apply to phases and calls that begin after them."""

    def __init__(self, extensions: Iterable[Extension] = ()) -> None:
        self.on_change: Callable[[set[str]], None] | None = None
        self.definitions: dict[str, Definition] = {}
        self.extensions: dict[str, Extension] = {}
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
        changed = {
            name for name, old in self.definitions.items() if definitions.get(name) is not old
        }
        self.extensions, self.definitions = extensions, definitions
        self.before_hooks = [hook for each in extensions.values() for hook in each.before_hooks]
        self.after_hooks = [hook for each in extensions.values() for hook in each.after_hooks]
        self.wrappers = [wrapper for each in extensions.values() for wrapper in each.wrappers]
        if self.on_change:
            self.on_change(changed)
