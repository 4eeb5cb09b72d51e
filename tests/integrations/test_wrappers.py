"""verl 0.9.1 and OpenRLHF 0.11.2 need Ray and CUDA, so their calls are made here as their source makes them."""

import importlib.util
import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import datasets
import evaluate
import numpy as np
import pytest
import tiny
import torch
import transformers
from reward_server import call, metric, serving

import rewardkit as rk
from rewardkit.core.console import WarnOnce
from rewardkit.integrations import foreign, openrlhf
from rewardkit.integrations.evaluate import as_metric
from rewardkit.integrations.unrendering import Unrenderer
from rewardkit.verifiers.base import Rule
from rewardkit.verifiers.code.verifier import Code

CHATS = [
    [{"role": "user", "content": "a red\n\ndog"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "user"}],
    [{"role": role, "content": f"{role} {n}"} for n, role in enumerate(["user", "assistant"] * 2 + ["user"])],
]
DATED = "<s>Today is {{ strftime_now('%d %b %Y') }}." + tiny.CHAT
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}</s>{% elif m.role == 'system' %}"
    "<<{{ m.content }}>>{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)


def as_verl(reward_kwargs, **row):
    """`pkg://` is imported, every argument is given by name, and `reward_kwargs` are added."""
    compute_score = import_module("rewardkit.integrations.verl").compute_score
    extra_info = row.pop("extra_info", {}) | {"num_turns": None, "rollout_reward_scores": {}}
    return compute_score(
        **{"data_source": "gsm8k", "ground_truth": "4", **row, "extra_info": extra_info}, **reward_kwargs
    )


def test_verl_gets_a_score_and_the_same_keys_for_a_failure():
    options = {"reward": "math", "unscored": -1}
    assert as_verl(options, solution_str="It is 4.") == {"score": 1, "unscored": 0}
    assert as_verl(options, solution_str="It is 4.", ground_truth=np.array(["5"])) == {"score": 0, "unscored": 0}
    assert as_verl(options, solution_str="It is 4.", ground_truth=None) == {"score": -1, "unscored": 1}
    routed = {"type": "by-task", "column": "data_source", "rewards": {"gsm8k": "math"}}
    assert as_verl(options | {"reward": routed}, solution_str="4", reward_router_address="x")["score"] == 1
    with pytest.raises(rk.ScoringError, match="reference"):
        as_verl(options | {"unscored": "raise"}, solution_str="4", ground_truth=None)
    for wrong, message in [
        ({"reward": "math"}, "`unscored`"),
        (options | {"unscord": 1}, "unscord"),
        ({}, "needs a spec"),
    ]:
        with pytest.raises(rk.InputError, match=message):
            as_verl(wrong, solution_str="4")


def test_verl_threads_get_a_models_own_scores_and_never_score_without_the_prompt(models):
    options = {"reward": models.classifier(), "unscored": -9}
    responses = [" good" * n for n in range(1, 9)]
    with ThreadPoolExecutor(8) as pool:
        info = {"question": np.array(CHATS[1])}
        results = list(
            pool.map(lambda response: as_verl(options, solution_str=response, extra_info=info)["score"], responses)
        )
    assert results == pytest.approx(rk.load(options["reward"])([CHATS[1]] * 8, responses), abs=1e-5)
    with pytest.raises(rk.InputError, match="prompt_key"):
        as_verl(options, solution_str="4")


def test_a_verifier_that_reads_the_prompt_does_not_go_without_it_unnoticed(capsys):
    with pytest.raises(rk.InputError, match="may read the prompt"):
        foreign.missing_prompt(Rule(Code()) + rk.load("length"), "", WarnOnce())
    options = {"reward": {"type": "math", "name": "sums"}, "unscored": -1}
    copied = r"\boxed{\sqrt{16}}"
    assert as_verl(options, solution_str=copied, extra_info={"question": r"Find $\sqrt{16}$."})["score"] == 0
    assert [as_verl(options, solution_str=copied)["score"] for _ in range(2)] == [1, 1]
    assert capsys.readouterr().err.count("copies the question") == 1


