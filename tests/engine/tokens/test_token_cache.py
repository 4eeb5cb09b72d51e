"""A data set is tokenised once, by all processes together, and the cache never serves stale tokens."""

import json
import os
import sys
from pathlib import Path

import interruptions
import jobs
import launchers
import pytest
import tiny

import rewardkit as rk
from rewardkit.engine.tokens import cache
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.training.shared_tokens import SharedTokens

PRINTS = "{{ mood }}{{ strftime_now('%d') }}{{ notes }}" + tiny.CHAT
REFUSES = "{% if 'refused' in messages[0].content %}{{ raise_exception('no') }}{% endif %}" + tiny.CHAT
REASONS = [{"role": "assistant", "content": "yes", "reasoning_content": "cat"}]


def watch(patch):
    """Returns a list, which gains (samples, drop counts, entries computed so far) for each data set that is encoded."""
    calls = []
    encode = SharedTokens.encode

    def watched(self, encoder, rows, drop_counts):
        samples = encode(self, encoder, rows, drop_counts)
        calls.append((repr(list(samples)), json.dumps(drop_counts.plain()), self.cache.computed))
        return samples

    patch(SharedTokens, "encode", watched)
    return calls


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """A dry run's samples and drop counts, and how many texts it tokenised."""
    calls = watch(monkeypatch.setattr)

    def run(job, model, token_cache=tmp_path / "tokens", **settings):
        calls.clear()
        jobs.run(job, model, tmp_path / "run", dry_run=True, token_cache=token_cache, **settings)
        assert not (tmp_path / "run").exists()
        return [call[:2] for call in calls], calls[-1][2]

    return run


def awkward_pairs():
    """Rows that are refused, dropped and truncated, in turn, so that each process gets some of each."""
    changes = [{"prompt": "refused"}, {"chosen": "a", "rejected": "a"}, {"prompt": "cat " * 300}, {}, {}]
    return [row | changes[index % 5] for index, row in enumerate(tiny.pairs(40))]


@pytest.mark.parametrize("job", ["reward", "mixture", "critique", "process", "sft", "dpo", "kto", "grpo"])
def test_a_second_run_tokenises_nothing_and_gets_the_samples_of_no_cache(models, encoded, monkeypatch, job):
    first, computed = encoded(job, models.get())
    assert computed >= 16
    assert encoded(job, models.get()) == (first, 0)
    monkeypatch.setattr(cache.TokenCache, "lookup", lambda self, tokenizer, inputs, compute: compute())
    assert encoded(job, models.get()) == (first, 0)


def with_notes(**notes):
    return [row | {"chat_template_kwargs": {"notes": notes}} for row in tiny.pairs(4)]


@pytest.mark.parametrize(
    ("job", "before", "after"),
    [
        ("dpo", {}, {"data": tiny.pairs(11, seed=2)}),
        ("dpo", {"data": with_notes(a=1, b=2)}, {"data": with_notes(b=2, a=1)}),
        ("dpo", {}, {"tokenizer": tiny.tokenizer(PRINTS, adds_bos=True)}),
        ("dpo", {}, {"tokenizer": tiny.tokenizer(PRINTS.replace("\n", " "))}),
        ("dpo", {}, {"chat_template": False}),
        ("dpo", {"chat_template_kwargs": {"mood": "good"}}, {"chat_template_kwargs": {"mood": "bad"}}),
        ("dpo", {"template_date": "2030-01-01"}, {"template_date": "2030-01-02"}),
        ("dpo", {"max_length": 8}, {"max_length": 200}),
        ("grpo", {"max_length": 16}, {"max_length": 16, "max_new_tokens": 8}),
        ("sft", {}, {"all_turns": True}),
        ("reward", {"chat_template_file": "reasoning"}, {"chat_template_file": "reasoning", "show_reasoning": True}),
    ],
)
def test_whatever_changes_tokens_changes_what_the_cache_gives(models, encoded, job, before, after):
    history = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    rows = [{"prompt": history, "chosen": REASONS if job == "reward" else "yes", "rejected": "no"}]
    data = {"data": [*rows, {"prompt": "dog " * 2000, "chosen": "yes", "rejected": "no"}]}
    model = models.get(template=PRINTS)
    old, _ = encoded(job, model, **data | before)
    new, _ = encoded(job, model, **data | after)
    assert old != new == encoded(job, model, token_cache=None, **data | after)[0]


def test_a_changed_vocabulary_or_rendering_code_is_tokenised_again(models, encoded, monkeypatch):
    tokenizer = tiny.tokenizer()
    old, computed = encoded("dpo", models.get(), tokenizer=tokenizer)
    tokenizer.add_tokens(["goo"])
    assert encoded("dpo", models.get(), tokenizer=tokenizer)[0] != old
    monkeypatch.setattr(cache, "code_fingerprint", lambda: "another release")
    assert encoded("dpo", models.get(), tokenizer=tokenizer)[1] == computed


