import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import rewardkit as rk
from rewardkit.verifiers.instruction_rules import RULES
from rewardkit.verifiers.prose import count_capital_words, count_sentences

ENGLISH = "the weather is very nice today and we are going to walk through the park with the children"
FRENCH = "Il fait très beau aujourd'hui et nous allons nous promener dans le parc avec les enfants."
NO_COMMA = "punctuation:no_comma"
EXISTENCE = "keywords:existence"
WORDS = "length_constraints:number_words"
# Each kind: its arguments, a response that follows it, then responses that do not.
CASES = {
    "change_case:capital_word_frequency": (
        {"capital_relation": "at least", "capital_frequency": 2},
        "GO on, GO!",
        "a WELL-KNOWN Fact",
    ),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH.title(), "СЕГОДНЯ ОЧЕНЬ ХОРОШАЯ ПОГОДА"),
    "change_case:english_lowercase": ({}, ENGLISH, ENGLISH.capitalize(), FRENCH.lower()),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi."}, " say hi. Hi!", "Sure. Say hi."),
    "combination:two_responses": ({}, "a\n******\nb", "a******a", "a******b******c", "a****** ******b"),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[a] at [b]", "[a [b]", "[a] [b\n]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Bye.\np. s. Write!", "Bye. PaSs"),
    "detectable_format:constrained_response": ({}, "My answer is no.", "My answer is perhaps."),
    "detectable_format:json_format": ({}, '```JSON\n{"a": 1}\n```', 'Here: {"a": 1}', "NaN"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Day", "num_sections": 2},
        "Day 1 x Day 22 y",
        "Day 1 x day 2 y Day three",
    ),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "**x**\n* a\n  - b", "* a", "* a\n* b\n* c"),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* **b**", "*a* * *", "**a**"),
    "detectable_format:title": ({}, "<<Joy>> x", "<< >> x", "<<a\nb>>"),
    EXISTENCE: ({"keywords": ["cat", "c++"]}, "CATS like C++", "cats like c"),
    "keywords:forbidden_words": ({"forbidden_words": ["cat", "c++"]}, "category c", "A Cat.", "in C++ too"),
    "keywords:frequency": ({"keyword": "go", "relation": "less than", "frequency": 2}, "go", "Go, go"),
    "keywords:letter_frequency": ({"letter": "#", "let_relation": "at least", "let_frequency": 2}, "#a #b", "#a"),
    "language:response_language": ({"language": "fr"}, FRENCH, ENGLISH, "12345"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "elm"},
        'Oak.\n\n"Elm, too."',
        "Elm.\n\nOak.",
        "Oak.\n\nElm.\n\nAsh.",
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb\n***", "a *** *** b", "a\n\nb"),
    "length_constraints:number_sentences": ({"relation": "less than", "num_sentences": 2}, "Dr. No won.", "Go. Now."),
    WORDS: ({"relation": "at least", "num_words": 3}, "it's so", "it is -"),
    NO_COMMA: ({}, "a b", "a, b", "", " \n", ":", "<think>a b"),
    "startend:end_checker": ({"end_phrase": "Any questions?"}, '"So. any questions?"\n', "Any questions? Bye"),
    "startend:quotation": ({}, ' "a\nb" ', '"a" b'),
}


def judge(response, kinds, kwargs, **options):
    sample = rk.Sample("p", response, meta={"instruction_id_list": kinds, "kwargs": kwargs})
    return rk.load("instructions", **options).score([sample])[0]


def test_all_25_kinds_have_cases():
    assert CASES.keys() == RULES.keys() and len(RULES) == 25


@pytest.mark.parametrize("kind", CASES)
def test_each_kind_passes_only_responses_that_follow_it(kind):
    arguments, good, *bad = CASES[kind]
    assert [judge(response, [kind], [arguments]).value for response in [good, *bad]] == [1] + [0] * len(bad)


