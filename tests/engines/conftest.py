import os

import pytest

pytest.register_assert_rewrite("engine_harness")

# The ranks meet on the loopback, and the engines look for no other address and report to no one.
os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
