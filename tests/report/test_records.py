"""The record as people store, copy and damage it. The fixture is of format 1, and must always open."""

import codecs
import io
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from observatory import RecordError, load
from observatory.core.record_format import plain
from observatory.report import comparison, listing, table, terminal
from observatory.report.lines import MAX_DEPTH, MAX_LINE_BYTES
from observatory.report.page import page_of
from observatory.report.perfetto import write_trace
from observatory.report.reader import Record

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"
RECORD = (FIXTURE / "record/rank-0.jsonl").read_bytes()
ZEROS = bytes(2 * MAX_LINE_BYTES)
EXPECTED = json.loads((FIXTURE / "summary.json").read_text())


def summary_of(content, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rank-0.jsonl").write_bytes(content)
    return json.loads(json.dumps(plain(Record(folder).summary())))


@pytest.mark.parametrize(
    "copy",
    [RECORD, RECORD.replace(b"\n", b"\r\n"), codecs.BOM_UTF8 + RECORD, RECORD.rstrip(), RECORD + b'\n\n{"step":9,"a'],
    ids=["as written", "CRLF", "BOM", "no last newline", "torn last line"],
)
def test_format_1_opens_whole(copy, tmp_path):
    summary = summary_of(copy, tmp_path / "Mes données/run [1]")
    assert {key: summary[key] for key in EXPECTED} == EXPECTED


def test_a_damaged_line_is_counted_and_a_later_kind_of_line_is_passed_over(tmp_path):
    header, rest = RECORD.split(b"\n", 1)
    summary = summary_of(b"\n".join([header, b"\0\0\0", b'{"step":"x"}', b'{"novelty":1}', rest]), tmp_path)
    assert (summary["steps"], summary["damaged_lines"]) == (EXPECTED["steps"], 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (RECORD + b"x" * (MAX_LINE_BYTES + 1), "bytes"),
        (RECORD + b"[" * (MAX_DEPTH + 1) + b"\n", "deep"),
        (RECORD.decode().encode("utf-16"), "UTF-8"),
        (b"", "do not begin as"),
        (ZEROS, "all zeros"),
    ],
    ids=["size", "depth", "UTF-16", "empty", "zeros"],
)
def test_what_is_no_record_is_refused_with_its_cause(content, cause, tmp_path):
    with pytest.raises(RecordError, match=cause):
        summary_of(content, tmp_path)


THIRD_STEP, FOURTH_STEP = (RECORD.index(b'{"step":%d,' % step) for step in (3, 4))


@pytest.mark.parametrize("zeros", [bytes(1), bytes(4096), ZEROS], ids=len)
@pytest.mark.parametrize("cut", [FOURTH_STEP, FOURTH_STEP + 20, RECORD.index(b"\n", THIRD_STEP)])
def test_a_tail_of_zeros_loses_only_the_tail(zeros, cut, tmp_path):
    summary = summary_of(RECORD[:cut] + zeros, tmp_path)
    assert (summary["steps"], summary["damaged_lines"]) == (3, 0)
    without = summary_of(RECORD[:cut], tmp_path)
    assert all(summary[key] == without[key] for key in ("verdict", "samples", "loss", "findings"))


@pytest.mark.parametrize("zeros", [bytes(1), ZEROS], ids=len)
@pytest.mark.parametrize(("cut", "goes_on", "lost"), [(0, 0, 0), (20, 0, 0), (20, 40, 1)])
def test_lines_after_zeros_are_read(zeros, cut, goes_on, lost, tmp_path):
    summary = summary_of(RECORD[: FOURTH_STEP + cut] + zeros + RECORD[FOURTH_STEP + goes_on :], tmp_path)
    assert (summary["steps"], summary["status"], summary["damaged_lines"]) == (EXPECTED["steps"] - lost, "finished", 1)


