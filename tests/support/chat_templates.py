"""Small chat templates that behave as the published ones do, and what a model should learn under each."""

import re
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from lmkiln.modeling.chat.template import BUILTIN_TEMPLATE
from support import prose

# It trims each turn, always has a system turn, takes one call at a time, and quotes a tool's result.
LLAMA3 = r"""
{%- macro head(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{{- bos_token ~ head('system') ~ 'Today: 26 Jul 2024\n\n' ~ (messages[0].content | trim if has_system else '') }}
{{- '<|eot_id|>' }}
{%- for turn in messages[has_system | int:] %}
  {%- if loop.first and tools is not none %}
    {{- head('user') ~ 'Call one of:\n' ~ tools | map('tojson', indent=4) | join('\n\n') ~ '\n\n' }}
    {{- turn.content | trim ~ '<|eot_id|>' }}
  {%- elif 'tool_calls' in turn %}
    {%- if turn.tool_calls | length != 1 %}{{ raise_exception('one call at a time') }}{% endif %}
    {%- set call = turn.tool_calls[0].function %}
    {{- head('assistant') ~ '{"name": "' ~ call.name ~ '", "parameters": ' ~ call.arguments | tojson ~ '}<|eom_id|>' }}
  {%- elif turn.role == 'tool' %}
    {{- head('ipython') ~ turn.content | tojson ~ '<|eot_id|>' }}
  {%- else %}
    {{- head(turn.role) ~ turn.content | trim ~ '<|eot_id|>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ head('assistant') }}{% endif %}"""

