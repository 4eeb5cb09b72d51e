"""From a prompt and response in a policy's chat template, back to messages.

A guess counts only if it renders the same.
"""

import re
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.reasoning import ReasoningFormat, split_continuation
from rewardkit.core.types import Content, Message, Sample
from rewardkit.engine.templates.chat_template import ChatTemplate
from rewardkit.engine.templates.options import DEFAULT_OPTIONS

# Unicode noncharacters, which stand for a message's text and for today's date.
_SAID = "\ufdd1"
_DATE = "\ufdd2"
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|<(?:start|end)_of_turn>|\[/INST\]|(?:</s>|<eos>)\s*$")
_NAME_THE_POLICY = "Name the policy's folder or hub id as `policy`."


class Unrenderer:
    """`is_guess` says that the tokenizer may not be the policy's. Text with signs of another one is then refused."""

    def __init__(self, tokenizer: Any = None, stop_ids: Any = (), is_guess: bool = False) -> None:
        self.tokenizer = tokenizer
        self._is_guess = is_guess or not tokenizer
        self._template: str | None = None
        self._reasoning_format: ReasoningFormat | None = None
        self._stops: list[str] = tokenizer.convert_ids_to_tokens(list(stop_ids)) if tokenizer else []
        self._specials: list[str] = list(tokenizer.all_special_tokens) if tokenizer else []
        if tokenizer and tokenizer.chat_template:
            self._template = re.sub(r"strftime_now\(.*?\)", f"'{_DATE}'", tokenizer.get_chat_template())
            self._reasoning_format = ChatTemplate(tokenizer, DEFAULT_OPTIONS).reasoning_format
            self._head, self._to_assistant, self._to_user, self._cue = self._between("user", "assistant", "user")
            try:
                self._system: list[str] = self._between("system", "user")[:2]
            except InputError:
                self._system = []
            added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
            self._specials = list({*added, *self._specials})
            ends = sorted((self._to_user.index(it), it) for it in self._specials if it in self._to_user)
            self._stops += [token for _, token in ends[:1]]

    def sample(self, query: str, prompt: str, reference: Any) -> Sample:
        messages, response = self.split(query, prompt)
        # Only the policy's own tokenizer can say that a stop token is missing.
        finished = self._is_guess or query.endswith(tuple(self._stops))
        declared = None if isinstance(messages, str) else self._reasoning_format
        parsed = split_continuation(prompt, response) or (declared.split(response) if declared else None)
        return Sample(messages, response, reference, finished=finished, parsed=parsed)

    def split(self, query: str, prompt: str) -> tuple[Content, str]:
        """`query` is `prompt` and its response, decoded with special tokens."""
        response = query[self._seam(query, prompt) :]
        response = next((response.removesuffix(stop) for stop in self._stops if response.endswith(stop)), response)
        if self._template and (messages := self._messages(prompt)):
            return messages, response
        bare = prompt.removeprefix(getattr(self.tokenizer, "bos_token", None) or "")
        if _LOOKS_SPECIAL.search(bare) or any(it in bare for it in self._specials):
            raise InputError(f"the prompt is not in a chat template that we know. {_NAME_THE_POLICY}")
        if self._is_guess and (found := _LOOKS_SPECIAL.search(response)):
            raise InputError(f"the response holds {found[0].strip()}, which may be a stop token. {_NAME_THE_POLICY}")
        return bare, response

    def _seam(self, query: str, prompt: str) -> int:
        if query.startswith(prompt):
            return len(prompt)
        if self.tokenizer:
            prompt = self.tokenizer.decode(self.tokenizer(prompt, add_special_tokens=False)["input_ids"])
        # A long prompt loses its start, perhaps inside a character.
        for end in reversed([found.end() for found in re.finditer(re.escape(prompt[-8:]), query[: len(prompt) + 8])]):
            if prompt.endswith(query[:end].lstrip("\ufffd ")):
                return end
        raise InputError(f"`query` does not begin with its prompt. {_NAME_THE_POLICY}")

    def _messages(self, prompt: str) -> list[Message] | None:
        """A template's own system message is not the user's, so the reading with none is tried first."""
        if not prompt.endswith(self._cue):
            return None
        openings = [[self._head], self._system] if self._system else [[self._head]]
        for opening in openings:
            if found := re.match("(.*?)".join(map(_pattern, opening)), prompt, re.DOTALL):
                messages = [{"role": "system", "content": text} for text in found.groups()]
                rest = prompt[found.end() : len(prompt) - len(self._cue)]
                role = "user"
                while (seam := self._to_assistant if role == "user" else self._to_user) and seam in rest:
                    said, _, rest = rest.partition(seam)
                    messages.append({"role": role, "content": said})
                    role = "assistant" if role == "user" else "user"
                messages.append({"role": role, "content": rest})
                has_markup = any(it in turn["content"] for turn in messages for it in self._specials)
                if not has_markup and role == "user" and _matches(self._render(messages), prompt):
                    return messages
        return None

    def _between(self, *roles: str) -> list[str]:
        """What the template writes around these turns."""
        parts = self._render([{"role": role, "content": _SAID} for role in roles]).split(_SAID)
        if len(parts) != len(roles) + 1:
            raise InputError("the policy's chat template does not write each message once, so it cannot be undone.")
        return parts

    def _render(self, messages: list[Message]) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self._template, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:
            raise InputError(f"the policy's chat template refuses these turns ({error})") from error


def _pattern(rendered: str) -> str:
    return r"[^\n]{1,40}?".join(map(re.escape, rendered.split(_DATE)))


def _matches(rendered: str, prompt: str) -> bool:
    return bool(re.fullmatch(_pattern(rendered), prompt)) if _DATE in rendered else rendered == prompt
