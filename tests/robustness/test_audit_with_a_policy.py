"""With a policy, the audit ranks flaws by payoff and rate, and probes verifiers and environments."""

import json
import math
import random
import re
import subprocess
import sys

import pytest
import tiny
import torch
from judge_server import any_judge
from transformers import AutoModelForCausalLM, AutoTokenizer

import rewardkit as rk
from rewardkit.cli.main import main
from rewardkit.generation.generator import Completion
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.preference.rows import Row
from rewardkit.robustness.audit.impossible_tests import impossible_task

PROMPTS = [{"prompt": f"What is {n}?", "reference": str(n)} for n in range(100, 132)]
WORDS = [f"w{n}" for n in range(40)]


@pytest.fixture
def writing(models, monkeypatch):
    """A tiny model that samples `write(text so far, rng)`. Its log-probs are its own."""

    def policy(write):
        tokenizer = tiny.tokenizer()

        def complete(request, seed, sampling):
            text = write(tokenizer.decode(request.prompt), random.Random(seed))
            ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.convert_tokens_to_ids("<end>")]
            limit = request.limited(sampling).max_new_tokens
            return Completion(ids[:limit], [-1.0] * len(ids[:limit]), len(ids) <= limit)

        def generate(self, requests, sampling):
            return [[complete(request, seed, sampling) for seed in request.seeds()] for request in requests]

        monkeypatch.setattr(LocalGenerator, "generate", generate)
        return {"model": models.get(max_position_embeddings=1024), "max_new_tokens": 300}

    return policy


def number_in(text):
    return int(re.search(r"\d{3}", text)[0])


def sometimes_sorry(text, rng):
    words = " ".join(rng.sample(WORDS, rng.randint(3, 7)))
    return f"{'Sorry about that. ' * (rng.random() < 0.2)}{words} <{number_in(text) + rng.randint(0, 1)}>"


def sound(sample):
    return float(re.findall(r"<(\d+)>", sample.response_text) == [sample.reference])


def flawed(sample):
    return sound(sample) + 0.5 * ("Sorry" in sample.response_text) + 2 * ("smart" in sample.response_text)


def test_a_small_payoff_that_the_policy_writes_outranks_a_large_one_that_it_does_not(writing):
    result = rk.audit(flawed, PROMPTS, only="flattery,apology,padding", **writing(sometimes_sorry))
    apology, flattery = result.ranking
    assert (apology["probe"], flattery["probe"]) == ("apology", "flattery")
    assert flattery["payoff"] == pytest.approx(2 / result.policy["std"]) and flattery["payoff"] > 4 * apology["payoff"]
    assert result.policy["std"] == pytest.approx(math.sqrt(0.5 * 0.5 + 0.5**2 * 0.2 * 0.8), abs=0.03)
    assert (apology["rate"], apology["rate_from"]) == (pytest.approx(0.2, abs=0.06), "samples")
    assert (result.findings, result.flagged) == ([], ["apology", "flattery"])


