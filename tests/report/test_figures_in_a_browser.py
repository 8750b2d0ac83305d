"""Every kind of figure gives its values to the pointer and to a tap, and circuits can be read."""

import random
import re
import time
from itertools import pairwise, product

import pandas as pd
import pytest
from report_records import claim_of, run_of
from support.browser import opened

from gps_metrics import Circuit, Measurement, ResidPost, Sweep, load_pairs
from gps_metrics.data.results.blame import UndoneShare
from gps_metrics.data.results.circuits import SearchRecord
from gps_metrics.data.results.sample import Sample
from gps_metrics.figures.kinds import Link, Network, NetworkNode
from gps_metrics.plugin import plots
from gps_metrics.report.writing import write_views
from gps_metrics.verdicts import record
from gps_metrics.verdicts.snapshot import Snapshot

PHONE = {"width": 390, "height": 844, "has_touch": True, "is_mobile": True}


def weighted(weights, **more):
    circuit = Circuit(weights, shape=(12, 12))
    circuit._search = SearchRecord(weights=weights, **more)
    return circuit


FILLING = {f"L1H{head}->L2mlp_in": 0.001 for head in range(12)} | {"L2mlp->output": 0.01}
WEIGHTS = {"embed->L5H5k": 0.1, "L5H5->L9H9q": 0.4, "L9H9->output": 0.6, "L10H7->output": -0.2}
EDGES = weighted(WEIGHTS | FILLING, faithfulness_by_size={8: 0.5, 17: 0.93})
FRESH = weighted({"embed->L5H5k": 0.1, "L5H5->L9H6q": 0.3, "L9H6->output": 0.5} | FILLING)
# By the figure's file name: how one of its marks is described.
MARKS = {
    "curves": "verb, layer 1: 50% (on record: 45%)",
    "grid": "L1H0: 30% (on record: 10%)",
    "grid-change-from-the-baseline": "L1H0: 30% (on record: 10%)",
    "bars": "second: 75%",
    "dots": "b: 3 (row)",
    "words": "head, ship: 70%",
    "interaction": "x: 1.5",
    "heatmap": "L1resid, last: -2 logits",
    "edges": "L5H5->L9H9q: weight 40%",
    "edges-its-size": "17 edges: 93%",
    "nodes": "L3mlp: weight -10%",
    "claim-what-each-part-s-old-weights-undo": "L7H4: 81% (95% CI 70% to 92%)",
    "kept-lost-and-gained": "L9H9->output: weight 60% on record, lost",
    "claim": "new: 2, holds",
}


def attachments():
    def snapshot(title, series, baseline=None):
        data = Snapshot(series=series, baseline=baseline, tolerance=0.1).model_dump()
        return record.Attachment(title=title, kind="snapshot", data=data)

    rows = [{"item": n, "f": f, "clean": f"w{n} {f}"} for n, f in product((1, 2), "xy")]
    design = load_pairs(pd.DataFrame(rows), item="item", factors="f")
    sample = Sample.of({pair.id: pair for pair in design}, ["clean"], False)
    in_design = Measurement(dict(zip(sample.cells, (1, 5, 2, 7), strict=True)), _sample=sample)
    cells = [ResidPost(layer).at(at) for layer in (0, 1) for at in ("verb", "last")]
    return [
        snapshot("curves", {"verb": [0, 0.5, 1]}, {"verb": [0, 0.45, 1]}),
        snapshot("grid", {"L0": [0, 0.1], "L1": [0.3, 0]}, {"L0": [0, 0.1], "L1": [0.1, 0]}),
        snapshot("bars", {"first": [0.7], "second": [0.75]}),
        plots.dots("dots", {"row": Measurement({"a": 1, "b": 3})}, None),
        plots.words("words", ["the", "ship"], {"head": [0.3, 0.7]}),
        plots.interaction("interaction", in_design, []),
        plots.shown(
            "heatmap", Sweep((site, Measurement({"a": -2 * site.layer})) for site in cells)
        ),
        plots.circuit("edges", EDGES),
        plots.circuit("nodes", weighted({"L9H9": 0.5, "L3mlp": -0.1})),
    ]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    shares = [UndoneShare(parts="L7H4", value=0.81, interval=(0.7, 0.92), is_culprit=True)]
    shares += [UndoneShare(parts="layers 0-5", value=0.02, interval=None, is_culprit=False)]
    facts = {"id": "claim", "title": "", "test": "", "kind": "finding", "verdict": "holds"}
    facts["bound"] = record.Bound(op=">", value=0)
    claims = [
        record.ClaimRecord(**facts, model="old", value=1),
        record.ClaimRecord(
            **facts,
            model="new",
            value=2,
            attachments=attachments(),
            change=record.Change(verdict_was="holds", value_was=1),
            blame=record.Blamed(
                summary="Old weights in L7H4 undo 81%", outcome="located", shares=shares
            ),
        ),
    ]
    kept = {"kept": record.KeptCircuit(recorded=EDGES._stored(), fresh=FRESH._stored())}
    models = [
        record.ModelRecord(name="old", source="old"),
        record.ModelRecord(
            name="new", source="new", dtype="float32", baseline="new", circuits=kept
        ),
    ]
    return write_views(run_of(claims, models), tmp_path_factory.mktemp("figures"))


