"""What Polars makes of a query's finished aggregates. These are not row-wise, so no step can follow on the device."""

from collections.abc import Callable, Sequence

import polars as pl


def _value_counts(value: pl.Expr, count: pl.Expr, sort: bool, normalize: bool, dtype: pl.Struct) -> pl.Expr:
    fields = zip((value, count / count.sum() if normalize else count), dtype.fields, strict=True)
    rows = pl.struct(each.alias(field.name) for each, field in fields)
    return rows.sort_by(count, descending=True) if sort else rows


def _hist(
    bin_: pl.Expr,
    count: pl.Expr,
    lowest: pl.Expr,
    highest: pl.Expr,
    edges: Sequence[float] | None,
    bins: int | None,
    include_category: bool,
    include_breakpoint: bool,
    dtype: pl.DataType,
) -> pl.Expr:
    """The groups' extremes give Polars the same edges and labels as all the rows would."""
    shape = lowest.append(highest).hist(
        None if edges is None else pl.Series(edges),
        bin_count=bins,
        include_category=include_category,
        include_breakpoint=include_breakpoint,
    )
    places = pl.int_range(shape.len(), dtype=pl.UInt32)
    counts = places.replace_strict(bin_.implode(), count.implode(), default=0, return_dtype=pl.UInt32)
    return shape.struct.with_fields(count=counts) if isinstance(dtype, pl.Struct) else counts


def _quantiles(*values: pl.Expr) -> pl.Expr:
    return pl.concat_list(values)


# Each takes the operands and then the options.
FINISHES: dict[str, Callable[..., pl.Expr]] = {
    "value_counts": _value_counts,
    "hist": _hist,
    "quantiles": _quantiles,
    "slice": pl.Expr.slice,
}
