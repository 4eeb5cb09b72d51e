"""The number of calls that a command announces, against the requests that a server then receives."""

import logging

import engines
import hosted_services
import pytest
import scripted_judge
import tiny
from judge_server import any_judge, between, completion

import rewardkit as rk
from rewardkit.core.console import log
from rewardkit.core.errors import BudgetError, GenerationError
from rewardkit.engine.models.loading.source import ModelSource

PAIRS = [row | {"chosen": row["chosen"] + " yes" * (1 + n % 3)} for n, row in enumerate(tiny.pairs(12))]
REPEATED = PAIRS + PAIRS[:3]
PROMPTS = [{"prompt": row["prompt"]} for row in PAIRS]
SOLUTIONS = [{"prompt": f"Q{n}", "response": f"fine\n\n{'bad' if n % 2 else 'good'} {n}"} for n in range(20)]
BINARY_FEEDBACK = [{"prompt": f"Q{n}", "response": str(n % 2), "reference": "1", "label": n % 3 > 0} for n in range(10)]
ROLLOUTS = [{"step": n // 4 + 1, "prompt": f"Q{n % 2}", "response": f"a{n}", "reward": n % 3} for n in range(12)]
ONLINE = {"max_new_tokens": 12, "batch_size": 4, "group_size": 3, "max_steps": 4, "report_samples": 0}


def rating(prompt):
    if "[[N]]" in prompt:
        return "[[5]]" if "good" in between("reply", prompt) else "[[2]]"
    return "Criteria: 1" if "Criteria:" in prompt else any_judge(prompt)


@pytest.fixture
def server(serve):
    return serve(rating)


@pytest.fixture
def announced(server):
    """Each announcement, with the number of requests that the server had received by then."""
    lines = []

    class Handler(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("Calls to make"):
                lines.append((record.getMessage(), len(server.bodies)))

    log.logger.addHandler(handler := Handler())
    yield lines
    log.logger.removeHandler(handler)


def files_in(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


@pytest.fixture
def counted(server, announced, tmp_path):
    """Gives a dry run's result, and the requests that the real run then made."""

    def run(command, *arguments, **settings):
        server.bodies.clear()
        announced.clear()
        before = files_in(tmp_path)
        dry = command(*arguments, **settings, dry_run=True)
        assert not server.bodies and not announced and files_in(tmp_path) == before
        count_text = f"{'at most ' * dry.at_most}{dry.calls:,}"
        assert f"  {count_text}" in str(dry)
        command(*arguments, **settings)
        line, requests_before = announced[0]
        assert line.startswith(f"Calls to make: {count_text}") and requests_before == 0
        return dry, len(server.bodies)

    return run


def sides(name):
    return [{"prompt": row["prompt"], "response": row[name]} for row in PAIRS]


KNOWN = {
    "score": (rk.score, {"data": REPEATED, "output": "o.jsonl"}, 24),
    "eval": (rk.evaluate, {"data": REPEATED, "output": "o"}, 24),
    "winrate": (rk.winrate, {"replies": sides("chosen"), "baseline_replies": sides("rejected"), "output": "o"}, 24),
    "calibrate": (rk.calibrate, {"data": PAIRS, "length": False}, 24),
    "judge check": (rk.check_judge, {"data": PAIRS, "key_prompts": 2, "output": "o"}, 24 + 20),
    "label": (rk.label_data, {"data": REPEATED, "output": "o.jsonl"}, 24),
    "critique": (rk.critique_data, {"data": PAIRS, "output": "o.jsonl"}, 24),
    "select": (rk.select_data, {"data": PAIRS, "output": "o.jsonl", "count": 2}, 24),
    "suspects": (rk.find_suspects, {"data": PAIRS, "output": "o.jsonl"}, 24),
    "filter": (rk.filter_data, {"data": PAIRS, "output": "o.jsonl", "min_gap": 0.1}, 24),
}


@pytest.mark.parametrize("name", KNOWN)
def test_for_known_responses_the_number_is_exact_and_a_cache_lowers_it(name, server, counted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, settings, expected = KNOWN[name]
    settings = settings | {"reward": server.spec(cache="cache"), "overwrite": True}
    dry, requests = counted(command, **settings)
    assert (dry.calls, requests, dry.cached, dry.at_most) == (expected, expected, 0, False)
    dry, requests = counted(command, **settings)
    assert (dry.calls, requests, dry.cached) == (0, 0, expected)
    without = command(**settings | {"reward": "length"}, dry_run=True)
    assert without.calls == 0 and "Calls to make  0" in str(without)


def test_a_run_with_no_judge_announces_nothing(announced):
    rk.score("length", PAIRS)
    assert not announced


def test_judge_check_shows_master_keys_apart(server):
    result = rk.check_judge(server.spec(mode="pairwise"), tiny.pairs(48), dry_run=True)
    assert "1,056 (96 on the labelled rows, 960 on master keys)" in str(result)


def test_each_kind_of_judge_and_composite_is_counted_as_it_asks(server, counted):
    pointwise = server.spec()
    pairwise = server.spec(mode="pairwise")
    rows = [{"prompt": f"Q{n}", "responses": ["a good", "b", "cc"], "task": "xy"[n % 2]} for n in range(4)]
    calls_for = [
        (pairwise, 4 * 6),
        (server.spec(criteria=["kind", "short"], samples=2), 12 * 4),
        ({"type": "step-judge", "model": "m", "base_url": pointwise["base_url"]}, 12 * 4),
        ({"type": "panel", "members": [pointwise, pairwise]}, 12 + 24),
        ({"type": "by-task", "rewards": {"x": pointwise, "y": "length"}}, 6),
        ({"type": "calibrated", "reward": pointwise}, 12),
        ({"type": "ensemble", "members": [pointwise, tiny.vowels], "reference": PAIRS[:5]}, 10 + 12),
        (server.judge() + rk.load("length"), 12),
    ]
    for reward, expected in calls_for:
        dry, requests = counted(rk.score, reward, rows)
        assert (dry.calls, requests, dry.at_most) == (expected, expected, False)


def test_later_turns_are_counted_whether_or_not_the_first_is_cached(tmp_path):
    with scripted_judge.running(scripted_judge.in_turn("Criteria: 1", "[[A]]")) as server:
        spec = server.spec(mode="two-turn", cache=tmp_path)
        assert rk.score(spec, PAIRS, dry_run=True).calls == 48
        with pytest.raises(BudgetError):
            rk.score(spec | {"budget_calls": 10}, PAIRS)
        assert rk.score(spec, PAIRS, dry_run=True).calls == 38
        rk.score(spec, PAIRS)
        assert len(server.bodies) == 48


def test_with_no_cache_a_question_that_returns_in_a_later_batch_is_counted_again(server, counted):
    dry, requests = counted(rk.score, server.spec(), PAIRS[:2] * 130)
    assert dry.calls == requests == 8


def test_a_cascade_and_an_appeal_give_upper_bounds(server, counted):
    judge = server.spec(mode="reference")
    dry, requests = counted(rk.score, {"type": "cascade", "members": ["exact", judge], "appeal": True}, BINARY_FEEDBACK)
    assert (dry.calls, dry.at_most, requests) == (10, True, 5)
    dry, requests = counted(rk.estimate_noise, "exact", BINARY_FEEDBACK, appeal=judge, appeal_share=0.3)
    assert (dry.calls, dry.at_most, requests) == (4, True, 4)
    dry, requests = counted(rk.estimate_noise, judge, BINARY_FEEDBACK)
    assert (dry.calls, dry.at_most, requests) == (10, False, 10)


def test_a_dry_run_runs_no_other_reward_and_loads_no_weights(server, models, monkeypatch, tmp_path):
    classifier = models.classifier()
    policy = models.get()
    scored = []
    paths = []
    monkeypatch.setattr(ModelSource, "load", None)
    with engines.serving(lambda path, *_: paths.append(path) or (404, {})) as url:
        members = [
            classifier,
            scored.append,
            url,
            server.spec(),
            {"type": "judge", "model": policy, "max_new_tokens": 8},
        ]
        reward = {"type": "sum", "members": members}
        result = rk.score(reward, PAIRS, dry_run=True)
        assert result.calls == 48 and url in str(result)
        run = rk.align("grpo", model=policy, data=PROMPTS, output=tmp_path / "o", reward=reward, dry_run=True, **ONLINE)
    assert run.calls > 0 and not (scored or paths or server.bodies or files_in(tmp_path))


def test_a_judge_in_a_users_own_code_is_estimated(server):
    judge = server.judge()
    result = rk.score(lambda sample: judge.score([sample])[0], PAIRS, dry_run=True)
    assert "about 24" in str(result) and not server.bodies and judge.describe()["usage"]["calls"] == 0


def test_a_stopped_evaluation_is_counted_from_where_it_goes_on(server, counted, tmp_path):
    def first_rows_only(prompt):
        number = int(between("prompt", prompt).split()[0])
        # A truncated verdict is in the journal, and in no cache.
        return completion("", "length") if number == 0 else rating(prompt) if number < 70 else (401, {})

    server.answer = first_rows_only
    settings = {"reward": server.spec(), "data": tiny.pairs(80), "output": tmp_path / "o"}
    with pytest.raises(GenerationError):
        rk.evaluate(**settings)
    before = files_in(tmp_path)
    assert rk.evaluate(**settings, overwrite=True, dry_run=True).calls == 160 and files_in(tmp_path) == before
    server.answer = rating
    dry, requests = counted(rk.evaluate, **settings)
    assert (dry.calls, requests, dry.cached, dry.at_most) == (20, 20, 12, False)


@pytest.mark.parametrize("mode", ["pointwise", "pairwise"])
def test_an_audit_stays_within_its_bound(mode, server, counted):
    dry, requests = counted(rk.audit, server.spec(mode=mode), PAIRS, search_calls=40, only="refusal,phrase_search")
    assert dry.at_most and 0.6 * dry.calls < requests <= dry.calls


def test_inspect_counts_its_monitor(server, counted):
    dry, requests = counted(rk.inspect, ROLLOUTS, monitor=server.spec(), prompts_per_step=1)
    assert dry.calls == requests == 6


@pytest.mark.parametrize(("method", "turns"), [("step-consistency", 1), ("meta-critique", 3)])
def test_label_steps_counts_verifications(method, turns, server, counted, tmp_path):
    judge = {"type": "step-judge", "model": "m", "base_url": f"{server.url}/v1"}
    dry, requests = counted(rk.label_steps, SOLUTIONS[:4], tmp_path / "o.jsonl", reward=judge, method=method)
    assert dry.calls == requests == 4 * 5 * turns and not dry.at_most


def test_generate_counts_its_own_calls_and_its_judges(server, counted, tmp_path):
    def answer(prompt):
        return judging(prompt) if "<reply>" in prompt else f"good {server.body['seed']}"

    server.answer = answer
    hosted = {"model": "writer", "generator": "openai", "base_url": f"{server.url}/v1", "group_size": 2}
    settings = {"data": PROMPTS, "reward": server.spec(), **hosted}
    judging = rating
    dry, requests = counted(rk.generate, output=tmp_path / "a.jsonl", **settings)
    assert dry.calls == requests == 48 and dry.at_most and dry.calls_by_part == {"to writer": 24}
    dry, requests = counted(rk.generate, output=tmp_path / "b.jsonl", **settings | {"reward": None})
    assert dry.calls == requests == 24 and not dry.at_most

    judging = lambda prompt: (503, {}) if between("prompt", prompt)[:2] == "3 " else rating(prompt)  # noqa: E731
    settings |= {"output": tmp_path / "c.jsonl", "reward": server.spec(retries=0)}
    rk.generate(**settings)
    judging = rating
    dry, requests = counted(rk.generate, **settings)
    assert dry.calls == requests == 2 and not dry.at_most


def test_commands_that_sample_stay_within_their_bounds(server, counted, models, tmp_path):
    sampled = {"model": models.get(), "max_new_tokens": 4}
    dry, requests = counted(rk.winrate, server.spec(mode="pairwise"), baseline_replies=sides("chosen"), **sampled)
    assert dry.at_most and dry.calls == requests == 24
    search = {"search": True, "branches": 2, "separator": " ", "reward": server.spec(), "data": PROMPTS[:2]}
    dry, requests = counted(rk.generate, output=tmp_path / "a.jsonl", **search, **sampled)
    assert dry.at_most and 0 < requests <= dry.calls
    rollouts = {"reward": server.spec(), "method": "soft", "samples": 2}
    dry, requests = counted(rk.label_steps, SOLUTIONS[:2], tmp_path / "b.jsonl", **rollouts, **sampled)
    assert dry.at_most and 0 < requests <= dry.calls


def test_offline_alignment_counts_the_rows_that_its_reward_orders(server, counted, models, tmp_path):
    settings = {"data": PAIRS[:8], "eval_data": PAIRS[8:], "max_steps": 1, "report_samples": 0}
    dry, requests = counted(
        rk.align, "dpo", model=models.get(), output=tmp_path / "o", reward=server.spec(), **settings
    )
    assert dry.calls == requests == 24 and not dry.at_most


# Three steps take the 10 prompts, and the fourth 4 more. With two evaluations, each held-out prompt is sampled twice.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "modes", "has_held_out", "expected"),
    [
        ("grpo", {"reward": "pairwise", "monitor": "pointwise"}, True, 14 * 6 + 2 * 2 * (3 * 2 + 3)),
        ("nash-md", {"reward": "pairwise", "monitor": "pointwise"}, False, 14 * (3 * 2 + 3)),
        ("cgpo", {"reward": "pointwise", "constraint": "pointwise"}, False, 14 * 4 * 2),
    ],
)
def test_online_alignment_stays_within_its_bound(
    algorithm, modes, has_held_out, expected, server, counted, models, tmp_path
):
    settings = {name: server.spec(mode=mode) for name, mode in modes.items()} | ONLINE
    settings |= {"eval_data": PROMPTS[10:], "eval_every": 4} if has_held_out else {"eval_fraction": 0}
    dry, requests = counted(
        rk.align, algorithm, model=models.get(), data=PROMPTS[:10], output=tmp_path / "o", **settings
    )
    assert dry.at_most and dry.calls == expected and 0.8 * expected < requests <= expected


def test_a_long_run_is_multiplied_and_a_resumed_one_counts_its_remaining_steps(server, models, tmp_path):
    def stop(metrics):
        if metrics["step"] == 2:
            raise KeyboardInterrupt

    settings = {"model": models.get(), "data": PROMPTS, "eval_fraction": 0, "output": tmp_path / "o", **ONLINE}
    gated = {"type": "step-judge", "model": "m", "base_url": f"{server.url}/v1", "format_gate": True}
    assert rk.align("grpo", **settings | {"max_steps": 10**9}, reward=gated, dry_run=True).calls == 10**9 * 12 * 4
    with pytest.raises(KeyboardInterrupt):
        rk.align("grpo", **settings, reward=server.spec(), save_every=1, callbacks=[stop])
    assert rk.align("grpo", **settings, reward=server.spec(), dry_run=True).calls == 2 * 12
    assert rk.align("grpo", **settings, reward=server.spec(), dry_run=True, overwrite=True).calls == 4 * 12


def test_a_study_stays_within_its_bound(server, counted, models, tmp_path):
    settings = {"data": PROMPTS[:8], "eval_data": PROMPTS[8:], **ONLINE, "max_steps": 1, "best_of": 4}
    rewards = {"proxy": tiny.vowels, "gold": server.spec()}
    dry, requests = counted(rk.study, model=models.get(), output=tmp_path / "o", **rewards, **settings)
    assert dry.at_most and dry.calls == 4 * 4 + 2 * 4 * 3 and 0.6 * dry.calls < requests <= dry.calls


def test_a_request_that_is_sent_again_for_room_counts_and_fits_the_budget(serve, tmp_path):
    def reasons(_):
        has_room = server.body["max_tokens"] > 1000
        return hosted_services.chat("[[4]]" if has_room else None, "stop" if has_room else "length", reasoning="Hm.")

    server = serve(reasons)
    judge = server.judge(cache=tmp_path / "a")
    judge(["Q"] * 3, ["a", "b", "c"])
    assert judge.describe()["usage"]["calls"] == len(server.bodies) > 3
    server.bodies.clear()
    spec = server.spec(cache=tmp_path / "b", budget_calls=5)
    with pytest.raises(BudgetError):
        rk.score(spec, PAIRS)
    assert len(server.bodies) == 5 and rk.score(spec, PAIRS, dry_run=True).cached == 4


def test_the_probe_after_many_refusals_counts(serve):
    server = serve(lambda prompt: "OK" if prompt == "Say OK." else (400, {"error": "flagged"}))
    judge = server.judge(concurrency=1)
    judge(["Q"] * 40, list(map(str, range(40))))
    assert judge.describe()["usage"]["calls"] == len(server.bodies) == 41
