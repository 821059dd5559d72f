import pytest
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from lknn.reports.artifact import escape, summary_markdown
from tests.reports import samples


def parsed(markdown):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return list(SyntaxTreeNode(parser.parse(markdown)).walk())


@pytest.mark.parametrize("kind", samples.KINDS)
def test_every_kind_has_a_summary_and_a_table_of_files(kind):
    types = [node.type for node in parsed(summary_markdown(samples.KINDS[kind]()))]
    assert types.count("table") == 2
    assert not {"html_inline", "html_block", "em", "link", "image"} & set(types)


@pytest.mark.parametrize(
    "text",
    [samples.HOSTILE, "![a](b.png)", "`a` _b_ ~~c~~ &amp; \\", "# a", "- a", "1. a", "---", "> a"],
)
def test_escaped_text_reads_back_as_itself(text):
    nodes = parsed(escape(text))
    assert [node.type for node in nodes] == ["root", "paragraph", "inline", "text"]
    assert nodes[-1].content == text


def test_problems_come_first_in_a_bounded_table():
    report = samples.neighbors()
    report["files"] = [samples.file_entry(f"{number}.csv") for number in range(10_000)]
    report["files"][-1] |= {"error": "line 7:\n\nragged"}
    markdown = summary_markdown(report)
    assert "1 of 10,000 files failed" in markdown
    assert "**Failed:** line 7: ragged |" in markdown
    assert markdown.index("/9999.csv") < markdown.index("/0.csv")
    assert markdown.endswith("9,900 more files in report.json.\n")
