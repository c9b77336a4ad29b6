"""Chat templates with the traits of each model family's, and none of their bulk."""


def _deepseek(words):
    return f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")


def _template(*, listing, call, result, before_calls="", after_calls="", check=""):
    return (
        f"{listing}{{% for m in messages %}}{check}"
        f"{{% if m.role == 'tool' %}}{result}"
        f"{{% elif m.tool_calls %}}{before_calls}"
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}{after_calls}"
        "{% else %}({{ m.role }}){{ m.content }}{% endif %}{% endfor %}"
    )


_LISTING = "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}"
_NAME_AND = '{"name": "{{ f.name }}", "KEY": {{ f.arguments | tojson }}}'
_NINE_CHARACTERS = (
    "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}"
    "{{ raise_exception('ids have nine characters') }}{% endif %}"
)
_ONE_CALL = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call only') }}{% endif %}"


def _mistral(before_calls):
    return _template(
        listing=_LISTING,
        before_calls=before_calls,
        call=_NAME_AND.replace("KEY", "arguments"),
        after_calls="]",
        result="[TOOL_RESULTS]{{ m.content }}",
        check=_NINE_CHARACTERS,
    )


def _deepseek_template(call):
    """Lists no tools, and joins the arguments on as text."""
    return _template(
        listing="",
        before_calls=_deepseek("tool calls begin"),
        call=_deepseek("tool call begin") + call + _deepseek("tool call end"),
        after_calls=_deepseek("tool calls end"),
        result=_deepseek("tool output begin") + "{{ m.content }}",
    )


TEMPLATES = {
    "generic": "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}",
    "hermes": _template(
        listing=_LISTING,
        call="<tool_call>\n" + _NAME_AND.replace("KEY", "arguments") + "\n</tool_call>",
        result="<tool_response>{{ m.content }}",
    ),
    "llama3": _template(
        listing=_LISTING,
        call=_NAME_AND.replace("KEY", "parameters"),
        result="<|start_header_id|>ipython{{ m.content }}",
        check=_ONE_CALL,
    ),
    "mistral": _mistral("[TOOL_CALLS]["),
    "mistral_spaced": _mistral("[TOOL_CALLS] ["),
    "mistral_args": _template(
        listing=_LISTING,
        call="[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        result="[TOOL_RESULTS]{{ m.content }}",
        check=_NINE_CHARACTERS,
    ),
    "deepseek_v3": _deepseek_template(
        "function" + _deepseek("tool sep") + "{{ f.name + '\n```json\n' + f.arguments }}\n```"
    ),
    "deepseek_v31": _deepseek_template(
        "{{ f.name }}" + _deepseek("tool sep") + "{{ '' + f.arguments }}"
    ),
}

# As Qwen3: the model opens its own thinking, unless the prompt has closed it in advance.
OPTIONAL_THINKING = (
    TEMPLATES["hermes"] + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
# As DeepSeek-R1: the prompt opens it.
OPEN_THINKING = "{{ messages[-1].content.split('</think>')[-1] }}<think>\n"
