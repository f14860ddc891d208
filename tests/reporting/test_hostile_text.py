"""Names and messages stay text. The page has its turn in test_browser.py."""

import json
import re
from xml.etree import ElementTree

from markdown_it import MarkdownIt

from support.reports import HOSTILE, Case, Outcome, all_formats, command, night

UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u202e\ud800-\udfff\uffff]")


def test_no_format_holds_a_control_character(hostile):
    assert [name for name, text in hostile.items() if UNSEEN.search(text)] == []


def test_markdown(hostile):
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(hostile["markdown"])
    inline = [child for block in blocks for child in block.children or ()]
    kinds = [block.type for block in blocks]
    assert {each.type for each in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    prose = "".join(each.content for each in inline if each.type == "text")
    assert not re.search(r"[@<>|#*_$\[`]|www\.|//|:smile:", prose)
    assert "html_block" not in kinds and (kinds.count("fence"), kinds.count("heading_open")) == (1, 3)
    cells = [blocks[i + 1].children for i, kind in enumerate(kinds) if kind == "td_open"]
    assert "a|b\\|c" in cells[0][0].content and "".join(each.content for each in cells[2]) == "fail"


def test_junit(hostile):
    root = ElementTree.fromstring(hostile["junit"].encode())
    tags = {"testsuites", "testsuite", "testcase", "properties", "property", "system-out"}
    assert {element.tag for element in root.iter()} == tags | {"failure", "error", "skipped"}
    failure = root.find(".//failure")
    assert "<script>" in failure.get("message") and r"\x00" in failure.text and "repeat: " in failure.text


def test_json_keeps_all_but_half_a_surrogate_pair(hostile):
    result = json.loads(hostile["json"])["results"][0]
    spelt = HOSTILE.encode(errors="backslashreplace").decode()
    assert (result["kernel"], result["cases"][0]["findings"][0]["message"]) == (spelt, f"{spelt}1")


def test_the_terminal(tmp_path, capsys):
    night(tmp_path / "store.db", "1", Outcome(kernel=HOSTILE))
    night(tmp_path / "store.db", HOSTILE, Outcome([Case(0, "fail")], kernel=HOSTILE), notices=[HOSTILE])
    assert command("--store", tmp_path / "store.db") == 1
    text = capsys.readouterr().out
    assert "[red]" in text and not UNSEEN.search(text) and "\n# " not in text


def test_code_in_a_diagnosis_is_shown_whole_as_code(tmp_path):
    code = "kp.divide(groups, scale[..., None] <b> 1)"
    night(tmp_path / "store.db", "1", Outcome([Case(0, "fail")], diagnosis=f"`{code}` is <i>, or `x`"))
    out = all_formats(tmp_path / "store.db")[1]
    expected = "Matches: <code>kp.divide(groups, scale[..., None] &lt;b&gt; 1)</code> is "
    for page in (MarkdownIt().render(out["markdown"]), out["html"]):
        assert page.count(expected) == page.count("or <code>x</code>.") == 2
        assert "is <i>" not in page
