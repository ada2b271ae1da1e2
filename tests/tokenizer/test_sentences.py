import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.tokenizer.sentences import ends_with_stop, line_starts, sentence_starts


def marked(text, **options):
    cuts = [0, *sentence_starts(text, **options)[1:], len(text)]
    return "|".join(text[a:b] for a, b in itertools.pairwise(cuts))


@pytest.mark.parametrize(
    "expected",
    [
        "It rained. |Did it stop? |No!",
        "Mr. Hale met Dr. Ames at St. Paul's. |They talked.",
        "J. R. Hale lives in the U.S. |He likes it.",
        "The U.S. Navy sailed at 5 p.m. on Nov. 3. |So did I. |Ames stayed.",
        "It cost 3.50, e.g. Tuesday, see Fig. 2 at example.com. |She said no. |Fine.",
        'He said, "Go home." |Then he left.',
        "“Who is it?” she asked. |“Me.” |(It was.) |She opened.",
        "Well... maybe. |Wait . . . |What?!",
        "1. Open the lid. |2. Pour.",
        "It fell in 1453.[2] |Trade moved.",
        "it rained. |mr. hale stayed in. |why? |nobody knows",
        "it rained . |then it stopped .",
        "« Viens-tu ? », dit-il. |« Oui ! » |Elle rit.",
        "Er kam am 3. Oktober. |„Gut.“ |Sie ging.",
        "Hola. |¿Cómo estás? |¡Bien!",
        "А. С. Пушкин жил там. |Он писал.",
        "今天下雨。|他说：“不去了！”|我们回家？|好。|“走吧。”",
        "真的吗?|是的!|价格是3．5元。",
        "「行く。」と彼は言った。|雨だ。",
        "비가 온다. |우산이 없다.",
        "बारिश हो रही है। |क्या तुम आओगे? |हाँ॥",
        "هل ستأتي؟ |نعم سآتي. |حسنا",
        "بارش ہو رہی ہے۔ |میں گھر پر ہوں۔",
        "Անձրև է գալիս։ |Ես տանն եմ: |Լավ",
        "ዝናብ እየዘነበ ነው። |ትመጣለህ፧ |አዎ",
        "Θα έρθεις; |Ναι. |Πότε\u037e |Αύριο.",
        "წვიმს. |სახლში ვარ.",
        "วันนี้ฝนตกหนักมาก ฉันจึงไม่ได้ออกไปไหนและอยู่บ้านอ่านหนังสือทั้งวัน |พรุ่งนี้ฉันจะไปตลาด",
        "A title\n\n|A line that is\nwrapped; Still one.\n|The next.",
        "She met Mr.\nHale there.",
    ],
)
def test_splits_where_marked(expected):
    assert marked(expected.replace("|", "")) == expected


def test_a_newline_ends_a_sentence_in_unwrapped_text():
    assert marked("A title\nthe text. More", wrapped=False) == "A title\n|the text. |More"


def test_a_sentence_a_line_ignores_punctuation():
    assert line_starts(" One. Still one\n\ntwo\n") == [1, 17]


def test_ends_with_stop():
    assert all(map(ends_with_stop, ["Go.", "“Go!” ", "好。", "he left . ''"]))
    assert not any(map(ends_with_stop, ["Go. Now", "first;", ""]))


@given(st.text('aA1 \n.!?。"”)…;αก') | st.text(), st.booleans())
def test_starts_ascend_from_the_first_character_and_are_never_spaces(text, wrapped):
    starts = sentence_starts(text, wrapped=wrapped)
    assert starts == sorted(set(starts))
    assert starts[:1] == [i for i, c in enumerate(text) if not c.isspace()][:1]
    assert not any(text[start] in " \n" for start in starts)


@pytest.mark.parametrize("unit", [".", " ", "\n", "a", "a.", ".)", '"', "ก", "A. "])
def test_long_runs_are_one_sentence(unit):
    """A quadratic rule would take minutes on these."""
    assert sentence_starts("Q " + unit * 100_000) == [0]