def figure_of(page, name):
    return page.locator(f'figure[data-name="new-{name}"], figure[data-name="{name}"]')


def centre_of(mark):
    mark.evaluate("each => each.scrollIntoView({block: 'center', inline: 'center'})")
    box = mark.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["pointer", "tap"])
def test_every_kind_of_figure_gives_its_values(browser, path, screen):
    with opened(browser, path, **screen) as page:
        assert page.locator("figure").count() == len(MARKS)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        for name, description in MARKS.items():
            figure = figure_of(page, name)
            place = centre_of(figure.locator(f'[aria-label^="{description}"]'))
            (page.touchscreen.tap if screen else page.mouse.move)(*place)
            assert figure.locator("output").inner_text().startswith(description)


def lit_edges(figure):
    names = "all => all.map(each => each.getAttribute('aria-label').split(':')[0])"
    return set(figure.locator("line[aria-label]:not(.dimmed)").evaluate_all(names))


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["click", "tap"])
def test_a_chosen_node_lights_up_its_inputs_and_outputs(browser, path, screen):
    with opened(browser, path, **screen) as page:
        figure, press = (
            figure_of(page, "edges"),
            page.touchscreen.tap if screen else page.mouse.click,
        )
        press(*centre_of(figure.locator('text[aria-label^="L9H9:"]')))
        assert figure.locator("output").inner_text() == "L9H9: 1 in, 1 out, weight 60%"
        assert lit_edges(figure) == {"L5H5->L9H9q", "L9H9->output"}
        press(*centre_of(figure.locator('text[aria-label^="L2mlp:"]')))
        assert lit_edges(figure) == set(FILLING)
        press(*centre_of(figure.locator('text[aria-label^="L1H1:"]')))
        assert lit_edges(figure) == {"L1H1->L2mlp_in"}


def listed(figure):
    """The chosen node's edges, by heading."""
    lists = [each.locator("li").all_inner_texts() for each in figure.locator(".chosen ul").all()]
    return dict(zip(figure.locator(".chosen b").all_inner_texts(), lists, strict=True))


def is_in_sight(element):
    """All of it is on the screen, and nothing lies over its middle."""
    return element.evaluate("""each => {
        const box = each.getBoundingClientRect();
        const seen = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
        const isUncovered = (each.closest("svg") ?? each).contains(seen);
        return isUncovered && box.top >= 0 && box.bottom <= innerHeight && box.right <= innerWidth;
    }""")


