"""Lists the public surface, one fact on each line. Run it to rewrite tests/fixtures/surface.txt.

Modules that need vLLM or an extra are read as source, so the list is the same on every host.
"""

import argparse
import ast
import contextlib
import io
import json
import logging
import re
import tempfile
from pathlib import Path
from unittest import mock

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from kvpool_client import PutOutcome
from kvpool_client._common.config import mooncake
from kvpool_client._common.config.settings import SCHEMA
from kvpool_client._common.config.sources import variable_of
from kvpool_client._common.protocol import constants
from kvpool_client._common.protocol.messages import report_document
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import cli, logs
from kvpool_server.commands import doctor, replay
from kvpool_server.commands.admin import purge
from kvpool_server.doctor.finding import Finding
from kvpool_server.master.leader.term import LeaderTerm
from kvpool_server.master.observe.explain import explain
from kvpool_server.master.observe.metrics import StatusCollector
from kvpool_server.node.storage import ledger_file
from kvpool_server.route.metrics import RouterMetrics
from support.core import BLOCK_BYTES, Master, chain
from support.ledger_pool import LedgerPool, Segment
from support.sizing import DENSE, write_model

ROOT = Path(__file__).parents[2]
SNAPSHOT = ROOT / "tests/fixtures/surface.txt"
HTTP_SERVERS = {
    "master": "kvpool_server.master.api.http",
    "node": "kvpool_server.node.probes",
    "route": "kvpool_server.route.server",
}
PATH = r"(/\w+|/\{\w+\})+"
# JSON objects whose keys are data.
MAPS = ("buckets", "differences", "estimated_hit_rate", "fields", "request_seconds", "sources")
MAPS += ("estimated_hit_rate_by_disk",)


def source_of(module):
    path = ROOT.joinpath(*module.split("."))
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )


def constant(module, name):
    """Returns the value of a module's literal constant, without importing the module."""
    assignments = (node for node in source_of(module).body if isinstance(node, ast.Assign))
    return next(ast.literal_eval(x.value) for x in assignments if ast.unparse(x.targets) == name)


def definition(module, name):
    """Returns the syntax tree of a class or function, following imports to where it is defined."""
    top = source_of(module).body
    # A name that is imported on first use is declared under `if TYPE_CHECKING`.
    for node in [*top, *(inner for each in top if isinstance(each, ast.If) for inner in each.body)]:
        if getattr(node, "name", None) == name:
            return node
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return definition(node.module, name)
    raise LookupError(f"{module} does not define {name}")


def _take_added_keywords(owner, method):
    """Yields a line for each keyword that a method has gained, and removes it from the method."""
    arguments = method.args
    for index, argument in reversed([*enumerate(arguments.kwonlyargs)]):
        if (owner, method.name, argument.arg) in _ADDED_KEYWORDS:
            default = ast.unparse(arguments.kw_defaults.pop(index))
            yield f"{method.name}(*, {arguments.kwonlyargs.pop(index).arg}={default})"


# A new optional keyword gets a line of its own, so that its method's released line stays as it is.
_ADDED_KEYWORDS = {
    ("Agent", "__init__", "advertise"),
    *(("Agent", "put", name) for name in ("ttl_s", "retain_s", "tags")),
}


def members(node):
    """Yields a class's attributes, and its methods with their parameters."""
    for member in node.body:
        if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
            for argument in ast.walk(member.args):
                argument.annotation = None
            is_property = "property" in map(ast.unparse, member.decorator_list)
            yield from _take_added_keywords(node.name, member)
            yield member.name + ("" if is_property else f"({ast.unparse(member.args)})")
        elif isinstance(member, ast.AnnAssign):
            yield ast.unparse(member.target)
        elif isinstance(member, ast.Assign):
            yield ast.unparse(member.targets)


def python_names():
    paths = (path.relative_to(ROOT) for path in ROOT.glob("kvpool_client/**/*.py"))
    for module in (".".join(p.with_suffix("").parts).removesuffix(".__init__") for p in paths):
        if "._" in module:
            continue
        for name in constant(module, "__all__"):
            node = definition(module, name)
            bases = [base for base in map(ast.unparse, node.bases) if not base.startswith("_")]
            yield f"python {module}.{name}({', '.join(bases)})"
            public = (member for member in members(node) if not re.match("_[^_]", member))
            yield from (f"python {module}.{name}.{member}" for member in public)
    yield from (f"python value of {outcome}: {outcome.value}" for outcome in PutOutcome)


