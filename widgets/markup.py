"""HTML as a tree, in which a string is always text; and figures as people read them."""

from collections.abc import Iterable, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

type Content = Element | str | None


def asset(name: str) -> str:
    return files("gpukit.widgets").joinpath(name).read_text("utf-8")


STYLE = asset("style.css")


def tag(name: str, *content: Content, **attributes: str) -> Element:
    """An element. `name` is like "div.card.wide", with the classes after the dots."""
    kind, *classes = name.split(".")
    element = Element(kind, {key.replace("_", "-"): value for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(f"gk-{each}" for each in classes))
    for part in content:
        if isinstance(part, Element):
            element.append(part)
        elif part and len(element):
            element[-1].tail = (element[-1].tail or "") + part
        elif part:
            element.text = (element.text or "") + part
    return element


def grid(header: Sequence[str], rows: Iterable[Sequence[Content]], *, figures: Sequence[str] = ()) -> Element:
    """A table. The columns named in `figures` are aligned right."""
    kinds = [".figure" if name in figures else "" for name in header]
    head = tag("tr", *(tag(f"th{kind}", name, scope="col") for kind, name in zip(kinds, header, strict=True)))
    body = (tag("tr", *(tag(f"td{kind}", cell) for kind, cell in zip(kinds, row, strict=True))) for row in rows)
    return tag("div.scroll", tag("table.grid", tag("thead", head), tag("tbody", *body)))


def page(*content: Content) -> str:
    """HTML that carries its own style. MathJax is told to leave dollar signs alone."""
    root = tag("div", tag("style", STYLE), *content, **{"class": "gk mathjax_ignore tex2jax_ignore"})
    return tostring(root, encoding="unicode", method="html")


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.2f} s"
    return f"{1e3 * seconds:.3g} ms" if seconds >= 1e-4 else f"{1e6 * seconds:.0f} µs"


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"
