"""Chat templates for Mistral's tokenizers. Their files have none: a version number says how a chat is written."""

from collections.abc import Collection
from string import Template
from typing import NamedTuple

_TEMPLATE = """\
{%- macro text_of(message) %}
  {%- if message.content is string %}{{ message.content }}
  {%- else %}{% for part in message.content or [] %}{{ part.text or '' }}{% endfor %}
  {%- endif %}
{%- endmacro %}
{%- set chat = namespace(system='', first_user=-1, last_user=-1) %}
{%- for message in messages %}
  {%- if message.role == 'system' %}
    {%- set chat.system = chat.system + text_of(message) + '\\n\\n' %}
  {%- elif message.role == 'user' %}
    {%- set chat.last_user = loop.index0 %}
    {%- if chat.first_user < 0 %}{% set chat.first_user = loop.index0 %}{% endif %}
  {%- endif %}
{%- endfor %}
{{- bos_token }}
{%- for message in messages %}
  {%- set content = text_of(message) %}
  {%- if message.role == 'system' %}
    {{- $system }}
  {%- elif message.role == 'user' %}
    {%- if tools and loop.index0 == chat.$tools_before %}
      {{- '[AVAILABLE_TOOLS]' + tools | tojson + '[/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {{- '[INST]' + $user + '[/INST]' }}
  {%- elif message.role == 'assistant' %}
    {{- content }}
    {%- for call in message.tool_calls or [] %}
      {%- set arguments = call.function.arguments %}
      {%- if arguments is not string %}{% set arguments = arguments | tojson %}{% endif %}
      {{- $call }}
    {%- endfor %}
    {{- eos_token }}
  {%- elif message.role == 'tool' %}
    {{- '[TOOL_RESULTS]' + $result + '[/TOOL_RESULTS]' }}
  {%- else %}
    {{- raise_exception('the roles are system, user, assistant and tool, and not ' + message.role) }}
  {%- endif %}
{%- endfor %}"""


class _Spelling(NamedTuple):
    """What differs between versions. Each fills the gap of its name in the template."""

    system: str
    user: str
    tools_before: str
    call: str
    result: str


_V3 = _Spelling(
    system="''",
    user="(chat.system if loop.index0 == chat.last_user else '') + content",
    tools_before="last_user",
    call="""('[TOOL_CALLS][' if loop.first else ', ') + '{"name": ' + call.function.name | tojson"""
    """ + ', "arguments": ' + arguments + (', "id": ' + call.id | tojson if call.id else '')"""
    """ + ('}]' if loop.last else '}')""",
    result="""'{"content": '"""
    """ + (content if content[:1] in ['{', '['] else content | tojson)"""
    """ + ', "call_id": ' + (message.tool_call_id or '') | tojson + '}'""",
)
_V7 = _V3._replace(
    system="'[SYSTEM_PROMPT]' + content + '[/SYSTEM_PROMPT]'",
    user="content",
    result="(message.tool_call_id or '') + '[TOOL_CONTENT]' + content",
)
_V11 = _V7._replace(
    call="'[TOOL_CALLS]' + call.function.name + ('[CALL_ID]' + call.id if call.id else '') + '[ARGS]' + arguments"
)
_V13 = _V11._replace(
    tools_before="first_user",
    call="'[TOOL_CALLS]' + call.function.name + '[ARGS]' + arguments",
    result="content",
)
_VERSIONS = {"v3": _V3, "v7": _V7, "v11": _V11, "v13": _V13}
_NEWEST_TOKENS = {"[MODEL_SETTINGS]": "v15", "[CALL_ID]": "v11", "[ARGS]": "v13", "[SYSTEM_PROMPT]": "v7"}
"""The first of these that a vocabulary has tells its version, where no file states it."""


def mistral_template(version: str | None, tokens: Collection[str]) -> str | None:
    """None for a version that is not known, and for a vocabulary that is not made for chats."""
    version = version or next((implied for token, implied in _NEWEST_TOKENS.items() if token in tokens), "v3")
    if version not in _VERSIONS or "[INST]" not in tokens:
        return None
    return Template(_TEMPLATE).substitute(_VERSIONS[version]._asdict())