def commands(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from commands(command)
        elif action.help != argparse.SUPPRESS and action.dest != "help":
            name = " ".join(action.option_strings) or f"<{action.dest}>"
            traits = {"nargs": action.nargs, "choices": action.choices, "default": action.default}
            shown = (f" {k}={v}" for k, v in traits.items() if v and v != argparse.SUPPRESS)
            required = " required" if action.required else ""
            yield f"command {parser.prog} {name}{''.join(shown)}{required}"


def settings():
    for name, field in SCHEMA.items():
        kind = field.metadata["kind"].metavar
        yield f"setting {name} {variable_of(name)} {kind} default={field.default!r}"
    aliases = [*((name, key) for key, name in mooncake.KEYS.items()), *mooncake.VARIABLES.items()]
    yield from (f"setting {name} alias {alias}" for name, alias in aliases)


def proto():
    def short(type_name):
        return type_name.removeprefix(f".{file.package}.")

    def fields(prefix, message):
        for field in message.field:
            kind = short(field.type_name) or FieldDescriptorProto.Type.Name(field.type)[5:].lower()
            if field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.HasField("oneof_index"):
                kind = f"{'optional' if field.proto3_optional else 'oneof'} {kind}"
            yield f"proto {prefix}{message.name}.{field.name} = {field.number} {kind}"
        for nested in message.nested_type:
            yield from fields(f"{prefix}{message.name}.", nested)

    file = FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    for service in file.service:
        for rpc in service.method:
            takes = ("stream " if rpc.client_streaming else "") + short(rpc.input_type)
            gives = ("stream " if rpc.server_streaming else "") + short(rpc.output_type)
            yield f"rpc {file.package}.{service.name}/{rpc.name}({takes}) -> {gives}"
    for enum in file.enum_type:
        yield from (f"proto {enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in file.message_type:
        yield from fields("", message)


def formats():
    yield f"format protocol version {constants.PROTOCOL_VERSION}"
    yield f"format ledger version {ledger_file.VERSION}"
    for name in ("TICKET", "RECORD"):
        for field, (dtype, offset) in getattr(constants, name).fields.items():
            yield f"format {name.lower()}.{field} {dtype.str} at {offset}"


def http_routes():
    for server, module in HTTP_SERVERS.items():
        values = (x.value for x in ast.walk(source_of(module)) if isinstance(x, ast.Constant))
        yield from (f"http {server} {v}" for v in values if re.fullmatch(PATH, str(v)))
    for path in ROOT.glob("kvpool_server/route/**/*.py"):
        headers = re.findall(r'"(x-kvpool-[\w-]+)"', path.read_text())
        yield from (f"http route header {header}" for header in headers)


def transfer_params():
    yield f"kv_transfer_params {constants.RECOMPUTE_OPT_IN}, stop_reason {constants.RECOMPUTED}"
    policy_keys = constant("kvpool_client.vllm._requests", "_POLICY_KEYS")
    yield from (f"kv_transfer_params {constants.POLICY_KEY}.{key}" for key in policy_keys)
    names = [*report_document([pb.DumpReport(policy_error="x")])]
    for path in ROOT.glob("kvpool_client/vllm/**/*.py"):  # What only the engine can add.
        names += re.findall(r'\bdocument\["(\w+)"\] = ', path.read_text())
    yield from (f"kv_transfer_params {constants.REPORT_KEY}.{name}" for name in names)


def events():
    stored = definition("kvpool_client.vllm._events.messages", "Stored")
    yield from (f"event BlockStored.{name}" for name in members(stored))


def key_paths(path, value):
    """Yields the path of each leaf in a JSON value, such as "nodes[].name"."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(f"{path}[]", item)
    elif isinstance(value, dict) and value:
        for key, item in value.items():
            yield from key_paths(f"{path}.{'*' if path.endswith(MAPS) else key}", item)
    is_leaf = not value or not isinstance(value, dict)
    if is_leaf and not path.endswith("[]"):
        yield path


def populated_term():
    """Returns a term with a row in each table, and the keys of one miss of each kind."""
    master = Master(2 * BLOCK_BYTES)
    core = master.core
    term = LeaderTerm(core, lambda: True)
    core.segments.add(pb.Node(name="d", capacity_bytes=BLOCK_BYTES, segment_id=99, is_disk=True))
    for number in (0, 1):
        fields = {"name": str(number)}
        core.namespaces.describe(pb.Namespace(id=bytes([number]) * 16, fields=fields, model="m"))
    term.status.add_traffic(pb.Traffic(path="shm", direction="put"))
    term.status.request_seconds["lookup"].add(0.001)
    gone, here, elsewhere = keys = chain("key", 3)
    master.put([gone])
    master.remove([gone])
    master.put([here])
    master.put([elsewhere], namespace=1)
    for number, key in enumerate(keys):
        master.ask([key], admit=pb.Admit(request_id="r", sequence_id=str(number)))
    stranded = {"stranded_blocks": 1, "wanted_namespace_id": bytes(16), "wanted_key": gone}
    master.ask([], admit=pb.Admit(request_id="r", sequence_id="hybrid", **stranded))
    timeline = pb.Timeline(spans=[pb.TimelineSpan(transfers=[pb.NodeTransfer()])])
    master.send(dump_reports=[pb.DumpReport(request_id="r", hash_bytes=1, timeline=timeline)])
    return term, b"".join(keys)


def printed_by(*arguments):
    """Runs a command with --json, and returns its document."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cli.main([*arguments, "--json"])
    return json.loads(output.getvalue())


def doctor_document():
    with (
        mock.patch.object(doctor, "_examine", return_value=[Finding("ok", "check", "detail")]),
        mock.patch.object(doctor, "logging"),  # It would silence the client for later tests.
    ):
        return printed_by("doctor")


def replay_documents():
    with tempfile.NamedTemporaryFile("w") as trace, mock.patch.object(replay, "logging"):
        print('{"input_length": 512, "hash_ids": [0]}', file=trace, flush=True)
        return [printed_by("replay", trace.name, f"--capacity-blocks={n}") for n in ("1", "1,2")]


def plan_document():
    with tempfile.TemporaryDirectory() as folder:
        (trace := Path(folder, "trace")).write_text('{"input_length": 512, "hash_ids": [0]}')
        model = write_model(Path(folder), DENSE)
        return printed_by("plan", str(model), f"--trace={trace}", "--memory=1GB")


def log_document():
    crash = logging.makeLogRecord({"levelname": "ERROR", "exc_info": (OSError, OSError(), None)})
    return json.loads(logs._JsonFormatter().format(crash))


def policy_documents():
    pool = LedgerPool(Segment("memory", 8))
    pool.describe(0, "tenant")
    pool.set_quota("tenant", 8)
    pool.supply(chain("key", 1), tags=["tag"])
    pool.locate(chain("key", 1))
    status = pool.status()
    yield "ls", pool.listing()
    yield "quota list", {"quotas": status["quotas"]}
    yield "status", {key: status[key] for key in ("quotas", "tenants")}


def documents():
    term, keys = populated_term()

    def explained(**request):
        return explain(pb.ExplainRequest(**request), term.core.misses, term.core.dump_reports)

    printed = [
        ("status", term.document()),
        ("config check", printed_by("config", "check")),
        ("explain", explained(request_id="r")),
        ("explain", {"namespaces": [explained(namespace_id=bytes(16), keys=keys)]}),
        ("doctor", doctor_document()),
        ("purge", purge._result_of([], [], wipes=False)),
        *policy_documents(),
        *(("replay", document) for document in replay_documents()),
        ("plan", plan_document()),
        ("log", log_document()),
    ]
    for command, document in printed:
        yield from key_paths(f"json {command} ", document)


def router_metrics():
    """Returns the router's families of metrics, each with a sample."""
    router = RouterMetrics()
    router.record_request("/v1/completions", 200, 0.1)
    engine = mock.MagicMock(url="http://engine")
    router.page("", {"decode": [engine]}, is_pool_up=True, body_bytes=0)
    return [*router.collect()]


def metrics():
    for family in StatusCollector(populated_term()[0].document()).collect():
        yield f"metric {family.name}{{{','.join(family._labelnames)}}} {family.type}"
    for family in router_metrics():
        labels = ",".join(name for name in family.samples[0].labels if name != "le")
        name = family.name + "_total" * (family.type == "counter")
        yield f"metric {name}{{{labels}}} {family.type}"
    stats = "kvpool_client.vllm._stats"
    yield from (f"metric vllm:kvpool_{name} counter" for name in constant(stats, "COUNTERS"))
    yield f"metric vllm:kvpool_{constant(stats, 'PENDING')} gauge"


def surface():
    parts = [python_names(), commands(cli.make_parser()), settings(), proto(), formats()]
    parts += [http_routes(), transfer_params(), events(), documents(), metrics()]
    return sorted({line for part in parts for line in part})


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join([*surface(), ""]))
