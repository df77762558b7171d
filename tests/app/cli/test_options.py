import pytest
from click.testing import CliRunner

from petalgate.cli.options import command, describe
from petalgate.cli.root import COMMANDS, GROUPS
from petalgate_common.errors import StartupError

KEYS = {key for kind, _ in COMMANDS.values() for key in kind.model_fields}
PEER = "/ip4/127.0.0.1/tcp/1/p2p/Qm1"


@pytest.fixture
def parse(tmp_path):
    def parse(line, env=None, config=None):
        name, *words = line.split()
        if config is not None:
            (tmp_path / "p.toml").write_bytes(config if isinstance(config, bytes) else config.encode())
            words += ["--config", str(tmp_path / "p.toml")]
        parsed = []
        CliRunner().invoke(
            command(name, COMMANDS[name][0], parsed.append, KEYS), words, env=env, catch_exceptions=False
        )
        return parsed[0]

    return parse


def test_a_flag_beats_a_variable_which_beats_the_file(parse):
    env = {"PETALGATE_PORT": "2", "PETALGATE_MAX_QUEUED": "2"}
    settings = parse("gateway --port 1", env, "port = 3\nmax-queued = 3\ngrace = 3")
    assert (settings.port, settings.max_queued, settings.grace) == (1, 2, 3)


def test_repeated_options_from_each_source(parse):
    both = ("a:1", "unix:/b")
    assert parse("gateway --worker a:1 --worker unix:/b").worker == both
    assert parse("gateway", {"PETALGATE_WORKER": "a:1, unix:/b"}).worker == both
    assert parse("gateway", config='worker = ["a:1", "unix:/b"]').worker == both
    assert parse("gateway", config='worker = "a:1"').worker == both[:1]


@pytest.mark.parametrize("name", ["up", "gateway", "worker", "node"])
def test_each_default_number_in_the_help_can_be_given_as_it_is_written(parse, name):
    for key, field in COMMANDS[name][0].model_fields.items():
        if type(field.default) in (int, float) and field.default:
            written = describe(field).rpartition("Default: ")[2].removesuffix(".")
            assert getattr(parse(name, {f"PETALGATE_{key.upper()}": written}), key) == field.default


def test_sizes_spans_and_switches(parse):
    node = parse("node --blocks 2:5 --kv-memory 1.5G --max-memory 512MiB")
    assert (node.blocks, node.kv_memory, node.max_memory) == ((2, 5), 3 * 2**29, 2**29)
    assert parse("worker", {"PETALGATE_LOCAL": "true"}).local


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_file_works_as_people_save_it(parse, encoding, newline):
    lines = [
        "# café",
        "max_queued\xa0=\xa07",
        'data-dir = "/café\xa0=\xa0😀"',
        'model = "for another command"',
    ]
    settings = parse("gateway", config=newline.join(lines).encode(encoding))
    assert (settings.max_queued, str(settings.data_dir)) == (7, "/café\xa0=\xa0😀")


@pytest.mark.parametrize(
    ("line", "env", "config", "message"),
    [
        ("gateway", None, "max-qeued = 1", r"p\.toml: unknown key 'max-qeued'; did you mean 'max-queued'\?"),
        ("up", None, 'dtype = "bflaot16"', r"p\.toml: dtype: .*did you mean 'bfloat16'\?"),
        ("gateway", None, "port = true", r"p\.toml: port: true or false"),
        ("gateway", None, "port = ", r"cannot read the config file .*p\.toml"),
        ("gateway", None, b"# caf\xe9\n", r"cannot read the config file .*p\.toml: 'utf-8' codec"),
        ("gateway", None, "max-queued = 1\nmax_queued = 2", "the same option"),
        ("gateway", {"PETALGATE_PORT": "http"}, None, "PETALGATE_PORT: .*integer.*'http'"),
        ("gateway --worker nowhere", None, None, "--worker: expected HOST:PORT"),
        ("node --blocks 5:5", None, None, "--blocks: 5:5 holds no block"),
        ("node --blocks 0:2 --num-blocks 2", None, None, "either --blocks or --num-blocks"),
        ("node --parts 2 --num-blocks 2", None, None, "either .* or --parts"),
        ("node --peer 10.0.0.1:31337", None, None, "--peer: expected a node's address"),
        ("worker --model m", None, None, "either --peer.* or --local"),
        (f"worker --local --peer {PEER}", None, None, "either --peer.* or --local"),
    ],
)
def test_a_wrong_value_is_named_with_its_source(parse, line, env, config, message):
    with pytest.raises(StartupError, match=message):
        parse(line, env, config)


def test_json_is_off_by_default_in_every_command_that_has_it():
    tables = [COMMANDS, *(table for table, _ in GROUPS.values())]
    fields = [kind.model_fields.get("json") for table in tables for kind, _ in table.values()]
    assert [field.default for field in fields if field] == [False] * 6