def test_the_codes_fingerprint_follows_its_source(tmp_path, monkeypatch):
    file = tmp_path / "engine/tokens/cache.py"
    file.parent.mkdir(parents=True)
    monkeypatch.setattr(cache, "__file__", str(file))
    fingerprints = set()
    for text in ("old", "new"):
        (tmp_path / "any.py").write_text(text)
        fingerprints.add(cache.code_fingerprint.__wrapped__())
    assert len(fingerprints) == 2


def test_a_date_that_the_template_does_not_print_costs_nothing(models, encoded):
    encoded("dpo", models.get(), template_date="2030-01-01")
    assert encoded("dpo", models.get(), template_date="2030-01-02")[1] == 0


def test_a_users_own_code_is_not_cached():
    class Mine(PolicyRenderer):
        pass

    tokens = cache.TokenCache("data")
    with tokens.in_use():
        assert isinstance(Mine(tiny.tokenizer(), 50, True, [1]).render("Q", ["A"], {}), Example)
        PolicyRenderer(tiny.tokenizer(), 50, True, [1]).render("Q", ["A"], {"chat_template_kwargs": {"f": lambda: 1}})
    assert not len(tokens)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b":[2,", b":[3,"), lambda _: b""])
def test_a_damaged_file_is_not_trusted(models, encoded, tmp_path, damage):
    first, computed = encoded("dpo", models.get())
    for file in tmp_path.rglob("*.tokens"):
        file.write_bytes(damage(file.read_bytes()))
    assert encoded("dpo", models.get()) == (first, computed)
    assert encoded("dpo", models.get()) == (first, 0)


def test_by_default_it_outlasts_a_stop_and_goes_with_the_checkpoints(models, monkeypatch, tmp_path):
    calls = watch(monkeypatch.setattr)
    for overwrite in (False, True):
        with pytest.raises(SystemExit):
            stop = interruptions.after(2, interruptions.die)
            jobs.run("reward", models.get(), tmp_path, save_every=1, overwrite=overwrite, callbacks=stop)
        assert calls[-1][2] == 16 and len(list(tmp_path.glob("checkpoints/tokens/*/*"))) == 1
    jobs.run("reward", models.get(), tmp_path)
    assert calls[-1][2] == 0
    assert not [name for name in interruptions.names(tmp_path) if name.startswith((".", "checkpoints"))]


@pytest.mark.parametrize("members", [1, 2])
def test_a_cache_inside_the_run_is_refused(models, tmp_path, members):
    with pytest.raises(rk.InputError, match="`token_cache` lies in the output folder"):
        jobs.run("reward", models.get(), tmp_path, members=members, token_cache=tmp_path / "tokens")


def runs_to_share(model, folder):
    """What each run encoded, and the message with which a bad row stops one."""
    settings = {"data": awkward_pairs(), "max_steps": 1, "max_length": 64}
    calls = watch(setattr)
    for name, token_cache in (("default", None), ("first", folder / "tokens"), ("second", folder / "tokens")):
        jobs.run("reward", model, folder / name, token_cache=token_cache, skip_bad_rows=True, **settings)
    with pytest.raises(rk.InputError) as refusal:
        jobs.run("reward", model, folder / "refused", **settings | {"data": awkward_pairs()[2:]})
    return calls, str(refusal.value)


@pytest.mark.slow
def test_two_processes_each_tokenise_half_and_get_what_one_does(models, monkeypatch, tmp_path):
    model = models.get(template=REFUSES)
    monkeypatch.setattr(SharedTokens, "encode", SharedTokens.encode)  # so that it is put back
    alone, message = runs_to_share(model, tmp_path / "one")

    path = os.pathsep.join([str(launchers.ROOT), os.path.dirname(jobs.__file__)])
    launchers.finish(launchers.start([*launchers.torchrun(), __file__, model, tmp_path / "two"], PYTHONPATH=path))
    for rank in range(2):
        calls, own_message = json.loads((tmp_path / f"two/rank-{rank}.json").read_text())
        assert [tuple(call[:2]) for call in calls] == [call[:2] for call in alone]
        assert own_message == message and "row 4" in message
        default, first, second = (call[2] for call in calls[1::2])
        assert default == first == pytest.approx(alone[1][2] / 2, abs=2) and second == 0
    assert not list(tmp_path.glob("two/*/.*"))


if __name__ == "__main__":
    tiny.economise()
    results = runs_to_share(sys.argv[1], Path(sys.argv[2]))
    Path(sys.argv[2], f"rank-{os.environ['RANK']}.json").write_text(json.dumps(results))
