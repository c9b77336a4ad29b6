"""Llama 3: one bare JSON object."""

from stanchion_gateway.dialects.dialect import CallFormat, Dialect

LLAMA3 = Dialect(
    name="llama3_json",
    signs=("<|start_header_id|>", "ipython"),
    calls=CallFormat(
        openings={"<|python_tag|>": '{"name": "', '{"name": "': ""},
        infix='", "parameters": ',
        separator='}; {"name": "',
        closing="}",
        allows_several=False,  # its template refuses a turn with two calls
    ),
)
