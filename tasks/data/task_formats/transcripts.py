"""Conversations that are written out as one text: "Human: … Assistant:" transcripts, and chat templates' markup."""

import re
from collections.abc import Iterable

from ....modeling.chat.conversation import Turn

TRANSCRIPT_WARNING = "a prompt holds a `Human:` and `Assistant:` transcript, which stays one turn; give it as turns"
TEMPLATE_WARNING = "a prompt holds a chat template's markup, which stays text inside the real template; remove it"

_HUMAN = "Human:"
_ASSISTANT = "Assistant:"
_BLANK_LINE = "\n\n"  # between the turns of Anthropic's HH-RLHF
_TEMPLATE_MARKUP = re.compile(
    r"<\|(?:im_start|im_end|start_header_id|eot_id|system|user|assistant)\|>|\[/?INST\]|<(?:start|end)_of_turn>"
)


def split_transcript(text: str, separator: str = _BLANK_LINE) -> list[Turn]:
    """Return the turns of a transcript, or none unless the text starts with a speaker's name."""
    before, *parts = re.split(rf"(?:^|{separator})(Human|Assistant): ?", text)
    if before.strip():
        return []
    said = zip(parts[::2], parts[1::2], strict=True)
    return [Turn("user" if speaker == "Human" else "assistant", words) for speaker, words in said]


def _prompt_turns(prompt: str) -> list[Turn]:
    """Return the turns of a prompt, or none unless it is a transcript in which the assistant is next to speak."""
    separator = next((gap for gap in (_BLANK_LINE, "\n", " ") if gap + _ASSISTANT in prompt), None)
    if not (separator and prompt.startswith(_HUMAN)):
        return []
    turns = split_transcript(prompt.removesuffix(_ASSISTANT), separator)
    if turns[-1].role == "assistant" and not prompt.endswith(_ASSISTANT):  # the reply may be a verdict on the talk
        return []
    return [turn._replace(text=turn.text.strip()) for turn in turns]


def read_transcript_exchange(prompt: str, reply: list[Turn]) -> tuple[list[Turn], list[Turn]] | None:
    """Return a prompt and its reply as turns, or None if the prompt is no transcript.

    The `Assistant:` before the reply may stand on either side. The reply may repeat the prompt, and have more turns.
    """
    prompt = prompt.strip()
    if not prompt.startswith(_HUMAN):
        return None
    if len(reply) > 1:
        turns = _prompt_turns(prompt)
        return (turns, reply) if turns else None
    text = reply[0].text
    if text.lstrip().startswith(prompt):
        text = text.lstrip().removeprefix(prompt)
    if text.lstrip().startswith(_ASSISTANT):
        text = text.lstrip().removeprefix(_ASSISTANT)
        if _ASSISTANT not in prompt:
            prompt += _BLANK_LINE + _ASSISTANT
    if not (turns := _prompt_turns(prompt)):
        return None
    first, *later = split_transcript(_ASSISTANT + text)
    return turns, [reply[0]._replace(text=first.text), *later]


def _is_transcript(text: str) -> bool:
    text = text.strip()
    return (text.startswith(_HUMAN) and _ASSISTANT in text) or (_HUMAN in text and text.endswith(_ASSISTANT))


def prompt_warnings(turns: Iterable[Turn]) -> list[str]:
    """Return a warning for each way in which a conversation's prompts still spell out turns of their own."""
    prompts = [turn.text for turn in turns if turn.role in ("system", "user")]
    warnings = []
    if any(map(_is_transcript, prompts)):
        warnings.append(TRANSCRIPT_WARNING)
    if any(map(_TEMPLATE_MARKUP.search, prompts)):
        warnings.append(TEMPLATE_WARNING)
    return warnings
