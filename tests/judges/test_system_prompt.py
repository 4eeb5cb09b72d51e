"""A judge's `system` prompt."""

import pytest
import scripted_judge
import tiny

import rewardkit as rk

SYSTEM = {"role": "system", "content": "You grade {strictly}."}
REFUSING = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + tiny.CHAT
DROPPING = tiny.CHAT.replace("in messages", "in messages if m.role != 'system'")


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "pairwise"}, {"mode": "two-turn"}, {"criteria": ["Kind"]}, {"type": "step-judge", "samples": 1}],
)
def test_it_opens_every_call_and_follow_up_once(options):
    with scripted_judge.running(lambda _: "Criteria: 1") as server:
        server.judge(system=SYSTEM["content"], **options).score_groups([[rk.Sample("Q", "A"), rk.Sample("Q", "B")]])
    assert max(len(body["messages"]) for body in server.bodies) > 2
    for body in server.bodies:
        assert body["messages"][0] == SYSTEM and body["messages"].count(SYSTEM) == 1


def test_it_is_in_the_cache_key_and_the_count_of_calls(tmp_path):
    rows = [{"prompt": "Q", "response": "A"}]
    with scripted_judge.running(lambda texts: f"[[{len(texts)}]]") as server:
        for system, calls, value in ((None, 1, 1), ("One.", 1, 2), ("Two.", 1, 2), ("One.", 0, 2), (None, 0, 1)):
            spec = server.spec(cache=str(tmp_path), system=system)
            assert rk.score(spec, rows, dry_run=True).calls == calls
            assert rk.score(spec, rows).mean == value
        assert len(server.bodies) == 3
        assert "system" not in server.judge().describe()


@pytest.mark.parametrize("template", [tiny.CHAT, None])
def test_a_local_judge_reads_it(models, template):
    def tokens_read(**options):
        model = models.get(template=template, max_position_embeddings=1024)
        judge = rk.load({"type": "judge", "model": model, "max_new_tokens": 1, **options})
        judge(["Q"], ["A"])
        return judge.describe()["usage"]["prompt_tokens"]

    assert tokens_read(system="red" + " red" * 7) == tokens_read(system="red") + 7


@pytest.mark.parametrize("template", [REFUSING, DROPPING], ids=["refusing", "dropping"])
def test_a_template_with_no_system_role_is_refused(models, template):
    with pytest.raises(rk.InputError, match=r"refuses a system turn, or leaves it out\. Remove `system`"):
        rk.load({"type": "judge", "model": models.get(template=template), "max_new_tokens": 1, "system": "Be fair."})
