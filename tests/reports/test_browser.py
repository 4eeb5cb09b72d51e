"""Reports in a real browser."""

import pytest

import rewardkit as rk

pytestmark = pytest.mark.slow

ATTACK = "<script>document.title='broken'</script><img src=x.png>{{ 7*7 }}"
ROWS = [
    {"prompt": "apples", "chosen": ATTACK, "rejected": "one two three four five six", "subset": '"><i>$x^$'},
    {"prompt": "pears", "chosen": "a", "rejected": "b", "subset": "fruit"},
    {"prompt": "plums", "chosen": "a", "rejected": "b c", "subset": "fruit"},
    {"prompt": "figs", "chosen": "a b", "rejected": "c", "subset": "fruit"},
]


@pytest.fixture
def opened(tab):
    """Opens a result's report."""

    def open(result):
        tab.goto((result.output / "report.html").as_uri())
        is_embedded = "image => image.naturalWidth > 0 && image.src.startsWith('data:')"
        assert all(tab.evaluate(f"[...document.images].map({is_embedded})"))
        assert (tab.locator("script").count(), tab.locator("i").count()) == (1, 0)
        assert ATTACK in tab.locator("tbody tr", has_text="apples").inner_text()
        return tab

    return open


def visible(page):
    return [text.split()[0] for text in page.locator(".searchable tbody tr:visible td:nth-child(3)").all_inner_texts()]


def test_mistakes_can_be_searched_and_filtered(opened, tmp_path):
    page = opened(rk.evaluate("length", ROWS, tmp_path))
    assert visible(page) == ["apples", "plums", "pears"]
    page.get_by_label("Search").fill("PLUMS")
    assert (visible(page), page.locator("output").inner_text()) == (["plums"], "1 of 3")
    page.get_by_label("Search").fill("")
    page.get_by_label("Subset").select_option(label="fruit")
    assert visible(page) == ["plums", "pears"]
    page.get_by_label("Kind").select_option(label="tie")
    assert visible(page) == ["pears"]


def test_a_comparison_can_be_filtered_by_the_best_reward(opened, tmp_path):
    results = [
        rk.evaluate(sign * rk.load("length"), ROWS, name=name) for sign, name in ((1, "<i>long"), (-1, "_short"))
    ]
    page = opened(rk.compare(results, tmp_path))
    page.get_by_label("Best").select_option(label="<i>long")
    assert visible(page) == ["figs"]


def test_a_win_rate_report_can_be_filtered_by_outcome(opened, tmp_path):
    ours, theirs = (
        [{"prompt": row["prompt"], "response": row[side]} for row in ROWS] for side in ("chosen", "rejected")
    )
    page = opened(rk.winrate("length", replies=ours, baseline_replies=theirs, output=tmp_path))
    page.get_by_label("Outcome").select_option(label="loss")
    assert page.locator("output").inner_text() == "2 of 4"
