"""From a prompt and response in a policy's chat template, back to messages.

The messages are accepted only if they render as the same text.
"""

import re
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.reasoning import ReasoningFormat, split_continuation
from rewardkit.core.types import Content, Message, Sample
from rewardkit.engine.templates.chat_template import ChatTemplate
from rewardkit.engine.templates.options import DEFAULT_OPTIONS

# Unicode noncharacters, which stand for a message's text and for today's date.
_CONTENT = "\ufdd1"
_DATE = "\ufdd2"
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|<(?:start|end)_of_turn>|\[/INST\]|(?:</s>|<eos>)\s*$")
_NAME_THE_POLICY = "Name the policy's folder or hub id as `policy`."


class Unrenderer:
    """Undoes a tokenizer's chat template.

    `is_guess` says that the tokenizer may not be the policy's. Text with signs of another one is then refused.
    """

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
            markup = self._between("user", "assistant", "user")
            self._prefix, self._to_assistant, self._to_user, self._generation_prompt = markup
            try:
                self._system: list[str] = self._between("system", "user")[:2]
            except InputError:
                self._system = []
            added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
            self._specials = list({*added, *self._specials})
            ends = sorted((self._to_user.index(token), token) for token in self._specials if token in self._to_user)
            self._stops += [token for _, token in ends[:1]]

    def sample(self, query: str, prompt: str, reference: Any) -> Sample:
        messages, response = self.split(query, prompt)
        # Only the policy's own tokenizer can say that a stop token is missing.
        finished = self._is_guess or query.endswith(tuple(self._stops))
        declared = None if isinstance(messages, str) else self._reasoning_format
        parsed = split_continuation(prompt, response) or (declared.split(response) if declared else None)
        return Sample(messages, response, reference, finished=finished, parsed=parsed)

    def split(self, query: str, prompt: str) -> tuple[Content, str]:
        """The prompt, as messages or plain text, and the response. `query` is both, decoded with special tokens."""
        response = query[self._response_start(query, prompt) :]
        response = next((response.removesuffix(stop) for stop in self._stops if response.endswith(stop)), response)
        if self._template and (messages := self._messages(prompt)):
            return messages, response
        bare = prompt.removeprefix(getattr(self.tokenizer, "bos_token", None) or "")
        if _LOOKS_SPECIAL.search(bare) or any(token in bare for token in self._specials):
            raise InputError(f"the prompt is not in a chat template that we know. {_NAME_THE_POLICY}")
        if self._is_guess and (match := _LOOKS_SPECIAL.search(response)):
            raise InputError(f"the response holds {match[0].strip()}, which may be a stop token. {_NAME_THE_POLICY}")
        return bare, response

    def _response_start(self, query: str, prompt: str) -> int:
        if query.startswith(prompt):
            return len(prompt)
        if self.tokenizer:
            prompt = self.tokenizer.decode(self.tokenizer(prompt, add_special_tokens=False)["input_ids"])
        # A long prompt loses its start, perhaps inside a character.
        for end in reversed([match.end() for match in re.finditer(re.escape(prompt[-8:]), query[: len(prompt) + 8])]):
            if prompt.endswith(query[:end].lstrip("\ufffd ")):
                return end
        raise InputError(f"`query` does not begin with its prompt. {_NAME_THE_POLICY}")

    def _messages(self, prompt: str) -> list[Message] | None:
        """The messages that render as `prompt`, if any.

        A template's default system message is not the user's, so the reading with none is tried first.
        """
        if not prompt.endswith(self._generation_prompt):
            return None
        openings = [[self._prefix], self._system] if self._system else [[self._prefix]]
        for opening in openings:
            if match := re.match("(.*?)".join(map(_pattern, opening)), prompt, re.DOTALL):
                messages = [{"role": "system", "content": text} for text in match.groups()]
                rest = prompt[match.end() : len(prompt) - len(self._generation_prompt)]
                role = "user"
                while (separator := self._to_assistant if role == "user" else self._to_user) and separator in rest:
                    content, _, rest = rest.partition(separator)
                    messages.append({"role": role, "content": content})
                    role = "assistant" if role == "user" else "user"
                messages.append({"role": role, "content": rest})
                has_markup = any(token in turn["content"] for turn in messages for token in self._specials)
                if not has_markup and role == "user" and _matches(self._render(messages), prompt):
                    return messages
        return None

    def _between(self, *roles: str) -> list[str]:
        """What the template writes around these turns."""
        parts = self._render([{"role": role, "content": _CONTENT} for role in roles]).split(_CONTENT)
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
