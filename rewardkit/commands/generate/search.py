"""A search as a part of `generate`: its rewards, and its results in the form that the job saves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rewardkit.commands.generate.settings import GROUP_OUTPUTS, GenerateSettings
from rewardkit.commands.journal import reward_identity
from rewardkit.commands.saved_work import may_be_an_outage
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.loading.user_code import UserCode
from rewardkit.core.reward import Reward
from rewardkit.core.storage.files import digest
from rewardkit.generation.generator import Request
from rewardkit.preference.rows import Row
from rewardkit.rollouts.search.engine import Search
from rewardkit.rollouts.search.growing import Growth
from rewardkit.rollouts.search.rules import Rules
from rewardkit.rollouts.search.tree import EXPORTS, SearchNode, SearchTree

if TYPE_CHECKING:
    from rewardkit.commands.generate.sampling import Sampler

Response = dict[str, Any]


class Searcher:
    """Creating one checks the rules and the verifier that the settings name, and `load` builds the verifier."""

    def __init__(self, settings: GenerateSettings) -> None:
        self.settings = settings
        self.rules = Rules(settings)
        self.export = None if settings.write in GROUP_OUTPUTS else EXPORTS.resolve(settings.write)
        self.verifier_builder = None if settings.verifier is None else reward_builder(settings.verifier)
        self.verifier: Reward | None = None
        #: Stands for the verifier and a user's rules, if there are any. A tree that others grew is grown again.
        self.identity: str | None = None

    def load(self, reward: Reward, sampler: "Sampler") -> None:
        settings = self.settings
        self.sampler = sampler
        identity = [code for rule in self.rules.functions.values() for code in UserCode(rule).plain()]  # type: ignore[arg-type]
        if self.verifier_builder:
            self.verifier = self.verifier_builder()
            identity.append(reward_identity(self.verifier, self.verifier_builder))
        self.identity = sampler.distributed.broadcast(f"{digest(identity):016x}" if identity else None)
        picks_among_leaves = settings.search == "mcts" or (settings.beam_width or 0) > settings.group_size
        compares_depths = picks_among_leaves or settings.rollouts or self.export or identity
        for scorer in filter(None, (reward, self.verifier)):
            if scorer.relative and compares_depths:
                raise InputError(
                    f"{scorer.name} only compares responses, which suits only a plain beam search that writes all of "
                    "its beam. Use a reward that scores each response."
                )
        self.search = Search(settings, self.rules, sampler, reward, self.verifier)

    def __call__(self, prompts: Sequence[tuple[Row, Request]]) -> list[tuple[list[Response], SearchTree]]:
        """Each prompt's scored responses, the first of which holds the search's "notes", and its tree."""
        settings = self.settings
        assert settings.max_new_tokens
        growths = []
        for route, (row, request) in enumerate(prompts):
            tree = SearchTree(row, SearchNode(text=row.response_prefix or ""), separator=settings.separator)
            growths.append(Growth(tree, request.prompt, request.seed, route, settings.max_new_tokens))
        self.search.run(growths, settings.beam_width or settings.group_size)
        return [(self._responses(growth), growth.tree) for growth in growths]

    def _responses(self, growth: Growth) -> list[Response]:
        responses: list[Response] = []
        for node in growth.ended[: self.settings.group_size]:
            response = {"text": node.text, "finished": node.finished, "failure": None, "tokens": node.tokens}
            # A relative score was given beside other candidates.
            if (score := growth.scores.get(node)) and not self.search.reward.relative:
                response |= {"score": score.value, "reason": score.reason, "read_in_part": score.truncated}
            responses.append(response)
        # The verifier's scores must not hide that nothing guided the search.
        if not responses or (self.verifier and not growth.tree.nodes):
            causes = (f"{note}: {reason}" for note, reason in growth.notes if reason)
            failure = next(causes, "the search found no response")
            responses = [{"text": "", "finished": False, "failure": failure, "retry": True, "outage": True}]
        elif any(map(may_be_an_outage, growth.failures)):
            responses[0] |= {"retry": True, "outage": True}  # the whole search is made again
        responses[0]["notes"] = growth.notes
        return responses
