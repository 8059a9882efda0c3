"""An agent's loop on a model with recurrent layers, under a template that drops thinking as Qwen3.5's does."""

from freetoken import LLM
from tests.support.models import FAMILIES, save_tiny_byte_model

TEMPLATE = """\
{%- set state = namespace(last_user=0) %}
{%- for message in messages %}{% if message.role == 'user' %}{% set state.last_user = loop.index %}{% endif %}
{%- endfor %}
{{- tools | tojson if tools }}
{%- for message in messages %}[{{ message.role }}]
{%- if loop.index > state.last_user and message.reasoning_content %}<think>{{ message.reasoning_content }}</think>
{%- endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{%- endfor %}[assistant]"""


def test_most_tokens_are_cached_although_a_new_message_rewrites_the_history(tmp_path):
    overrides = FAMILIES["qwen3_5_text"] | {"family": "qwen3_5_text", "max_position_embeddings": 8192}
    (save_tiny_byte_model(tmp_path, **overrides) / "chat_template.jinja").write_text(TEMPLATE)
    llm = LLM(str(tmp_path), threads=1, max_num_seqs=1)
    messages = [{"role": "user", "content": "Rename the function in every file. " * 10}]
    usages = []
    for call in range(20):
        (reply,) = llm.chat(messages, max_tokens=20, seed=call, progress=False)
        usages.append(reply.usage)
        messages.append({"role": "assistant", "reasoning_content": f"File {call} is next. " * 3, "content": "Reading."})
        messages.append({"role": "user" if call == 12 else "tool", "content": f"line {call} " * 15})
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    assert cached[13] == cached[1] > 300
    assert sum(cached) > 0.8 * sum(usage["prompt_tokens"] for usage in usages)