def test_a_server_that_comes_back_with_another_reward_raises_and_earns_no_fallback():
    with serving("length") as url:
        options = {"reward": url, "unscored": -1, "prompt_key": ""}
        assert as_verl(options, solution_str="a b")["unscored"] == 0
    with serving("math", port=int(url.rpartition(":")[2])), pytest.raises(rk.ScoringError, match="another reward"):
        as_verl(options, solution_str="a b")


def test_a_reward_that_keeps_failing_stops_a_foreign_run(monkeypatch):
    monkeypatch.setattr(foreign, "MAX_CONSECUTIVE_FAILURES", 3)
    fallback = foreign.FallbackReward(-1)
    failure = rk.Score(None, "no key")
    assert fallback.values([failure, failure, rk.Score(2), failure, failure]) == [-1, -1, 2, -1, -1]
    with pytest.raises(rk.ScoringError, match="no key"):
        fallback.values([failure])


def as_openrlhf(tokenizer, chat, response, stop, max_prompt_tokens=10**6):
    """The prompt is rendered, tokenised and left-truncated; the query is all ids decoded, with special tokens."""
    prompt = (
        chat
        if isinstance(chat, str)
        else tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    )
    ids = [tokenizer(text=text, add_special_tokens=False)["input_ids"] for text in (prompt, response + stop)]
    return tokenizer.decode(ids[0][-max_prompt_tokens:] + ids[1], skip_special_tokens=False), prompt


@pytest.mark.parametrize("chat", [*CHATS, "A plain prompt:"])
@pytest.mark.parametrize(("template", "stop"), [(tiny.CHAT, "<end>"), (DATED, "<end>"), (BRACKETS, "</s>"), (None, "")])
def test_messages_are_recovered_from_a_query(chat, template, stop):
    if template:
        tokenizer = tiny.tokenizer(template)
    else:  # a template that adds a system message of its own
        tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        stop = "<|im_end|>"
    unrenderer = Unrenderer(tokenizer, [tokenizer.eos_token_id])
    for end, max_prompt_tokens in [(stop, 10**6), ("", 10**6), (stop, 12)]:
        assert unrenderer.split(*as_openrlhf(tokenizer, chat, "yes\n good ", end, max_prompt_tokens)) == (
            chat,
            "yes\n good ",
        )


