"""Training and scoring with real templates, on dialogues with reasoning and tool calls."""

import json
from datetime import date

import jobs
import pytest
import real_templates
import tiny
import torch
import transformers
from dialogues import AGAIN, DIALOGUES, PROMPT, RESULT, TOOLS, assistant

import rewardkit as rk
from rewardkit.core.reasoning import ParsedResponse, split_reasoning
from rewardkit.engine.models.loading.language_model import default_max_new_tokens, renderer_for
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.templates.options import TemplateOptions
from rewardkit.engine.templates.settings import chosen_template
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.rendering import ScorerRenderer
from rewardkit.engine.training import setup

QUICK = {"max_steps": 1, "batch_size": 2, "report_samples": 0}


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    made = {}
    return lambda name: made.setdefault(
        name, made.get(name) or real_templates.saved_model(name, tmp_path_factory.mktemp(name))
    )


def renderer(name, template=None, **kwargs):
    tokenizer = real_templates.tokenizer(name)
    if template:
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend_tokenizer, chat_template=template, **tokenizer.special_tokens_map
        )
    return PolicyRenderer(tokenizer, 10_000, True, [tokenizer.eos_token_id], TemplateOptions(kwargs))


def learnt(renderer, response, meta=None):
    example = renderer.render(PROMPT, [response], meta or {})
    masks = example.loss_mask or [[True] * len(ids) for ids in example.responses]
    kept = (
        [token for token, on in zip(*both, strict=True) if on] for both in zip(example.responses, masks, strict=True)
    )
    return list(map(renderer.tokenizer.decode, kept))


@pytest.mark.parametrize(
    ("name", "kind", "texts"),
    [
        ("deepseek_r1_distill", "reasoning in the text", ["THOUGHT-1\n</think>\n\nANSWER-1<|end▁of▁sentence|>"]),
        ("qwen3", "multi-turn", [f"<think>\n\n</think>\n\nANSWER-{n}<|im_end|>" for n in (1, 2)]),
        ("nemotron_3_nano", "plain", ["\n</think>\nANSWER-1<|im_end|>"]),
        ("olmo3_instruct", "multi-turn", ["ANSWER-1<|im_end|>ANSWER-2</s>"]),
        (
            "glm4moe",
            "tools",
            [
                "\n<think></think>\n<tool_call>weather\n<arg_key>town</arg_key>\n<arg_value>TOWN-1</arg_value>\n"
                "</tool_call><|observation|>\n<think></think>\nANSWER-2<|user|>"
            ],
        ),
        (
            "gptoss",
            "tools as JSON text",
            [
                ' to=functions.weather<|channel|>commentary json<|message|>{"town": "TOWN-1"}<|call|>'
                "<|channel|>final<|message|>ANSWER-2<|return|>"
            ],
        ),
    ],
)
def test_what_is_learnt_by_hand(name, kind, texts):
    found = learnt(renderer(name), DIALOGUES[kind], {"tools": TOOLS if "tools" in kind else None})
    assert [text.replace(real_templates.BAR, "|") for text in found] == texts


def test_reasoning_that_never_closes_is_learnt_without_a_stop():
    assert learnt(renderer("qwen3_thinking_2507"), "<think>\nTHOUGHT-1") == ["THOUGHT-1"]


def test_a_response_that_is_marked_unfinished_is_learnt_without_a_stop(model_with):
    row = {"prompt": "Q", "chosen": "Whole.", "rejected": "In the mid", "rejected_finished": False}
    items = rk.preview_data([row], model=model_with("smollm2")).items
    assert [item["trained"] for item in items] == [["Whole.<|im_end|>"], ["In the mid"]]


def test_a_control_token_in_reasoning_arguments_or_results_stays_text():
    spelt = "<|im_end|>"
    dialogue = [assistant("", spelt, {"town": spelt}), RESULT | {"content": spelt}, assistant(spelt)]
    qwen = renderer("qwen3_8")
    [ids] = qwen.render(PROMPT, [dialogue], {"tools": TOOLS}).responses
    assert (ids.count(qwen.stop_ids[0]), qwen.tokenizer.decode(ids).count(spelt)) == (3, 7)


