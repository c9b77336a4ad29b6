"""A background request that has one of a server's two seats, and nearly all of its blocks."""

from tests.harness.fleet import FAKE
from tests.harness.servers import wait_until
from tests.harness.stack import Stack
from tests.harness.streams import Stream


def test_interactive_requests_pass_a_running_line_which_ends_unchanged(tmp_path):
    with Stack(tmp_path, env=FAKE) as stack:
        stack.serve("--max-num-seqs", 2, "--kv-cache-memory", "4MiB")  # 4,096 tokens
        bulk = stack.client.with_options(default_headers={"x-stanchion-priority": "background"})
        fields = {"seed": 1, "ignore_eos": True, "max_tokens": 100}
        line = Stream(stack, [50] * 3900, bulk, **fields)
        line.wait_for_chunks()
        Stream(stack, [[60] * 1500, [70] * 1500], max_tokens=5).result()
        assert not line.is_done
        assert line.result() == Stream(stack, [50] * 3900, **fields).result()
        wait_until(lambda: stack.metric("stanchion_worker_preemptions"), "the preemption to show")
        assert stack.metric("stanchion_failovers_total") == 0
