from dataclasses import dataclass

import pytest

from reelqa import ReelqaError
from reelqa.util.component_options import (
    OptionTraits,
    get_option_traits,
    option,
    parse_pairs,
    parse_string_pairs,
)


def test_typed_pairs_are_parsed():
    pairs = ["drop-out = 0.1", "sizes=[1, 2]", "bias=False", "label=a=b", "prefix="]
    expected = {"drop_out": 0.1, "sizes": (1, 2), "bias": False, "label": "a=b", "prefix": ""}
    assert parse_pairs(pairs, "--flag") == expected


def test_string_pairs_keep_their_spelling():
    assert parse_string_pairs(["frames-vit=007"], "--flag") == {"frames-vit": "007"}


@pytest.mark.parametrize("parse", [parse_pairs, parse_string_pairs])
@pytest.mark.parametrize("pairs", [["rank"], ["=rank"], ["rank=1", "rank=2"]])
def test_invalid_pairs_are_refused(parse, pairs):
    with pytest.raises(ReelqaError, match=r"--flag.*rank"):
        parse(pairs, "--flag")


def test_field_without_traits_affects_identity():
    @dataclass
    class Options:
        epochs: int = 3
        store: str = option("", affects_identity=False, is_input_path=True)

    assert get_option_traits(Options) == {
        "epochs": OptionTraits(affects_identity=True, is_input_path=False),
        "store": OptionTraits(affects_identity=False, is_input_path=True),
    }
