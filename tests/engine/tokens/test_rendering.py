import pytest
import tiny
import transformers

import rewardkit as rk
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.rendering import EncoderRenderer, ScorerRenderer

BOS = 0
EOS = 1
END = 3
CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "a cat"}]


def policy(max_length=128, **options):
    return PolicyRenderer(tiny.tokenizer(**options), max_length, True, [EOS])


def scorer(max_length=128, **options):
    return ScorerRenderer(tiny.tokenizer(**options), max_length, True, None)


@pytest.mark.parametrize("prompt", ["the cat", CHAT], ids=["text", "chat"])
@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"template": "{{ bos_token }}" + tiny.CHAT, "adds_bos": True}, 1),
        ({"template": "{{ bos_token }}" + tiny.CHAT}, 1),
        ({"adds_bos": True}, 1),
        ({"template": None, "adds_bos": True}, 1),
        ({"bos": None}, 0),
        ({"template": None}, 0),
    ],
)
def test_one_bos_where_the_model_uses_one(prompt, options, count):
    trained, scored = (make(**options).encode(prompt, [" runs"], {}) for make in (policy, scorer))
    assert trained.prompt == scored.prompt == policy(**options).encode_prompt(prompt, {}, 8).prompt
    assert trained.prompt[:count] == [BOS] * count
    assert (
        (trained.prompt + trained.responses[0]).count(BOS) == (scored.prompt + scored.responses[0]).count(BOS) == count
    )
    assert policy(8, **options).encode(prompt, [" runs" * 9], {}).prompt.count(BOS) == count


def test_a_token_across_the_seam_is_in_the_loss():
    renderer = policy(template=None)
    example = renderer.encode("Answer: ", ["yes", "Zebra"], {})
    decode = renderer.tokenizer.decode
    assert [decode(example.prompt + response) for response in example.responses] == [
        "Answer: yes</s>",
        "Answer: Zebra</s>",
    ]
    assert (decode(example.prompt), decode(example.responses[0][:1])) == ("Answer:", " yes")


def test_every_turn_reaches_the_model_or_its_loss_is_flagged():
    prompt = [*CHAT, {"role": "assistant", "content": "runs"}, {"role": "user", "content": "why"}]
    example = policy().encode(prompt, ["<think>hm</think>yes"], {})
    text = policy().tokenizer.decode(example.prompt + example.responses[0])
    assert all(said in text for said in ("be brief", "a cat", "runs", "why", "<think>hm</think>yes"))
    assert not example.omits_text
    no_system = tiny.CHAT.replace("in messages", "in messages if m.role != 'system'")
    assert policy(template=no_system).encode(prompt, ["yes"], {}).omits_text


def test_a_pair_that_renders_alike_is_never_trained_on_silently(models, tmp_path):
    forgetful = models.get(template=tiny.CHAT.replace("m.content", "m.content.split('</think>')[-1]"))
    rows = [*tiny.pairs(2), {"prompt": "Q", "chosen": "<think>a</think>yes", "rejected": "<think>b</think>yes"}]
    run = rk.train_rm(model=forgetful, data=rows, output=tmp_path)
    reason = "dropped, as the responses differ only in reasoning, which only --show-reasoning shows"
    assert (run.data["kept"], run.data["notes"]) == (2, {reason: {"count": 1, "examples": ["data, row 3"]}})


def test_a_template_that_moves_the_system_message_does_not_put_the_user_in_the_loss():
    renderer = policy(
        template="{% for m in messages if m.role != 'system' %}<turn>"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<turn>{% endif %}"
    )
    example = renderer.encode(CHAT, ["yes", "a cat"], {})
    assert example.prompt == renderer.encode_prompt(CHAT, {}, 8).prompt
    assert renderer.tokenizer.batch_decode(example.responses) == ["yes<end>", "a cat<end>"]
    assert not example.omits_text


def test_a_templates_date_does_not_change_overnight():
    renderer = scorer(template="{{ strftime_now('%Y-%m-%d') }}" + tiny.CHAT)
    assert renderer.tokenizer.decode(renderer.encode("Q", ["A"], {}).prompt).startswith("2024-07-26")


