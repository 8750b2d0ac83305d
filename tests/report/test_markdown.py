"""summary.md, as a Markdown renderer reads it."""

from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from report_records import claim_of, run_of

from gps_metrics import Introduction
from gps_metrics.report.markdown import markdown
from gps_metrics.verdicts.record import (
    Bound,
    Chapter,
    ClaimRecord,
    ModelRecord,
    Provenance,
    Run,
    StimulusSet,
)

MARKUP = [
    "|",
    "\\",
    "`",
    "*",
    "_",
    "<b>",
    "[a](b)",
    "![",
    "&amp;",
    "~~",
    "#",
    "\n",
    "\n\n",
    "\r",
    "- ",
    " ",
    "x",
    ".",
]


def parsed(text):
    """The kinds of the document's elements, and the words that a reader sees."""
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    inline = [child for block in blocks for child in block.children or ()]
    kinds = [
        token.type for token in blocks + inline if token.type != "text" and token.content != "<br>"
    ]
    return kinds, " ".join(token.content for token in inline if token.type == "text").split()


def summary_with(text):
    bound = Bound(op=">", value=1)
    claim = ClaimRecord(
        id=text, title=text, test="", model=text, kind="finding", verdict="fails", reason=text
    )
    provenance = Provenance(
        models=[ModelRecord(name=text, source="source", notes=[text])],
        stimuli=StimulusSet(name=text),
        command=text,
        seed=0,
        versions={},
        started="",
        seconds=0,
    )
    claims = [claim.model_copy(update={"bound": bound, "group": Chapter(title=text)})]
    introduction = Introduction(title=text, paragraphs=[text], result=text, terms={text: text})
    return markdown(
        Run(provenance=provenance, introduction=introduction, claims=claims, problems=[text])
    )


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(MARKUP), min_size=1).map("".join).filter(str.strip))
@example("<script>alert(1)</script> | `a` **b**")
@example("a.")
def test_users_text_stays_text(text):
    kinds, words = parsed(summary_with(text))
    assert kinds == parsed(summary_with("plain"))[0]
    assert "".join(words).count("".join(text.split())) >= 13  # the command is a code block


def test_what_went_wrong_comes_first():
    facts = {"bound": Bound(op=">", value=1), "published": 3}
    failed = claim_of("test_it[0]", value=0, verdict="fails", expected=False, **facts)
    summary = markdown(run_of([claim_of("test_it[2]", value=2, **facts), failed]))
    text = " ".join(parsed(summary)[1])
    assert text.startswith("Failed: 1 claim (test_it[0]). Verified: 1 claim holds.")
    assert "fails test_it[0] 0 > 1 3 holds test_it[2] 2 > 1 3" in text
