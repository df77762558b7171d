import itertools

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from petalgate_worker.tokenization.detokenizer import IncrementalDetokenizer


def run(pieces, stop=()):
    reply, released = IncrementalDetokenizer(stop), []
    for index, piece in enumerate(pieces):
        released.append(reply.push(piece, last=index == len(pieces) - 1))
        if reply.stopped:
            break
    return released, reply.stopped


@pytest.mark.parametrize(
    ("pieces", "stop", "expected"),
    [
        ([b"ok ", b"E", b"ND!", b"more"], ["END"], (["ok ", "", ""], True)),
        ([b"ok ", b"E"], ["END"], (["ok ", "E"], False)),
        ([b"E", b"N", b"E", b"x"], ["END"], (["", "", "EN", "Ex"], False)),
        ([b"a\xf0\x9f", b"\x8c", b"\xb8b"], [], (["a", "", "🌸b"], False)),
        ([b"a", b"\xf0\x9f"], [], (["a", "\ufffd"], False)),
        ([b"\xff", b"a", b"b"], [], (["\ufffd", "a", "b"], False)),
    ],
)
def test_text_is_released_as_soon_as_it_is_safe(pieces, stop, expected):
    assert run(pieces, stop) == expected


@given(
    text=st.text("abé🌸", max_size=20),
    stop=st.lists(st.text("abé🌸", min_size=1, max_size=4), max_size=3),
    cuts=st.lists(st.integers(0, 60)),
)
@example(text="abéa", stop=["abéa", "bé"], cuts=[])
def test_however_the_bytes_are_split_the_text_ends_at_the_first_complete_stop_string(text, stop, cuts):
    data, edges = text.encode(), [0, *sorted(cuts), 99]
    released, stopped = run([data[a:b] for a, b in itertools.pairwise(edges)], stop)
    hits = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stop))]
    expected = min(text[: hits[0]].removesuffix(s) for s in stop) if hits else text
    assert ("".join(released), stopped) == (expected, bool(hits))
