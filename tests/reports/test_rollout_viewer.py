"""The rollout viewer in a real browser."""

import json

import pytest
import tiny

import rewardkit as rk
from rewardkit.reports.page import page
from rewardkit.reports.rollouts.sample import sample_rollouts

pytestmark = pytest.mark.slow

MARKUP = "</script><!--<script>document.title='broken'</script><i><img src=x.png>{{ 7*7 }}"


def line(response, reward=1.0, step=1, split="train", **fields):
    return {"step": step, "split": split, "prompt": "fruit?", "response": response, "reward": reward, **fields}


def call(name, **arguments):
    return {"id": "call_0", "type": "function", "function": {"name": name, "arguments": arguments}}


LINES = [
    line("quince", 0.25, step=0, split="held-out"),
    line("apple", 2.0),
    line("pear (ripe)", 10.0, critique="Juicy."),
    line("plum", None, reason="the judge timed out"),
    line("fig", -1.0, finished=False),
    line("lime", 0.0, step=2),
]
EPISODE = [
    {"role": "assistant", "content": "", "reasoning_content": "Add.", "tool_calls": [call("sum", terms=[1, 2])]},
    {"role": "tool", "content": "3", "name": "sum", "tool_call_id": "call_0"},
    {"role": "assistant", "content": "It is 3."},
]


@pytest.fixture
def viewer(tab, tmp_path):
    def open(lines):
        log = tmp_path / "rollouts.jsonl"
        log.write_text("".join(json.dumps(line) + "\n" for line in lines))
        report = tmp_path / "report.html"
        html = page("run", [], warnings=[], plots={}, settings={}, rollouts=sample_rollouts(log, {}))
        report.write_text(html, encoding="utf-8")
        tab.goto(report.as_uri())
        return tab

    return open


def texts(tab, selector):
    return tab.locator(f"#rollouts {selector}").all_text_contents()


def listed(tab):
    return [text.split()[0] for text in texts(tab, "td.response")]


def press(tab, name):
    tab.get_by_role("button", name=name).click()


def test_search_finds_every_word_in_prompts_responses_and_critiques(viewer):
    tab = viewer(LINES)
    tab.get_by_label("Search").fill("JUICY (ripe fruit?")
    assert (listed(tab), texts(tab, "output")) == (["pear"], ["1 of 6"])
    assert texts(tab, "mark") == ["fruit?", "Juicy", "(ripe"]
    tab.get_by_label("Search").fill("juicy apple")
    assert (listed(tab), texts(tab, "article")) == ([], [])
    assert tab.get_by_text("No rollout on this page matches").is_visible()


def test_rollouts_sort_by_step_and_by_reward_with_the_unscored_last(viewer):
    tab = viewer(LINES)
    assert listed(tab) == ["lime", "apple", "pear", "plum", "fig", "quince"]
    for order, responses in {
        "earliest step": ["quince", "apple", "pear", "plum", "fig", "lime"],
        "highest reward": ["pear", "apple", "quince", "lime", "fig", "plum"],
        "lowest reward": ["fig", "lime", "quince", "apple", "pear", "plum"],
    }.items():
        tab.get_by_label("Sort").select_option(order)
        assert listed(tab) == responses


def test_filters_combine(viewer):
    tab = viewer(LINES)
    tab.get_by_label("Split").select_option("train")
    assert listed(tab) == ["lime", "apple", "pear", "plum", "fig"]
    tab.locator("select[name=step]").select_option("1")
    assert listed(tab) == ["apple", "pear", "plum", "fig"]
    tab.get_by_label("Ending").select_option("truncated")
    assert listed(tab) == ["fig"]


def test_a_group_is_compared_side_by_side_from_its_best_reward_down(viewer):
    tab = viewer(LINES)
    tab.get_by_role("cell", name="apple").click()
    press(tab, "#4")
    assert texts(tab, "article .text") == ["apple", "fig"]
    press(tab, "Compare all 4")
    assert texts(tab, "article .text") == ["pear (ripe)", "apple", "fig", "plum"]
    boxes = [transcript.bounding_box() for transcript in tab.locator(".transcript").all()]
    assert (len({box["x"] for box in boxes}), len({box["y"] for box in boxes})) == (4, 1)
    press(tab, "Compare all 4")
    assert texts(tab, "article .text") == ["apple"]


def test_a_reward_is_shown_with_its_parts_spans_reason_and_critique(viewer):
    score = {"parts": {"format": 0.5, "judge": None}, "spans": [[2, 5, -1]], "reason": "close", "critique": "Terse."}
    tab = viewer([line("😀 one two", 0.75, **score)])
    assert texts(tab, "h4") == ["#1 · reward 0.75"]
    assert texts(tab, "dd > div") == ["0.5  format", "none  judge", "-1  one"]
    assert texts(tab, "dd")[-2:] == ["close", "Terse."]


def test_only_what_the_policy_wrote_is_marked_as_trained(viewer):
    prompt = [{"role": "assistant", "content": "An example."}, {"role": "user", "content": "1 + 2?"}]
    opening = [{"role": "assistant", "content": "Welcome."}]
    sequences = [["<user>1 + 2?", "sum(1, 2)<end>", "<tool>3", "It is 3.<end>"], ["", "Again."]]
    tab = viewer([line(EPISODE, prompt=prompt, opening=opening, sequences=sequences)])
    assert texts(tab, ".text .trained") == ["Add.", "terms: [1, 2]", "It is 3."]
    assert texts(tab, ".transcript .text")[0] == "Welcome."
    press(tab, "Exact tokens")
    assert texts(tab, ".text .trained") == ["sum(1, 2)<end>", "It is 3.<end>", "Again."]
    assert texts(tab, ".transcript .text") == ["".join(sequence) for sequence in sequences]


