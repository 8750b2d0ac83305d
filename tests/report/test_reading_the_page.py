"""The committed records' pages, as a reader who has not seen the study meets them: on a desk, a
phone, in the dark.
"""

import re

import pytest
from support.browser import opened
from support.suite import ROOT

from gps_metrics.data.files import read_json
from gps_metrics.report.writing import write_views
from gps_metrics.verdicts.record import Run

PHONE = {"width": 390, "height": 844, "has_touch": True, "is_mobile": True}
OPEN_ALL = "document.querySelectorAll('details').forEach(each => each.open = true)"


def recorded(stimuli, tmp_path_factory):
    run = read_json(ROOT / "reports" / "default" / stimuli / "run.json", Run)
    return {claim.id: claim for claim in run.claims}, write_views(
        run, tmp_path_factory.mktemp(stimuli)
    )


@pytest.fixture(scope="module")
def verified(tmp_path_factory):
    return recorded("english-2", tmp_path_factory)


@pytest.fixture(scope="module")
def failed_gate(tmp_path_factory):
    return recorded("english", tmp_path_factory)


def text_on_the_first_screen(page):
    visible = (
        "all => all.filter(each => each.getBoundingClientRect().bottom <= innerHeight).map(each =>"
        " each.innerText)"
    )
    return " ".join(page.locator("p:visible, li:visible").evaluate_all(visible))


@pytest.mark.parametrize("screen", [{"height": 720}, PHONE], ids=["desk", "phone"])
def test_a_failed_gate_is_explained_on_the_first_screen(browser, failed_gate, screen):
    claims, path = failed_gate
    wrong = [
        item.partition(" (")[0]
        for item, is_right in claims["F1[post-noun]"].by_item.items()
        if not is_right
    ]
    with opened(browser, path, **screen) as page:
        shown = text_on_the_first_screen(page)
        assert "good" not in page.locator(".outcome").get_attribute("class")
        assert page.text_content("body").count("The gate (F1) fails") == 1
        listed = page.locator(".claims .verdict, .untested .verdict").count()
    assert shown.startswith("No finding past the gate was tested")
    assert "measured 16/20 (95% CI 11.7 to 18.4), needs >= 18" in shown
    assert [f'{sentence} "' in shown for sentence in wrong] == [True] * 4
    counts = re.findall(r"(\d+) (?:claims hold|known misses|inconclusive|not run)", shown)
    assert sum(map(int, counts)) == listed == len(claims)


@pytest.mark.parametrize("screen", [{"height": 720}, PHONE], ids=["desk", "phone"])
def test_the_first_screen_gives_the_answers_and_what_they_rest_on(browser, verified, screen):
    claims, path = verified
    n_left_out = sum(list(claims[f"F3[{s}]"].by_item.values()).count(0) for s in ("dev", "holdout"))
    with opened(browser, path, **screen) as page:
        shown = text_on_the_first_screen(page)
    for part in (
        "Where does the verb reading arise? At the word",
        "Has it a circuit of its own? Those four",
        "holds on 13 items",
        f"{n_left_out} of the 122 items are left out",
        '"The young captain the ship." among them',
    ):
        assert part in shown
    assert "though the baseline" not in shown


def test_it_says_what_was_studied_and_defines_its_words(browser, verified):
    with opened(browser, verified[1]) as page:
        introduction, terms = (
            page.inner_text("#introduction"),
            page.locator("#terms dt").all_text_contents(),
        )
        chapters = page.locator(".chapter > h3").all_text_contents()
        page.evaluate(OPEN_ALL)
        methods = " ".join(page.locator(".inside > p:not(.quiet)").all_text_contents())
        assert "F10[post]), holds" in page.inner_text(".result")
    for part in (
        "The young captain steered the ship.",
        'the word "captain" is a',
        "gemma-3-27b",
        "second attempt",
    ):
        assert part in introduction
    assert set(terms) >= {"twin", "gate", "band", "draw", "dev", "holdout", "(known)"}
    assert chapters[2:5] == ["The residual stream", "Attention heads", "Ablation"]
    assert ("from garden path into twin" in methods, re.findall("clean|corrupted", methods)) == (
        True,
        [],
    )


def test_each_figure_has_a_caption_and_a_file_name_of_its_own(browser, verified):
    with opened(browser, verified[1]) as page:
        names = page.locator("figure").evaluate_all("all => all.map(each => each.dataset.name)")
        captions = page.locator("figcaption").all_text_contents()
        n_copies = page.locator("figure.on-phone").count()
    assert len(set(names)) == len(list(filter(None, captions))) - n_copies == 12


def test_the_route_leads_the_page_and_names_its_strongest_heads(browser, verified):
    with opened(browser, verified[1], height=720) as page:
        route = page.locator("header figure:visible")
        assert route.bounding_box()["y"] < 360
        assert len(route.locator(".names_marks text").all_text_contents()) == 14


