"""How VQA spells, scores and lists answers."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from itertools import cycle, islice

UNKNOWN = "<unk>"

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = "zero one two three four five six seven eight nine ten"
_CONTRACTIONS = """
    'ow's'at 'twas ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't
    hadn't've hasn't haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am
    might've mightn't mightn't've must've mustn't needn't not've o'clock oughtn't shan't she'd've
    should've shouldn't shouldn't've somebody'd've somebody'll somebody's someone'd someone'd've
    someone'll someone's something'd something'd've something'll that's there'd there'd've there're
    there's they'd they'd've they'll they're they've wasn't we'd've we've weren't what'll what're
    what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're
    why's won't would've wouldn't wouldn't've y'all y'all'd've y'all'll you'd you'd've you'll you're
    you've
"""
_SPELLINGS = {
    **{word: str(number) for number, word in enumerate(_NUMBERS.split())},
    **{
        word[:at] + word[at + 1 :]: word
        for word in _CONTRACTIONS.split()
        for at, letter in enumerate(word)
        if letter == "'"
    },
    "none": "0",
    "somebody'd": "somebodyd",  # The official table has this pair the wrong way round.
}


def official_form(answer: str) -> str:
    """An answer as the official evaluation compares it."""
    has_thousands = re.search(r"\d,\d", answer)
    marks = {
        ord(mark): "" if has_thousands or f"{mark} " in answer or f" {mark}" in answer else " "
        for mark in _PUNCTUATION
        if mark in answer
    }
    words = re.sub(r"\.(?!\d)", "", answer.translate(marks)).lower().split()
    return " ".join(_SPELLINGS.get(word, word) for word in words if word not in ("a", "an", "the"))


def _score(matches: int) -> float:
    """The mean of min(1, matches / 3) over the ten ways to leave one person out."""
    return min(1.0, 0.3 * matches)


def _ten(answers: Iterable[str]) -> list[str]:
    return list(islice(cycle(answers), 10))


def official_accuracy(prediction: str, answers: Sequence[str]) -> float:
    texts = [re.sub("[\n\t]", " ", text).strip() for text in (prediction, *_ten(answers))]
    if len(set(texts[1:])) > 1:
        texts = [*map(official_form, texts)]
    return _score(texts[1:].count(texts[0]))


def soft_scores(answers: Sequence[str], vocabulary: Container[str]) -> dict[str, float]:
    """The training target of each answer that the vocabulary has."""

    def spelt(answer: str) -> str:
        """As UniT's authors spell it or, failing that, as ``make_vocabulary`` does."""
        form = re.sub("[,?]", "", answer.lower()).replace("'s", " 's").strip()
        return form if form in vocabulary else official_form(answer)

    counts = Counter(map(spelt, _ten(answers)))
    return {form: _score(n) for form, n in counts.items() if form in vocabulary and form != UNKNOWN}


def with_unknown(answers: Sequence[str]) -> list[str]:
    return list(answers) if UNKNOWN in answers[:1] else [UNKNOWN, *answers]


def make_vocabulary(best_answers: Iterable[str], min_count: int = 9) -> list[str]:
    """The answers of at least ``min_count`` questions, sorted, after "<unk>"."""
    counts = Counter(map(official_form, best_answers))
    return with_unknown(sorted(form for form, n in counts.items() if form and n >= min_count))
