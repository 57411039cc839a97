"""Find a component by its built-in name, or as FILE.py:Class or package.module:Class."""

import ast
import importlib
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from reelqa.util.errors import ReelqaError
from reelqa.util.files import hash_file, hash_json

T = TypeVar("T")

_loaded_locations: set[str] = set()
"""The file or module name of each outside component that this process has loaded."""
_relocated_files: dict[str, Path] = {}
"""On a worker: the local path of each of the client's component files."""


class ComponentSources(NamedTuple):
    root: Path
    """The directory that the component's imports start from."""
    files: dict[str, bytes]
    """The content of each source file, by its path below `root`."""


class UnknownNameError(ReelqaError, KeyError):
    """Also a KeyError, so that a registry's `get` and `pop` work as a dict's do."""

    def __str__(self) -> str:
        return str(self.args[0])


class Registry(MutableMapping[str, T]):
    """The components of one kind. Looking one up imports it; listing their names does not.

    A built-in is given as an object or as "module:name". Iteration and `in` cover the built-in
    names, and `registry[name]` also takes a component from outside the package.
    """

    def __init__(self, kind: str, built_in: Mapping[str, T | str], base: str | None = None) -> None:
        """`base` names, as "module:Class", the required base class of an external component."""
        self.kind, self._base = kind, base
        self._entries = dict(built_in)

    def __getitem__(self, name: str) -> T:
        if is_external(name):
            return self._load_external(name)
        self.require_known(name)
        entry = self._entries[name]
        return _import_object(entry) if isinstance(entry, str) else entry

    def require_known(self, name: str) -> None:
        """Refuse a mistyped built-in name, without importing anything."""
        if name not in self._entries and not is_external(name):
            raise UnknownNameError(
                f"unknown {self.kind} {name!r}; choose from {', '.join(self)}, "
                "or name your own as FILE.py:Class"
            )

    def _load_external(self, name: str) -> T:
        location, _, attribute = name.rpartition(":")
        try:
            module = (
                _import_file(_locate_file(location))
                if location.endswith(".py")
                else _import_module(location)
            )
        except Exception as error:  # the user's code can raise anything
            cause = describe_failure(error)
            raise ReelqaError(f"cannot import the {self.kind} {name}: {cause}") from error
        _loaded_locations.add(str(module.__file__) if location.endswith(".py") else location)
        if not hasattr(module, attribute):
            classes = [key for key, value in vars(module).items() if _is_class_of(module, value)]
            defined = ", ".join(classes) or "no class"
            raise ReelqaError(f"{location} has no {self.kind} {attribute!r}; it defines {defined}")
        component = getattr(module, attribute)
        if self._base:
            base = _import_object(self._base)
            if not (isinstance(component, type) and issubclass(component, base)):
                public_name = self._base.replace(":", ".")
                raise ReelqaError(f"the {self.kind} {name} must be a subclass of {public_name}")
        return component

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __setitem__(self, name: str, component: T) -> None:
        self._entries[name] = component

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def is_external(name: str) -> bool:
    """Whether `name` points at code outside the package."""
    return ":" in name


def to_absolute_name(name: str, directory: Path | None = None) -> str:
    """Make the path in FILE.py:Class absolute. A relative path starts at `directory`."""
    location, _, attribute = name.rpartition(":")
    if not location.endswith(".py"):
        return name
    file = (directory or Path.cwd()) / Path(location).expanduser()
    return f"{file.resolve()}:{attribute}"


def to_short_name(name: str) -> str:
    """Drop the directory from FILE.py:Class, for tables and identities."""
    location, _, attribute = name.rpartition(":")
    return f"{Path(location).name}:{attribute}" if location.endswith(".py") else name


def hash_source_code(name: str) -> str:
    """Hash an external component's file, and the local modules that it imports.

    It is empty for a built-in name. For package.module:Class, this imports the package.
    """
    if not is_external(name):
        return ""
    location = name.rpartition(":")[0]
    if location.endswith(".py"):
        file = _locate_file(location)
        if not file.is_file():
            raise ReelqaError(f"the file of {name} does not exist")
        return _hash_sources(file, file.parent, package="")
    file, root = _locate_module(_import_module(location))
    return _hash_sources(file, root, package=location.partition(".")[0])


def _locate_file(location: str) -> Path:
    file = Path(location).expanduser()
    return (_relocated_files.get(str(file)) or file).resolve()


def _locate_module(module: ModuleType) -> tuple[Path, Path]:
    """Return the module's file, and the directory that holds its top-level package."""
    file = Path(str(module.__file__)).resolve()
    depth = module.__name__.count(".") + (file.name == "__init__.py")
    return file, file.parents[depth]


