"""A search result, and how the rankings of several features become one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

_RANK_OFFSET = 60
"""The constant of reciprocal rank fusion (Cormack, Clarke and Buettcher, 2009)."""


@dataclass(frozen=True)
class Moment:
    """A span of one clip that matches a query."""

    clip: str
    start_seconds: float
    end_seconds: float
    score: float
    """Its score in `matches`, or the fused score if several features had results."""
    peak_seconds: float
    """The time of the best frame, or else the middle of the words."""
    matches: Mapping[str, float]
    """By feature: a cosine similarity for frames, and the share of the query found for words."""
    text: str = ""
    """The words that matched, if any."""

    def overlaps(self, other: "Moment") -> bool:
        latest_start = max(self.start_seconds, other.start_seconds)
        return self.clip == other.clip and latest_start <= min(self.end_seconds, other.end_seconds)


def fuse_rankings(rankings: Sequence[Sequence[Moment]]) -> list[Moment]:
    """Merge best-first lists whose scores have different scales. A later list wins a tie.

    A moment that overlaps one of an earlier list joins it, and their scores are added.
    """
    rankings = [ranking for ranking in rankings if ranking]
    if len(rankings) == 1:
        return list(rankings[0])
    fused: list[Moment] = []
    for ranking in rankings:
        for rank, moment in enumerate(ranking, 1):
            _add_moment(fused, replace(moment, score=1 / (_RANK_OFFSET + rank)))
    fused.reverse()  # the sort is stable
    return sorted(fused, key=lambda moment: -moment.score)


def _add_moment(fused: list[Moment], moment: Moment) -> None:
    for index, other in enumerate(fused):
        if other.overlaps(moment) and other.matches.keys().isdisjoint(moment.matches):
            fused[index] = replace(
                other,
                start_seconds=min(other.start_seconds, moment.start_seconds),
                end_seconds=max(other.end_seconds, moment.end_seconds),
                score=other.score + moment.score,
                matches={**other.matches, **moment.matches},
                text=other.text or moment.text,
            )
            return
    fused.append(moment)