def test_both_openrlhf_forms_score_in_the_rewards_own_template(models, tmp_path):
    reward = models.classifier()
    policy = models.get(template=BRACKETS)
    query, prompt = as_openrlhf(tiny.tokenizer(BRACKETS), CHATS[1], " good", "</s>")
    expected = pytest.approx(rk.load(reward)([CHATS[1]], [" good"]), abs=1e-5)
    (file := tmp_path / "reward.py").write_text(
        "from rewardkit.integrations.openrlhf import reward_function\n"
        f"reward_func = reward_function({reward!r}, unscored=-9, policy={policy!r})\n"
    )
    spec = importlib.util.spec_from_file_location("reward_func", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    answer = module.reward_func([query], [prompt], [""])
    assert torch.tensor([answer.get("rewards")]).tolist() == torch.tensor([answer.get("scores")]).tolist() == expected
    assert answer["extra_logs"]["unscored"].flatten()[0].item() == 0

    body = {"query": [query], "prompts": [prompt], "labels": [""]}
    with serving(reward, policy=policy) as url:
        assert call(f"{url}/get_reward", body)[1]["rewards"] == expected
    with serving(reward) as url:
        status, message = call(f"{url}/get_reward", body)
        assert status == 400 and "`policy`" in message
        query, prompt = as_openrlhf(tiny.tokenizer(), CHATS[1], " good", "<end>")
        assert call(f"{url}/get_reward", {"query": [query], "prompts": [prompt]})[1]["rewards"] == expected


def test_another_tokenizers_stop_token_is_never_scored_as_text(models):
    reward_func = openrlhf.reward_function(models.classifier(), unscored=-9)
    expected = pytest.approx(rk.load(models.classifier())(["Q"], [" good"]), abs=1e-5)
    assert reward_func(["Q good</s>"], ["Q"], [""])["rewards"].tolist() == expected
    with pytest.raises(rk.InputError, match="`policy`"):
        reward_func(["Q good<|endoftext|>"], ["Q"], [""])


def test_openrlhf_is_given_a_failure_only_as_the_user_chose():
    body = {"query": ["2+2? 4", "2+2? 4"], "prompts": ["2+2?"] * 2, "labels": ["4", ""]}
    with serving("math", unscored=-1) as url:
        answer = {"rewards": [1, -1], "scores": [1, -1], "extra_logs": {"unscored": [0, 1]}}
        assert call(f"{url}/get_reward", body) == (200, answer)
        assert metric(url, 'answers_total{outcome="unscored"}') == 1
        assert call(f"{url}/get_reward", body | {"labels": []})[0] == 400
    with serving("math") as url:
        assert call(f"{url}/get_reward", body)[0] == 422
    with pytest.raises(rk.InputError, match="`policy`"):
        openrlhf.reward_function("json", unscored=0)(["Q{}<|im_end|>"], ["Q"], [""])


class Overlap(evaluate.Metric):
    def _info(self):
        features = {"predictions": datasets.Value("string"), "references": datasets.List(datasets.Value("string"))}
        return evaluate.MetricInfo("", "", features=datasets.Features(features))

    def _compute(self, predictions, references, scale=1):
        [prediction] = predictions
        [reference] = references
        shared = len(set(prediction.split()) & set(reference[0].split()))
        return {"precision": scale * shared / len(prediction.split()), "recall": [shared / len(reference[0].split())]}


def test_a_metric_is_a_reward(tmp_path):
    (folder := tmp_path / "overlap").mkdir()
    (folder / "overlap.py").write_text(f"import datasets\nimport evaluate\n\n{inspect.getsource(Overlap)}")
    reward = rk.load({"type": "metric", "path": str(folder), "key": "precision", "options": {"scale": 2}})
    asked = [("a b c d", "a b"), ("", "a"), ("a", None), ("a", {"no": "text"}), ("4", 4)]
    scores = reward.score([rk.Sample("Q", *row) for row in asked])
    assert [score.value for score in scores] == [1, None, None, None, 2]
    assert scores[0].parts == {"precision": 1, "recall": 1} and "ZeroDivision" in scores[1].reason
    with serving(reward) as url:
        assert rk.load(url).score([rk.Sample("Q", "a", meta={"answer": "a"})])[0].value == 2
    with pytest.raises(rk.ScoringError, match="precision, recall"):
        rk.load(Overlap(keep_in_memory=True))(["Q"], ["a"], ["a"])


def test_a_reward_is_a_metric(models):
    maths = as_metric("math")
    assert maths.compute(predictions=["4", "5", "4"], references=[4, "4", None]) == {
        "reward": 0.5,
        "rewards": [1, 0, None],
        "unscored": 1,
    }
    with pytest.raises(rk.InputError, match="no response"):
        maths.compute(predictions=[], references=[])
    model = as_metric(models.classifier())
    model.add_batch(predictions=[" good"], prompts=[CHATS[1]])
    model.add(prediction=" bad", prompts="Q")
    expected = rk.load(models.classifier())([CHATS[1], "Q"], [" good", " bad"])
    assert model.compute()["rewards"] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(rk.InputError, match="`prompts`"):
        model.compute(predictions=["a"])
    both = evaluate.combine({"first": as_metric("math"), "second": as_metric("exact")})
    results = both.compute(predictions=["4.0"], references=["4"])
    assert json.dumps([results["first_reward"], results["second_reward"]]) == "[1.0, 0.0]"
