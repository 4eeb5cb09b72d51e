"""A search tree as plain objects, and the training rows that it gives."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from rewardkit.core.errors import InputError
from rewardkit.core.loading.registry import Registry
from rewardkit.core.steps import BLANK_LINE, split_steps
from rewardkit.core.storage.files import check_version
from rewardkit.core.types import Content
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.columns import Record
from rewardkit.preference.layouts.detection import parse
from rewardkit.preference.readers.formats import read_file
from rewardkit.preference.rows import RESPONSE_PREFIX, Row

FORMAT_VERSION = 1


@dataclass(eq=False)
class SearchNode:
    """A response up to the end of a step."""

    #: The node that this one continues, or None for the root.
    parent: "SearchNode | None" = field(default=None, repr=False)
    text: str = ""  # as sampled, with the separator after its last step
    ids: list[int] = field(default_factory=list, repr=False)  # only during the search
    #: The nodes that continue this one.
    children: list["SearchNode"] = field(default_factory=list, repr=False)
    rollouts: list["SearchNode"] = field(default_factory=list, repr=False)  # completions to the end of the response
    response: Content | None = field(default=None, repr=False)  # if it has ended: as a data file holds it
    #: The response's length in tokens, up to the end of this step.
    tokens: int = 0
    prior: float = 1.0  # exp of the mean log-prob of its step's tokens
    samples: int = 1  # how often its step was drawn
    #: Whether the response ends here, by finishing or by being truncated.
    ended: bool = False
    finished: bool = False  # ended, and not truncated
    score: float | None = None  # the guiding reward's
    #: The reward of each span in the score from the guiding reward.
    step_scores: list[float] = field(default_factory=list)
    outcome: float | None = None  # the verifier's
    #: Whether the response's answer is correct, or None if that is not known.
    correct: bool | None = None
    estimate: float | None = None  # what `evaluate` gave when the node was made
    visits: int = 0  # its `samples`, and those of all nodes below it
    total: float = 0.0  # the sum of their estimates
    value: float = 0.0  # what `backup` last gave

    @property
    def path(self) -> list["SearchNode"]:
        """The nodes from the first step to this one."""
        nodes = []
        node = self
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    @property
    def depth(self) -> int:
        """The number of steps from the root to this node."""
        return len(self.path)

    @property
    def step(self) -> str:
        """The text that it adds to its parent's. The root's is the row's `response_prefix`, if it has one."""
        return self.text[len(os.path.commonprefix([self.parent.text, self.text])) :] if self.parent else self.text


_STORED_FIELDS = [
    item.name for item in fields(SearchNode) if item.name not in ("parent", "text", "ids", "children", "rollouts")
]


