"""vLLM's real EngineCore and scheduler, over simulated ranks, against a real pool."""

import itertools
import json
import random
import time
import zlib
from collections import Counter
from concurrent.futures import Future
from unittest import mock

import torch
from safetensors.torch import save_file
from vllm import SamplingParams, config
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request

from support.vllm import features
from support.vllm.sim_worker import BLOCK, HEAD_SIZE, HIDDEN, SPARE_BLOCKS, Shape, Span, Worker

VOCABULARY = 1000


def prompt(seed, length):
    rng = random.Random(seed)
    return [rng.randrange(VOCABULARY) for _ in range(length)]


def read_no_cache(request):
    """As with `prompt_logprobs`. vLLM then starts the request without waiting for a connector."""
    request.skip_reading_prefix_cache = True  # Before vLLM 0.34.
    request.prefix_cache_hit_limit = 0
    return request


def write_model(folder, kv_heads=2, layers=4, weights=1.0):
    folder.mkdir(exist_ok=True)
    settings = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "head_dim": HEAD_SIZE,
        "num_attention_heads": 8,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        "max_position_embeddings": 1 << 20,
        "vocab_size": VOCABULARY,
    }
    (folder / "config.json").write_text(json.dumps(settings))
    save_file({"norm": torch.full([HIDDEN], weights)}, folder / "model.safetensors")
    return folder


class Script:
    """The tokens that the made-up model gives a request, and the number for each prefix."""

    def __init__(self, request, meaning):
        self.tokens, self.prefixes, self._meaning = [], [], meaning
        for token in request.prompt_token_ids:
            self._append(token)
        self._prompt_length = len(self.tokens)

    def answer(self, length):
        self.extend(self._prompt_length + length)
        return self.tokens[self._prompt_length :][:length]

    def extend(self, length):
        while len(self.tokens) < length:
            self._append(self.prefixes[-1] % VOCABULARY)

    def _append(self, token):
        before = self.prefixes[-1] if self.prefixes else 0
        text = f"{before} {token} {self._meaning.get(len(self.tokens))}"
        self.tokens.append(token)
        self.prefixes.append(zlib.crc32(text.encode()))


def finished(result):
    future = Future()
    future.set_result(result)
    return future


class SimExecutor(Executor):
    def _init_executor(self):
        self.sim = self.vllm_config.sim
        ranks = range(self.parallel_config.world_size)
        self.workers = [Worker(self.vllm_config, self.sim.shape, rank) for rank in ranks]
        self._drafts = {}

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        if callable(method) or not hasattr(Worker, method):
            return []
        return [getattr(worker, method)(*args, **(kwargs or {})) for worker in self.workers]

    def get_supported_kv_cache_layouts(self):
        # vLLM refuses a connector beside an extensible cache whose layers it cannot give storages
        # of their own. Such layouts are tested all the same, so it is not told until it has chosen.
        if features.HAS_EXTENSIBLE_CACHE:
            self._is_extensible = self.cache_config.enable_extensible_kv_cache
            self.cache_config.enable_extensible_kv_cache = False
        return super().get_supported_kv_cache_layouts()

    def set_kv_cache_layout(self, *arguments):
        if features.HAS_EXTENSIBLE_CACHE:
            self.cache_config.enable_extensible_kv_cache = self._is_extensible
        super().set_kv_cache_layout(*arguments)

    def check_health(self):
        pass

    def execute_model(self, output, non_block=False):
        scheduler, spans, sampled = self.sim.core.scheduler, {}, []
        self._drafts = {}
        for request_id, count in output.num_scheduled_tokens.items():
            request, script = scheduler.requests[request_id], self.sim.scripts[request_id]
            end = request.num_computed_tokens
            script.extend(end + 4)
            drafts = output.scheduled_spec_decode_tokens.get(request_id, [])
            first = end - len(drafts)
            pairs = zip(drafts, script.tokens[first:], strict=False)
            accepted = len([*itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)])
            tables = scheduler.kv_cache_manager.get_block_ids(request_id)
            spans[request_id] = Span(script.prefixes, end - count, end, tables, first + accepted)
            is_decoding = end >= request.num_tokens
            sampled.append(script.tokens[first : first + accepted + 1] if is_decoding else [])
            if is_decoding:
                right = script.tokens[first + accepted + 1 :][:3]
                self._drafts[request_id] = [t if t % 3 else t + 1 for t in right]
            self.sim.computed[request_id] += count
        indexes = dict(zip(spans, itertools.count()))
        extra = {"req_id_to_index": indexes} if features.HAS_V1_RUNNER else {}
        outputs = [
            ModelRunnerOutput(
                req_ids=[*spans],
                sampled_token_ids=sampled,
                kv_connector_output=worker.execute(output, spans),
                **extra,
            )
            for worker in self.workers
        ]
        self._output = self.kv_output_aggregator.aggregate(outputs)
        return finished(self._output)

    def sample_tokens(self, grammar_output, non_block=False):
        return finished(self._output)

    def take_draft_token_ids(self):
        return DraftTokenIds([*self._drafts], [*self._drafts.values()])


