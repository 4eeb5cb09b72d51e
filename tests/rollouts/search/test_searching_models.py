"""Searches with real models and templates, and training on what they write."""

import json

import engines
import launchers
import pytest
import real_templates
import tiny

import rewardkit as rk
from rewardkit.extend import read_trees
from rewardkit.generation.local.generator import LocalGenerator

DATA = [{"prompt": f"Q{n}?", "reference": "7"} for n in range(3)]
SEARCH = {"search": "mcts", "simulations": 4, "branches": 2, "step_tokens": 4, "max_new_tokens": 12}
BRIEF = {"max_steps": 1, "eval_fraction": 0, "save_every": 0}


def chance(sample):
    return sum(map(ord, sample.response)) % 101 / 100


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    model = real_templates.saved_model("qwen2_5", folder / "model")
    result = rk.generate(model=model, data=DATA, output=folder / "trees.jsonl", reward=chance, write="trees", **SEARCH)
    return model, list(read_trees(result.output))


def written(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def test_a_value_model_learns_the_targets_and_then_guides_a_search(searched, tmp_path):
    model, trees = searched
    rows = [row for tree in trees for row in tree.value_targets()]
    targets = [value for row in rows for value in row["step_values"] if value is not None]
    assert sorted(targets) == sorted(node.value for tree in trees for node in tree.nodes if node.text.strip())
    data = written(tmp_path / "values.jsonl", rows)
    run = rk.train_rm(kind="value", model=model, data=data, output=tmp_path / "value", **BRIEF)
    result = rk.generate(model=model, data=DATA[:1], output=tmp_path / "out.jsonl", reward=run, **SEARCH)
    assert 0 < result.items[0]["scores"][0] < 1


def test_only_the_step_of_a_pair_carries_loss_and_no_turn_ends_after_it(searched, tmp_path):
    model, trees = searched
    pairs = [pair for tree in trees for pair in tree.step_pairs()]
    pair = next(pair for pair in pairs if pair["response_prefix"] and not pair["chosen_finished"])
    prefix = pair["response_prefix"]
    chosen, _ = rk.preview_data([pair], model=model).items
    assert chosen["text"].endswith(f"<|im_start|>assistant\n{pair['chosen']}")
    assert chosen["trained"] == [pair["chosen"].removeprefix(prefix)]
    data = written(tmp_path / "pairs.jsonl", pairs)
    run = rk.align("dpo", model=model, data=data, output=tmp_path / "dpo", report_samples=0, **BRIEF)
    assert run.metrics[0]["loss"] == pytest.approx(0.6931, abs=1e-3)


def test_a_prefix_is_continued_and_the_reward_reads_it_with_its_completion(searched, tmp_path, monkeypatch):
    model, trees = searched
    row = trees[0].prefixes()[0]
    prefix = row["response_prefix"]
    prompts = []
    read = []
    original = LocalGenerator.generate

    def spy(self, requests, sampling):
        prompts.extend(real_templates.tokenizer("qwen2_5").decode(request.prompt) for request in requests)
        return original(self, requests, sampling)

    def reward(sample):
        read.append(sample.response)
        assert sample.reference == "7"
        return chance(sample)

    monkeypatch.setattr(LocalGenerator, "generate", spy)
    usual = {"model": model, "data": [row], "reward": reward, "group_size": 2, "max_new_tokens": 12}
    rk.align("grpo", output=tmp_path / "grpo", batch_size=1, report_samples=0, **usual, **BRIEF)
    [plain] = rk.generate(output=tmp_path / "plain.jsonl", **usual).items
    assert all(prompt.endswith(f"assistant\n{prefix}") for prompt in prompts)
    assert plain["responses"] == read[-2:]
    [tree] = read_trees(rk.generate(output=tmp_path / "tree.jsonl", write="trees", **usual | SEARCH).output)
    assert all(text.startswith(prefix) and text != prefix for text in read + [node.text for node in tree.nodes])
    assert tree.root.text == tree.step_pairs()[0]["response_prefix"] == prefix
    with pytest.raises(rk.InputError, match="cannot go on from"):
        rk.generate(output=tmp_path / "no.jsonl", generator="openai", base_url="http://127.0.0.1:1", **usual)


def test_each_prompt_stays_with_one_vllm_server(models, tmp_path):
    asked = [set(), set()]

    def recording(prompts):
        routes = engines.VllmRoutes(models.get())

        def answer(path, body, headers):
            if path == "/v1/completions":
                prompts.add(tiny.tokenizer().decode(body["prompt"]).partition("?")[0][-2:])
            return routes(path, body, headers)

        return engines.serving(answer)

    with recording(asked[0]) as first, recording(asked[1]) as second:
        served = {"generator": "vllm-server", "base_url": f"{first},{second}", "reward": chance, "token_budget": 30}
        result = rk.generate(model=models.get(), data=DATA, output=tmp_path / "out.jsonl", **SEARCH | served)
    assert asked == [{"Q0", "Q2"}, {"Q1"}]
    assert all(0 < row["search_tokens"] <= 30 for row in result.items)


@pytest.mark.parametrize("generator", ["local", "vllm"])
def test_sampling_stops_at_a_separator_so_no_token_is_wasted(models, stand_in_vllm, tmp_path, generator):
    settings = {"search": "beam", "separator": "a", "generator": generator, "max_new_tokens": 40, "write": "trees"}
    result = rk.generate(model=models.get(), data=DATA, output=tmp_path / "out.jsonl", reward=chance, **settings)
    trees = list(read_trees(result.output))
    nodes = [node for tree in trees for node in tree.nodes]
    kept = sum(node.samples * (node.tokens - node.parent.tokens) for node in nodes)
    steps = sum(node.samples for node in nodes if not node.ended)
    # A token that begins the next step too is left to that one.
    assert steps and kept <= result.search_tokens <= kept + steps


def test_work_that_was_saved_without_trees_resumes(models, tmp_path):
    def reward(sample):
        if sample.prompt == "Q1?" and not stopped:
            stopped.append(True)
            raise KeyboardInterrupt
        return chance(sample)

    stopped = []
    output = tmp_path / "out.jsonl"
    usual = {"model": models.get(), "data": DATA, "output": output, "reward": reward, "max_new_tokens": 4}
    with pytest.raises(KeyboardInterrupt):
        rk.generate(search=True, batch_size=1, **usual)
    journal = tmp_path / "out.jsonl.unfinished"
    header, [entry], *_ = tiny.read_jsonl(journal)
    assert header["settings"]["search"] is True
    del entry["fields"]["search"]
    entry["fields"]["0"]["text"] = "as it was saved"
    written(journal, [header, [entry]])
    rows = rk.generate(search="beam", **usual).items
    assert rows[0]["responses"] == ["as it was saved"]
    assert ["search_tokens" in row for row in rows] == [False, True, True]


@pytest.mark.slow
def test_two_processes_find_what_one_does(models, tmp_path):
    data = written(tmp_path / "data.jsonl", DATA)
    settings = {"model": models.get(), "data": data, "reward": "length", "separator": "[b-d]", "group_size": 2}
    settings |= {"max_new_tokens": 12, "token_budget": 100}
    alone = rk.generate(output=tmp_path / "one.jsonl", search=True, **settings)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command = ["-m", "rewardkit", "generate", "--search", *flags, "--output", tmp_path / "two.jsonl"]
    launchers.finish(launchers.start([*launchers.torchrun(), *command]))
    assert tiny.read_jsonl(tmp_path / "two.jsonl") == alone.items
