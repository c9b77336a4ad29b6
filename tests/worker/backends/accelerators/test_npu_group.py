"""Two ranks of the npu backend, on the stand-in. Gloo carries what HCCL would."""

import json

from stanchion_shared.vocabulary.token_bytes import read_vocabulary
from stanchion_shared.wire.sequences import GrammarSpec, Sampling
from stanchion_worker.backends.builtin import choose_npu
from stanchion_worker.checkpoint.assets import read_assets
from tests.worker.backends.accelerators import scenarios, torch_npu_stand_in
from tests.worker.ranks.threaded_group import ThreadedGroup


@scenarios.on_the_npu_stand_in  # a card's machine may have neither xgrammar nor the tokenizer
def test_a_w8a8_deepseek_serves_a_strict_schema_beside_a_stream(npu, tmp_path):
    import jsonschema
    import xgrammar

    from stanchion_shared.vocabulary.compiled_grammars import pack_grammar, tokenizer_info
    from tests.e2e.test_reported_failures import MATH_SCHEMA
    from tests.worker.ranks.answers import CLOSING_BIAS, PROMPT, write_w8a8_deepseek

    folder = write_w8a8_deepseek(tmp_path)
    group = ThreadedGroup(
        choose_npu,
        folder,
        2,
        load=lambda choose, *rest, **options: scenarios.load_on(choose, npu, *rest, **options),
        max_step_tokens=32,
    )
    assets = read_assets(folder, group.traits.vocab_size, None)
    grammar = GrammarSpec("json_schema", json.dumps(MATH_SCHEMA))
    compiler = xgrammar.GrammarCompiler(tokenizer_info(assets), max_threads=1)
    blob = pack_grammar(compiler.compile_json_schema(grammar.source, any_whitespace=False))
    rig = scenarios.rig_for(group, assets=assets, grammar_blobs={grammar: blob}, step_tokens=32)
    torch_npu_stand_in.calls.clear()

    stream = rig.add(PROMPT[:20], 10)
    answer = rig.run(PROMPT, 200, grammar=grammar, sampling=Sampling(logit_bias=CLOSING_BIAS))

    assert (rig.finish_reason(answer), len(rig.tokens(stream))) == ("stop", 10)
    pieces = read_vocabulary(assets).token_bytes
    jsonschema.validate(json.loads(b"".join(pieces[i] for i in rig.tokens(answer))), MATH_SCHEMA)
    assert torch_npu_stand_in.calls["npu_quant_matmul"]
