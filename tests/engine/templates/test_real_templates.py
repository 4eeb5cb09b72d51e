"""Every chat template that TRL ships renders each dialogue rightly, or refuses it with the cause.

The oracles are the template's own generation prompt, and the text that TRL's training variant marks for the loss.
`python tests/engine/templates/test_real_templates.py` prints the counts.
"""

import json
import re
from collections import Counter
from datetime import date
from itertools import groupby

import pytest
import real_templates
from dialogues import DIALOGUES, PROMPT, TOOLS
from transformers.utils.chat_template_utils import render_jinja_template

import rewardkit as rk
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer

DATE = date(2024, 7, 26)


CAUSES = {
    "no tools": "leaves out (the tools' definitions|tool calls|tool results).*--chat-template-file tools",
    "no reasoning": "leaves out reasoning.*--chat-template-file reasoning",
    "reasoning is off": "rules that out.*--chat-template-kwargs '{(enable_)?thinking: true}'",
}
OTHER_STOPS = {"glm": ("<|user|>", "<|observation|>"), "olm": ("<|im_end|>", "</s>")}
MARKERS = re.compile(r"(?:QUESTION|ANSWER|THOUGHT|TOWN)-\d|RESULT")


def stock(name, messages, tools, kwargs, **options):
    """The template's own rendering, with content and arguments in the first form that it shows."""
    tokenizer = real_templates.tokenizer(name.removesuffix("_training"))
    for as_parts, as_text in ((False, False), (False, True), (True, False)):
        written = json.loads(json.dumps(messages))
        for message in written:
            message["content"] = [{"type": "text", "text": message["content"]}] if as_parts else message["content"]
            for function in (call["function"] for call in message.get("tool_calls", ())):
                arguments = function["arguments"]
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                function["arguments"] = json.dumps(arguments) if as_text else arguments
        source = re.sub(
            r"strftime_now\(.(.*?).\)", lambda call: repr(DATE.strftime(call[1])), real_templates.source(name)
        )
        try:
            texts, spans = render_jinja_template(
                [written], tools, chat_template=source, **tokenizer.special_tokens_map, **kwargs, **options
            )
        except Exception:
            continue
        if "QUESTION-1" in texts[0]:
            return texts[0], spans and spans[0]
    return None, None


def trained_turns(name, dialogue, tools, kwargs):
    """For each run of tokens with loss: the text before it, its own text, and its last token."""
    tokenizer = real_templates.tokenizer(name)
    renderer = PolicyRenderer(tokenizer, 10_000, True, [tokenizer.eos_token_id])
    example = renderer.render(PROMPT, [dialogue], {"tools": tools, "chat_template_kwargs": kwargs})
    for place, response in enumerate(example.responses):
        ids = example.prompt + response
        mask = [False] * len(example.prompt) + (
            example.loss_mask[place] if example.loss_mask else [True] * len(response)
        )
        for is_trained, run in groupby(range(len(ids)), mask.__getitem__):
            if is_trained:
                places = list(run)
                before = tokenizer.decode(ids[: places[0]])
                own = ids[places[0] : places[-1] + 1]
                assert [token in renderer.stop_ids for token in own] == [False] * (len(own) - 1) + [True]
                yield before, tokenizer.decode(own[:-1]), tokenizer.decode(own[-1:])


def bare(text):
    """TRL's variants differ from what a model samples in blanks, and in where the tags of reasoning stand."""
    return re.sub(r"\s|</?think>|<\|channel>thought|<channel\|>", "", text)


def check(name, kind, kwargs):
    dialogue = DIALOGUES[kind]
    tools = TOOLS if "tools" in kind else None
    turns = list(trained_turns(name, dialogue, tools, kwargs))
    places = [place for place, message in enumerate(dialogue) if message["role"] == "assistant"]
    for place, (before, text, stop) in zip(places, turns, strict=True):
        history = PROMPT + dialogue[:place]
        prompt, _ = stock(name, history, tools, kwargs, add_generation_prompt=True)
        assert before == prompt
        assert sorted(MARKERS.findall(text)) == sorted(MARKERS.findall(json.dumps(dialogue[place])))
        assert "\\" not in text  # arguments that were encoded twice
        since_history = MARKERS.split(before)[-1] + text
        assert since_history.count("<think>") <= since_history.count("</think>") <= 1
        variant = f"{name}_training"
        if variant in real_templates.NAMES:
            messages = [*history, dialogue[place]]
            rendered, spans = stock(variant, messages, tools, kwargs, return_assistant_tokens_mask=True)
            marked = rendered[slice(*spans[-1])]
            # Where the variant drops reasoning, or keeps another family's tags as text, it is no oracle.
            has_foreign_tags = "<think>" in marked and "think>" not in before + text
            if MARKERS.findall(marked) == MARKERS.findall(text) and not has_foreign_tags:
                assert bare(text) in bare(marked)
                # GLM's stop opens the next turn. OLMo 3 has one for inner turns and one for the last.
                assert stop in marked or stop in OTHER_STOPS.get(name[:3], ())
                yield "checked against TRL"


def outcome(name, kind):
    """What became of a dialogue. Where reasoning is off, it is tried again as the message says."""
    try:
        return ["right", *set(check(name, kind, {}))]
    except rk.InputError as error:
        [cause] = [cause for cause, pattern in CAUSES.items() if re.search(pattern, str(error))]
        if cause != "reasoning is off":
            assert_truly_lacks(name, cause)
            return [f"refused: {cause}"]
        switch = re.search(r"{(\w+): true}", str(error))[1]
    try:
        return ["right with reasoning turned on", *set(check(name, kind, {switch: True}))]
    except rk.InputError as error:
        assert re.search(CAUSES["no tools"], str(error))
        return ["refused: no tools"]


def assert_truly_lacks(name, cause):
    if cause == "no reasoning":
        text, _ = stock(name, PROMPT + DIALOGUES["reasoning"][:1], None, {})
        assert "THOUGHT" not in text and "think>" not in real_templates.source(name)
    else:
        text, _ = stock(name, PROMPT + DIALOGUES["tools"], TOOLS, {})
        assert text is None or not all(part in text for part in ("Tells it", "TOWN-1", "RESULT"))


@pytest.mark.slow
@pytest.mark.parametrize("name", real_templates.ORIGINALS)
def test_each_dialogue_is_right_or_refused_with_its_cause(name):
    outcomes = {kind: outcome(name, kind)[0] for kind in DIALOGUES}
    assert outcomes["plain"] == outcomes["multi-turn"] == "right"


@pytest.mark.parametrize("name", sorted(set(real_templates.NAMES) - set(real_templates.ORIGINALS)))
def test_a_training_variant_serves_as_a_template_too(name):
    assert [outcome(name, kind)[0] for kind in ("plain", "multi-turn")] == ["right", "right"]


if __name__ == "__main__":
    for kind in DIALOGUES:
        counts = Counter(label for name in real_templates.ORIGINALS for label in outcome(name, kind))
        print(f"{kind} ({len(real_templates.ORIGINALS)} templates): {dict(counts)}")