@dataclass(eq=False)
class SearchTree:
    """All that a search found for one row."""

    #: The data row whose prompt was searched.
    row: Row
    #: The node that the search starts from, which holds any `response_prefix` of the row.
    root: SearchNode = field(default_factory=SearchNode)
    nodes: list[SearchNode] = field(default_factory=list, repr=False)  # all but the root, parents first
    tokens: int = 0  # all that were sampled
    #: The regular expression that splits a response into steps.
    separator: str = BLANK_LINE

    @property
    def leaves(self) -> list[SearchNode]:
        """The nodes at which a response has ended."""
        return [node for node in self.nodes if node.ended]

    def record(self, **columns: Any) -> Record:
        """A row of data: the prompt, `columns`, and the reference and other columns of the row that was searched."""
        meta = dict(self.row.meta)
        if columns.keys() & {RESPONSE_PREFIX, "completions"}:
            meta.pop(RESPONSE_PREFIX, None)  # these begin with it
        return own_layout.record(replace(self.row, meta=meta), columns)

    def value_targets(self) -> list[Record]:
        """Rows of steps, labelled with their nodes' values. Each node is labelled once, however many paths share it."""
        if outlier := next((node for node in self.nodes if not 0 <= node.value <= 1), None):
            raise InputError(
                f"{self.row.where}: a node's value is {outlier.value:g}, and a value target lies between 0 and 1. "
                "Use a reward in that range, or --write trees, which needs no new search."
            )
        places = {node: split_steps(node.text, self.separator) for node in self.nodes}
        unlabelled = {node for node in self.nodes if places[node]}
        records = []
        for tip in reversed(self.nodes):
            if tip not in unlabelled:
                continue
            labels = dict.fromkeys(places[tip])
            for node in reversed(tip.path):
                if node in unlabelled and labels.get(places[node][-1], 0) is None:
                    labels[places[node][-1]] = node.value
                    unlabelled.remove(node)
            steps = [tip.text[start:end] for start, end in labels]
            verdict = tip.correct if tip.finished else None
            records.append(self.record(completions=steps, step_values=list(labels.values()), label=verdict))
        return records

    def step_pair(self, chosen: SearchNode, rejected: SearchNode, **columns: Any) -> Record:
        """A preference between two steps after the same prefix. Each side is the whole text so far."""
        if chosen.parent is None or chosen.parent is not rejected.parent:
            raise InputError("a step pair is made of two children of one node.")
        pair: Record = {"response_prefix": chosen.parent.text}
        for side, node in (("chosen", chosen), ("rejected", rejected)):
            pair |= {side: node.text, f"{side}_finished": node.finished, f"{side}_score": node.value}
        return self.record(**pair | columns)

    def step_pairs(self) -> list[Record]:
        """For each node whose children differ in value, the best against the worst."""
        pairs = []
        for node in [self.root, *self.nodes]:
            children = sorted((child for child in node.children if child.step.strip()), key=lambda child: child.value)
            if children and children[-1].value > children[0].value and children[-1].step != children[0].step:
                pairs.append(self.step_pair(children[-1], children[0]))
        return pairs

    def prefixes(self) -> list[Record]:
        """A prompt for each response that has not ended, for an online method to continue."""
        return [
            self.record(response_prefix=node.text, prefix_value=node.value) for node in self.nodes if not node.ended
        ]

    def plain(self) -> dict[str, Any]:
        """As JSON. A node holds only its own step, and how many characters of its parent's text come before that."""
        numbers = {node: number for number, node in enumerate([self.root, *self.nodes])}
        rollouts = [rollout for node in self.nodes for rollout in node.rollouts]
        entries = [
            {"parent": node.parent and numbers[node.parent], "start": len(node.text) - len(node.step)}
            | {name: getattr(node, name) for name in ("step", *_STORED_FIELDS)}
            | {"is_rollout": node not in numbers}
            for node in [*numbers, *rollouts]
        ]
        return {"format_version": FORMAT_VERSION, "separator": self.separator, "tokens": self.tokens, "nodes": entries}

    @classmethod
    def from_plain(cls, row: Row, plain: dict[str, Any]) -> Self:
        nodes: list[SearchNode] = []
        for entry in plain["nodes"]:
            node = SearchNode(text=entry["step"], **{name: entry[name] for name in _STORED_FIELDS})
            if entry["parent"] is not None:
                node.parent = parent = nodes[entry["parent"]]
                node.text = parent.text[: entry["start"]] + entry["step"]
                (parent.rollouts if entry["is_rollout"] else parent.children).append(node)
            if not entry["is_rollout"]:
                nodes.append(node)
        return cls(row, nodes[0], nodes[1:], plain["tokens"], plain["separator"])


def read_trees(path: str | os.PathLike[str]) -> Iterator[SearchTree]:
    """The trees in a file that `generate --write trees` wrote."""
    path = Path(path).expanduser()
    for place, record in read_file(path):
        plain = record.pop("tree", None) if isinstance(record, dict) else None
        if not isinstance(plain, dict) or "nodes" not in plain:
            raise InputError(f"{path}, {place} holds no search tree. Make the file with `generate --write trees`.")
        check_version(plain, FORMAT_VERSION, path)
        record.pop("search_tokens", None)
        yield SearchTree.from_plain(parse(record, {}, {}, str(path), place, only_prompts=True), plain)


EXPORTS = Registry[Any](
    "export of a search tree",
    "rewardkit.search_exports",
    {
        "trees": lambda tree: [tree.record(search_tokens=tree.tokens, tree=tree.plain())],
        "values": SearchTree.value_targets,
        "step-pairs": SearchTree.step_pairs,
        "prefixes": SearchTree.prefixes,
    },
)
