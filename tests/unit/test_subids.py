from hypothesis import given
from hypothesis import strategies as st

from hpk.base.subids import parse


def test_ranges_are_found_by_name_or_number_and_in_order():
    text = "# note\nbob:1:2\nalice:200:10\r\n1001:100:5\nalice:200:10\nalice:9:0\nalice:x:1\nalice2:7:7\nalice:1"
    assert parse(text, ("alice", "1001")) == [(200, 10), (100, 5)]


@given(st.text("a:1²-\n "))
def test_any_text_gives_only_ranges(text):
    assert all(first >= 0 and count > 0 for first, count in parse(text, ("a",)))