@pytest.mark.parametrize(
    ("later", "damaged"),
    [(RECORD, 0), (RECORD[:FOURTH_STEP] + ZEROS + RECORD[FOURTH_STEP:], 1)],
    ids=["filled in", "appended to"],
)
def test_a_live_reader_goes_on_after_a_tail_of_zeros(later, damaged, tmp_path):
    (file := tmp_path / "rank-0.jsonl").write_bytes(RECORD[:FOURTH_STEP] + ZEROS)
    record = Record(tmp_path)
    assert [record.summary()["steps"] for _ in range(2)] == [3, 3]
    file.write_bytes(later)
    assert [record.summary()[key] for key in ("steps", "damaged_lines")] == [EXPECTED["steps"], damaged]


def test_a_rank_that_is_all_zeros_leaves_the_others_readable(tmp_path):
    (tmp_path / "rank-1.jsonl").write_bytes(RECORD.replace(b'"rank":0', b'"rank":1'))
    summary = summary_of(ZEROS, tmp_path)
    assert (summary["ranks"], summary["steps"], summary["damaged_lines"]) == ([1], EXPECTED["steps"], 1)


def test_the_newest_run_is_found_from_above(tmp_path):
    for name, started in (("old", b"1"), ("new", b"2")):
        summary_of(RECORD.replace(b'"started":', b'"started":%b,"was":' % started), tmp_path / "_observatory" / name)
    assert Path(Record(tmp_path).summary()["path"]).name == "new"


LINES = [json.loads(line) for line in RECORD.splitlines()]
ODD = [None, True, 0, -1, 10**400, 1e308, -1e308, 1e-320, "nan", "inf", "", "\ud800", "x", [], [[]], {}, {"x": None}]


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, item in items for place in [(*path, key), *places(item, (*path, key))]]


def altered(changes):
    lines = json.loads(json.dumps(LINES))
    for (*path, last), value in sorted(changes, key=lambda change: -len(change[0])):
        home = lines
        for key in path:
            home = home[key]
        home[last] = value
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def read_every_way(content, folder, draws=False):
    try:
        summary_of(content, folder)
        record = Record(folder)
        summary = record.summary()
    except RecordError as error:
        assert str(folder) in str(error)
        return
    assert terminal.render(summary).startswith("Observatory: ")
    assert comparison.render(summary, summary).startswith("A: ")
    assert len(table.render(listing.list_runs(folder)).splitlines()) == 2
    assert len(load(folder).steps) >= len(record.curves().get("step", {}).get("loss", ()))
    write_trace(record, trace := io.StringIO())
    assert json.loads(trace.getvalue())["traceEvents"]
    assert not draws or 'id="verdict"' in page_of(record).html


CHANGES = st.lists(st.tuples(st.sampled_from(places(LINES)), st.sampled_from(ODD)), min_size=1, max_size=8)
FUZZ = {"suppress_health_check": list(HealthCheck), "phases": [Phase.generate]}


@settings(max_examples=500, **FUZZ)
@given(CHANGES)
def test_any_value_anywhere_gives_a_report_or_a_clear_error(tmp_path, changes):
    read_every_way(altered(changes), tmp_path)


@settings(max_examples=30, **FUZZ)
@given(CHANGES)
def test_and_a_page(tmp_path, changes):
    read_every_way(altered(changes), tmp_path, draws=True)


@settings(max_examples=200, **FUZZ)
@given(st.integers(0, len(RECORD)), st.integers(0, 200), st.binary(max_size=8))
def test_any_bytes_anywhere_give_a_report_or_a_clear_error(tmp_path, start, length, put):
    read_every_way(RECORD[:start] + put + RECORD[start + length :], tmp_path)


def test_a_stray_copy_of_a_rank_counts_once(tmp_path):
    summary_of(RECORD, tmp_path)
    shutil.copy(tmp_path / "rank-0.jsonl", tmp_path / "rank-0 (1).jsonl")
    assert Record(tmp_path).summary()["samples"] == EXPECTED["samples"]
