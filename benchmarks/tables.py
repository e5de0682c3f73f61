"""Samples as tables of medians, with a verdict on each target."""

import math
import operator
import statistics
from dataclasses import dataclass, field

Samples = dict[str, dict[str, list[float]]]  # by contender, then by measure

RELATIONS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}


def show(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    interval: list[float] | None
    relation: str
    bound: float
    verdict: str

    @property
    def met(self) -> bool:
        return self.verdict.startswith("met")

    def cells(self) -> list[str]:
        measured = f"{self.value:,.{3 if self.value < 10 else 1}f}"
        if self.interval:
            measured += " ({:.3f} to {:.3f})".format(*self.interval)
        return [self.name, measured, f"{self.relation} {show(self.bound)}", self.verdict]


@dataclass
class Table:
    """Samples, shown as medians, with the targets judged on them."""

    title: str
    note: str
    samples: Samples
    targets: list[Target] = field(default_factory=list)

    def __getitem__(self, key: tuple[str, str]) -> float:
        """The median for (contender, measure), or NaN if that was not run."""
        name, measure = key
        return statistics.median(self.samples.get(name, {}).get(measure, [math.nan]))

    def target(
        self, name: str, value: float, relation: str, bound: float, interval: list[float] | None = None
    ) -> None:
        """Records a verdict, unless a contender that it needs was left out."""
        if math.isnan(value) or math.isnan(bound):
            return
        verdicts = {RELATIONS[relation](end, bound) for end in interval or [value]}
        verdict = "met" if RELATIONS[relation](value, bound) else "missed"
        if len(verdicts) > 1:
            verdict += ", within noise"
        self.targets.append(Target(name, float(value), interval, relation, bound, verdict))

    def rows(self, measures: list[str]) -> list[list[str]]:
        return [
            [name, *(show(self[name, measure]) if measure in row else "" for measure in measures)]
            for name, row in self.samples.items()
        ]

    def medians(self) -> str:
        measures = list(dict.fromkeys(measure for row in self.samples.values() for measure in row))
        return grid(["", *measures], self.rows(measures))

    def markdown(self) -> str:
        parts = [f"### {self.title}", self.note, self.medians()]
        if self.targets:
            verdicts = [target.cells() for target in self.targets]
            parts.append(grid(["target", "measured", "needs", "verdict"], verdicts))
        return "\n\n".join(parts) + "\n"


def grid(header: list[str], rows: list[list[str]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, rule, *rows])
