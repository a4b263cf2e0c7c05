"""A model that thinks, calls a tool once, and answers when it has the result."""

from itertools import pairwise

from tests.tiny import EOS, scripted_model, tiny_tokenizer

CALL = ["<think>", "Hm.", "</think>", "<tool_call>", '{"name": "add", "arguments": {"a": 2}}']
TEMPLATE = """{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.reasoning_content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor -%}
<e>{% endfor %}{{ '!' if messages[-1].role == 'tool' else '?' }}"""


def calling_model():
    """Returns it with its tokenizer. After "#" it writes a malformed call, and then a good one."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_tokens([*CALL, "</tool_call>", odd := "<tool_call>{oops</tool_call>"])
    scripts = ["?", *CALL, "</tool_call>", "<e>"], ["!", "3", "<e>"], ["#", odd, "<tool_call>"]
    pairs = [pair for each in scripts for pair in pairwise(tokenizer.convert_tokens_to_ids(each))]
    return scripted_model(dict(pairs), eos_token_id=EOS), tokenizer