# Both Qwens put the tools in the system turn, and a run of results in one user turn.
_QWEN = r"""
{%- set system = messages[0].content if messages[0].role == 'system' else DEFAULT_SYSTEM %}
{%- if tools %}
  {%- set listed = '<tools>\n' ~ tools | map('tojson') | join('\n') ~ '\n</tools>' %}
  {%- set system = (system or '') ~ '\n\n' ~ listed ~ '\nAnswer in <tool_call></tool_call> tags.' %}
{%- endif %}
{%- if system is not none %}{{ '<|im_start|>system\n' ~ system ~ '<|im_end|>\n' }}{% endif %}
{%- for turn in messages if turn.role != 'system' %}
  {%- if turn.role == 'tool' %}
    {{- '<|im_start|>user' if loop.previtem.role != 'tool' }}
    {{- '\n<tool_response>\n' ~ turn.content ~ '\n</tool_response>' }}
    {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
  {%- else %}
    {%- set said = namespace(text=turn.content) %}
    {{- '<|im_start|>' ~ turn.role ~ '\n' }}
    THINKING
    {{- said.text }}
    {%- for call in turn.tool_calls or [] %}
      {{- '\n' if said.text or not loop.first }}
      {{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
      {{- call.function.arguments | tojson ~ '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
QWEN25 = _QWEN.replace("DEFAULT_SYSTEM", "'You help.'").replace("    THINKING\n", "")

# It takes the reasoning out of the text, shows it only after the last question, and gives the last reply a block
# even if that is empty.
_THINKING = r"""
    {%- if turn.role == 'assistant' %}
      {%- set thought = turn.reasoning_content or '' %}
      {%- if not thought and '</think>' in said.text %}
        {%- set thought = said.text.split('</think>')[0].split('<think>')[-1] %}
        {%- set said.text = said.text.split('</think>')[-1].lstrip('\n') %}
      {%- endif %}
      {%- set later = messages[messages | length - loop.revindex0:] %}
      {%- if 'user' not in later | map(attribute='role') and (loop.last or thought) %}
        {{- '<think>\n' ~ thought.strip('\n') ~ '\n</think>\n\n' }}
        {%- set said.text = said.text.lstrip('\n') %}
      {%- endif %}
    {%- endif %}"""
QWEN3 = _QWEN.replace("DEFAULT_SYSTEM", "none").replace("    THINKING", _THINKING)

# It folds the system turn into the first question, calls the assistant `model`, and knows no tools.
GEMMA = r"""
{{- bos_token }}
{%- for turn in messages if turn.role != 'system' %}
  {%- if (turn.role == 'user') != (loop.index is odd) %}{{ raise_exception('the roles must alternate') }}{% endif %}
  {{- '<start_of_turn>' ~ ['user', 'model'][loop.index0 % 2] ~ '\n' }}
  {{- messages[0].content ~ '\n\n' if loop.first and messages[0].role == 'system' }}
  {{- turn.content | trim ~ '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt }}"""

# It has no headers, moves the tools and the system turn to the last question, and demands ids of nine characters.
MISTRAL = r"""
{%- macro checked(id) %}{{ id if id and id | length == 9 else raise_exception('an id has 9 characters') }}{% endmacro %}
{{- bos_token }}
{%- for turn in messages %}
  {%- if turn.role == 'user' %}
    {%- if tools is not none and 'user' not in messages[loop.index:] | map(attribute='role') %}
      {{- '[AVAILABLE_TOOLS] ' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {%- set system = messages[0].content ~ '\n\n' if loop.last and messages[0].role == 'system' else '' %}
    {{- '[INST] ' ~ system ~ turn.content ~ '[/INST]' }}
  {%- elif turn.tool_calls is defined %}
    {{- '[TOOL_CALLS] [' }}
    {%- for call in turn.tool_calls %}
      {{- (call.function | tojson)[:-1] ~ ', "id": "' ~ checked(call.id) ~ '"}' ~ (']' if loop.last else ', ') }}
    {%- endfor %}
    {{- eos_token }}
  {%- elif turn.role == 'assistant' %}
    {{- ' ' ~ turn.content | trim ~ eos_token }}
  {%- elif turn.role == 'tool' %}
    {{- '[TOOL_RESULTS] {"content": ' ~ turn.content ~ ', "call_id": "' ~ checked(turn.tool_call_id) }}
    {{- '"}[/TOOL_RESULTS]' }}
  {%- endif %}
{%- endfor %}"""

# It shows any role, and neither tools nor calls.
SMOLLM2 = r"""
{{- '<|im_start|>system\nYou help.<|im_end|>\n' if messages[0].role != 'system' }}
{%- for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n' }}{% endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""


class Style(NamedTuple):
    template: str
    eos: str
    reply: str
    """A pattern whose group is a reply in the rendered text, with its end token."""
    max_calls: int = 3
    space_marks: bool = False
    """Whether its tokenizer is like SentencePiece's, where a word's token holds the space before it."""


_CHATML_REPLY = r"<\|im_start\|>assistant\n(?:<think>\n\n</think>\n\n)?(.*?<\|im_end\|>)"
STYLES = {
    "builtin": Style(BUILTIN_TEMPLATE, "</s>", r"<\|assistant\|>(.*?</s>)"),
    "llama3": Style(LLAMA3, "<|eot_id|>", r"assistant<\|end_header_id\|>\n\n(.*?<\|eo[mt]_id\|>)", max_calls=1),
    "qwen2.5": Style(QWEN25, "<|im_end|>", _CHATML_REPLY),
    "qwen3": Style(QWEN3, "<|im_end|>", _CHATML_REPLY),
    "gemma": Style(GEMMA, "</s>", r"<start_of_turn>model\n(.*?<end_of_turn>)", max_calls=0, space_marks=True),
    "mistral": Style(MISTRAL, "</s>", r"\[/(?:INST|TOOL_RESULTS)\](?!\[TOOL_RESULTS)(.*?</s>)", space_marks=True),
    "smollm2": Style(SMOLLM2, "<|im_end|>", _CHATML_REPLY, max_calls=0),
}


def save_tokenizer(folder, template, eos="</s>", *, space_marks=False, adds_bos=False):
    """Save a tokenizer whose special tokens are those of the templates above, and return transformers' view of it."""
    spelt = re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]+\]", "".join(style.template for style in STYLES.values()))
    special = ["<s>", "</s>", *sorted(set(spelt))]
    backend = Tokenizer(models.BPE(byte_fallback=space_marks))
    if space_marks:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        backend.decoder = decoders.Metaspace(prepend_scheme="never")
        alphabet = [*map(chr, range(33, 127)), *"\n\té🫨"]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(prose(50), trainer)
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