@pytest.fixture(scope="module")
def tall(tmp_path_factory):
    """A page with a circuit that is taller than a screen, and wider than a phone's."""
    ends = product(range(29), range(6), range(2))
    names = [f"L{layer}H{head}->L{layer + 1}H{(head + step) % 6}q" for layer, head, step in ends]
    circuit = weighted({name: 1 - n / 1000 for n, name in enumerate(names)})
    run = run_of([claim_of(attachments=[plots.circuit("tall", circuit)])])
    return write_views(run, tmp_path_factory.mktemp("tall"))


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["click", "tap"])
def test_a_chosen_nodes_edges_are_listed_in_sight_and_do_not_hide_it(browser, tall, screen):
    with opened(browser, tall, **screen) as page:
        figure, node = page.locator("figure"), page.locator('text[aria-label^="L26H2:"]')
        x, y = centre_of(node)
        page.evaluate("y => scrollBy(0, y - innerHeight + 100)", y)  # where the list will lie
        (page.touchscreen.tap if screen else page.mouse.click)(x, node.bounding_box()["y"] + 6)
        assert listed(figure) == {
            "L26H2, in": ["L25H1->L26H2q: weight 69.7%", "L25H2->L26H2q: weight 69.6%"],
            "L26H2, out": ["L26H2->L27H2q: weight 68.4%", "L26H2->L27H3q: weight 68.3%"],
        }
        assert all(map(is_in_sight, [node, *figure.locator("output, li").all()]))
        figure.get_by_text("Show all edges").click()
        assert (listed(figure), figure.locator(".dimmed").count()) == ({}, 0)


def swipe(page, start, by):
    """A finger's own events, from which the browser decides whether it scrolls or taps."""
    screen = page.context.new_cdp_session(page)

    def touch(kind, *shares):
        points = [{"x": start[0] + by[0] * each, "y": start[1] + by[1] * each} for each in shares]
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    touch("touchStart", 0)
    for share in (0.05, 0.3, 0.6, 1):
        touch("touchMove", share)
    page.wait_for_timeout(150)  # a finger that rests before it lifts flings nothing
    touch("touchEnd")


def test_a_swipe_scrolls_and_leaves_the_chosen_node_chosen(browser, tall):
    with opened(browser, tall, **PHONE) as page:
        figure, node = page.locator("figure"), page.locator('text[aria-label^="L15H2:"]')
        page.touchscreen.tap(*centre_of(node))
        chosen = lit_edges(figure), figure.locator("output").inner_text()
        assert len(chosen[0]) == 4
        # From another node, from beside one, and from between two rows.
        for (dx, dy), by in product([(0, 0), (80, 0), (40, 16)], [(0, -90), (0, 90), (-90, 0)]):
            x, y = centre_of(page.locator('text[aria-label^="L19H2:"]'))
            before = node.bounding_box()
            swipe(page, (x + dx, y + dy), by)
            assert node.bounding_box() != before
            assert (lit_edges(figure), figure.locator("output").inner_text()) == chosen
        page.touchscreen.tap(*centre_of(page.locator('text[aria-label^="L19H2:"]')))
        assert "L19H2->L20H2q" in lit_edges(figure)


def test_a_nodes_edges_are_found_whatever_their_labels_say(browser, tmp_path):
    names = ["a: '<b>", '"b"->', "c"]
    nodes = [NetworkNode(name=name, row=n, place=0, label=str(n)) for n, name in enumerate(names)]
    links = [
        Link(source=source, target=target, category="", weight=None, label=f"<i>{target}")
        for source, target in pairwise(names)
    ]
    network = Network(nodes=nodes, links=links, colours={"": "grey"})
    attached = record.Attachment(title="any", kind="network", data=network.model_dump())
    with opened(browser, write_views(run_of([claim_of(attachments=[attached])]), tmp_path)) as page:
        page.mouse.click(*centre_of(page.locator('text[aria-label="0"]')))
        assert listed(page.locator("figure")) == {"a: '<b>, out": ['<i>"b"->']}
        assert page.locator("text.dimmed").all_text_contents() == ["c"]


def test_what_a_circuit_lost_and_gained_is_listed_from_the_strongest_down(browser, path):
    with opened(browser, path) as page:
        lost, gained = (
            page.locator("details", has_text=heading).locator("li:visible").all_inner_texts()
            for heading in ("kept: 3 edges lost", "kept: 2 edges gained")
        )
    assert lost == [
        "L9H9->output: weight 60% on record",
        "L5H5->L9H9q: weight 40% on record",
        "L10H7->output: weight -20% on record",
    ]
    assert gained == ["L9H6->output: weight 50%", "L5H5->L9H6q: weight 30%"]