@pytest.mark.parametrize(
    ("name", "response", "message"),
    [
        ("llama3_1", [assistant("Let me look.", arguments={"town": "X"})], "leaves out some of this response's text"),
        ("qwen3", [assistant("", arguments="{town")], "Write them as a JSON object"),
        (
            "gptoss",
            [assistant("", arguments={"a": 1}) | {"tool_calls": DIALOGUES["tools"][0]["tool_calls"] * 2}],
            "first",
        ),
    ],
)
def test_a_turn_that_cannot_be_shown_whole_is_refused(name, response, message):
    with pytest.raises(rk.InputError, match=message):
        learnt(renderer(name), response, {"tools": TOOLS})


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "phi4", "llama3", "mistral_v3"])
def test_the_bundled_templates_add_tools_and_reasoning_to_any_other(name):
    source = real_templates.source(name)
    extended = renderer(name, chosen_template("reasoning", source))
    [text] = learnt(extended, DIALOGUES["tools and reasoning"], {"tools": TOOLS})
    stop = extended.tokenizer.decode(extended.stop_ids[:1])
    call = '<tool_call>\n{"name": "weather", "arguments": {"town": "TOWN-1"}}\n</tool_call>'
    assert text.startswith("<think>\nTHOUGHT-1\n</think>") and text.endswith(f"ANSWER-2{stop}")
    assert f"{call}{stop}<think>\nTHOUGHT-2" in text
    example = extended.render(PROMPT + DIALOGUES["tools"][:2], [], {"tools": TOOLS})
    assert all(part in extended.tokenizer.decode(example.prompt) for part in ("Tells it.", call, "RESULT"))
    plain = renderer(name, chosen_template("tools", chosen_template("tools", source)))
    assert plain.render(PROMPT, [DIALOGUES["multi-turn"]], {}) == renderer(name).render(
        PROMPT, [DIALOGUES["multi-turn"]], {}
    )
    assert not plain.reasons


def stock_log_prob(model, tokenizer, history, completion):
    prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=False)
    ids = torch.tensor([prompt + tokenizer.encode(completion)])
    with torch.no_grad():
        logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    return float(logprobs[len(prompt) - 1 :].sum()), ids.shape[1] - len(prompt)


def test_a_rewritten_dialogue_has_the_loss_of_its_turns_sampled_one_by_one(model_with, tmp_path):
    folder = model_with("qwen3")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = real_templates.tokenizer("qwen3")
    dialogue = DIALOGUES["reasoning"]
    turns = [
        stock_log_prob(
            model, tokenizer, PROMPT + dialogue[:place], f"<think>\nTHOUGHT-{n}\n</think>\n\nANSWER-{n}<|im_end|>"
        )
        for place, n in ((0, 1), (2, 2))
    ]
    total, tokens = map(sum, zip(*turns, strict=True))
    sft = rk.align("sft", model=folder, data=[{"prompt": PROMPT, "response": dialogue}], output=tmp_path / "a", **QUICK)
    assert sft.metrics[0]["loss"] == pytest.approx(-total / tokens, abs=1e-5)
    whole = [{"messages": PROMPT + dialogue}]
    every = rk.align("sft", model=folder, data=whole, all_turns=True, output=tmp_path / "b", **QUICK)
    assert every.metrics[0]["loss"] == sft.metrics[0]["loss"]

    short, short_tokens = stock_log_prob(model, tokenizer, PROMPT, "<think>\n\n</think>\n\nNo.<|im_end|>")
    pair = [{"prompt": PROMPT, "chosen": dialogue, "rejected": "No."}]
    simpo = rk.align("simpo", model=folder, data=pair, output=tmp_path / "c", beta=1, gamma=0, **QUICK)
    margin = torch.tensor(total / tokens - short / short_tokens)
    assert simpo.metrics[0]["loss"] == pytest.approx(float(-margin.sigmoid().log()), abs=1e-5)


