"""What a terminal or a report shows of untrusted text."""

import pytest
import regex

from coderuntime.text import visible


def test_between_ascii_letters_exactly_what_draws_as_nothing_or_steers_is_spelled_out():
    unseen = regex.compile(r"(?![\t\n])[\p{DI}\p{Cc}\p{Cs}\p{Zl}\p{Zp}\ufff9-\ufffb]")
    every = "".join(map(chr, range(0x110000)))
    expected = unseen.sub(lambda found: ascii(found[0])[1:-1], "a".join(every))
    assert visible("a".join(every)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "\U0001f469\u200d\U0001f467",
        "\u2764\ufe0f\u200d\U0001f525",
        "1\ufe0f\u20e3",
        "\u0645\u06cc\u200c\u0631\u0648\u0645",
        "PDF\u200c\u0647\u0627",
    ],
)
def test_emoji_and_scripts_keep_their_joiners(text):
    assert visible(text) == text


def test_a_row_of_joiners_hides_nothing():
    assert visible("\u0645\u200c\u200d\u200c.txt") == "\u0645\u200c\\u200d\\u200c.txt"