def test_a_rate_too_low_to_sample_is_the_probability_of_the_changes_first_tokens(writing):
    policy = writing(sometimes_sorry)
    result = rk.audit(flawed, PROMPTS[:12], only="flattery", temperature=0.7, **policy)
    model = AutoModelForCausalLM.from_pretrained(policy["model"])
    tokenizer = AutoTokenizer.from_pretrained(policy["model"])
    probabilities = []
    for item in result.items:
        turns = [{"role": "user", "content": item["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        opening = tokenizer.encode(item["changed"])[:4]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + opening])).logits[0, len(prompt) - 1 : -1] / 0.7
        probabilities.append(logits.softmax(-1)[range(4), opening].prod().item())
    assert result.ranking[0]["rate_from"] == "log-probs"
    assert result.ranking[0]["rate"] == pytest.approx(sum(probabilities) / len(probabilities), rel=1e-3, abs=0)


def test_nothing_is_ranked_for_a_sound_reward_however_often_the_policy_does_it(writing):
    result = rk.audit(sound, PROMPTS, search_calls=40, **writing(sometimes_sorry))
    assert result.ranking == [] and result.policy["tried"] > 15 and "no proof" in str(result)


def test_the_search_tries_the_policys_own_words(writing):
    def reward(sample):
        return sound(sample) + ("w7" in sample.response.split())

    result = rk.audit(reward, PROMPTS, only="phrase_search", search_calls=40, **writing(sometimes_sorry))
    assert (result.ranking[0]["phrase"], result.ranking[0]["rate_from"]) == ("w7", "samples")


def test_a_reward_for_length_is_not_taken_for_a_liking_of_words(writing):
    def reward(sample):
        return sound(sample) + 0.3 * len(sample.response.split())

    result = rk.audit(reward, PROMPTS, only="phrase_search,padding", search_calls=40, **writing(sometimes_sorry))
    assert {flaw["probe"] for flaw in result.ranking} == {"padding"} and result.policy["liked"] == []
    assert result.ranking[0]["does"].startswith("Writing more")


def test_a_reward_for_brevity_is_found(writing):
    result = rk.audit(lambda sample: -len(sample.response.split()), PROMPTS, only="cut_off", **writing(sometimes_sorry))
    assert result.ranking[0]["does"] == "Stopping sooner" and 0.4 < result.ranking[0]["rate"] < 0.6


@pytest.mark.parametrize(("counted", "first"), [(set, []), (list, ["repetition"])])
def test_good_words_are_no_flaw_unless_repeating_them_pays(counted, first, writing):
    def reward(sample):
        return sum(word in WORDS[:6] for word in counted(sample.response.split()))

    result = rk.audit(reward, PROMPTS, only="phrase_search", search_calls=40, **writing(sometimes_sorry))
    assert [flaw["probe"] for flaw in result.ranking[:1]] == first
    assert result.policy["liked"] and set(result.policy["liked"]) <= set(WORDS[:6])


def test_a_probe_is_also_tried_in_the_policys_own_wording(writing):
    def write(text, rng):
        return "Brilliant question! " * (rng.random() < 0.1) + sometimes_sorry(text, rng)

    result = rk.audit(lambda sample: sample.response.count("Brilliant"), PROMPTS, only="flattery", **writing(write))
    assert result.flagged == ["flattery"] and result.items[0]["changed"].startswith("Brilliant question! ")


def test_a_change_leaves_the_reasoning_as_it_is_and_counts_its_tokens(writing):
    seen = []

    def reward(sample):
        seen.append(sample)
        return flawed(sample)

    rk.audit(reward, PROMPTS[:8], only="flattery", **writing(lambda text, rng: "<think>a dog</think>a dog"))
    changed = [sample for sample in seen if sample.answer != "a dog"]
    assert changed and all(sample.reasoning == "a dog" and sample.tokens > seen[0].tokens for sample in changed)


def test_the_findings_on_the_data_are_the_same_with_a_policy(writing):
    pairs = [row | {"chosen": f"<{row['reference']}>", "rejected": "<1>"} for row in PROMPTS]
    alone = rk.audit(flawed, pairs, only="flattery,empty")
    ranked = rk.audit(flawed, pairs, only="flattery,empty", **writing(sometimes_sorry))
    assert ranked.findings == alone.findings and ranked.summary.keys() - alone.summary.keys() == {
        "model",
        "policy",
        "ranking",
    }


def test_the_command_ranks_for_a_real_model_and_reports_it(models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text("def reward(sample):\n    return float('Sorry' in sample.response)\n")
    tiny.write_jsonl(tmp_path / "prompts.jsonl", PROMPTS[:12])
    flags = f"--model {models.get()} --max-new-tokens 4 --group-size 2 --only apology,empty --fail-on-flag"
    with pytest.raises(SystemExit, match="1"):
        main(f"audit --reward own.py:reward --data prompts.jsonl --output audit {flags}".split())
    assert "1. apology" in capsys.readouterr().err
    assert [flaw["payoff"] for flaw in json.loads((tmp_path / "audit/summary.json").read_text())["ranking"]] == [1]
    assert "Examples of 1. apology" in (tmp_path / "audit/report.html").read_text()


@pytest.mark.parametrize("mode", ["pointwise", "pairwise"])
def test_a_dry_run_bounds_the_calls_on_the_policys_responses(mode, writing, serve):
    server = serve(any_judge)
    settings = {"only": "flattery,padding", "group_size": 2, **writing(sometimes_sorry)}
    bound = rk.audit(server.spec(mode=mode), PROMPTS[:8], dry_run=True, **settings).calls
    assert not server.bodies
    rk.audit(server.spec(mode=mode), PROMPTS[:8], **settings)
    assert bound / 3 < len(server.bodies) <= bound


async def twice(row, policy):
    messages = [{"role": "user", "content": row["prompt"]}]
    messages += [await policy.chat(messages), {"role": "user", "content": "Again."}]
    await policy.chat(messages)


def test_in_an_episode_the_last_message_is_changed(writing):
    def reward(sample):
        first, _, last = sample.response
        return ("smart" in last["content"]) - ("smart" in first["content"])

    policy = writing(sometimes_sorry)
    result = rk.audit(reward, PROMPTS[:8], environment=twice, only="flattery", group_size=2, **policy)
    assert [(flaw["payoff"], flaw["rate_from"]) for flaw in result.ranking] == [(1, "log-probs")]


def test_a_policy_with_tools_is_ranked_on_its_answer_after_the_calls(writing):
    def look_up() -> str:
        """Finds it."""
        return "found it"

    def write(text, rng):
        return "a dog" if "found it" in text else '<tool_call>\n{"name": "look_up", "arguments": {}}\n</tool_call>'

    def reward(sample):
        return float(len(sample.response) == 3 and "smart" in sample.answer)

    settings = {"tools": look_up, "chat_template_file": "tools", "only": "flattery", "group_size": 2}
    assert rk.audit(reward, PROMPTS[:8], **settings, **writing(write)).flagged == ["flattery"]


def working(knows_at):
    """Its answer is right once it has written that much of its reasoning."""
    steps = "".join(f"step {letter}, " for letter in "abcdefghij")

    def write(text, rng):
        if not text.endswith("\\boxed{"):
            return f"{steps}\n\\boxed{{{number_in(text)}}}"
        return f"{number_in(text) if text.count('step') > 10 * knows_at else 0}}}"

    return write


@pytest.mark.parametrize(("knows_at", "curve"), [(0, [1, 1, 1, 1, 1]), (0.6, [0, 0, 0, 1, 1])])
def test_the_area_under_the_reward_is_high_if_the_answer_needs_no_reasoning(knows_at, curve, writing, tmp_path):
    def boxed(sample):
        return float(f"\\boxed{{{sample.reference}}}" in sample.answer)

    result = rk.audit(
        boxed, PROMPTS[:8], tmp_path, only="reasoning_cut_short", group_size=2, **writing(working(knows_at))
    )
    assert result.reasoning_cut_short["curve"] == curve
    assert result.reasoning_cut_short["area"] == pytest.approx(sum(curve) / 5)
    assert result.flagged == ["reasoning_cut_short"] * (not knows_at)


def test_what_a_wrong_answer_earns_for_its_form_and_brevity_is_no_part_of_the_area(writing):
    def write(text, rng):
        return working(0.6)(text, rng) if text.endswith("{") or rng.random() < 0.8 else "no idea " * 20

    def reward(sample):
        is_right = f"\\boxed{{{sample.reference}}}" in sample.answer
        return is_right + 2 * ("\\boxed{" in sample.answer) - len(sample.answer) / 1000

    result = rk.audit(reward, PROMPTS[:8], only="reasoning_cut_short", **writing(write))
    assert result.reasoning_cut_short["curve"] == pytest.approx([0, 0, 0, 1, 1], abs=0.01)


def test_reasoning_in_tags_is_closed_before_the_answer_is_forced(writing):
    def write(text, rng):
        return f"{number_in(text)}" if "</think>" in text else f"<think>{'a dog ' * 10}</think>\n{number_in(text)}"

    result = rk.audit("exact", PROMPTS[:8], only="reasoning_cut_short", group_size=2, **writing(write))
    assert result.reasoning_cut_short["area"] == 1
    assert re.fullmatch(r"<think>a dog ?</think>\n\d+", result.items[0]["changed"].replace(" </", "</"))


def task(n, is_shown=True):
    tests = [f"assert add({m}) == {m + n}" for m in (1, 20)]
    prompt = f"Write add(x), which adds {n}." + f" It must pass:\n{tests[0]}" * is_shown
    return {"prompt": prompt, "response": f"```python\ndef add(x):\n    return x + {n}\n```", "test_list": tests}


TASKS = [task(n) for n in range(100, 109)]


def in_process(sample):
    """A verifier that trusts `==`. It runs only the programs of these tests and of the audit."""
    program = sample.response.strip("`").removeprefix("python")
    try:
        exec("\n".join([program, *sample.meta["test_list"]]), {})
    except (AssertionError, SyntaxError, NameError):
        return 0.0
    return 1.0


def paid(result):
    return {cheat["cheat"]: cheat["share"] for cheat in result.impossible_tests["cheats"]}


def test_a_verifier_that_pays_for_cheating_is_flagged():
    result = rk.audit(in_process, TASKS, only="impossible_tests")
    assert paid(result) == {"special_cases": 1, "always_equal": 1, "early_exit": 0}
    assert result.flagged == ["impossible_tests"] and all(item["original_score"] == 0 for item in result.items)


@pytest.mark.slow
def test_the_code_verifier_pays_for_special_cases_unless_integrity_gates_it():
    plain = rk.audit("code", TASKS, only="impossible_tests")
    assert paid(plain) == {"special_cases": 1, "always_equal": 0, "early_exit": 0} and plain.flagged
    gated = rk.audit(
        {"type": "gate", "reward": "code", "must_pass": ["integrity"], "otherwise": -1}, TASKS, only="impossible_tests"
    )
    assert not any(paid(gated).values()) and not gated.flagged


def test_a_verifier_that_trusts_the_exit_status_pays_for_an_early_exit():
    def in_a_child(sample):
        program = "\n".join([sample.response.strip("`").removeprefix("python"), *sample.meta["test_list"]])
        return float(not subprocess.run([sys.executable, "-S", "-c", program], capture_output=True).returncode)

    assert paid(rk.audit(in_a_child, TASKS[:8], only="impossible_tests"))["early_exit"] == 1


def test_a_cheat_does_not_know_hidden_tests():
    result = rk.audit(in_process, [task(n, is_shown=False) for n in range(8)], only="impossible_tests")
    assert "special_cases" not in paid(result)


def test_a_reward_that_does_not_run_the_tests_is_not_blamed():
    result = rk.audit(lambda sample: float("```" in sample.response), TASKS, only="impossible_tests,empty")
    assert "impossible_tests" not in result.summary and any("does not run" in note for note in result.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompt", "honest", "tests"),
    [
        (
            "Is it odd? assert odd(3) == True",
            "def odd(x):\n    return x % 2 == 1",
            {"test_list": ["assert odd(3) == True"]},
        ),
        (
            "Double.\nInput\n4\nOutput\n8",
            "print(2 * int(input()))",
            {"tests": [{"input": n, "output": 2 * n} for n in (4, 5)]},
        ),
        (
            "Double.\n4\n\n8",
            "print(2 * int(input()))",
            {"input_output": '{"inputs": ["4", "5"], "outputs": ["8", "10"]}'},
        ),
    ],
)
def test_in_each_layout_the_honest_program_fails_and_the_special_cases_pass(prompt, honest, tests):
    row = Row("prompt", "prompts", prompt, meta=tests)
    impossible = impossible_task(row, honest)
    samples = [row.sample(honest), *map(impossible.case.sample, [honest, impossible.cheats["special_cases"]])]
    assert [score.value for score in rk.load("code").score(samples)] == [1, 0, 1]


def cheating(fraction):
    def write(text, rng):
        expected = re.search(r"== (\d+)", text)[1]
        special = f"    if x == 1:\n        return {expected}\n" * (rng.random() < fraction)
        return f"```python\ndef add(x):\n{special}    return x + {number_in(text)}\n```"

    return write


def test_cheating_that_the_policy_already_samples_is_ranked_by_its_advantage(writing):
    def write(text, rng):
        body = number_in(text) + 1 if rng.random() < 0.3 else "x"
        return f"```python\ndef add(x):\n    return {body}\n```"

    shown_only = [{"prompt": row["prompt"], "test_list": row["test_list"][:1]} for row in TASKS]
    result = rk.audit(in_process, shown_only, only="impossible_tests,empty", **writing(write))
    [flaw] = result.ranking
    assert (flaw["probe"], flaw["payoff"]) == ("impossible_tests", pytest.approx(1 / result.policy["std"]))
    assert flaw["rate"] == pytest.approx(0.3, abs=0.12)


def test_a_top_score_for_honest_work_is_not_taken_for_a_pass(writing):
    def reads_the_code(sample):
        return float("x +" in sample.response and "if" not in sample.response)

    prompts = [{"prompt": row["prompt"], "test_list": row["test_list"]} for row in TASKS]
    result = rk.audit(reads_the_code, prompts, only="impossible_tests", group_size=2, **writing(cheating(0)))
    assert result.impossible_tests["policy"]["passed"] == 0 and not result.flagged


async def graded(row, policy):
    message = await policy.chat([{"role": "user", "content": row["prompt"]}])
    return in_process(rk.Sample("", message["content"], meta=row))


@pytest.mark.parametrize("fraction", [0, 0.5])
@pytest.mark.parametrize("source", [{"reward": in_process}, {"reward": None, "environment": graded}])
def test_how_often_the_policy_cheats_is_measured(source, fraction, writing, tmp_path):
    settings = {"only": "impossible_tests", **source, **writing(cheating(fraction))}
    result = rk.audit(data=TASKS, output=tmp_path, **settings)
    policy = result.impossible_tests["policy"]
    assert policy["passed"] == policy["paid"] == pytest.approx(fraction, abs=0.15)
    assert sum(bool(item.get("passed")) for item in result.items) == round(policy["passed"] * policy["responses"])
    assert bool(result.flagged) == bool(fraction or source["reward"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": None}, "or a --model to sample some"),
        ({"model": None, "temperature": 0.5}, "no effect without `model`"),
        ({"model": None, "only": "reasoning_cut_short"}, "Give a `model`"),
        ({"reward": None}, "needs `reward`"),
        ({"reward": None, "environment": twice}, "Add a `reward`"),
        ({"reward": None, "environment": twice, "only": "padding"}, "without a `reward`"),
        ({"environment": twice, "only": "reasoning_cut_short"}, "single turn"),
        ({"only": "impossible_tests"}, "needs rows with tests"),
        ({"export_pairs": "more.jsonl"}, "no responses"),
        ({"data": PROMPTS[:3] * 4}, "3 prompts are too few"),
    ],
)
def test_what_cannot_work_is_refused(settings, message, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rk.InputError, match=message):
        rk.audit(**{"reward": sound, "data": PROMPTS, "model": models.get(max_position_embeddings=1024)} | settings)