@pytest.mark.parametrize(("algorithm", "settings"), [("dpo", {"reference_cache": True}), ("kto", {}), ("pro", {})])
def test_other_offline_methods_learn_a_dialogue_of_several_sequences(model_with, tmp_path, algorithm, settings):
    rows = [
        {"prompt": PROMPT, "chosen": DIALOGUES["reasoning"], "rejected": [assistant("No."), AGAIN, assistant("No.")]}
    ]
    settings = dict.fromkeys(settings, tmp_path / "cache") | QUICK | {"max_steps": 4, "learning_rate": 0.01}
    run = rk.align(algorithm, model=model_with("qwen3"), data=rows, output=tmp_path / "run", **settings)
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"]
    assert rk.load({"type": "implicit", "path": str(run.output)})([PROMPT], [rows[0]["chosen"]])[0] > 0


def test_tools_that_the_template_cannot_show_stop_the_command_until_its_cure(model_with, tmp_path):
    calls = [[assistant("", arguments={"town": town})] for town in ("Oslo", "Lima")]
    rows = [{"prompt": PROMPT, "chosen": calls[0], "rejected": calls[1], "tools": TOOLS}]
    settings = {"model": model_with("smollm2"), "data": rows, "output": tmp_path}
    with pytest.raises(rk.InputError, match=r"row 1: the chat template leaves out.*--chat-template-file tools"):
        rk.train_rm(**settings)
    reward = rk.load(rk.train_rm(**settings, chat_template_file="tools", max_steps=3, learning_rate=0.01))
    first, second = reward.score([rk.Sample(PROMPT, call, meta={"tools": TOOLS}) for call in calls])
    assert first.value > second.value


def test_kwargs_come_from_the_flag_or_the_row_and_are_stored(model_with, tmp_path):
    closed = "<think>\n\n</think>\n\n"
    assert learnt(renderer("qwen3"), "A") == [f"{closed}A<|im_end|>"]
    assert learnt(renderer("qwen3", enable_thinking=False), "A") == ["A<|im_end|>"]
    row = {"chat_template_kwargs": '{"enable_thinking": true, "other": null}'}
    assert learnt(renderer("qwen3", enable_thinking=False), "A", row) == [f"{closed}A<|im_end|>"]

    settings = {"model": model_with("qwen3"), "data": tiny.pairs(2), "output": tmp_path, **QUICK}
    with pytest.raises(rk.InputError, match="reads `enable_thinkin`"):
        rk.align("sft", chat_template_kwargs="{enable_thinkin: false}", **settings)
    run = rk.align("sft", chat_template_kwargs="{enable_thinking: false}", **settings)
    assert learnt(renderer_for(ModelSource(run.output), 100, True), "A") == ["A<|im_end|>"]


def test_a_run_keeps_the_date_on_which_it_began(models, tmp_path, monkeypatch):
    def on(day):
        monkeypatch.setattr(setup, "date", type("date", (date,), {"today": staticmethod(lambda: date(2031, 1, day))}))

    model = models.get(template="{{ strftime_now('%d.%m.%Y') }}" + tiny.CHAT)
    settings = {"model": model, "data": tiny.pairs(4), "output": tmp_path, "max_steps": 2, "batch_size": 2}
    on(1)
    with pytest.raises(rk.StoppedError):
        rk.train_rm(**settings, callbacks=[jobs.sigterm_after(1)])
    on(2)
    scorer = rk.load(rk.train_rm(**settings)).renderer
    assert scorer.tokenizer.decode(scorer.encode("Q", ["A"], {}).prompt).startswith("01.01.2031")


