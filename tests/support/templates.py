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


def gemma4_template(joins_turns=True):
    """Like Gemma 4's, it writes results within the model's turn, and a message's text after its results.

    Only the later ones keep the turn open between two messages of the assistant's.
    """
    pieces = [
        "{% macro value(v) %}",
        '{% if v is string %}<|"|>{{ v }}<|"|>',
        "{% elif v is mapping %}{{ '{' }}",
        "{% for k, item in v | dictsort %}{{ k }}:{{ value(item) }}{{ '' if loop.last else ',' }}{% endfor %}}",
        "{% elif v is sequence %}[{% for item in v %}{{ value(item) }}{{ '' if loop.last else ',' }}{% endfor %}]",
        "{% else %}{{ v | tojson }}{% endif %}",
        "{% endmacro %}",
        "{{ '<|think|>' if enable_thinking }}{{ tools | tojson if tools }}",
        "{% for m in messages if m.role != 'tool' %}",
        "{% set is_model = m.role == 'assistant' %}",
        "{% if not (is_model and loop.previtem and loop.previtem.role == m.role) %}<|turn>{{ m.role }}:{% endif %}",
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}",
        "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}",
        "<tool_call|>{% endfor %}",
        "{% for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id %}",
        "<|tool_response>{{ r.content }}<tool_response|>{% endfor %}{% endfor %}",
        "{{ m.content }}",
        "{% set goes_on = is_model and loop.nextitem and loop.nextitem.role == m.role %}" if joins_turns else "",
        "{% if m.content and not goes_on %}<turn|>{% endif %}",
        "{% endfor %}",
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>assistant:",
        "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}",
        "{% elif add_generation_prompt and enable_thinking %}<|channel>thought\n{% endif %}",
    ]
    return "".join(pieces)


# Like gpt-oss's, it takes one call in a message, reads `thinking`, and refuses that beside the text of a call.
GPT_OSS_TEMPLATE = "".join(
    [
        "<|start|>system<|message|>effort={{ reasoning_effort }};{{ tools | tojson if tools }}",
        "{% for t in tools or [] %}{% for p in (t.function.parameters.properties or {}).values() %}",
        "{{ 'usually ' + p.default if p.enum and p.default is defined }}{% endfor %}{% endfor %}<|end|>",
        "{% for m in messages %}",
        "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('one or the other') }}{% endif %}",
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}",
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}",
        "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary",
        "<|message|>{{ f.arguments | tojson }}<|call|>",
        "{% else %}",
        "<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>",
        "{% endif %}",
        "{% endfor %}",
        "{{ '<|start|>assistant' if add_generation_prompt }}",
    ]
)
# Like Ministral's, it reads reasoning only from a chunk of the content.
MINISTRAL_TEMPLATE = "".join(
    [
        "{{ tools | tojson if tools }}",
        "{% for m in messages %}({{ m.role }})",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for chunk in m.content %}",
        "{{ chunk.text if chunk.type == 'text' else '[THINK]' + chunk.thinking + '[/THINK]' }}",
        "{% endfor %}{% endif %}",
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
        "{% endfor %}{% endfor %}",
    ]
)
TEMPLATES |= {"Gemma4": gemma4_template(), "GptOss": GPT_OSS_TEMPLATE}
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
MARKERS += ["[THINK]", "[/THINK]"]
MARKERS += ["<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
MARKERS += ["<|tool_response>", "<tool_response|>"]
MARKERS += ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]


def with_template(tokenizer, text, markers=None):
    """Copy a tokenizer and set its chat template. `markers` adds MARKERS as "special" or as plain "added" tokens."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = text
    if markers:
        tokenizer.add_tokens(MARKERS, special_tokens=markers == "special")
    return tokenizer
