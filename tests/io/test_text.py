import numpy as np
import pytest

from spcli.io.text import decode_text, is_text

BODIES = ["1 2 3\n", "a: 1\n", "x;y;z\r\n" + "1,5;2;3\r\n" * 300]
WESTERN = ["", "# Höhe\n", "µ\n", "1\N{NBSP}234,5;2;3\n", "# “20 °C” ± 3 m², €\n", "ÄÖÜ,ß,ñ\n"]
FOREIGN = {"cp1251": "# Облако точек\n", "gbk": "# 点云数据\n", "cp932": "# 点群データ、測量\n"}
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_text_comes_back_as_it_was_typed(encoding):
    remarks = (
        WESTERN if encoding == "cp1252" else [*WESTERN, *FOREIGN.values(), "\N{MINUS SIGN}1\n"]
    )
    for body in BODIES:
        for remark in remarks:
            for text in (remark + body, body + remark):
                assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", FOREIGN)
@pytest.mark.parametrize("repeats", [1, 2, 60])
def test_other_code_pages_keep_their_numbers(encoding, repeats):
    for body in ("1 2 3\n", BODIES[2]):
        data = (FOREIGN[encoding] * repeats + body).encode(encoding)
        assert is_text(data) and decode_text(data).endswith(f"\n{body}")


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_long_foreign_comment_is_text(encoding):
    assert is_text((FOREIGN["cp1251"] * 60 + "1,2,3\n").encode(encoding))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2", "i4"])
def test_binary_numbers_are_not_text(dtype):
    rng = np.random.default_rng(0)
    for scale in (1, 50, 1000):
        for first in (0, 2, 0.1):
            values = np.append(first, rng.standard_normal(199) * scale).astype(dtype)
            assert not is_text(values.tobytes())
    assert not is_text(np.full(400, 0.1, "f4").tobytes())


@pytest.mark.parametrize(
    "text", ["", "a", "name", "\N{MINUS SIGN}1", "a: 1\nÄÖÜ,ß,ñ\n", "1 2 3\n\x1a"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_short_texts_are_not_taken_for_another_encoding(text, encoding):
    assert decode_text(text.encode(encoding)) == text