class SteppedCore(EngineCore):
    run_busy_loop = None  # Like a server's engine, it is stepped for as long as it has work.


def inspecting_models_here():
    """vLLM would inspect each new architecture in a new process, which imports vLLM again."""
    return mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect())


def _speculative_config(choice, model):
    """True drafts by n-grams. A dict has more settings for an EAGLE draft of the model's shape."""
    if choice in (False, None):
        return None
    if choice is True:
        return config.SpeculativeConfig(
            method="ngram", num_speculative_tokens=3, prompt_lookup_max=3
        )
    target = {"target_model_config": model, "target_parallel_config": config.ParallelConfig()}
    return config.SpeculativeConfig(
        method="eagle", model=model.model, num_speculative_tokens=3, **target, **choice
    )


def make_config(folder, shape, transfer, options):
    def take(**defaults):
        return {name: options.pop(name, default) for name, default in defaults.items()}

    load_general_plugins()
    with inspecting_models_here():
        model = config.ModelConfig(
            str(folder), skip_tokenizer_init=True, enforce_eager=True,
            **take(dtype="float16", max_model_len=400),
        )  # fmt: skip
        speculative = _speculative_config(options.pop("speculative", False), model)
    is_extensible = options.pop("extensible", True) and features.HAS_EXTENSIBLE_CACHE
    with mock.patch.object(type(current_platform), "check_and_update_config"):
        whole = config.VllmConfig(
            model_config=model,
            cache_config=config.CacheConfig(
                num_gpu_blocks_override=options.pop("blocks", 200),
                **take(block_size=BLOCK, enable_prefix_caching=True, cache_dtype="auto"),
                **take(prefix_caching_hash_algo="sha256", prefix_cache_retention_interval=0),
            ),
            scheduler_config=config.SchedulerConfig(
                max_model_len=model.max_model_len,
                is_encoder_decoder=False,
                max_num_seqs=options.pop("max_num_seqs", 16),
                **take(max_num_batched_tokens=512, async_scheduling=False),
                **take(scheduler_cls=None, policy="fcfs"),
            ),
            load_config=config.LoadConfig(**take(load_format="auto")),
            kv_transfer_config=config.KVTransferConfig(**transfer),
            structured_outputs_config=config.StructuredOutputsConfig(**take(reasoning_parser="")),
            observability_config=config.ObservabilityConfig(**take(otlp_traces_endpoint=None)),
            **take(ec_transfer_config=None),
            speculative_config=speculative,
        )
    # Set afterwards, since vLLM would look for that many devices.
    parallel = whole.parallel_config
    parallel.tensor_parallel_size, parallel.pipeline_parallel_size = shape.tp, shape.pp
    parallel.decode_context_parallel_size, parallel.world_size = shape.dcp, shape.tp * shape.pp
    parallel.rank = options.pop("dp_rank", 0) * parallel.world_size
    whole.scheduler_config.disable_hybrid_kv_cache_manager = False
    caches_states = "mamba" in shape.layers and whole.cache_config.enable_prefix_caching
    if caches_states and not features.HAS_LAYER_CONFIGS:
        whole.cache_config.mamba_cache_mode = "align"
    if is_extensible:  # vLLM would turn it on only for a GPU.
        whole.cache_config.enable_extensible_kv_cache = True
        whole.cache_config.num_gpu_blocks_override += SPARE_BLOCKS
    assert not options, options
    return whole


