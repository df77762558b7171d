import pytest

from petalgate.launch.static_file import read_static_file
from petalgate_common.config.launch_settings import StartSettings
from petalgate_common.errors import StartupError

FILE = """model = "org/name"
max-queued = 7

[gateway]
address = "10.0.0.1"

[[worker]]
address = "10.0.0.1"

[[node]]
address = "Big.example:31337"
blocks = "0:20"
max-memory = "16G"
dtype = "bfloat16"
quantize = "int8"

[[node]]
address = "[fd00::3]"
blocks = "20:30"
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **given):
        (tmp_path / "c.toml").write_bytes(text.encode(encoding))
        return read_static_file(StartSettings(file=tmp_path / "c.toml", **given))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_works_as_people_save_it(read, encoding):
    settings, gateway, processes = read(FILE.replace("\n", "\r\n").replace("max-", "max_"), encoding)
    assert (settings.model, settings.max_queued, gateway.host, gateway.port) == (
        "org/name",
        7,
        "10.0.0.1",
        8000,
    )
    assert [(e.role, e.host, e.port, e.resources.blocks, e.resources.max_memory) for e in processes] == [
        ("worker", "10.0.0.1", 0, None, None),
        ("node", "big.example", 31337, (0, 20), 16 * 2**30),
        ("node", "fd00::3", 0, (20, 30), None),
    ]


def test_an_address_alone_is_an_entry(read):
    _, gateway, processes = read('gateway = "a:81"\nworker = "a"\nnode = ["b", "c:9"]')
    assert [entry[:3] for entry in (gateway, *processes)] == [
        ("gateway", "a", 81),
        ("worker", "a", 0),
        ("node", "b", 0),
        ("node", "c", 9),
    ]


def test_a_flag_beats_the_file(read, tmp_path):
    settings = read(f'secret = "{"s" * 24}"\n{FILE}', max_queued=9, secret_file=tmp_path).settings
    assert (settings.model, settings.max_queued, settings.secret) == ("org/name", 9, None)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("[[node]]", "[[nodes]]", "unknown key 'nodes'; did you mean 'node'"),
        ("blocks", "block", "node 1: unknown key 'block'; did you mean 'blocks'"),
        ('"20:30"', '"20-30"', "node 2: blocks: expected A:B"),
        ('"20:30"', '"21:30"', r"no \[\[node\]\] holds blocks 20:21"),
        ('blocks = "20:30"', "", "give blocks to every"),
        ('"20:30"', '"20:30"\nmodel = "m"', "node 2: 'model' belongs at the top of the file"),
        ('address = "[fd00::3]"', "", "node 2: address: Field required"),
        ("[fd00::3]", "http://c", "node 2: address: expected HOST:PORT"),
        ("[fd00::3]", "0.0.0.0", "names no machine"),
        ("[fd00::3]", "10.0.0.1:8000", "two entries have the address 10.0.0.1:8000"),
        ('[gateway]\naddress = "10.0.0.1"', "", r"exactly one \[gateway\]"),
        ('[[worker]]\naddress = "10.0.0.1"', "", r"at least one \[\[worker\]\]"),
        ('"bfloat16"', '"bfloat"', "node 1: dtype: .*did you mean 'bfloat16'"),
        ("= 7", '= "many"', "max-queued: .*integer"),
        ("[[node]]", "[node]", "cannot read"),
    ],
)
def test_a_mistake_is_named_with_its_place(read, right, wrong, message):
    with pytest.raises(StartupError, match=f"(?=.*c.toml).*{message}"):
        read(FILE.replace(right, wrong))
