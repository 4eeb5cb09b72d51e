"""The largest update and the largest batch of rollouts that a run can have, for its memory estimate."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rewardkit.alignment.online.settings.shared import OnlineSettings
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.memory.requirements import Rollouts
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.rollouts.guidance import Guidance

PROMPTS_MEASURED = 2000


@dataclass(frozen=True)
class PeakSizes:
    settings: OnlineSettings
    guidance: Guidance
    max_length: int
    #: Whether a training sample may hold a whole group.
    learns_from_groups: bool

    def update(self, batch: list[EncodedRow]) -> list[Example]:
        """As if every response ran to its limit."""
        settings = self.settings
        if self.guidance.trains_on_new_prompts:
            widest = replace(batch[0], example=Example([0] * self._prompt_room, []))
            batch = [widest] * (len(batch) + self.guidance.added_prompts)
        count = math.ceil(len(batch) / settings.minibatch_count(len(batch)))
        longest = sorted(batch, key=lambda row: -row.example.tokens)[:count]
        responses = [[0] * self._response_room(longest[0].example.tokens)] * settings.group_size
        responses *= 1 + self.guidance.has_retries
        samples = [responses] if self.learns_from_groups else [[response] for response in responses]
        return [Example(row.example.prompt, sample) for row in longest for sample in samples]

    @property
    def _prompt_room(self) -> int:
        """Only this bounds a prompt that the algorithm writes."""
        return self.max_length - self.settings.max_new_tokens

    def _response_room(self, prompt_tokens: int) -> int:
        """An environment's messages may fill all of the context."""
        return self.max_length - prompt_tokens if self.settings.has_episodes else self.settings.max_new_tokens

    def rollouts(self, prompts: DiskDataset[EncodedRow], held_out_responses: int, processes: int) -> Rollouts:
        settings = self.settings
        tensor_parallel = settings.vllm_tensor_parallel
        step_prompts = settings.rows_in_a_step(len(prompts)) + self.guidance.added_prompts
        step_responses = max(step_prompts * settings.group_size, held_out_responses)
        responses = math.ceil(step_responses * tensor_parallel / processes)
        # A batch is as wide as its longest prompt.
        lengths = [prompt.example.tokens for prompt in prompts.evenly_spaced(PROMPTS_MEASURED)]
        width = math.ceil(np.quantile(lengths, 1 - 1 / (1 + responses)))
        width = self._prompt_room if self.guidance.is_used else width
        # A process's responses may begin in the middle of a group.
        straddles = responses % settings.group_size > 0
        prompt_tokens = min(responses, math.ceil(responses / settings.group_size) + straddles) * width
        if self.guidance.has_hints or self.guidance.has_retries:  # each response has a prompt of its own
            prompt_tokens = responses * width
        tokens = responses * (width + self._response_room(width))
        group_size = min(settings.group_size, responses)
        return Rollouts(responses, tokens, prompt_tokens, settings.generator, tensor_parallel, group_size)
