"""Makes one gRPC call for each line of JSON on standard input, and prints what came of it."""

import json
import sys

import grpc

for line in sys.stdin:
    call = json.loads(line)
    # Each message is a google.protobuf.StringValue of up to 127 bytes.
    request = bytes([0x0A, len(call["text"])]) + call["text"].encode()
    metadata = [tuple(pair) for pair in call["metadata"]]
    with grpc.insecure_channel(call["address"], [("grpc.enable_http_proxy", 0)]) as channel:
        method = channel.unary_unary(call["method"])
        ended = method.future(request, metadata=metadata, timeout=call["timeout_ms"] / 1000)
        code = ended.code().value[0]
        text = ended.result()[2:].decode() if code == 0 else ended.details()
        received = dict([*(ended.initial_metadata() or []), *(ended.trailing_metadata() or [])])
    answer = [code, text, "idempotent-replayed" in received, received.get("idempotency-problem")]
    print(json.dumps(answer), flush=True)
