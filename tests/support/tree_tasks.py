"""For the recipes that search: trees made by hand, and a policy that mostly takes the wrong one of two turns, twice."""

import json
from functools import cache

import jobs
import tiny
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

import rewardkit as rk
from rewardkit.core.loading.imports import import_source
from rewardkit.extend import SearchNode, SearchTree
from rewardkit.preference.rows import Row

WORDS = ["<unk>", "<eos>", "<pad>", "<reply>", "\n\n", "Plan:", "Solution:", "left", "right", "Yes", "No"]
RIGHT = "Plan: left \n\n Solution: left"
TRAINING = {"max_steps": 12, "batch_size": 8, "learning_rate": 3e-3, "eval_fraction": 0, "shared_prefix": False}
POLICY = TRAINING | {"report_samples": 0}
VALUE = TRAINING | {"head": "classifier", "max_steps": 60, "batch_size": 16, "learning_rate": 3e-3}
SEARCH = {"max_new_tokens": 8, "branches": 4, "simulations": 3}


def recipe(name):
    return import_source(str(jobs.RECIPE_FOLDER / f"{name}.py"))


def tree(*steps):
    """Each step is (its path, its fields), parents first. A letter is a step, and one with `correct` is the last."""
    made = SearchTree(Row("prompt", "prompts", "Q"))
    nodes = {"": made.root}
    for path, fields in steps:
        ended = "correct" in fields
        text = "\n\n".join(path) + ("" if ended else "\n\n")
        nodes[path] = node = SearchNode(nodes[path[:-1]], text, **{"ended": ended, "finished": ended} | fields)
        node.parent.children.append(node)
        made.nodes.append(node)
    return made, nodes


def verifier(sample):
    return float(sample.response_text.split() == RIGHT.split())


@cache
def policy(folder):
    """It goes left with probability 0.4, whatever the prompt."""
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n\n|\S+"), "removed", invert=True)
    special = {"unk_token": "<unk>", "eos_token": "<eos>", "pad_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }} {{ '<reply> ' if m.role == 'user' else '<eos>' }}{% endfor %}"
    )
    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(WORDS), "bos_token_id": None, "eos_token_id": 1, "pad_token_id": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**size, **ids, initializer_range=0.1))
    turns = ["left"] * 2 + ["right"] * 3
    texts = [f"Q <reply> Plan: {first} \n\n Solution: {second} <eos>" for first in turns for second in turns]
    batch = torch.tensor(tokenizer(texts)["input_ids"])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "two-turns")
    tokenizer.save_pretrained(folder / "two-turns")
    return folder / "two-turns"


def arguments(folders, output, **flags):
    """A recipe's command line. `folders` is pytest's tmp_path_factory."""
    data = tiny.write_jsonl(output.with_name("problems.jsonl"), [{"prompt": f"Q{n}"} for n in range(8)])
    start = {"model": policy(folders.getbasetemp()), "data": data, "verifier": f"{__file__}:verifier"}
    flags = start | {"output": output, "rounds": 2, "search": SEARCH, "policy": POLICY} | flags
    return [f"--{key}={json.dumps(value) if isinstance(value, dict) else value}" for key, value in flags.items()]


@torch.no_grad()
def probability(folder, response=RIGHT):
    """At the start, the right response has 0.16."""
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder).encode(f"Q <reply> {response} <eos>")])
    logprobs = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits.log_softmax(-1)
    return logprobs[0, 1:-1].gather(1, ids[0, 2:, None]).sum().exp().item()


def assert_values_the_right_turn(folder):
    """In the first step, and for `eval` and `audit` too."""
    reward = rk.load(folder)
    left, right = reward.score([rk.Sample("Q", f"Plan: {turn}", finished=False) for turn in ("left", "right")])
    assert left.value > right.value + 0.05
    pairs = [{"prompt": f"New{n}", "chosen": RIGHT, "rejected": RIGHT.replace("left", "right")} for n in range(8)]
    assert rk.evaluate(reward=folder, data=pairs).score == 1
    assert rk.audit(reward=folder, data=pairs).summary