def read_loaded_sources() -> dict[str, ComponentSources]:
    """Return the source of each outside component loaded so far, except installed packages."""
    components = {}
    for location in sorted(_loaded_locations):
        if location.endswith(".py"):
            root = Path(location).parent
            entry_files = [Path(location)]
        elif getattr(sys.modules.get(location), "__file__", None):
            file, root = _locate_module(sys.modules[location])
            packages = file.relative_to(root).parents[:-1]
            entry_files = [file, *(root / package / "__init__.py" for package in packages)]
        else:
            continue
        if _is_site_packages(root) or location.startswith("reelqa."):
            continue
        files = set()
        for file in filter(Path.is_file, entry_files):
            files |= _find_local_sources(file, root, package="")
        if files:
            contents = {str(file.relative_to(root)): file.read_bytes() for file in files}
            components[location] = ComponentSources(root, contents)
    return components


@contextmanager
def relocate_files(files: Mapping[str, Path]) -> Iterator[None]:
    """Within the block, load each FILE.py that `files` names from the path that it maps to."""
    _relocated_files.update(files)
    try:
        yield
    finally:
        for name in files:
            _relocated_files.pop(name, None)


def require_unchanged_code(
    name: str, recorded_hash: str | None, *, since: str, remedy: str = ""
) -> None:
    """Raise unless the component's source has the hash that a run or a feature recorded.

    Args:
        recorded_hash: From `hash_source_code`. None or empty stands for a built-in component.
        since: Completes the message "NAME has been edited since ...".
        remedy: What the user can do, appended to the message.
    """
    if hash_source_code(name) != (recorded_hash or ""):
        message = f"{name} has been edited since {since}"
        raise ReelqaError(f"{message}; {remedy}" if remedy else message)


def require_trust(names: list[str], owner: str | Path, trust_code: bool) -> None:
    """Runs and stores are shared, so external code that `owner` names needs `trust_code`."""
    external_names = [name for name in dict.fromkeys(names) if is_external(name)]
    if external_names and not trust_code:
        raise ReelqaError(
            f"{owner} needs code from outside reelqa: {', '.join(external_names)}. Read that "
            "code, then give --trust-code to run it"
        )


@contextmanager
def wrap_plugin_errors(description: str) -> Iterator[None]:
    """Raise any exception from a user's code as a `ReelqaError` that starts with `description`."""
    try:
        yield
    except ReelqaError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise ReelqaError(f"{description}: {describe_failure(error)}") from error


def describe_failure(error: BaseException) -> str:
    """Format an exception in one line, with its innermost location in the user's code."""
    cause = f"{type(error).__name__}: {error}"
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
    package_directory = str(Path(__file__).parents[1])
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith((*libraries, package_directory)):
            return f"{cause} ({frame.filename}, line {frame.lineno})"
    return cause


def _is_class_of(module: ModuleType, value: object) -> bool:
    return isinstance(value, type) and value.__module__ == module.__name__


def _import_object(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def _import_module(name: str) -> ModuleType:
    """Import with the working directory on `sys.path`, as `python -m` does."""
    working_directory = str(Path.cwd())
    sys.path.append(working_directory)
    try:
        return importlib.import_module(name)
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(working_directory)]


def _import_file(file: Path) -> ModuleType:
    source = file.read_bytes()
    # Named by its content, so that a notebook or a long-lived worker sees an edit.
    name = f"reelqa_outside_{hash_json([str(file), _hash_sources(file, file.parent, '')])}"
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    loaded_before = set(sys.modules)
    sys.path.insert(0, str(file.parent))  # it may import sibling files
    try:
        exec(compile(source, file, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(file.parent))
        _unload_local_modules(set(sys.modules) - loaded_before, file)
    return module


def _unload_local_modules(imported: set[str], file: Path) -> None:
    """Uncache them: another component may have a `helpers.py` too, and this one may be edited."""
    sources = _find_local_sources(file, file.parent, package="")
    for name in imported:
        origin = vars(sys.modules[name]).get("__file__")
        if origin and Path(origin) in sources:
            del sys.modules[name]


def _hash_sources(file: Path, root: Path, package: str) -> str:
    return hash_json(sorted(map(hash_file, _find_local_sources(file, root, package))))


def _find_local_sources(file: Path, root: Path, package: str) -> set[Path]:
    """`file`, and each file below `root` that it imports, directly or not."""
    is_in_site_packages = _is_site_packages(root)
    sources, pending = {file}, [file]
    while pending:
        for parts in _iterate_imported_names(pending.pop(), root):
            if parts[0] == "reelqa" or (is_in_site_packages and parts[0] != package):
                continue
            stem = root.joinpath(*parts)
            for source in (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"):
                if source.is_file() and source not in sources:
                    sources.add(source)
                    pending.append(source)
    return sources


def _is_site_packages(directory: Path) -> bool:
    return directory == Path(sysconfig.get_path("purelib")).resolve()


def _iterate_imported_names(file: Path, root: Path) -> Iterator[list[str]]:
    """Each dotted name in the file's imports that could be a module, as its parts."""
    try:
        tree = ast.parse(file.read_bytes(), file)
    except SyntaxError:
        return  # the import reports it
    parent_package = file.relative_to(root).parts[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = (
                list(parent_package[: len(parent_package) + 1 - node.level]) if node.level else []
            )
            parts += node.module.split(".") if node.module else []
            if parts:
                yield parts
            yield from ([*parts, alias.name] for alias in node.names)
