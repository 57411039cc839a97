import bz2
import gzip
import zipfile

import pytest

from reelqa import ReelqaError
from reelqa.features.glove import read_vectors

TEXT = "the 0.5 -1e-2\r\nat name@x 7 7\nat 1 2\né 3 4\nthe 9 9\n".encode()
EXPECTED = {"the": [0.5, -0.01], "at": [1, 2], "é": [3, 4]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", TEXT),
        ("marked.txt", b"\xef\xbb\xbf" + TEXT),
        ("word2vec.txt", b"5 2\n" + TEXT),
        ("packed.gz", gzip.compress(TEXT)),
        ("packed.bz2", bz2.compress(TEXT)),
        ("several.zip", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_file_format_gives_the_same_vectors(name, content, tmp_path):
    if content:
        (tmp_path / name).write_bytes(content)
    else:
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("narrow.txt", "the 1\n")
            archive.writestr("wide.txt", TEXT)
    vectors, width = read_vectors(tmp_path / name, {*EXPECTED, "absent"})
    assert width == 2
    assert {word: pytest.approx(vector) for word, vector in vectors.items()} == EXPECTED


@pytest.mark.parametrize(
    "content", [b"", b"a 1 2\nthe 1\n", b"the one two\n", TEXT.decode().encode("utf-16")]
)
def test_a_malformed_file_is_rejected(content, tmp_path):
    (tmp_path / "invalid.txt").write_bytes(content)
    with pytest.raises(ReelqaError, match=r"invalid\.txt"):
        read_vectors(tmp_path / "invalid.txt", {"the"})