def test_counting_sentences_and_capitals():
    sentences = {
        "Mr. J. Smith paid 3.50 in the U.S. today.": 1,
        'He said "Stop!" Then he left... or not?! Yes': 3,
        "See example.com. It is new.": 2,
        "今天下雨。我在家。": 2,
    }
    assert {text: count_sentences(text) for text in sentences} == sentences
    assert count_capital_words("I'm at NASA, DON'T tell X-RAY Bob 42") == 5


def test_parts_and_partial_credit():
    kinds = [EXISTENCE, NO_COMMA, EXISTENCE]
    kwargs = [{"keywords": ["a"]}, {}, {"keywords": ["z"]}]
    score = judge("<think>z, z</think>a b", kinds, kwargs)
    assert (score.value, score.parts) == (0, {EXISTENCE: 1, NO_COMMA: 1, f"{EXISTENCE}#2": 0})
    assert f"{EXISTENCE}#2" in score.reason
    assert judge("a b", kinds, kwargs, partial=True).value == pytest.approx(2 / 3)


def test_loose_forgives_a_first_line_a_last_line_and_asterisks():
    response = 'Sure:\n**"Hello"**\nEnjoy!'
    assert [judge(response, ["startend:quotation"], [{}], loose=loose).value for loose in (False, True)] == [0, 1]
    assert judge("a, b", [NO_COMMA], [{}], loose=True).value == 0


@pytest.mark.parametrize("layout", ["jsonl", "parquet", "csv", "csv from parquet", "frame", "reference"])
def test_rows_survive_every_format(tmp_path, layout):
    kwargs = [{"keywords": ["red", "sky"], "num_words": None}, {"relation": "less than", "num_words": 4.0}]
    asked = {"instruction_id_list": [EXISTENCE, WORDS], "kwargs": kwargs}
    asked = {"reference": json.dumps(asked)} if layout == "reference" else asked
    frame = pd.DataFrame(
        [{"prompt": "p", "response": response, **asked} for response in ("sky is red", "the sky is red", "red")]
    )
    if "parquet" in layout or layout == "frame":
        frame.to_parquet(data := tmp_path / "rows.parquet")
        frame = pd.read_parquet(data)
    if "csv" in layout:
        frame.to_csv(data := tmp_path / "rows.csv", index=False)
    elif layout != "parquet":
        frame.to_json(data := tmp_path / "rows.jsonl", orient="records", lines=True)
    result = rk.score("instructions", frame if layout == "frame" else data)
    assert [row["score"] for row in result.items] == [1, 0, 0]


@pytest.mark.parametrize(
    ("kinds", "kwargs", "message"),
    [
        (None, None, "instruction_id_list"),
        ([], [], "instruction_id_list"),
        (["punctuation:no_commas"], [{}], "Did you mean `punctuation:no_comma`"),
        ([NO_COMMA, WORDS], [{}], "list of 2"),
        ([WORDS], [{"relation": "at least", "num_words": np.nan}], "num_words"),
        ([WORDS], [{"relation": "about", "num_words": 3}], "'less than' or 'at least'"),
        ([WORDS], [{"relation": "at least", "num_words": 2.5}], "whole number"),
        ([NO_COMMA], [{"num_words": 3}], "takes the arguments []"),
        ([EXISTENCE], [{"keywords": "cat"}], "a list of words"),
        (["language:response_language"], [{"language": "French"}], "one of af"),
    ],
)
def test_a_bad_row_has_no_score(kinds, kwargs, message):
    score = judge("", kinds, kwargs)
    assert score.value is None and message in score.reason


def test_language_is_the_same_in_every_thread_and_leaves_the_global_seed_alone():
    # Unseeded, langdetect wavers between languages on these.
    responses = ["ok no", "radio taxi", "a la mode", "hotel menu"] * 10
    state = random.getstate()

    def verdicts(response):
        languages = [{"language": code} for code in ("en", "it", "es", "so", "cy", "sk")]
        return judge(response, ["language:response_language"] * 6, languages).parts

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(verdicts, responses)) == [verdicts(response) for response in responses[:4]] * 10
    assert random.getstate() == state