class Sim:
    def __init__(self, folder, transfer, **options):
        shape = {name: options.pop(name) for name in Shape.__annotations__ if name in options}
        self.shape = Shape(**shape)
        write_model(folder, self.shape.kv_heads, len(self.shape.layers), self.shape.weights)
        core_class = options.pop("core_class", SteppedCore)
        self.config = make_config(folder, self.shape, transfer, options)
        self.config.sim = self
        self.scripts, self.outputs, self.reports, self.endings = {}, {}, {}, {}
        self.computed, self.stats = Counter(), Counter()
        self._numbers = itertools.count()
        with mock.patch("vllm.v1.engine.core.freeze_gc_heap"):
            self.core = core_class(self.config, SimExecutor, True)
        self.scheduler, self.workers = self.core.scheduler, self.core.model_executor.workers
        self.connector = _ours(self.scheduler.connector)

    @property
    def side(self):
        return self.connector._scheduler

    @property
    def worker_sides(self):
        return [_ours(worker.connector)._worker for worker in self.workers]

    def add(self, tokens, max_tokens=1, request_id=None, meaning=None, params=None, **fields):
        """`meaning` is what else the KV depends on, by the position from which it does."""
        request_id = request_id or f"r{next(self._numbers)}"
        extra_args = {"kv_transfer_params": params} if params else None
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=extra_args)
        hasher = self.core.request_block_hasher
        request = Request(request_id, tokens, sampling, None, block_hasher=hasher, **fields)
        self.scripts[request_id], self.outputs[request_id] = Script(request, meaning or {}), []
        self.core.add_request(request)
        return request

    def step(self):
        outputs, executed = self.core.step_fn()
        self.core.post_step(executed)
        for batch in (outputs or {}).values():
            for output in batch.outputs:
                self.outputs[output.request_id] += output.new_token_ids
                assert str(output.finish_reason) != "error"
                if output.finished:
                    self.endings[output.request_id] = (
                        str(output.finish_reason),
                        output.stop_reason,
                    )
                if "kvpool" in (output.kv_transfer_params or ()):
                    self.reports[output.request_id] = output.kv_transfer_params["kvpool"]
            if batch.scheduler_stats and (stats := batch.scheduler_stats.kv_connector_stats):
                self.stats.update(stats.get("KVPoolConnector", stats))
        if not executed:
            time.sleep(0.0005)

    def await_master(self):
        """Until it has answered everything sent so far."""
        self.side._context.master.send().wait(30)

    def step_until(self, condition, paced=False):
        """If `paced`, no step outruns the master, however slow the machine."""
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, "the engine hangs"
            if paced:
                self.await_master()
            self.step()

    def drain(self):
        self.step_until(lambda: not self.scheduler.has_requests() and not self.core.batch_queue)
        assert self.held_blocks() == 0

    def run(self, tokens, max_tokens=1, **fields):
        """Answer one request, and return its dump report once its saves have settled."""
        request_id = self.add(tokens, max_tokens, **fields).request_id
        self.drain()
        self.check(request_id, max_tokens)
        return self.reports[request_id]

    def hit(self, tokens, **fields):
        return self.run(tokens, **fields)["loaded_tokens"]

    def check(self, request_id, max_tokens):
        assert not [wrong for worker in self.workers for wrong in worker.wrong]
        assert self.outputs[request_id] == self.scripts[request_id].answer(max_tokens)

    def held_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def preempt(self, request):
        self.scheduler.running.remove(request)
        self.scheduler._preempt_request(request, 0.0)

    def forget(self):
        assert self.core.reset_prefix_cache()

    def update_weights(self, value):
        self.core.collective_rpc("set_weights", args=(value,))

    def close(self):
        self.core.model_executor.shutdown()
        self.scheduler.shutdown()


class Traffic(Counter):
    """Sums what an engine's ranks move from now on, such as "moved_bytes" and "portable_bytes"."""

    def __init__(self, sim):
        super().__init__()
        for side in sim.worker_sides:
            side._transfers.traffic.add = lambda *_, **counts: self.update(counts)


def _ours(connector):
    children = getattr(connector, "_connectors", [connector])
    return next(child for child in children if type(child).__name__ == "KVPoolConnector")


class Gate:
    """Holds back some of an engine's transfers, which start only when they are let through."""

    def __init__(self, sim, *, puts, ranks=None):
        self.held, self.closed, self._sim = [], True, sim
        for rank, side in enumerate(sim.worker_sides):
            if ranks is None or rank in ranks:
                side._transfers.start = self._gated(side._transfers.start, puts)

    def _gated(self, start, puts):
        def gated(request, reply, blocks):
            if not self.closed or request.HasField("reserve") != puts:
                return start(request, reply, blocks)
            self.held.append(_HeldTransfer(lambda: start(request, reply, blocks), reply))
            return self.held[-1]

        return gated

    def catch(self, tokens, max_tokens=1):
        """A new request's id, if its transfer is held. With short timeouts, it may have none."""
        self._sim.forget()
        request = self._sim.add(tokens, max_tokens)
        self._sim.step_until(lambda: self.held or not self._sim.scheduler.has_requests())
        return self.held and request.request_id

    def open(self):
        self.closed = False
        for handle in self.held:
            handle.release()


class _HeldTransfer:
    """Like a copy that was descheduled mid-way, it cannot be cancelled."""

    def __init__(self, start, reply):
        self._start, self.reply, self._handle = start, reply, None

    def release(self):
        self._handle = self._handle or self._start()

    done = property(lambda self: self._handle is not None and self._handle.done)
    seconds = property(lambda self: self._handle.seconds)

    def cancel(self):
        pass

    def give_up_if_stalled(self, stall_s):
        pass

    def results(self):
        self.release()
        return self._handle.results()

    def fail(self, row):
        """Take away one block's ticket."""
        tickets = bytearray(self.reply.tickets)
        tickets[24 * row : 24 * row + 24] = bytes(24)
        self.reply.tickets = bytes(tickets)
