"""A route is drawn along a prompt's words, can be read in a browser, and may lead the page."""

import html
import re
from itertools import combinations, product

import pytest
from report_records import claim_of, run_of
from support.browser import opened
from test_figures_in_a_browser import PHONE, centre_of, is_in_sight, listed, weighted

from gps_metrics import Circuit, Introduction
from gps_metrics.data.results.circuits import CircuitChange
from gps_metrics.figures.drawing import draw
from gps_metrics.plugin import plots
from gps_metrics.report.page import page as page_of
from gps_metrics.report.writing import write_views
from gps_metrics.verdicts.record import ModelRecord

WORDS = {
    "[start]": "A long way\nbefore it all, the",
    "[noun]": " <script>alert(1)</script>",
    "[after noun]": " constructor",
    "[cue]": " the",
    "[after cue]": ' ship. The word "',
    "[quoted]": "\x07",
    "[last]": " a",
}
STRONG = {
    "[cue]>L3H1@[quoted]": 0.4,
    "[quoted]>L8H2@[last]": 0.3,
    "[last]>L11H3@[last]": 0.2,
    "[noun]>L1H4@[cue]": -0.1,
}
WEAK = {
    f"{source}>L{layer}H{head}@[last]": 0.01 - layer / 2000 - head / 1e5
    for source, layer, head in product(
        ["[start]", "[after cue]", "[last]"], range(4, 10), range(11)
    )
}


def worded(weights):
    route = weighted(weights)
    route._words = WORDS
    return route


ROUTE = worded(STRONG | WEAK)


def lines_of(svg):
    """By flow: where its line starts, and how far it runs to the right."""
    pattern = r'<line aria-label="([^:]+):[^>]*translate\(([\d.]+),([\d.]+)\)" x2="([-\d.]+)"'
    return {html.unescape(name): tuple(map(float, x)) for name, *x in re.findall(pattern, svg)}


def names_in(svg):
    return re.findall(r">(L\d+H\d+)</text>", svg)[::-1]


def test_each_flow_runs_from_its_source_to_its_target_and_none_lies_on_another():
    svg = ROUTE.plot().svg
    lines = lines_of(svg)
    assert set(lines) == set(map(str, ROUTE))
    columns = re.findall(r'<text aria-label="(\[.+?\])[^>]*translate\(([\d.]+),', svg)
    x_of = {name: float(x) for name, x in columns}
    assert sorted(x_of, key=x_of.get) == list(WORDS)
    for flow in ROUTE:
        x, _, run = lines[str(flow)]
        assert x == pytest.approx(x_of[flow.source])
        assert 0 <= x_of[flow.position] - (x + run) < 12  # the rest is its tip
    for one, other in combinations(ROUTE, 2):
        (x, y, run), (other_x, other_y, other_run) = lines[str(one)], lines[str(other)]
        assert one.layer == other.layer or y < other_y
        assert abs(y - other_y) > 2 or x + run < other_x or other_x + other_run < x


def test_the_strongest_are_named_and_of_a_few_all():
    names = names_in(ROUTE.plot().svg)
    assert (names[:4], len(names)) == (["L3H1", "L8H2", "L11H3", "L1H4"], 14)
    assert names_in(Circuit(STRONG).plot().svg) == ["L1H4", "L3H1", "L8H2", "L11H3"]


@pytest.mark.parametrize(
    "order",
    [["z", "m", "a", "last"], ["2", "10", "-3", "-2"], ["[start]", "[b]", "[after b]", "[a]"]],
)
def test_without_words_no_flow_runs_backward_and_the_figure_says_how_it_is_ordered(order):
    flows = [f"{order[n]}>L{3 - n}H0@{order[-1] if n else order[2]}" for n in range(3)]
    drawn = Circuit([*flows, f"{order[0]}>L5H0@{order[1]}", f"{order[1]}>L5H1@{order[2]}"])
    content = drawn._figure().content
    assert [column.name for column in content.nodes] == order
    assert "No prompt is known" in content.note


def test_a_change_names_what_was_lost_and_gained_under_the_words_of_either_version():
    fresh = worded(STRONG | dict(list(WEAK.items())[1:]) | {"[noun]>L2H7@[quoted]": 0.001})
    figure = CircuitChange(weighted(STRONG | WEAK), fresh).figure("")
    svg = html.unescape(draw(figure))
    assert names_in(svg) == ["L4H0", "L2H7"]
    assert "[start]>L4H0@[last]: weight 0.8% on record, lost" in svg
    assert "[quoted]: 1 gained, 2 kept" in svg
    assert [column.words for column in figure.content.nodes] == list(WORDS.values())


def run_with_route(models=("one",), **fields):
    attachments = [plots.circuit("The route", ROUTE)]
    claims = [claim_of("F", model=name, attachments=attachments, **fields) for name in models]
    records = [ModelRecord(name=name, source=name) for name in models]
    return run_of(claims, records, introduction=Introduction(figure="F"))


@pytest.mark.parametrize(
    ("fields", "leads"),
    [
        ({}, True),
        ({"verdict": "fails"}, True),
        ({"verdict": "inconclusive"}, False),
        ({"models": ["one", "other"]}, False),
    ],
)
def test_a_figure_leads_only_the_page_of_one_model_on_which_it_was_judged(fields, leads):
    header, _, rest = page_of(run_with_route(**fields)).partition("</header>")
    assert ("<figure" in header, "<figure" in rest) == (leads, not leads)


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["click", "tap"])
def test_a_route_fits_the_screen_and_a_word_or_a_layer_lists_its_flows(browser, tmp_path, screen):
    with opened(browser, write_views(run_with_route(), tmp_path), **screen) as page:
        figure = page.locator("figure:visible")
        press = page.touchscreen.tap if screen else page.mouse.click
        assert figure.locator(".scroll").evaluate("x => x.scrollWidth <= x.clientWidth")
        assert all(map(is_in_sight, figure.locator('text[aria-label^="["]').all()))

        press(*centre_of(figure.locator('line[aria-label^="[last]>L11H3"]')))
        assert figure.locator("output").inner_text() == "[last]>L11H3@[last]: weight 20%"

        press(*centre_of(figure.locator('text[aria-label^="[cue]"]')))
        assert listed(figure) == {
            "[cue], in": ["[noun]>L1H4@[cue]: weight -10%"],
            "[cue], out": ["[cue]>L3H1@[quoted]: weight 40%"],
        }
        assert all(map(is_in_sight, figure.locator("li").all()))
        assert figure.locator(".names_marks .lit").all_text_contents() == ["L1H4", "L3H1"]
        assert figure.locator(".ends_marks :not(.dimmed)").count() == 2

        press(*centre_of(figure.locator('text[aria-label^="layer 11:"]')))
        assert listed(figure) == {"layer 11": ["[last]>L11H3@[last]: weight 20%"]}
        press(*centre_of(figure.locator('text[aria-label^="[noun]"]')))
        assert "<script>alert(1)</script>" in figure.locator("output").inner_text()
        table = page.locator("details.table", has_text="its parts ranked")
        assert table.locator("tbody td:first-child").all_text_contents()[:4] == list(STRONG)
