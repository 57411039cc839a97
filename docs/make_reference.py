"""Write docs/commands.md and docs/python.md from the code: `make reference`."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap
import typing
from itertools import pairwise
from pathlib import Path

from reelqa import cli
from reelqa.cluster import ClusterOptions
from reelqa.datasets import DatasetOptions
from reelqa.train import TrainOptions
from reelqa.util.registry import Registry

DOCS_DIRECTORY = Path(__file__).parent
SHARED = {
    DatasetOptions: "Dataset options",
    TrainOptions: "Training options",
    ClusterOptions: "Cluster options",
    cli.ComputeOptions: "Process options",
}
PACKAGES = ("", "extract", "features", "store", "datasets", "train", "models", "tasks", "fusion")
PACKAGES += ("inference", "accel")
COMMON_NAMES = {
    "extract:extract": "It stores the features of every clip that a store lacks.",
    "extract:compute_features": "It returns one clip's features, and writes no store.",
    "extract:sample_frames": "It yields a clip's frames with their times.",
    ":open_store": "It opens a store, whose `read` method returns a clip's rows.",
    ":search": "It finds the moments in a store that best match a text.",
    "train:train": "It trains or fine-tunes a model into a run's directory, or resumes that run.",
    "train:evaluate": "It scores any run on a split.",
    "experiments.zero_shot:zero_shot": "It answers a dataset with a pretrained model, as a run.",
    ":ask": "It answers one question about a raw clip, with a run or a pretrained model.",
    "train:QuestionDataset": "It gives your own training loop each question with its rows.",
    "fusion:create": "It builds a fusion operator as a torch module.",
}
NOTICE = "This page is made from the code by `make reference`."
REQUIRED = inspect.Parameter.empty


def format_cell(text):
    return " ".join(text.split()).replace("|", "\\|")


def read_field_docs(options_class):
    """The string that follows each field in the class's source, or in that of its bases."""
    docs = {}
    for owner in reversed(options_class.__mro__[:-1]):
        body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body
        for node, following in pairwise(body):
            if isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr):
                docs[node.target.id] = following.value.value
    return docs


def split_docstring(function):
    """The description, and what the Args section says of each argument."""
    description, _, arguments = (inspect.getdoc(function) or "").partition("Args:")
    parts = re.split(r"(?m)^    (\w+): ", arguments)[1:]
    return description.strip(), dict(zip(parts[::2], parts[1::2], strict=True))


def list_literal_values(kind):
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    return [value for member in typing.get_args(kind) for value in list_literal_values(member)]


def format_option_row(name, kind, default, meaning, positional=False):
    flag = name.upper() if positional else f"--{name.replace('_', '-')}"
    if default is True:
        flag = f"--no-{flag[2:]}"
    if values := list_literal_values(kind):
        meaning = f"{meaning} One of {', '.join(f'`{value}`' for value in values)}."
    if default in (REQUIRED, dataclasses.MISSING):
        default_text = "required"
    elif isinstance(default, tuple):
        default_text = " ".join(map(str, default))
    else:
        default_text = "" if default is None or isinstance(default, bool) else str(default)
    return f"| `{flag}` | {default_text} | {format_cell(meaning)} |"


def format_option_rows(options_class, shared):
    """Rows for the fields that no shared group lists. Those groups are added to `shared`."""
    bases = [
        base for base in SHARED if base is not options_class and issubclass(options_class, base)
    ]
    shared += bases
    listed = {field.name for base in bases for field in dataclasses.fields(base)}
    docs = read_field_docs(options_class)
    return [
        format_option_row(field.name, field.type, field.default, docs.get(field.name, ""))
        for field in dataclasses.fields(options_class)
        if field.name not in listed
    ]


def format_section(title, description, rows, shared):
    parts = [f"## {title}", description]
    if rows:
        parts.append("\n".join(["| Option | Default | Meaning |", "|---|---|---|", *rows]))
    titles = [SHARED[group].lower() for group in SHARED if group in shared]
    if links := [f"[{title}](#{title.replace(' ', '-')})" for title in titles]:
        parts.append(f"It also takes the {', '.join(links)}.")
    return "\n\n".join(filter(None, parts))