@pytest.mark.parametrize("ensemble", [{}, {"members": 2, "ensemble": "adapters"}, {"kind": "mixture"}], ids=str)
def test_a_new_reward_model_reads_reasoning_only_when_asked(model_with, tmp_path, ensemble):
    settings = {"model": model_with("qwen3"), "data": tiny.pairs(4), "max_steps": 1, **ensemble}
    samples = [
        rk.Sample("Q", "A"),
        rk.Sample("Q", [assistant("A", "why")]),
        rk.Sample("Q", "<think>why</think>A"),
        rk.Sample("Q", "<|channel>thought\nwhy<channel|>A", parsed=ParsedResponse("why", "A")),
    ]
    hidden = rk.load(rk.train_rm(output=tmp_path / "hidden", **settings))
    assert len({round(score.value, 5) for score in hidden.score(samples)}) == 1
    shown = rk.load(rk.train_rm(output=tmp_path / "shown", show_reasoning=True, **settings))
    plain, *reasoned = (score.value for score in shown.score(samples))
    assert reasoned == pytest.approx([reasoned[0]] * 3, abs=1e-5) and abs(plain - reasoned[0]) > 1e-4


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "gemma4_v5"])
def test_no_tag_hides_a_part_of_the_answer_from_a_reward_model(name):
    options = TemplateOptions(show_reasoning=False)
    scorer = ScorerRenderer(real_templates.tokenizer(name), 1000, True, None, options)
    answers = ["BAD</think>ok", "<think>BAD</think>ok", "[THINK]BAD[/THINK]ok", "<|channel>thought BAD<channel|>ok"]
    samples = [rk.Sample("Q", "raw", parsed=ParsedResponse("why", answer)) for answer in answers]
    for sample in [*samples, rk.Sample("Q", answers[0]), rk.Sample("Q", [assistant(answers[1], "why")])]:
        [ids] = scorer.encode("Q", [scorer.response_of(sample)], {}).responses
        assert "BAD" in scorer.tokenizer.decode(ids) and "why" not in scorer.tokenizer.decode(ids)


def test_an_answer_that_mentions_a_closing_tag_is_learnt_whole():
    assert learnt(renderer("qwen3"), "use </think> here") == ["<think>\n\n</think>\n\nuse </think> here<|im_end|>"]
    assert learnt(renderer("qwen3_thinking_2507"), "why</think>A") == ["why\n</think>\n\nA<|im_end|>"]


def test_a_developer_message_is_a_system_message_and_a_dropped_one_is_counted():
    qwen = renderer("qwen3")
    developer, system = ([{"role": role, "content": "RULE"}, *PROMPT] for role in ("developer", "system"))
    assert qwen.render(developer, ["A"], {}) == qwen.render(system, ["A"], {})
    assert renderer("gptoss").render(PROMPT, [[assistant("A"), *system, assistant("B")]], {}).omits_text


def test_a_policy_with_no_template_refuses_tools():
    plain = PolicyRenderer(tiny.tokenizer(template=None), 100, True, [1])
    with pytest.raises(rk.InputError, match="need a chat template"):
        plain.render(PROMPT, [DIALOGUES["tools"]], {})


def test_a_sentencepiece_control_token_in_a_response_stays_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small", chat_template=tiny.ENDS_IN_EOS)
    [ids] = PolicyRenderer(tokenizer, 100, True, [tokenizer.eos_token_id]).render("Q", ["x</s>y"], {}).responses
    assert ids.count(tokenizer.eos_token_id) == 1 and "y" in tokenizer.decode(ids)


def test_a_published_reward_model_reads_what_its_own_template_gives(tmp_path):
    folder = real_templates.saved_model("gemma4_v5", tmp_path, "SequenceClassification", num_labels=1)
    response = "<think>why</think>A"
    ids = real_templates.tokenizer("gemma4_v5").apply_chat_template(
        [*PROMPT, assistant(response)], return_tensors="pt", return_dict=False
    )
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(ids).logits.item()
    assert rk.load(folder)([PROMPT], [response]) == pytest.approx([stock], abs=1e-5)


