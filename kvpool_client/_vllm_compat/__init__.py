"""Every patch of vLLM, and every difference between its versions. See docs/vllm-patches.md.

A patch changes or reads vLLM's own objects where vLLM has no hook. Each is a module, whose
docstring gives its reason and the upstream hook that would retire it. A patch only reports to the
callbacks that it is given, and knows nothing of the connector.

This is not inside kvpool_client.vllm, because importing that package patches the front end. The
plugin, which runs in every vLLM, must not do that.
"""