def format_command_section(name):
    main = cli._import_command(name)
    description, docs = split_docstring(main)
    rows = []
    shared = [cli.ComputeOptions]
    for parameter in inspect.signature(main).parameters.values():
        kind = parameter.annotation
        if kind in SHARED:
            shared += [base for base in SHARED if issubclass(kind, base)]
        elif dataclasses.is_dataclass(kind):
            rows += format_option_rows(kind, shared)
        else:
            positional = parameter.kind is parameter.POSITIONAL_ONLY
            meaning = docs.get(parameter.name, "")
            rows.append(
                format_option_row(parameter.name, kind, parameter.default, meaning, positional)
            )
    return format_section(f"reelqa {name}", description, rows, shared)


def format_commands_page():
    sections = [format_command_section(name) for name in cli.COMMANDS]
    for group, title in SHARED.items():
        shared = []
        rows = format_option_rows(group, shared)
        sections.append(format_section(title, "", rows, shared))
    opening = (
        f"# Commands\n\n{NOTICE} A command's exit status is 0 on success, 1 if some of its work "
        "failed, 2 if its input was refused, and 130 if it was stopped. `--no-fast-paths` is only "
        "for commands that run a network."
    )
    return "\n\n".join([opening, *sections]) + "\n"


def format_call(name, function):
    """Its name and parameters, without the types."""
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=REQUIRED, default=...)
        if callable(parameter.default) and parameter.default is not REQUIRED
        else parameter.replace(annotation=REQUIRED)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    plain = signature.replace(parameters=parameters, return_annotation=REQUIRED)
    return f"{name}{plain}".replace("Ellipsis", "...")


def format_summary(value):
    text = value.__doc__ or ""
    generated = text.startswith(f"{getattr(value, '__name__', '')}(")  # by a dataclass
    return "" if generated else format_cell(text.split("\n\n")[0])


def describe_class(value):
    """A class's docstring opens with a noun phrase, which this makes a sentence."""
    phrase = format_summary(value)
    is_acronym = phrase[:2].isupper() and phrase[1:2].isalpha()
    return f"It represents {phrase if is_acronym else phrase[:1].lower() + phrase[1:]}"


def format_name_rows(name, value):
    if isinstance(value, Registry):
        return [f"| `{name}` | It holds each built-in {value.kind}: {', '.join(value)}. |"]
    if inspect.isfunction(value):
        return [f"| `{format_call(name, value)}` | {format_summary(value)} |"]
    if not inspect.isclass(value):
        return []
    rows = [f"| `{name}` | {describe_class(value)} |"]
    for member, attribute in vars(value).items():
        method = getattr(value, member)
        if (
            member[0] != "_"
            and inspect.isroutine(method)
            and callable(method)
            and attribute.__doc__
        ):
            rows.append(f"| `{name}.{format_call(member, method)}` | {format_summary(method)} |")
    return rows


def format_common_names():
    rows = ["| Name | What it does |", "|---|---|"]
    for reference, description in COMMON_NAMES.items():
        package, name = reference.split(":")
        module_name = f"reelqa.{package}".rstrip(".")
        value = pkgutil.resolve_name(f"{module_name}:{name}")
        rows.append(f"| `{format_call(f'{module_name}.{name}', value)}` | {description} |")
    table = "\n".join(rows)
    return f"## What most programs need\n\n{table}\n\nBad input raises `reelqa.ReelqaError`."


def format_python_page():
    sections = [
        "# Python names",
        f"{NOTICE} Options classes have the fields of [their flags](commands.md).",
        format_common_names(),
    ]
    for package in PACKAGES:
        module = importlib.import_module(f"reelqa.{package}".rstrip("."))
        rows = [
            row for name in module.__all__ for row in format_name_rows(name, getattr(module, name))
        ]
        table = "\n".join(["| Name | Description |", "|---|---|", *rows])
        sections.append(f"## {module.__name__}\n\n{format_summary(module)}\n\n{table}")
    return "\n\n".join(sections) + "\n"


PAGES = {"commands.md": format_commands_page, "python.md": format_python_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (DOCS_DIRECTORY / file).write_text(page())
