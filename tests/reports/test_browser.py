"""Reports in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import rewardkit as rk

ATTACK = "<script>document.title='broken'</script><img src=x.png>{{ 7*7 }}"
ROWS = [
    {"prompt": "apples", "chosen": ATTACK, "rejected": "one two three four five six", "subset": '"><i>$x^$'},
    {"prompt": "pears", "chosen": "a", "rejected": "b", "subset": "fruit"},
    {"prompt": "plums", "chosen": "a", "rejected": "b c", "subset": "fruit"},
    {"prompt": "figs", "chosen": "a b", "rejected": "c", "subset": "fruit"},
]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def opened(browser):
    """Opens a result's report. Afterwards there must have been no error, and no request but for the page itself."""
    page = browser.new_page()
    faults = []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("request", lambda it: it.url.startswith("data:") or it.is_navigation_request() or faults.append(it.url))

    def open(result):
        page.goto((result.output / "report.html").as_uri())
        assert (
            page.evaluate("[...document.images].map(it => it.naturalWidth > 0 && it.src.startsWith('data:'))").count(
                False
            )
            == 0
        )
        assert (page.locator("script").count(), page.locator("i").count()) == (1, 0)
        assert ATTACK in page.locator("tbody tr", has_text="apples").inner_text()
        return page

    yield open
    page.close()
    assert not faults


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


def test_a_comparison(opened, tmp_path):
    results = [
        rk.evaluate(sign * rk.load("length"), ROWS, name=name) for sign, name in ((1, "<i>long"), (-1, "_short"))
    ]
    page = opened(rk.compare(results, tmp_path))
    page.get_by_label("Best").select_option(label="<i>long")
    assert visible(page) == ["figs"]


def test_a_win_rate(opened, tmp_path):
    ours, theirs = ([{"prompt": row["prompt"], "response": row[it]} for row in ROWS] for it in ("chosen", "rejected"))
    page = opened(rk.winrate("length", replies=ours, baseline_replies=theirs, output=tmp_path))
    page.get_by_label("Outcome").select_option(label="loss")
    assert page.locator("output").inner_text() == "2 of 4"
