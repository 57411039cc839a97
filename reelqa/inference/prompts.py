"""Prompt templates, and the text that fills them."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reelqa.util.errors import ReelqaError

LETTERS = string.ascii_uppercase

_CHOICE_FORMATS = {
    "choices": "{letter}. {choice}",
    "bracketed_choices": "({letter}) {choice}",
    "unlettered_choices": "{choice}",
}
"""A template has one of these placeholders, which stands for a line of this form per choice."""
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class PromptTemplates:
    """The default template of one kind of model for each task that it supports."""

    model_description: str
    by_task: Mapping[str, str]
    optional_names: frozenset[str] = frozenset()
    """The placeholders that a custom template may add or omit."""

    def resolve(self, custom_template: str | None, task_name: str) -> str:
        """Return `custom_template` once it is validated for the task, or else the default."""
        if task_name not in self.by_task:
            output = "open answers without --choices" if task_name == "free" else f"a {task_name}"
            raise ReelqaError(f"{self.model_description} cannot give {output}")
        default = self.by_task[task_name]
        if custom_template is None:
            return default
        allowed_names = {*_PLACEHOLDER.findall(default), *self.optional_names}
        required_names = allowed_names - self.optional_names
        names = _PLACEHOLDER.findall(custom_template)
        used_names = {"choices" if name in _CHOICE_FORMATS else name for name in names}
        if not required_names <= used_names <= allowed_names:
            raise ReelqaError(
                f"for these questions, --prompt needs {_format_names(required_names)} and takes no "
                f"other placeholders than {_format_names(allowed_names)}; the default is "
                f"{default!r}"
            )
        return custom_template.replace("\\n", "\n")  # shells make a line break awkward to type


GENERATIVE = PromptTemplates(
    "a generative model",
    {
        "choice": "{question}\n{choices}\nAnswer with the letter of the correct option only.",
        "word": "{question}\nAnswer with a single word or phrase.",
        "count": "{question}\nAnswer with a number.",
        "free": "{question}",
    },
)
DUAL_ENCODER = PromptTemplates(
    "a joint encoder",
    {"choice": "{question} {answer}", "word": "a photo of {answer}"},
    frozenset({"question"}),
)


def _format_names(names: set[str]) -> str:
    return " and ".join(f"{{{name}}}" for name in sorted(names))


def fill_template(template: str, **values: str) -> str:
    """Substitute in one pass, so that braces within `values` stay literal."""
    return _PLACEHOLDER.sub(lambda match: values[match[1]], template).strip()


def format_question(template: str, text: str, choices: Sequence[str]) -> str:
    if len(choices) > len(LETTERS):
        raise ReelqaError(f"{text!r:.60} has {len(choices)} choices, and there are 26 letters")
    pairs = list(zip(LETTERS, choices, strict=False))
    lists = {
        name: "\n".join(line.format(letter=letter, choice=choice) for letter, choice in pairs)
        for name, line in _CHOICE_FORMATS.items()
    }
    return fill_template(template, question=text, **lists)
