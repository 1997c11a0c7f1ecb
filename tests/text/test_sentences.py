"""Each language's sentences are cut by its own rules."""

import py3langid
import pytest

from alti_lens.text.sentences import sentences

TEXTS = {
    "English": ["Mr. Li met Mrs. Wu.", "It rained."],
    "English names": ["Dr. Müller met Mr. García in Köln.", "He left."],
    "German": ["Prof. Müller kam am 3. Mai zu uns.", "Er blieb bis zum Abend."],
    "German in ASCII": ["Wir sind am 1. April nicht in Berlin.", "Kommst du mit uns?"],
    "French": ["Il est arrivé hier soir, cf. la lettre.", "Il dort encore."],
    "Spanish": ["La Sra. García llegó ayer por la tarde.", "Todo está bien."],
    "Greek": ["Πώς είσαι σήμερα;", "Είμαι καλά."],
    "Japanese": ["東京に行きました。", "とても楽しかったです。"],
    "Hindi": ["मैं घर जा रहा हूँ।", "वह बाज़ार गया है।"],
}


@pytest.mark.parametrize("language", TEXTS)
def test_a_text_is_cut_by_its_languages_rules(language):
    text = " ".join(TEXTS[language])
    assert [text[start:stop] for start, stop in sentences(text)] == TEXTS[language]


def test_plain_english_does_not_load_the_detector(monkeypatch):
    monkeypatch.delattr(py3langid, "rank")
    assert len(sentences("Dr. Li built the ship. It sank.\n\nWho built it?")) == 3
