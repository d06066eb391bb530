import pytest

from quant.data.words import needs_own_normalizer, spoken_units


@pytest.mark.parametrize(
    ("language", "text", "units"),
    [
        ("zh", "今天，天气 好。", "今 天 天 气 好"),
        ("Japanese", "コーヒーを[音楽]", "コ ー ヒ ー を"),
        ("th", "สวัสดี", "ส วั ส ดี"),
        ("hi", "नमस्ते, दुनिया।", "नमस्ते दुनिया"),
        ("ar", "كَتَبَ الوَلَدُ", "كتب الولد"),
        ("tr", "İyi ILIK", "iyi ılık"),
        ("yo", "Ọ\u0300rẹ\u0301 mi", "ọ\u0300rẹ\u0301 mi"),
        ("de", "Er sagt 你好", "er sagt 你 好"),
    ],
)
def test_units_are_whole_words_or_characters_with_their_marks(language, text, units):
    assert spoken_units(text, language) == units.split()
    assert needs_own_normalizer(language, [text])


def test_whispers_normalizer_stays_where_it_counts_rightly():
    assert not any(needs_own_normalizer(code, ["Cafe\u0301, привет"]) for code in ("en", "fr", "ru"))
