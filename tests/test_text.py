"""Functions of text, which Polars evaluates on the dictionary."""

import polars as pl
import pytest
from oracle import check
from polars import col, lit, when
from rowwise import check_each, check_raises_as_polars, check_sql

import gpukit as gk
from gpukit.query.host.functions import FUNCTIONS

FRAME = pl.DataFrame(
    {
        "s": ["Straße 12", "", None, " a,b,c ", "été", "🚀a", "ABAB", "été"],
        "t": ["a", "b", "a", None, "é", "", "B", "t"],
        "n": [1, 2, 0, 3, None, -1, 2, 1],
        "day": ["2020-02-29", "1969-12-31", None, "n/a", "2021-02-29", "0001-01-01", "n/a", "2020-02-29"],
        "number": ["12", "-7", "x", None, "300", "0", "x", "1"],
    }
)
s, t, n, day, number = map(col, FRAME.columns)


@pytest.mark.quick
def test_tests_and_measures(backend):
    text = s.str
    found = [text.contains("a|é"), text.contains(".", literal=True), text.contains("(", strict=False), text.find("b")]
    ends = [text.starts_with("é"), text.ends_with(""), text.contains_any(["ab", "ß"], ascii_case_insensitive=True)]
    check_each(FRAME, *found, *ends, text.len_chars(), text.len_bytes() + n, text.count_matches("A"), s > "a")


def test_text_from_text(backend):
    text = s.str
    cases = [text.to_lowercase(), text.to_uppercase(), text.to_titlecase(), text.normalize("NFD"), text.reverse()]
    parts = [text.slice(1), text.slice(-3, 2), text.head(2), text.tail(-1), text.extract(r"(\w)(\w)", 2)]
    trimmed = [text.strip_chars(), text.strip_chars_start(" é"), text.strip_chars_end("B"), text.strip_prefix("AB")]
    padded = [text.pad_start(5, "*"), text.pad_end(5), text.zfill(4), text.strip_suffix("é"), text.escape_regex()]
    replaced = [text.replace("A", "$0$0"), text.replace_all(".", "x", literal=True), text.replace_all("[AB]", "")]
    listed = [text.replace_many({"A": "B", "B": "A"}), s.replace({"": None}), s.replace_strict({"été": 1}, default=0)]
    joined = [s + "!", pl.format("é{}-{}.", s, s), pl.concat_str(s, lit("x"), separator="/", ignore_nulls=True)]
    check_each(FRAME, *cases, *parts, *trimmed, *padded, *replaced, *listed, *joined)


def test_lists_and_structs_on_the_way(backend):
    pieces = s.str.split(",").list
    fields = [s.str.splitn(",", 2).struct[1], s.str.split_exact(",", 1, inclusive=True).struct[0]]
    taken = [pieces.get(1, null_on_oob=True), pieces.last(), pieces.slice(1).list.join("+")]
    check_each(FRAME, *fields, *taken, pieces.len(), pieces.contains("b"), s.str.extract_all("A").list.len())


def test_searches_and_encodings(simulator):
    groups = s.str.extract_groups("(?<head>.)(.)").struct
    many = [
        s.str.find_many(["b", "a"]).list.max(),
        s.str.extract_many(["a", ","], ascii_case_insensitive=True).list.min(),
    ]
    pieces = s.str.split("[,a]", literal=False, inclusive=True).list.first()
    check_each(FRAME, groups.field("head"), groups[1], *many, pieces, s.str.encode("hex"), s.str.encode("base64"))


def test_parsing(backend):
    times = [day.str.to_date("%F", strict=False), day.str.to_datetime("%F", time_zone="Asia/Tokyo", strict=False)]
    numbers = [number.str.to_integer(base=16, dtype=pl.Int8, strict=False), number.str.to_decimal(scale=1)]
    check_each(FRAME, *times, *numbers, times[0].dt.year() + n, number.cast(pl.Float32, strict=False))