@pytest.mark.parametrize(
    ("fields", "explanation"), [({"split": "held-out"}, "held out"), ({"reward": None}, "no reward")]
)
def test_nothing_is_called_trained_in_a_rollout_that_was_left_out(viewer, fields, explanation):
    tab = viewer([line(EPISODE, sequences=[["<user>", "It is 3."]], **fields)])
    for view in ("Messages", "Exact tokens"):
        press(tab, view)
        assert texts(tab, ".text .written")[-1] == "It is 3."
        assert explanation in texts(tab, ".legend")[0]
        assert not texts(tab, ".trained")
        assert "trained" not in tab.locator("#rollouts").inner_text().lower()


def test_an_episode_that_failed_before_its_first_turn_can_be_read(viewer):
    tab = viewer([line([], None, ending="failed", reason="no sandbox", sequences=[])])
    assert texts(tab, ".transcript") == ["The response is empty."]
    assert (texts(tab, "article .badge"), texts(tab, "dd")) == (["failed"], ["no sandbox"])


def test_markup_and_lone_surrogates_stay_text(viewer):
    response = [{"role": "assistant", "content": MARKUP + "\ud800", "tool_calls": [call(MARKUP, code=MARKUP)]}]
    tab = viewer([line(response, prompt=MARKUP, parts={MARKUP: 1}, critique=MARKUP, sequences=[[MARKUP, MARKUP]])])
    assert texts(tab, ".detail")[0].count(MARKUP) == 6
    press(tab, "Exact tokens")
    assert texts(tab, ".text .trained") == [MARKUP]
    assert (tab.title(), tab.locator("i, img").count(), tab.locator("script").count()) == ("run", 0, 2)


def test_what_is_left_out_of_a_giant_rollout_is_shown_and_not_marked(viewer):
    response = [{"role": "assistant", "content": "start" + "x" * 99_992 + "end"}]
    response += [{"role": "user", "content": "more"}] * 499
    tab = viewer([line(response, turn_rewards=[0] * 410, sequences=[["context", "policy"] * 250])])
    assert texts(tab, ".omitted") == ["10 turns left out", "80,000 characters left out", "100 messages left out"]
    assert [text.strip("x") for text in texts(tab, ".text .trained")] == ["start", "end"]
    press(tab, "Exact tokens")
    assert texts(tab, ".text .trained") == ["policy"] * 200


def test_a_long_list_is_reached_by_arrow_keys_and_by_scrolling(viewer):
    tab = viewer([line(f"r{index}", group=index) for index in range(150)])
    tab.get_by_role("cell", name="r59", exact=True).click()
    for key in ("ArrowDown", "ArrowDown", "ArrowUp"):
        tab.keyboard.press(key)
    assert texts(tab, "article .text") == ["r60"]
    tab.get_by_role("cell", name="r119", exact=True).click()
    tab.get_by_role("cell", name="r149", exact=True).click()
    assert texts(tab, "article .text") == ["r149"]


def test_a_comparison_does_not_widen_a_narrow_page(viewer):
    tab = viewer([line("x" * 500, prompt="y" * 500, critique="z" * 500)] * 8)
    tab.set_viewport_size({"width": 360, "height": 700})
    press(tab, "Compare all 8")
    assert tab.evaluate("document.documentElement.scrollWidth") == 360


def test_a_large_group_wraps_so_that_no_response_is_out_of_sight(viewer):
    tab = viewer([line(f"r{index}") for index in range(8)])
    tab.set_viewport_size({"width": 1000, "height": 700})
    press(tab, "Compare all 8")
    boxes = [card.bounding_box() for card in tab.locator("#rollouts article").all()]
    assert len(boxes) == 8
    assert all(box["x"] + box["width"] <= 1000 for box in boxes)
    assert boxes[0]["y"] == boxes[1]["y"] < boxes[-1]["y"]


def test_an_online_run_reports_its_rollouts(tab, models, tmp_path):
    prompts = [{"prompt": row["prompt"]} for row in tiny.pairs(8)]
    settings = {"max_steps": 2, "batch_size": 2, "group_size": 4, "max_new_tokens": 4, "mask_truncated": True}
    data = {"data": prompts[:6], "eval_data": prompts[6:]}
    run = rk.align("grpo", model=models.get(), reward=tiny.vowels, output=tmp_path, **data, **settings)
    lines = tiny.read_jsonl(run.output / "rollouts.jsonl")
    tab.goto((run.output / "report.html").as_uri())
    assert tab.get_by_text(f"Showing all {len(lines)} rollouts").is_visible()
    assert sorted(texts(tab, "td.response")) == sorted(line["response"] for line in lines)
    tab.get_by_label("Split").select_option("train")
    tab.get_by_label("Ending").select_option("truncated")
    assert "mask_truncated is set" in texts(tab, ".legend")[0]
    press(tab, "Compare all 4")
    assert tab.locator("article").count() == 4