def test_the_leading_heads_are_ranked_before_any_claim_and_rounded_as_in_the_figure(
    browser, verified
):
    with opened(browser, verified[1]) as page:
        assert (
            page.locator(".ranking").bounding_box()["y"]
            < page.locator(".claims").first.bounding_box()["y"]
        )
        rows = [row.split() for row in page.locator(".ranking tbody tr").all_inner_texts()]
        for _, head, _, value, _ in rows:
            assert page.locator(f'path[aria-label^="{head}: {value}"]').count() == 1
    values = [float(row[3].rstrip("%")) for row in rows]
    assert (len(values), values) == (4, sorted(values, reverse=True))


def test_a_share_is_given_of_the_mean_gap_and_of_the_items_own(browser, verified):
    claim = verified[0]["F4a[dev-restore]"]
    (sentence, share), weight = max(
        zip(claim.by_item.items(), claim.weights, strict=True), key=lambda each: each[1]
    )
    with opened(browser, verified[1]) as page:
        row = page.locator(".claim", has_text=claim.id)
        row.locator("summary").click()
        assert "divided by the mean gap" in row.inner_text()
        cells = row.locator("tr", has_text=sentence).locator("td").all_inner_texts()
    assert [float(cell.rstrip("%")) / 100 for cell in cells[:2]] == pytest.approx(
        [share, share / weight], abs=0.001
    )
    assert share > 1.5 * share / weight


def test_misread_sentences_come_first_with_the_models_answer(browser, verified):
    with opened(browser, verified[1]) as page:
        for title in ("F1[post-noun]: controls", "F3[dev]: items"):
            rows = page.locator("details.table", has_text=title).locator("tbody tr")
            flagged = rows.evaluate_all("all => all.map(each => each.className == 'flagged')")
            assert (flagged[0], flagged[-1], flagged) == (
                True,
                False,
                sorted(flagged, reverse=True),
            )
            assert "read as a" in rows.first.locator(".flag").text_content()
        against = page.locator(".claim", has_text="F3[dev]").locator(".flagged").all_text_contents()
    assert against
    assert all(re.search("Misread: (twin|garden path) read as a", row) for row in against)


def test_an_ablation_figure_has_the_bound_on_its_own_row_and_each_dot_its_own_sentence(
    browser, verified
):
    claim = verified[0]["F15a[twin-zero]"]
    with opened(browser, verified[1]) as page:
        figure = page.locator("figure[data-name*=to-zero]")
        heights = "all => all.map(each => each.getBBox().height)"
        (bound,) = figure.locator("[stroke-dasharray]").evaluate_all(heights)
        assert bound == pytest.approx(
            max(figure.locator(".mark-rule.role-mark line").evaluate_all(heights)) / 6, abs=2
        )
        for garden_path in claim.by_item:
            twin = claim.item_names[garden_path]
            assert [
                figure.locator(f'path[aria-label^="{each}"]').count()
                for each in (garden_path, twin)
            ] == [1, 1]


def test_on_a_phone_no_verdict_is_out_of_sight_and_figures_keep_their_size(browser, verified):
    with opened(browser, verified[1], **PHONE) as page:
        page.evaluate(OPEN_ALL)
        edges = "all => all.map(each => each.getBoundingClientRect().right)"
        assert 0 < max(page.locator(".verdict, td").evaluate_all(edges)) <= 390
        assert page.locator("td.flag:visible", has_text="read as a verb").count() > 0
        scale = "each.closest('svg').getScreenCTM().a"
        sizes = f"all => all.map(each => parseFloat(getComputedStyle(each).fontSize) * {scale})"
        assert min(page.locator("figure text").evaluate_all(sizes)) >= 11


def test_a_tap_and_the_keyboard_give_a_marks_value(browser, verified):
    with opened(browser, verified[1], **PHONE) as page:
        grid = page.locator("figure", has_text="Each head alone")
        grid.locator('path[aria-label^="L6H7:"]').tap(force=True)
        assert re.match(r"L6H7: [\d.]+%", grid.locator("output").inner_text())
        in_chapters = page.locator(".chapter figure")
        in_chapters.first.locator("button").last.focus()
        page.keyboard.press("Tab")
        readout = in_chapters.nth(1).locator("output")
        first = readout.inner_text()
        page.keyboard.press("ArrowRight")
        assert ("layer 0" in first, "layer 1" in readout.inner_text()) == (True, True)


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_it_follows_the_readers_colour_scheme_and_stays_legible(browser, verified, scheme, is_dark):
    def luminance(selector, part):
        colour = page.locator(selector).first.evaluate(f"each => getComputedStyle(each).{part}")
        channels = [(int(value) / 255) ** 2.2 for value in re.findall(r"\d+", colour)[:3]]
        return sum(
            weight * channel for weight, channel in zip((0.21, 0.72, 0.07), channels, strict=True)
        )

    with opened(browser, verified[1], color_scheme=scheme) as page:
        assert (luminance("body", "backgroundColor") < 0.1) == is_dark
        assert (
            page.locator("figure svg").first.evaluate("each => getComputedStyle(each).filter")
            != "none"
        ) == is_dark
        for selector in ("body", ".verdict.good", ".verdict.known", ".verdict.bad"):
            darker, lighter = sorted(
                luminance(selector, part) for part in ("color", "backgroundColor")
            )
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5