def test_several_columns_of_few_values(backend):
    both = [s + t, s.str.contains(t, literal=True), s.str.head(n), pl.format("{}{}", n, t), n.cast(pl.String)]
    check_each(FRAME, *both, pl.min_horizontal(s, t), s.str.to_lowercase() < t, n.replace({1: 5}))


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["t", "é", "b", "a", "B", ""])], ids=str)
def test_categories(backend, dtype):
    frame = FRAME.cast({"t": dtype})
    check_each(frame, t.cast(pl.String).str.to_uppercase(), t > "b", t.is_in(["a"]) | t.is_null(), t.fill_null("a"))
    check(frame, lambda f: f.group_by(t.cast(pl.String).str.to_lowercase()).agg(n.sum()), ordered=False)


def test_sql(backend):
    check_sql(
        FRAME,
        "s LIKE '%a_'; s NOT ILIKE 'ab%'; s ~ '^é'; SUBSTR(s, 2, 3); LEFT(s, 2); RIGHT(s, 2); s || 'a'; CONCAT(s, t);"
        "STRPOS(s, 'a'); SPLIT_PART(s, ',', 2); INITCAP(s); TRIM(s); LENGTH(s); LPAD(s, 3, 'x'); REPLACE(s, 'A', '')",
    )


def test_a_chain_costs_one_lookup(simulator):
    frame = pl.select(s=pl.int_range(1000).cast(pl.String))
    condition = s.str.reverse().str.slice(1).str.len_chars().is_between(1, 2) | (s == "7")
    assert check(frame, lambda f: f.select(condition.sum())).bytes_uploaded == 4 * (1000 // 32 + 1)


FAILING = [
    (day.str.to_date("%F"), day.str.starts_with("1")),
    (number.str.to_integer(), number != "x"),
    (number.replace_strict({"12": 1, "0": 2}), number.is_in(["12", "0"])),
    (s.str.split(",").list.get(2), s.str.contains(",")),
    (t.cast(pl.Enum(["a", "b"])), t.is_in(["a", "b"])),
]


@pytest.mark.parametrize(("expr", "is_safe"), FAILING)
def test_an_entry_fails_only_if_a_row_uses_it(backend, expr, is_safe):
    check(FRAME, lambda f: f.filter(is_safe).select(expr))
    check(FRAME, lambda f: f.select(when(is_safe).then(expr)))
    check_raises_as_polars(FRAME, lambda f: f.select(expr))


def test_many_failing_entries_are_left_to_polars(simulator):
    frame = pl.select(s=pl.int_range(2000).cast(pl.String))
    even = {str(each): each for each in range(0, 2000, 2)}
    with gk.Config(strict=False):
        check(frame, lambda f: f.filter(s.is_in(list(even))).select(s.replace_strict(even)))


@pytest.mark.parametrize(
    ("expr", "reason"),
    [
        (day.str.to_date(strict=False), "not row-wise"),
        (s.str.join("-"), "concat_vertical"),
        (s.str.split(","), "List"),
        (s.cast(pl.Categorical).cat.len_chars(), "does not describe"),
    ],
)
def test_what_falls_back(simulator, expr, reason):
    with gk.Config(strict=False):
        assert reason in " ".join(check_each(FRAME, expr).fallbacks)


def test_an_unknown_option_falls_back(simulator, monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "str.contains", FUNCTIONS["str.contains"]._replace(options=("literal",)))
    with pytest.raises(gk.UnsupportedError, match="options"):
        check_each(FRAME, s.str.contains("a"))


def test_a_new_pattern_needs_no_new_kernel(backend):
    table = gk.upload(FRAME)

    def kernels(pattern):
        table.filter(s.str.contains(pattern)).select(s.str.replace(pattern, "secret").max()).collect()
        return gk.last_run().sources

    assert kernels("a") == kernels("nowhere")
    assert "secret" not in "".join(kernels("a"))


def test_hashes_bytes_and_sorted_pieces(simulator):
    pieces, text = s.str.split(","), s.str.encode("hex").str.decode("hex").cast(pl.String)
    check_each(
        FRAME, s.hash(3) % 100, text, pieces.list.sort(descending=True).list.first(), pieces.list.count_matches("b")
    )


def test_structs_that_are_made_from_text(simulator):
    halves = s.str.split_exact(",", 1).struct.rename_fields(["left", "right"])
    pieces = day.str.split("-").list.to_struct(["year", "month"])
    check(FRAME, lambda rows: rows.select(halves, "t", pieces).unnest("s", "day"))
    check(FRAME, lambda rows: rows.select(halves).unnest("s", separator="."))
