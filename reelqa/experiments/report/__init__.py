"""Compare runs: means over seeds, offsets from a baseline, and what each stream adds."""

from reelqa.experiments.report.formats import to_csv, to_latex, to_markdown, to_terminal
from reelqa.experiments.report.html import to_html
from reelqa.experiments.report.sections import Section, build_report

__all__ = ["Section", "build_report", "to_csv", "to_html", "to_latex", "to_markdown", "to_terminal"]
