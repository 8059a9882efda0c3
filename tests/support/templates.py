"""Small chat templates that write calls as each kind of model does."""

import copy


def template(call, between="", before="", after="", opening="", checks=""):
    """A ChatML template made from pieces of Jinja.

    `call` renders one call of the function `f`; `before`, `between` and `after` surround a message's calls. `opening`
    ends the generation prompt. `checks` runs first for each message `m`.
    """
    pieces = [
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}",
        "{% for m in messages %}",
        checks,
        "<|im_start|>{{ m.role }}\n\n",
        "{% if m.reasoning_content %}(thought: {{ m.reasoning_content }}){% endif %}",
        "{{ m.content }}",
        "{% if m.tool_calls %}",
        before,
        "{% for c in m.tool_calls %}{% set f = c.function %}",
        call,
        "{% if not loop.last %}" + between + "{% endif %}",
        "{% endfor %}",
        after,
        "{% endif %}",
        "<|im_end|>",
        "{% endfor %}",
        "{% if add_generation_prompt %}<|im_start|>assistant\n\n" + opening + "{% endif %}",
    ]
    return "".join(pieces)


HERMES_CALL = "<tool_call>\n{{ f | tojson }}\n</tool_call>"
SHORT_IDS = "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
ONE_CALL = "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
TEMPLATES = {
    "Hermes": template(HERMES_CALL, between="{{ '\\n' }}"),
    "QwenXml": template(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
        "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        between="{{ '\\n' }}",
    ),
    "Llama": template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', checks=ONE_CALL),
    "MistralList": template("{{ f | tojson }}", between=", ", before="[TOOL_CALLS][", after="]", checks=SHORT_IDS),
    "MistralArgs": template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", checks=SHORT_IDS),
}
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]


def with_template(tokenizer, text, markers=None):
    """Copy a tokenizer and set its chat template. `markers` adds MARKERS as "special" or as plain "added" tokens."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = text
    if markers:
        tokenizer.add_tokens(MARKERS, special_tokens=markers == "special")
    return tokenizer
