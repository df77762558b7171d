import importlib
import json

import pytest

from petalgate_proto.v1 import worker_pb2 as pb


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_dialogue_still_makes_its_request():
    old, calls, options = (
        importlib.import_module(f"petalgate.api.{name}")
        for name in ("dialogue.conversation", "dialogue.calls", "options")
    )
    use = old.ToolUse([calls.Tool("now", "", {})], "required", several=False)
    dialogue = old.Dialogue(pb.WorkerState(), [old.Turn("user", "hi")], use=use)
    with pytest.warns(DeprecationWarning, match="request"):
        request = dialogue.request(options.SamplingOptions(), "id-", 5, n=2)
    assert (request.id[:3], request.max_tokens, request.n) == ("id-", 5, 2)
    assert json.loads(request.prompts[0].messages_json)[-1] == {"role": "user", "content": "hi"}
    assert request.constraint.after_reasoning
    assert "tool_0_now" in request.constraint.text
