from collections import Counter

from reelqa.datasets.tokens import RESERVED, Vocabulary, count_words

TEXT = "(Ann:)I didn't, it\N{RIGHT SINGLE QUOTATION MARK}s well-known... Why?!\nThéo_हिंदी"
TOKENS = "ann : i did n't it 's well known . why ? ! <eos> théo हिंदी <eos>"


def encode_ids(text, words, style="tvqa"):
    return Vocabulary(words, style).encode_with_spellings(text)[:, 0].tolist()


def test_tvqa_style_detaches_clitics_and_punctuation():
    words = [*RESERVED, *dict.fromkeys(TOKENS.split())]
    assert " ".join(words[index] for index in encode_ids(TEXT, words)) == TOKENS


def test_vqa_style_drops_punctuation():
    assert encode_ids("It's T-shirt?", [*RESERVED, "its", "t"], "vqa") == [3, 4, 1]


def test_word_counts_exclude_eos():
    words = TOKENS.replace("<eos>", "").split()
    assert count_words([TEXT, "why"]) == Counter([*words, "why"])


def test_unknown_word_gets_the_reserved_id():
    assert encode_ids("Why not\nwhy", [*RESERVED, "why"]) == [3, 1, 2, 3, 2]
