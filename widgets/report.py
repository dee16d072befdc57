"""A run or a comparison, as HTML and as text."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import gpukit as gk
from gpukit.widgets.markup import Content, duration, page, size, tag


def stage_name(stage: str) -> str:
    return "Polars" if stage == "polars" else stage


def stage_bar(timings: Mapping[str, float], longest: float | None = None) -> Element:
    """It spans its box if it took the `longest` time."""
    spent = {stage: seconds for stage, seconds in timings.items() if seconds > 0}
    total = sum(spent.values())
    titles = {stage: f"{stage_name(stage)} {duration(seconds)}" for stage, seconds in spent.items()}
    parts = (
        tag(f"span.{stage}", title=titles[stage], style=f"flex:{100 * spent[stage] / total:.2f}") for stage in spent
    )
    width = f"width:{total / longest if longest else 1:.1%}"
    return tag("div.stages", *parts, role="img", aria_label=", ".join(titles.values()), style=width)


def legend(labels: Mapping[str, str]) -> Element:
    return tag("div.legend", *(tag("span", tag(f"span.swatch.{stage}"), label) for stage, label in labels.items()))


def legend_of(runs: Iterable[gk.Run]) -> Element:
    return legend({stage: stage_name(stage) for run in runs for stage, seconds in run.timings.items() if seconds})


def total(run: gk.Run) -> float:
    return sum(run.timings.values())


@dataclass(frozen=True, repr=False)
class Report:
    """IPython displays it with no need of ipywidgets."""

    subject: gk.Run | gk.Comparison

    @property
    def _run(self) -> gk.Run:
        return self.subject.run if isinstance(self.subject, gk.Comparison) else self.subject

    def _facts(self) -> dict[str, str]:
        run = self._run
        facts = {"Strategy": f"{run.strategy}: {run.reason}", "Scanned": f"{run.rows:,} rows"}
        if run.bytes_read:
            kernel = run.timings.get("kernel")
            facts["Scanned"] += f", {size(run.bytes_read)}" + (
                f" at {size(run.bytes_read / kernel)}/s" if kernel else ""
            )
        if run.backend != "cpu":
            facts["Moved"] = f"{size(run.bytes_uploaded)} to the device, {size(run.bytes_downloaded)} back"
        for number, share in enumerate(run.shares, 1):
            facts[f"Device {number}"] = f"{share.rows:,} rows in {duration(share.seconds)} on {share.device}"
        if isinstance(both := self.subject, gk.Comparison):
            theirs = f"Polars {duration(both.cpu_seconds)} ({both.cpu_engine} engine)"
            facts["Compared"] = f"gpukit {duration(both.seconds)}, {theirs}"
        return facts

    def _stages(self) -> dict[str, str]:
        timings = self._run.timings
        return {stage: f"{stage_name(stage)} {duration(seconds)}" for stage, seconds in timings.items() if seconds}

    def _fallbacks(self) -> list[str]:
        return [f"Fallback to Polars: {reason}" for reason in self._run.fallbacks]

    def content(self) -> Element:
        run, verdict, fold = self._run, None, None
        head = tag("div.head", tag("span.badge", run.backend), tag("span", run.device))
        head.append(tag("b.total", duration(total(run))))
        facts: list[Content] = [
            tag(*each) for fact in self._facts().items() for each in zip(("dt", "dd"), fact, strict=True)
        ]
        if isinstance(both := self.subject, gk.Comparison):
            verdict = tag(f"div.verdict.{'agrees' if both.agrees else 'differs'}", both.verdict)
        if count := len(run.sources):
            summary = tag("summary", f"Generated source of {count} kernel{'s' * (count > 1)}")
            fold = tag("details", summary, *(tag("pre", source, tabindex="0") for source in run.sources))
        stages = stage_bar(run.timings), legend(self._stages())
        warnings = (tag("div.warning", line) for line in self._fallbacks())
        return tag("div.card.run", head, *stages, tag("dl.facts", *facts), *warnings, verdict, fold)

    def _repr_html_(self) -> str:
        return page(self.content())

    def __repr__(self) -> str:
        run, facts = self._run, {"Stages": ", ".join(self._stages().values()), **self._facts()}
        lines = [f"{name:<9} {text}" for name, text in facts.items()] + self._fallbacks()
        if isinstance(self.subject, gk.Comparison):
            lines += self.subject.verdict.splitlines()
        return "\n  ".join([f"{duration(total(run))} on {run.backend}: {run.device}", *lines])
