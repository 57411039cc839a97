"""The groups of dependent questions, which splits keep together and intervals resample."""

from collections import Counter
from collections.abc import Sequence

from reelqa.datasets.clip_names import find_shortest_names
from reelqa.datasets.question import Question


def has_split_groups(questions: Sequence[Question]) -> bool:
    return any(question.split_group for question in questions)


def describe_group_unit(questions: Sequence[Question]) -> str:
    return "groups" if has_split_groups(questions) else "clips"


def find_shared_groups(questions: Sequence[Question], others: Sequence[Question]) -> Counter[str]:
    """Count the `questions` in each group that `others` also has."""
    other_groups = {question.split_group for question in others} - {""}
    return Counter(q.split_group for q in questions if q.split_group in other_groups)


def compute_group_keys(questions: Sequence[Question]) -> list[str]:
    """Return a key for each question, equal for those that share a `split_group` or a clip.

    The relation is transitive: a clip with two speakers merges their groups. A key is
    "group NAME" or "clip NAME", and does not depend on the order of `questions`.
    """
    clip_names = find_shortest_names({question.clip for question in questions})
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while (parent := parents.get(key, key)) != key:
            parents[key] = parents.get(parent, parent)  # path halving
            key = parents[key]
        return key

    clip_keys = [f"clip {clip_names[question.clip]}" for question in questions]
    for question, clip_key in zip(questions, clip_keys, strict=True):
        if question.split_group:
            roots = find_root(clip_key), find_root(f"group {question.split_group}")
            parents[min(roots)] = max(roots)  # "group" sorts after "clip"
    return list(map(find_root, clip_keys))
