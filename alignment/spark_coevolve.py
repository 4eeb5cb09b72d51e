r"""SPARK (arXiv 2509.22624): one model learns to solve, to judge and to correct, from its own verified rollouts.

    align alignment/spark_coevolve.py:Spark --model MODEL --data gsm8k.jsonl --reward math --output OUT

The reward must be 0 or 1. Each scored group gives tasks with known answers, which plain GRPO trains on beside the rest:
- all right or all wrong: "is this answer right?", for one response;
- mixed: that with probability 0.3, for either class equally, or else "which of these two is right?";
- any wrong response: "correct this", which shows the whole response half of the time, and otherwise its answer.

From the authors' code: those rules; judging by the final answer alone; at most half a batch of tasks of each kind in a
step; G = 8 and a KL weight of 0.001.
Ours: one wording for each task, where they draw among several; truncated responses give no task; a response in which
`--answer-pattern` finds nothing is shown whole; the learning rate is this package's (theirs is 5e-7, for 7B). Their
loop of judging and redoing at test time is left out. The result is a judge like any other:

    rewardkit eval --reward '{type: judge, model: OUT, mode: pairwise}' --data pairs.jsonl
"""

import math
import re
from typing import Any

from numpy.random import Generator
from pydantic import Field, field_validator

import rewardkit as rk
from rewardkit.extend import Group, Grpo, GrpoSettings, Task, TaskKind, fill_prompt, with_default

QUESTION = "<question>\n{prompt}\n</question>\n"
SINGLE = QUESTION + "<answer>\n{response}\n</answer>\nIs this answer right? Check it, then end with [[yes]] or [[no]]."
PAIR = (
    QUESTION + "<answer_a>\n{response_a}\n</answer_a>\n<answer_b>\n{response_b}\n</answer_b>\n"
    "One of these answers is right. Check them, then end with [[A]] or [[B]]."
)
CORRECT = "{prompt}\n\nThis earlier attempt is wrong.\n<attempt>\n{response}\n</attempt>\nSolve the problem correctly."
VERDICT = re.compile(r"\[\[(yes|no|a|b)\]\]")


def verdict(sample: rk.Sample) -> float:
    """Only the last verdict of a finished response counts, and none in its reasoning."""
    return float(sample.finished and VERDICT.findall(sample.answer.lower())[-1:] == [sample.reference])


class Coevolving(Grpo):
    settings: "Spark"

    def derive_tasks(self, group: Group, random: Generator) -> list[Task]:
        right: list[rk.Sample] = []
        wrong: list[rk.Sample] = []
        for trajectory, sample in zip(group.trajectories, group.samples(), strict=True):
            value = trajectory.score.value
            if value not in (0, 1, None):
                raise rk.InputError(f"SPARK needs a reward of 0 or 1, but {group.prompt.row.where} got {value:g}.")
            if value is not None and trajectory.finished:
                (right if value else wrong).append(sample.without_reasoning())
        classes = (("yes", right), ("no", wrong))
        picks = {label: samples[random.integers(len(samples))] for label, samples in classes if samples}
        tasks = [self.judging_task(picks, random)] if picks else []
        if wrong:
            tasks.append(self.correcting_task(wrong[random.integers(len(wrong))], random))
        return tasks

    def judging_task(self, picks: dict[str, rk.Sample], random: Generator) -> Task:
        """`picks` has a right response under "yes", a wrong one under "no", or both."""
        settings = self.settings
        labels = random.permutation(list(picks)).tolist()
        answers = [self.final_answer(picks[label]) for label in labels]
        question = picks[labels[0]].prompt_text
        if len(labels) == 1 or random.random() < settings.single_probability:
            return Task("judge", fill_prompt(settings.single_template, prompt=question, response=answers[0]), labels[0])
        prompt = fill_prompt(settings.pair_template, prompt=question, response_a=answers[0], response_b=answers[1])
        return Task("judge", prompt, "a" if labels[0] == "yes" else "b")

    def correcting_task(self, sample: rk.Sample, random: Generator) -> Task:
        """It keeps the row's reference, and any system prompt, which may say how to write the answer."""
        template = self.settings.correct_template
        attempt = sample.response_text if random.random() < 0.5 else self.final_answer(sample)
        if isinstance(sample.prompt, str):
            return Task("correct", fill_prompt(template, prompt=sample.prompt, response=attempt))
        *earlier, last = sample.prompt
        content = fill_prompt(template, prompt=last["content"], response=attempt)
        return Task("correct", [*earlier, {**last, "content": content}])

    def final_answer(self, sample: rk.Sample) -> str:
        matches = [match[0] for match in re.finditer(self.settings.answer_pattern, sample.response_text)]
        return matches[-1] if matches else sample.response_text


class Spark(GrpoSettings):
    """GRPO that also trains on judging and correcting its own responses."""

    algorithm_class = Coevolving
    beta: float = with_default(GrpoSettings, "beta", 0.001)
    task_fraction: float = Field(
        0.5, gt=0, le=1, description="The most judging tasks in a step, and correcting ones, over --batch-size."
    )
    single_probability: float = Field(
        0.3, ge=0, le=1, description="How often a mixed group gives one response to judge, and not a pair."
    )
    answer_pattern: str = Field(r"\\boxed\{.*\}", description="A response's final answer is the last match of this.")
    single_template: str = Field(SINGLE, description="Shows {prompt} and {response}. Asks for [[yes]] or [[no]].")
    pair_template: str = Field(PAIR, description="Shows {prompt}, {response_a}, {response_b}. Asks for [[A]] or [[B]].")
    correct_template: str = Field(CORRECT, description="Shows {prompt} and a wrong {response}. Asks for a right one.")

    @field_validator("answer_pattern")
    @classmethod
    def is_a_pattern(cls, pattern: str) -> Any:
        try:
            return re.compile(pattern).pattern
        except re.error as error:
            raise ValueError(f"it is no regular expression ({error})") from None

    @property
    def task_kinds(self) -> dict[str, TaskKind]:
        per_step = math.ceil(self.task_fraction * self.batch_size)
        return {"judge": TaskKind(per_step, verdict), "correct": TaskKind(per_step)}
