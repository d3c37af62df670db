import re
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib
import pytest
from markdown_it import MarkdownIt

import calib
from calib.comparison.gate import Gate
from calib.text import printable
from tests.pages import results
from tests.pages.results import HOSTILE


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.ids, self.texts = [], [], []
        self.feed(html)
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.ids += [value for name, value in attrs if name == "id"]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(params=[results.report, results.sweep])
def result(request):
    return request.param()


def test_names_stay_text_in_html(result, tmp_path):
    result.save(tmp_path / "r.HTML")
    page = Parsed((tmp_path / "r.HTML").read_text(encoding="utf-8"))
    assert not {"script", "img"} & set(page.tags)
    assert page.tags.count("svg") == 4
    assert printable(HOSTILE) in page.texts


def test_names_stay_text_in_markdown(result, tmp_path):
    result.save(tmp_path / "r.md")
    markdown = (tmp_path / "r.md").read_text(encoding="utf-8")
    page = Parsed(MarkdownIt().enable("table").render(markdown))
    assert not {"script", "img", "a", "code", "em"} & set(page.tags)
    assert printable(HOSTILE) in page.texts  # A whole cell of a table.


def test_names_stay_text_in_the_terminal(result):
    assert printable(HOSTILE) in str(result)
    assert str(result).replace("\n", "").isprintable()


def test_the_verdict_comes_first_and_says_what_the_samples_leave_open():
    lines = [line for line in results.report("net").to_markdown().splitlines() if line]
    assert lines[1] == "**Gate FAILED for tvm int8**"
    assert "95% interval of the drop for net int8, tensorrt int8" in lines[2]
    assert [line[4:] for line in lines if line.startswith("### ")] == [
        "Results",
        "Error by layer",
        "What stayed float, and why",
        "Setup",
    ]
    assert "| 0.0050 (-0.002 to 0.012) |" in lines[7]
    assert "decide otherwise" not in results.report(gate=Gate("accuracy", 0.02, None)).to_markdown()


def test_a_loaded_report_renders_whole_whatever_the_user_s_settings(tmp_path):
    report = results.report()
    report.save(tmp_path / "r.anything")
    loaded = calib.Report.load(tmp_path / "r.anything")
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "svg.fonttype": "path"}):
        before = dict(matplotlib.rcParams.copy())
        html = loaded.to_html()
        assert dict(matplotlib.rcParams.copy()) == before
    assert (loaded, html) == (report, report.to_html())


def test_a_notebook_view_keeps_its_styles_and_ids_to_itself():
    report = replace(results.report(), evidence=None)
    first, second = report._repr_html_(), report._repr_html_()
    ids = Parsed(first).ids
    assert ids and len({*ids, *Parsed(second).ids}) == 2 * len(ids)
    assert set(re.findall(r'(?:href="|url\()#([\w-]+)', first)) == set(ids)
    [css] = re.findall(r"<style.*?>(.*?)</style>", first, re.S)
    selectors = ",".join(re.findall(r"([^{}]+)\{", re.sub(r"/\*.*?\*/", "", css))).split(",")
    assert all(selector.split()[0] == ".calib-page" for selector in selectors)


@pytest.mark.parametrize(
    ("measure", "axis"), [("agreement", "agreement with FP32"), (None, "SQNR in dB")]
)
def test_without_labels_the_chart_falls_back_and_sets_simulated_rows_apart(measure, axis):
    report = replace(results.report("net", gate=Gate(measure, 0.01, None)), evidence=None)
    texts = Parsed(report.to_html()).texts
    assert {axis, "not timed", " tensorrt int8, simulated"} <= set(texts)


def test_results_with_nothing_to_draw_still_have_a_page():
    report, sweep = results.report("net"), results.sweep("net")
    failed = replace(report, rows=report.rows[-1:], evidence=None)
    for empty, words in [
        (failed, "tvm int8 failed"),
        (calib.SweepResults(sweep.records[-1:]), "0 of 1 trial ran"),
        (calib.SweepResults([]), "No trials"),
    ]:
        page = Parsed(empty.to_html())
        assert words in page.text and "svg" not in page.tags


def test_a_sweep_names_its_best_setting_and_its_hosts():
    markdown = results.sweep("net").to_markdown()
    assert "highest mean SQNR is 26.5 dB, with calibrator mse, samples 32" in markdown
    assert "| net | - |  | 9 |" in markdown


@pytest.mark.parametrize("name", ["- a", "+ a", "1. a", "2) a", "---", "# a", "> a", "    a"])
def test_a_name_that_starts_a_line_starts_no_markdown_block(name):
    def tags(each):
        return Parsed(MarkdownIt().render(results.report(each).to_markdown())).tags

    assert tags(name) == tags("a")