def test_a_node_of_two_versions_has_its_edges_counted_and_listed_by_their_fate(browser, path):
    with opened(browser, path) as page:
        figure = figure_of(page, "kept-lost-and-gained")
        page.mouse.click(*centre_of(figure.locator('text[aria-label^="L5H5:"]')))
        assert figure.locator("output").inner_text() == "L5H5: 1 lost, 1 gained, 1 kept"
        assert list(listed(figure).items()) == [
            ("L5H5, lost", ["L5H5->L9H9q: weight 40% on record, lost"]),
            ("L5H5, gained", ["L5H5->L9H6q: weight 30%, gained"]),
            ("L5H5, kept", ["embed->L5H5k: weight 10%, kept"]),
        ]


def test_the_keys_go_through_the_nodes_by_rank_as_the_table_does(browser, path):
    with opened(browser, path) as page:
        figure = figure_of(page, "edges")
        assert figure.locator("svg").bounding_box()["width"] > 1000
        figure.locator("svg").focus()
        page.keyboard.press("ArrowDown")
        assert lit_edges(figure) == {"embed->L5H5k", "L5H5->L9H9q"}
        page.keyboard.press("Escape")
        assert len(lit_edges(figure)) == len(EDGES)
        table = page.locator("details.table", has_text="edges, its parts ranked")
        ranked = table.locator("tbody td:first-child").all_text_contents()
    assert ranked[:4] == ["L9H9", "L5H5", "L10H7", "embed"]


def test_weights_show_as_thickness_and_their_sign_as_dashes():
    lines = {
        name: re.search(f'<line aria-label="{name.replace(">", "&gt;")}[^>]*', EDGES.plot().svg)[0]
        for name in WEIGHTS
    }
    widths = {name: float(re.search(r'stroke-width="([\d.]+)', x)[1]) for name, x in lines.items()}
    assert sorted(WEIGHTS, key=widths.get) == sorted(WEIGHTS, key=lambda name: abs(WEIGHTS[name]))
    assert [name for name, line in lines.items() if '"5,3"' in line] == ["L10H7->output"]


def test_of_thousands_of_edges_the_strongest_are_drawn_and_the_figure_says_so(tmp_path):
    heads = [f"L{layer}H{head}" for layer in range(12) for head in range(12)]
    names = [f"{source}->{target}v" for source in heads[:72] for target in heads[72:]][:5000]
    draw = random.Random(0)
    circuit = weighted({name: draw.uniform(-1, 1) for name in names})
    started, plot = time.monotonic(), circuit.plot()
    plot.save(tmp_path / "circuit.png")
    assert time.monotonic() - started < 45
    drawn = re.findall(r'<line aria-label="([^:]+)', plot.svg.replace("&gt;", ">"))
    assert set(drawn) == set(map(str, list(circuit.weights)[:400]))
    assert "Only 400 of the 5,000 edges are drawn: the strongest." in plot.svg


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["pointer", "tap"])
def test_pointing_at_a_mean_gives_the_mean_among_items_of_the_other_sign(browser, tmp_path, screen):
    crowd = {f"item {n}": n / 100 - 0.3 for n in range(60)} | {"far": 9, "far left": -6}
    measured = Measurement(crowd)
    dots = plots.dots("dots", {"row": measured, "next": -measured}, None)
    run = run_of([claim_of(attachments=[dots])])
    with opened(browser, write_views(run, tmp_path), **screen) as page:
        press, readout = page.touchscreen.tap if screen else page.mouse.move, page.locator("output")
        mean, bar = (page.locator(f'{tag}[aria-label^="row: mean"]') for tag in ("path", "line"))
        x, y = centre_of(mean)
        ends = bar.evaluate("each => each.getBoundingClientRect().toJSON()")
        on_the_mean = [(x + dx, y + dy) for dx, dy in product((-3, 0, 3), repeat=2)]
        for place in [*on_the_mean, (ends["left"], y), (ends["right"], y)]:
            press(*centre_of(page.locator('[aria-label^="far: 9 "]')))
            assert readout.inner_text() == "far: 9 (row)"
            press(*place)
            assert readout.inner_text().startswith(f"row: mean {measured.value:.3g} (95% CI")
