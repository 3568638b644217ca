import pytest

from infc.utils.text import decode_text


def test_a_byte_order_mark_is_dropped_and_only_a_file_gets_unix_line_ends(tmp_path):
    (file := tmp_path / "text").write_bytes(data := b"\xef\xbb\xbfcaf\xc3\xa9\r\nend")
    assert (decode_text(data), decode_text(file), decode_text(file, 4)) == (
        "café\r\nend",
        "café\nend",
        "café",
    )


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_other_encodings_are_refused(encoding):
    with pytest.raises(UnicodeError):
        decode_text(("café" if encoding == "latin-1" else "cafe").encode(encoding))