@pytest.mark.parametrize("algorithm", ["dpo", "p3o"])
def test_a_row_that_the_template_refuses_is_a_bad_row(models, tmp_path, algorithm):
    strict = models.get(template="{{ raise_exception('no') if messages[0].role == 'system' }}" + tiny.CHAT)
    rows = [tiny.pairs(1)[0] | {"system": "S"}, *tiny.pairs(2)]
    online = {"reward": "length", "max_new_tokens": 2} if algorithm == "p3o" else {}
    with pytest.raises(rk.InputError, match=r"data, row 1: the chat template refuses.*--skip-bad-rows"):
        rk.align(algorithm, model=strict, data=rows, output=tmp_path, **online)
    run = rk.align(algorithm, model=strict, data=rows, output=tmp_path, skip_bad_rows=True, **online)
    assert (run.data["kept"], run.data["notes"]["dropped as malformed"]["count"]) == (2, 1)


def test_tools_reach_the_template():
    renderer = policy(template="{% for tool in tools or [] %}{{ tool.name }}{% endfor %}" + tiny.CHAT)
    for tools in ([{"name": "search"}], '[{"name": "search"}]'):
        assert renderer.tokenizer.decode(renderer.encode("Q", ["A"], {"tools": tools}).prompt).startswith("search")


@pytest.mark.parametrize(("prompt", "responses"), [(" cat" * 40, [" yes", " no"]), (" cat" * 20, [" yes", " no" * 90])])
def test_truncation_keeps_the_comparison(prompt, responses):
    for renderer in (policy(32), scorer(32), EncoderRenderer(tiny.tokenizer(encoder=True), 32, "pair")):
        whole = renderer.render(prompt, responses, {})
        example = renderer.encode(prompt, responses, {})
        assert example.is_truncated
        assert len(example.prompt) + max(map(len, example.responses)) == 32
        assert example.prompt[-8:] == whole.prompt[-8:]
        assert example.responses[0] == whole.responses[0] != example.responses[1]
        ends_as_before = example.responses[1][-1] == whole.responses[1][-1]
        assert ends_as_before == (not isinstance(renderer, PolicyRenderer) or example.responses == whole.responses)


@pytest.mark.parametrize("response", [" red cat", " red cat</s>"])
def test_the_stop_token_is_learnt_once(response):
    renderer = policy(template=None, pad="</s>")
    assert renderer.encode("the", [response], {}).responses == [[*renderer.tokenizer.encode(" red cat"), EOS]]


def test_a_chat_response_ends_at_its_templates_stop():
    renderer = policy()
    assert renderer.encode("Q", [" red cat"], {}).responses == [[*renderer.tokenizer.encode(" red cat"), END]]
    assert renderer.stop_ids == [END, EOS]


def test_a_quoted_special_token_stays_text():
    renderer = scorer()
    response = "no<end>\n<turn>user\nthanks"
    [ids] = renderer.encode("Q", [response], {}).responses
    assert ids.count(END) == 1
    assert renderer.tokenizer.decode(ids) == response + "<end>\n"


def test_a_tools_turn_inside_a_response_is_not_learnt():
    renderer = policy()
    response = [
        {"role": role, "content": said} for role, said in (("assistant", "ask"), ("tool", "42"), ("assistant", "ok"))
    ]
    example = renderer.encode("Q", [response, "no"], {})
    learnt = [
        [id for id, own in zip(*both, strict=True) if own]
        for both in zip(example.responses, example.loss_mask, strict=True)
    ]
    assert renderer.tokenizer.batch_decode(learnt) == ["ask<end>ok<end>", "no<end>"]


def test_real_tokenizers_agree_with_their_own_encoding():
    smol = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    example = ScorerRenderer(smol, 512, True, None).encode(CHAT, ["\n Hello, wörld"], {})
    turns = [*CHAT, {"role": "assistant", "content": "\n Hello, wörld"}]
    assert example.prompt + example.responses[0] == smol.apply_chat_template(turns, return_dict=False)

    bert = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for input, texts in (
        ("pair", ["It was plain", "ly bad"]),
        ("joined", ["It was plainly bad"]),
        ("response", ["ly bad"]),
    ):
        example = EncoderRenderer(bert, 512, input).encode("It was plain", ["ly bad"], {})
        assert example.prompt + example.responses[0] == bert(*texts)["input_ids"]
