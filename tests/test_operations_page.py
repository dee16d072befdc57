"""The tables of operations and aggregates in the manual come from the code. Run this file to write them afresh."""

from pathlib import Path

import pytest

from gpukit.query.aggregates import AGGREGATES
from gpukit.query.host.functions import FUNCTIONS, SQL
from gpukit.query.lowering import calendars, lower, tabulation
from gpukit.query.lowering.arithmetic import MAX_EXPONENT
from gpukit.query.translate.expressions import MAX_DEPTH, MAX_NODES

DOCS = Path(__file__).parents[1] / "docs"
KINDS = {"": "General", "dt": "Times", "str": "Strings", "list": "Lists", "struct": "Structs"}
INTERNAL = {"sum_of_one", "is_not_true", *SQL}
BY_CALENDAR = {*calendars.DAILY, *calendars.SHIFTS, "dt.truncate", "dt.to_string"}


def way(op):
    ways = ["kernel"] * (op in lower.ROW_OPERATIONS) + ["calendar"] * (op in BY_CALENDAR)
    return " or ".join(ways) or "table"


def operations():
    rows = {}
    for op in sorted({*FUNCTIONS, *lower.ROW_OPERATIONS} - INTERNAL):
        rows.setdefault((op.rpartition(".")[0], way(op)), []).append(f"`{op}`")
    lines = [f"| {KINDS[kind]} | {how} | {', '.join(ops)} |" for (kind, how), ops in sorted(rows.items())]
    return ["| Kind | Runs by | Operations |", "|---|---|---|", *lines]


def limits():
    return [
        "| What | At most |",
        "|---|---|",
        f"| Entries of a table | {tabulation.FEW_ENTRIES:,}, or one for each row up to {tabulation.MAX_ENTRIES:,} |",
        f"| Entries of a calendar | {tabulation.MAX_ENTRIES:,} |",
        f"| Literal exponent of an integer, in kernel code | {MAX_EXPONENT} |",
        f"| Nesting of one expression | {MAX_DEPTH} |",
        f"| Operations in a query | {MAX_NODES:,} |",
        f"| Instructions for a row | {lower.MAX_OPERATIONS:,} in an aggregate, a quarter of that for returned rows |",
    ]


def aggregates():
    return [", ".join(f"`{op}`" for op in sorted(AGGREGATES) if not op.endswith("_non_null"))]


PAGES = {"operations.md": (operations, limits), "queries.md": (aggregates,)}


def current(name):
    page = (DOCS / name).read_text(encoding="utf-8")
    for table in PAGES[name]:
        marker = f"<!-- {table.__name__} -->"
        before, _, after = page.split(marker)
        page = "\n\n".join([before + marker, "\n".join(table()), marker + after])
    return page


@pytest.mark.parametrize("name", PAGES)
def test_the_page_is_current(name):
    assert (DOCS / name).read_text(encoding="utf-8") == current(name), "run python tests/test_operations_page.py"


def test_what_a_kernel_computes_polars_can_too():
    """Constants, dictionaries and finished groups depend on it."""
    assert set(lower.ROW_OPERATIONS) | BY_CALENDAR <= {*FUNCTIONS, *SQL, "cast"}


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(current(name), encoding="utf-8")