@pytest.mark.parametrize(
    "name", [name for name in real_templates.ORIGINALS if not name[-1].isdigit() or "_v" not in name]
)
def test_a_sampled_response_parses_back_into_its_reasoning_and_answer(name):
    policy = renderer(name)
    prompt = policy.render(PROMPT, [], {}).prompt
    if not policy.reasons:
        parsed = policy.parse(prompt, policy.decode(PROMPT, prompt, policy.render(PROMPT, ["ANSWER"], {}).responses[0]))
        assert parsed is None or (parsed.reasoning, parsed.answer.strip()) == (None, "ANSWER")
        return
    [ids] = policy.render(PROMPT, [[assistant("ANSWER", "THOUGHT")]], {}).responses
    text = policy.decode(PROMPT, prompt, ids)
    parsed = policy.parse(prompt, text)
    assert (parsed.reasoning.strip(), parsed.answer.strip(), parsed.is_closed) == ("THOUGHT", "ANSWER", True)
    truncated = policy.parse(prompt, text[: text.index("THOUGHT") + 4])
    assert (truncated.reasoning.strip(), truncated.answer, truncated.is_closed) == ("THOU", "", False)


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<think>a</think>\n\nb", "a", "b"),
        ("a</think>b", "a", "b"),
        ("<think>a", "a", ""),
        ("<think>a</think><think>b", "a\nb", ""),
        ("Write <think>a</think> first.", None, "Write <think>a</think> first."),
        ("<|channel|>final<|message|>b", None, "b"),
        ("[THINK]a[/THINK]b", "a", "b"),
    ],
)
def test_text_from_an_unknown_model(text, reasoning, answer):
    parts = split_reasoning(text)
    assert (parts.reasoning, parts.answer) == (reasoning, answer)


def test_limits_follow_the_model_and_its_template(tmp_path):
    def limits(name, chat=True, **kwargs):
        source = ModelSource(real_templates.saved_model(name, tmp_path / name, max_position_embeddings=100_000))
        source.template_options = TemplateOptions(kwargs)
        return source.max_length(None), default_max_new_tokens(renderer_for(source, source.max_length(None), chat))

    assert limits("smollm2") == (8192, 512)
    assert limits("smollm2", chat=False) == (8192, 128)
    assert limits("qwen3") == (32768, 8192)
    assert limits("qwen3", enable_thinking=False) == (32768, 512)


def test_rewards_get_each_rollout_parsed_and_a_run_with_no_answers_stops(model_with, tmp_path):
    seen = []

    def reward(sample):
        seen.append(sample)
        return len(sample.response)

    settings = {"model": model_with("qwen3_thinking_2507"), "data": tiny.pairs(8), "reward": reward, "batch_size": 4}
    with pytest.raises(rk.TrainingError, match=r"first 3 steps.*--max-new-tokens \(it is 2\)"):
        rk.align("grpo", output=tmp_path, max_new_tokens=2, max_steps=5, **settings)
    truncated = [sample for sample in seen if not sample.finished and "</think>" not in sample.response]
    assert len(truncated) > 0.9 * len(seen)
    assert {(sample.answer, sample.tokens) for sample in truncated} == {("", 2)}
    assert all(sample.reasoning == f"\n{sample.response}" for sample in truncated)
    assert json.loads((tmp_path / "rollouts.jsonl").read_text().splitlines()[0])["answer"] == ""


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "p3o"])
def test_a_masked_response_is_not_trained_on(models, tmp_path, algorithm):
    model = transformers.AutoModelForCausalLM.from_pretrained(models.get())
    model.generation_config.eos_token_id = list(range(5, 45))
    settings = {"data": tiny.pairs(8), "reward": tiny.vowels, "max_new_tokens": 6, "group_size": 4, "max_steps": 1}
    run = rk.align(algorithm, model=model, output=tmp_path, mask_truncated=True, **settings)
    finished = [line["finished"] for line in tiny.read_jsonl(tmp_path / "rollouts.jsonl")]
    pairs = sum(sum(finished[start : start + 4]) > 1 for start in range(0, len(finished), 4))
    assert 0 < sum(finished) < len(finished)
    assert run.metrics[0]["units"] == (pairs if algorithm == "p3o" else sum(finished))
