"""Beam search and MCTS. Both select nodes, expand them, evaluate the children and back their estimates up."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, zip_longest

from rewardkit.core.reward import Reward
from rewardkit.rollouts.search import scoring
from rewardkit.rollouts.search.growing import Expansion, Grower, Growth, Purpose, Sampler
from rewardkit.rollouts.search.rules import Rules
from rewardkit.rollouts.search.settings import SearchSettings
from rewardkit.rollouts.search.tree import SearchNode

#: For each tree, the nodes to go on from. A node that stands twice gets twice as many samples.
Frontier = Mapping[Growth, list[SearchNode]]


class Search:
    """Grows a batch of trees in step with one another. Every process holds them all, and the work is divided."""

    def __init__(
        self, settings: SearchSettings, rules: Rules, sampler: Sampler, reward: Reward, verifier: Reward | None
    ) -> None:
        self.settings = settings
        self.rules = rules
        self.sampler = sampler
        self.reward = reward
        self.verifier = verifier
        self.grower = Grower(sampler, settings.separator, settings.step_tokens)

    def run(self, growths: Sequence[Growth], beam_width: int) -> None:
        """Afterwards, each one's `ended` holds its responses, best first."""
        is_beam = self.settings.search == "beam"
        unfinished = self._beam_search(growths, beam_width) if is_beam else self._mcts(growths)
        # A search that stopped before any response finished completes its best prefix.
        endings = []
        for growth, nodes in unfinished.items():
            growth.allowance = self.settings.token_budget
            if nodes and not _has_answer(growth):
                endings.append(Expansion(growth, nodes[0], 1))
                growth.notes.append(("searches that stopped early, and whose best prefix was completed unguided", None))
        for growth, nodes in self._grow([(endings, "endings")]).items():
            growth.ended += nodes
        for growth in growths:
            growth.ended.sort(key=self._final_rank, reverse=True)
            if not is_beam or self.settings.rollouts:
                # Many rollouts may find one response. The first, which ranks best, stands for them.
                firsts = {node.text: node for node in reversed(growth.ended)}
                growth.ended = [node for node in dict.fromkeys(growth.ended) if firsts[node.text] is node]

    def _beam_search(self, growths: Sequence[Growth], width: int) -> Frontier:
        """Returns the beams that the budget left unfinished. A response that ends keeps its slot."""
        beams = {growth: [growth.tree.root] * width for growth in growths}
        while active := {growth: beam for growth, beam in beams.items() if beam and not growth.is_spent}:
            candidates = self._expand(active)
            for growth, beam in active.items():
                nodes = candidates.get(growth, [])
                if len({node.text for node in nodes}) > 1 and len(set(map(_rank, nodes))) == 1:
                    growth.notes.append(("steps chosen blindly, as all candidates tied", None))
                ranked = sorted(nodes, key=_rank, reverse=True)
                slots = [node for node in ranked for _ in range(node.samples)]
                if self.settings.beam_width:
                    # Different steps come first, and copies only fill the slots that are left.
                    slots = ranked + [node for node in ranked for _ in range(node.samples - 1)]
                del slots[len(beam) :]
                growth.ended += [node for node in slots if node.ended]
                if slots or not growth.is_spent:
                    beams[growth] = [node for node in slots if not node.ended]
        return beams

    def _mcts(self, growths: Sequence[Growth]) -> Frontier:
        """Returns the most valuable node of each tree that has not been expanded."""
        expanded: set[SearchNode] = set()

        def priority(node: SearchNode) -> float:
            return self.rules.apply("select", node, self.settings.exploration)

        for _ in range(self.settings.simulations):
            if not (
                selected := self._select([growth for growth in growths if not growth.is_spent], expanded, priority)
            ):
                break
            children = self._expand(selected)
            for growth, nodes in selected.items():
                if growth in children or not growth.is_spent:
                    expanded.update(nodes)
                growth.ended += [node for node in children.get(growth, ()) if node.ended]
        # If no child of the root could be scored, a response is sampled all the same, to show why.
        expanded = {node for node in expanded if node.children or node.parent}
        return self._select(growths, expanded, lambda node: node.value)

    def _select(
        self, growths: Sequence[Growth], expanded: set[SearchNode], priority: Callable[[SearchNode], float]
    ) -> Frontier:
        """Descend by the highest priority to a node that can be expanded, and back out of subtrees that have none."""

        def descend(growth: Growth) -> int | None:
            stack = [growth.tree.root]
            while stack:
                if (node := stack.pop()) not in expanded:
                    return [growth.tree.root, *growth.tree.nodes].index(node)
                priorities = {child: priority(child) for child in reversed(node.children) if not child.ended}
                stack += sorted(
                    (child for child in priorities if priorities[child] > -math.inf), key=priorities.__getitem__
                )
            return None

        # The main process decides, as a user's rule may be random.
        numbers = self.sampler.distributed.broadcast(list(map(descend, growths)))
        return {
            growth: [[growth.tree.root, *growth.tree.nodes][number]]
            for growth, number in zip(growths, numbers, strict=True)
            if number is not None
        }

    def _expand(self, frontier: Frontier) -> Frontier:
        budget = self.settings.token_budget
        steps: list[Expansion] = []
        last_steps: list[Expansion] = []
        for growth, nodes in frontier.items():
            if budget:
                # Until there is an answer, enough is held back to complete one.
                reserve = 0 if _has_answer(growth) else min(growth.limit - nodes[0].tokens, budget // 2)
                growth.allowance = budget - reserve
            for node, copies in Counter(nodes).items():
                is_last = node.depth + 1 == self.settings.max_depth
                (last_steps if is_last else steps).append(Expansion(growth, node, copies * self.settings.branches))
        return self._grow([(steps, "candidate steps"), (last_steps, "last steps")])

    def _grow(self, batches: Sequence[tuple[list[Expansion], Purpose]]) -> Frontier:
        """Sample, evaluate and back up. Returns the new nodes of each tree that has any."""
        families = defaultdict(list)
        for expansions, purpose in batches:
            drawn = self.grower.sample(expansions, purpose)
            for growth, node, _ in expansions:
                if drawn[node]:
                    families[growth].append(_merged(drawn[node]))
        # Parents take turns, so that among tied candidates each of them lives on.
        children = {growth: list(filter(None, chain(*zip_longest(*groups)))) for growth, groups in families.items()}
        self._evaluate(children)
        for growth, nodes in children.items():
            for node in nodes:
                self._back_up(growth, node)
        return children

    def _evaluate(self, children: Frontier) -> None:
        rollouts = self._roll_out(children) if self.settings.rollouts else {}
        # Alone with rollouts, the reward stands for a verifier, and need not make sense of a partial response.
        reads_prefixes = self.verifier is not None or not self.settings.rollouts
        guided = {
            growth: [node for node in nodes if node.ended or reads_prefixes] + rollouts.get(growth, [])
            for growth, nodes in children.items()
        }
        scoring.guide(self.reward, self.sampler, guided)
        if self.verifier:
            scoring.verify(self.verifier, self.sampler, children, "responses")
            scoring.verify(self.verifier, self.sampler, rollouts, "rollouts")

        def is_scored(node: SearchNode) -> bool:
            if node.ended:
                return node.score is not None and (self.verifier is None or node.outcome is not None)
            return (node.score is not None or not reads_prefixes) and bool(node.rollouts or not self.settings.rollouts)

        nodes = list(chain(*children.values()))
        for node in nodes:
            node.rollouts = list(filter(is_scored, node.rollouts))
        estimates = [self.rules.apply("evaluate", node) if is_scored(node) else None for node in nodes]
        for node, estimate in zip(nodes, self.sampler.distributed.broadcast(estimates), strict=True):
            node.estimate = estimate
        if self.verifier and self.verifier.bounds and self.settings.evaluate == "score":
            low, high = self.verifier.bounds
            for growth, group in children.items():
                if any(node.estimate is not None and not low <= node.estimate <= high for node in group):
                    growth.notes.append(("steps that the reward scored outside the verifier's range", None))

    def _roll_out(self, children: Frontier) -> Frontier:
        expansions = [
            Expansion(growth, node, node.samples * self.settings.rollouts)
            for growth, nodes in children.items()
            for node in nodes
            if not node.ended
        ]
        drawn = self.grower.sample(expansions, "rollouts")
        rollouts: dict[Growth, list[SearchNode]] = defaultdict(list)
        for growth, node, _ in expansions:
            node.rollouts = drawn[node]
            rollouts[growth] += node.rollouts
            growth.ended += node.rollouts
            if not self.verifier:  # which counts them itself
                note = ("rollouts truncated at max_new_tokens, and scored as they are", None)
                growth.notes += [note for rollout in node.rollouts if not rollout.finished]
        return rollouts

    def _back_up(self, growth: Growth, new: SearchNode) -> None:
        """A node joins the tree when the first estimate passes through it."""
        if new.estimate is None:
            return
        for node in new.path:
            if node.parent and not node.visits:
                node.parent.children.append(node)
                growth.tree.nodes.append(node)
        for node in [*reversed(new.path), growth.tree.root]:
            node.visits += new.samples
            node.total += new.samples * new.estimate
            node.value = self.rules.apply("backup", node)

    def _final_rank(self, node: SearchNode) -> tuple[float, ...]:
        scores = (node.outcome if self.verifier else None, node.score, *node.step_scores[-1:])
        return node.finished, *(-math.inf if score is None else score for score in scores)


def _has_answer(growth: Growth) -> bool:
    return any(node.finished for node in growth.ended)


def _merged(siblings: list[SearchNode]) -> list[SearchNode]:
    """Equal steps become one node, which is scored once."""
    distinct: dict[tuple[str, bool, bool], SearchNode] = {}
    for node in siblings:
        first = distinct.setdefault((node.text, node.ended, node.finished), node)
        first.samples += first is not node
    return list(distinct.values())


def _rank(node: SearchNode) -> tuple[float, ...]:
    """The estimate, then the newest step's score: after one weak step, a minimum over steps ties every candidate."""
    scores = (node.estimate, node.step_scores[-1] if node.step_scores else None)
    return tuple(-math.inf if score is None else score for score in scores)
