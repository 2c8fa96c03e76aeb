"""From what goes to a terminal to text, with no terminal involved."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safemcp_shell._terminal import Terminal

LONG = "".join(f"word{number} " for number in range(2000)) + "end"
NUMBERS = "".join(f"{number}\n" if number % 7 else "\n" for number in range(300))


def reads(*outputs):
    terminal = Terminal()
    return [terminal.render(output) for output in outputs]


STEADY = {
    "colours": ("\x1b[1;31mred\x1b[0m \x1b[38:2::1:2:3mrgb\x1b[m\r\n", "red rgb\n"),
    "title and link": ("\x1b]0;title\a\x1b]8;;http://a\x1b\\link\x1b]8;;\x1b\\\r\n", "link\n"),
    "modes and queries": ("\x1b[?2004h\x1b[>4;2m\x1b[=1u\x1b[?6n\x1bP+q544e\x1b\\\x1b[2 q\x1b=a\a\r\n", "a\n"),
    "scrolling": (NUMBERS.replace("\n", "\r\n"), NUMBERS),
    "wrapped": (LONG + "\r\n", LONG + "\n"),
    "exactly full": ("x" * 160 + "\r\ny\r\n", "x" * 160 + "\ny\n"),
    "tab at the edge": ("x" * 160 + "\ty\r\n", "x" * 160 + " y\n"),
    "wide": ("a" + "語" * 200 + "\r\n", "a" + "語" * 200 + "\n"),
    "joiners": ("e\u0301 \u2714\ufe0f a\u200db\r\n", "e\u0301 \u2714\ufe0f a\u200db\n"),
    "cleared": ("one\r\n\x1b[H\x1b[2J\x1b[3Jtwo\r\n", "one\ntwo\n"),
    "boxes": ("\x1b(0lq\x1b[2bk\x1b(Bq\r\n", "┌───┐q\n"),
}


@pytest.mark.parametrize(("output", "text"), STEADY.values(), ids=STEADY)
def test_text_is_the_same_however_the_reads_divide_it(output, text):
    for size in (len(output), 1 + len(output) // 200, 7 + len(output) // 50):
        assert "".join(reads(*(output[at : at + size] for at in range(0, len(output), size)))) == text


def test_a_prompt_is_told_once():
    told = reads(">>> ", "", "1+1\r\n2\r\n>>> ", "\r\n>>> ", "\x1b[1G\x1b[0J>>> x")
    assert told == [">>> ", "", "1+1\n2\n>>> ", "\n>>> ", "x"]


def test_a_redrawn_line_is_told_as_it_now_stands():
    assert reads("a\r\n 1%\r 2%\r50%", "\r50%", "\r99%\r\x1b[Kdone\r\n") == ["a\n50%", "", "\ndone\n"]
    assert reads("> helo\b\x1b[1@l\r\n") == ["> hello\n"]
    assert reads("a 1\r\nb 1\r\nc 1\r\n", "\x1b[3Aa 1\r\nb 2\r\nc 1\r\n") == ["a 1\nb 1\nc 1\n", "b 2\n"]


def test_what_a_clear_would_erase_is_kept():
    assert reads("one\r\n\x1b[1;1H\x1b[0Jtwo\r\n\x1bcthree") == ["one\ntwo\nthree"]


def test_a_full_screen_program_is_shown_as_its_screen():
    told = reads("$ ed\r\n\x1b[?1049h\x1b[H\x1b[2Jtop\x1b[3;3Hlow", "\x1b[H", "T", "\x1b[2;1Hm\x1b[?1049lafter\r\n")
    assert told == ["$ ed\ntop\n\n  low\n", "", "Top\n\n  low\n", "Top\nm\n  low\nafter\n"]


@pytest.mark.slow
def test_a_flood_keeps_its_head_and_tail():
    terminal = Terminal()
    text = terminal.render("first\r\n" + "y\r\n" * 2_000_000 + "last\r\n")
    assert terminal.cut
    assert text.startswith("first\ny\n") and text.endswith("y\nlast\n") and "\n[... cut ...]\n" in text
    assert (terminal.render("more\r\n"), terminal.cut) == ("more\n", False)


SEQUENCES = st.builds(
    "\x1b[{}{}".format,
    st.sampled_from(["", "0", "1", "2", "4", "50", "9999", "3;9", "9;3", ";", "1;2;3", "?1049", "?3", "?"]),
    st.sampled_from("@ABCDEFGHJKLMPSTX`abcdefghlmnrsu"),
)
PIECES = st.sampled_from([*"\x1b\r\n\b\t\x9b\0語\u0301]78DMc(", "x" * 159])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.lists(SEQUENCES | PIECES, max_size=20).map("".join), max_size=4))
def test_any_output_gives_text_without_control_characters(outputs):
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "".join(reads(*outputs)))


def test_a_flood_keeps_its_last_lines_when_there_is_no_time_for_its_tail(monkeypatch):
    monkeypatch.setattr("safemcp_shell._terminal._CPU_SECONDS", 0.001)
    terminal = Terminal()
    text = terminal.render("y\r\n" * 20_000 + "last\r\n")
    assert terminal.cut
    assert text.endswith("y\nlast\n") and "\n[... cut ...]\n" in text
