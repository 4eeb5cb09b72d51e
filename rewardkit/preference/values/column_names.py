"""The column names under which each field is recognised."""

import re
import unicodedata
from functools import lru_cache
from typing import Any

_RESPONSE = ("response", "output", "answer", "completion", "reply")
#: Names for `messages` that mark the conversation as one agent episode.
EPISODE_COLUMNS = ("traj", "trajectory")
#: For each field, the column names that it is recognised by, in order of precedence.
SYNONYMS: dict[str, tuple[str, ...]] = {
    "prompt": ("prompt", "question", "instruction", "query", "problem", "input"),
    "input": ("input",),
    "context": ("context", "contexts", "passage", "passages", "document", "documents", "article"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "messages": ("messages", "conversations", "conversation", *EPISODE_COLUMNS),
    "chosen": ("chosen", "chosen_response", "response_chosen", "chosen_answer", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "rejected_answer", "non_preferred_output"),
    "response_a": tuple(f"{word}{end}" for word in _RESPONSE for end in ("_a", "_0", "0", "_1", "1")),
    "response_b": tuple(f"{word}{end}" for word in _RESPONSE for end in ("_b", "_2", "2", "_1", "1")),
    "response": ("response", "completion", "output", "reply"),
    "responses": ("responses", "completions", "candidates", "answers", "outputs"),
    "ranked": ("ranked", "ranked_responses"),
    "label": ("label", "winner", "preference", "thumbs", "soft_label"),
    "reward": ("reward",),
    "rating": (),  # only the commands that read ratings look for it
    "steps": ("steps",),
    "labels": ("labels", "step_labels"),
    "step_values": ("step_values",),
    "rationales": ("rationales",),
    "p_chosen": ("p_chosen",),
    "p_a": ("p_a",),
    "tie": ("tie", "is_tie"),
    "margin": ("margin",),
    "scores": ("scores", "rewards", "ratings"),
    "ranks": ("ranks", "rank"),
    **{
        f"{side}_score": tuple(
            name for word in ("score", "reward", "rating") for name in (f"{side}_{word}", f"{word}_{side}")
        )
        for side in ("chosen", "rejected")
    },
    "score_a": ("score_a", "reward_a"),
    "score_b": ("score_b", "reward_b"),
    "reference": ("reference", "ground_truth"),
    "subset": ("subset",),
    "tools": ("tools",),
    "media": ("images", "image", "audios", "audio", "videos", "video"),
}
KNOWN_NAMES = {name for names in SYNONYMS.values() for name in names}


@lru_cache(maxsize=1024, typed=True)
def plain_name(column: Any) -> str:
    """`Response A`, `response-a` and `responseA` are all `response_a`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z](?![A-Z]))", " ", unicodedata.normalize("NFKC", str(column)))
    return re.sub(r"[\s_-]+", "_", words.strip().lower())