@pytest.mark.parametrize("repeated", ["[", "<", "*", "\n", " ", ".", "a. "])
def test_a_runaway_response_ends(repeated):
    # A quadratic pattern would take minutes.
    score = judge("a" + repeated * (200_000 // len(repeated)) + "a", list(CASES), [case[0] for case in CASES.values()])
    assert len(score.parts) == 25


@pytest.mark.parametrize(
    ("mode", "paper", "disagreements"),
    # The recorded run put a random letter in place of this row's "#": it passed the row strictly, but not loosely.
    [("strict", (76.89, 83.57), []), ("loose", (79.30, 85.37), [(1122, "keywords:letter_frequency")])],
)
def test_agreement_with_recorded_verdicts(real_data, capsys, mode, paper, disagreements):
    def read(name):
        with (real_data / "data/ifeval" / f"{name}.jsonl").open(encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]

    rows = {row["prompt"]: row for row in read("input_data")}
    recorded = read(f"eval_results_{mode}")
    samples = [rk.Sample(record["prompt"], record["response"], meta=rows[record["prompt"]]) for record in recorded]
    scores = rk.load("instructions", loose=mode == "loose").score(samples)
    differing = [
        (sample.meta["key"], kind)
        for sample, score, record in zip(samples, scores, recorded, strict=True)
        for (kind, ours), theirs in zip(score.parts.items(), record["follow_instruction_list"], strict=True)
        if ours != theirs
    ]
    prompts = [score.value for score in scores]
    parts = [part for score in scores for part in score.parts.values()]
    with capsys.disabled():
        print(
            f"\nIFEval {mode}: {len(parts) - len(differing)}/{len(parts)} verdicts agree; followed "
            f"{sum(prompts):.0f}/{len(prompts)} prompts ({np.mean(prompts):.2%}), "
            f"{sum(parts):.0f}/{len(parts)} instructions ({np.mean(parts):.2%}); the paper has {paper}"
        )
    assert (len(prompts), len(parts), differing) == (540, 832, disagreements)
    assert (100 * np.mean(prompts), 100 * np.mean(parts)) == pytest.approx(paper, abs=0.6)


@pytest.mark.parametrize("loose", [False, True])
@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("margin", ["", "\n", "\n\n", " \n\t\n\n"])
def test_no_verdict_depends_on_the_kind_of_line_break_or_on_blank_margins(line_break, margin, loose):
    for kind, (arguments, *responses) in CASES.items():
        for response in responses:
            written = (margin + response + margin).replace("\n", line_break)
            expected = judge(response, [kind], [arguments], loose=loose).value
            assert judge(written, [kind], [arguments], loose=loose).value == expected, (kind, written)


@pytest.mark.parametrize("gap", ["\n\n", "\n\n\n", "\n\n\n\n", "\n \n", " \n\t\n \n  ", "\r\n\r\n", "\n\n\xa0\n\n"])
def test_any_run_of_blank_lines_parts_two_paragraphs(gap):
    response = gap.join(["Oak.\nYew.", "Elm.", "Ash."])

    def opens(count, place, word):
        arguments = {"num_paragraphs": count, "nth_paragraph": place, "first_word": word}
        return judge(response, ["length_constraints:nth_paragraph_first_word"], [arguments]).value

    assert [opens(3, 1, "oak"), opens(3, 2, "elm"), opens(3, 3, "ash")] == [1, 1, 1]
    assert [opens(3, 2, "yew"), opens(3, 3, "elm"), opens(4, 1, "oak"), opens(2, 1, "oak")] == [0, 0, 0, 0]


def test_line_breaks_in_other_rules():
    assert judge("a\r\nb\r\nHi", ["combination:repeat_prompt"], [{"prompt_to_repeat": "a\nb"}]).value == 1
    assert judge("a\nb\nHi", ["combination:repeat_prompt"], [{"prompt_to_repeat": "a\r\nb"}]).value == 1
    assert judge("a\r\nb******a\nb", ["combination:two_responses"], [{}]).value == 0
    assert judge("* a\n*\n* b", ["detectable_format:number_bullet_lists"], [{"num_bullets": 2}]).value == 1
    assert judge('\n\nSure:\n"Hello"\nEnjoy!\n', ["startend:quotation"], [{}], loose=True).value == 1
