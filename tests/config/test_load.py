import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftgate.config.fields import read_args
from draftgate.config.files import binary_of, check_files
from draftgate.config.load import load_config, validate
from draftgate.config.schema import Address, Config, ModelConfig, ProfileConfig
from draftgate.config.yaml_file import parse_yaml
from draftgate.doctor.profiles import check_answers
from draftgate.errors import ConfigError
from draftgate.notices import log_notices

MODEL = "models:\n  m:\n    args: -m a.gguf\n"
PROFILE = MODEL + "    profiles:\n      p:\n"
EVERYTHING = """\
listen: 127.0.0.1:8081
api_keys: [007, 1e5]
allowed_hosts: [Box.Local:8080, "https://ai.example.com/"]
cors_origins: ["https://Chat.example.com:443/"]
state_dir: ./state
memory: {gpu0: 24 GB, host: 512M}
x-card: &card {CUDA_VISIBLE_DEVICES: 0}
models:
  3.10:
    aliases: [default]
    args: -m models/a.gguf -c 131072 -fa on
    ttl: 30m
    profiles:
      on:
        args: [-md, b.gguf, --draft-p-min, 0.50, -fa, off]
        max_context: 4k
        turns: Follow-up
        min_acceptance: 40%
        memory: 19GiB
        env: {<<: *card, EMPTY: }
      ngram:
        args: --spec-type ngram-simple
        enabled: false
  remote:
    profiles:
      off: {url: "http://127.0.0.1:8000/v1/", api_key: sk-remote}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, listen=None, encoding="utf-8", **environ):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return load_config(Path("c.yaml"), listen, environ)

    return load


def test_every_kind_of_value(load, tmp_path):
    config = load(EVERYTHING)
    assert config.listen == Address("127.0.0.1", 8081)
    assert config.api_keys == ["007", "1e5"]
    assert config.allowed_hosts == ["box.local", "ai.example.com"]
    assert config.cors_origins == ["https://chat.example.com"]
    assert config.state_dir == tmp_path / "state"
    assert config.memory == {"gpu0": 24 * 10**9, "host": 512 * 2**20}
    model = config.models["3.10"]
    assert (model.ttl, list(model.profiles)) == (1800, ["on", "ngram", "off"])
    on = model.profiles["on"]
    assert on.args.tokens == ("-md", "b.gguf", "--draft-p-min", "0.50", "-fa", "off")
    assert (on.max_context, on.turns, on.min_acceptance) == (4096, "follow-up", 0.4)
    assert (on.memory, on.env) == (19 * 2**30, {"CUDA_VISIBLE_DEVICES": "0", "EMPTY": ""})
    assert config.args_of("3.10", "on").value("--flash-attn") == "off"
    assert config.models["remote"].profiles["off"].url == "http://127.0.0.1:8000"
    assert config.launched() == [("3.10", "on"), ("3.10", "off")]
    assert config.notices == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(EVERYTHING.replace("\n", " \r\n"), encoding=encoding) == load(EVERYTHING)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lisen: 80\n" + MODEL, "c.yaml:1: lisen: unknown key. Did you mean listen?"),
        ("API-KEYS: [a]\n" + MODEL, "Did you mean api_keys?"),
        (MODEL + "    alias: x\n", "c.yaml:4: models.m.alias: unknown key. Did you mean aliases?"),
        (
            PROFILE + "        max_contxt: 4\n",
            ":6: models.m.profiles.p.max_contxt: unknown key. Did you mean max_context?",
        ),
        (MODEL + "    turns: first\n", "It belongs under a profile"),
        (MODEL + "    zzz: 1\n", "The keys here are args, env,"),
        ("models:\n  '[key]': {zzz: 1}\n", "c.yaml:2: models.[key].zzz: unknown key"),
        ("base_dir: /\n" + MODEL, "c.yaml:1: base_dir: unknown key"),
        (MODEL + "    ttl: soon\n", "c.yaml:4: models.m.ttl: expected a time"),
        (MODEL + "    ttl: 0\n", "at once or never"),
        ("memory: 24\n" + MODEL, "as in 24GiB"),
        ("rescue: maybe\n" + MODEL, "rescue: expected true or false"),
        ("heartbeat: 0\n" + MODEL, "must be above zero"),
        ("cors_origins: [example.com]\n" + MODEL, "expected an origin"),
        ("listen: 0.0.0.0:80\n" + MODEL, "c.yaml:1: listen: 0.0.0.0:80 is open to the network"),
        (PROFILE + "        min_acceptance: 40\n", "from 0 to 1"),
        (PROFILE + "        url: box:8000\n", "expected a URL"),
        (
            PROFILE + "        url: http://a\n        args: -c 1\n",
            ":7: models.m.profiles.p.args: a profile with a url",
        ),
        (PROFILE + "        slots: 2\n", "for an attached server"),
        (
            PROFILE.replace("p:", "a@b:"),
            ":5: models.m.profiles.a@b: a profile's name goes into headers",
        ),
        (PROFILE.replace("p:", '"a\\r\\nb":'), "'a\\r\\nb': a profile's name"),
        (PROFILE.replace("p:", "Off:"), "lower case"),
        (PROFILE.replace("p:", "off: {args: -md b}"), "off runs without speculation"),
        (PROFILE.replace("p:", "off: {enabled: false}"), "every profile is disabled"),
        (
            MODEL + "  n: {args: -m b, aliases: [m]}\n",
            "c.yaml:4: models.n.aliases: m already names",
        ),
        (MODEL + "  m@off: {args: -m b}\n", "reads as a pin"),
        (MODEL.replace("-m", "llama-server -m"), "The binary goes in llama_server"),
        (MODEL.replace("-m", "--ssl-key-file k -m"), "TLS proxy"),
        (MODEL.replace("a.gguf", "'a.gguf"), "c.yaml:3: models.m.args: a quote is never closed"),
        ("models:\n  m:\n", "nothing to serve"),
        ("models: [m]\n", "expected `key: value` lines"),
        ("", "name at least one model"),
        ("llama-server -m a.gguf", "use `draftgate import`"),
        (MODEL + MODEL, "c.yaml:4: `models` is already set on line 1"),
        (MODEL + "---\n" + MODEL, "a second document"),
        ("models:\n\tm: 1\n", "Indent with spaces"),
        ('state_dir: "C:\\My"\n', "single quotes"),
        ("a: 1\nb: 'x\nc: 2\n", "c.yaml:2: "),
        ("a: 1\nb: \x07\n", "c.yaml:2: there is a control character"),
        ("a: !python/object x\n", "tags are not supported"),
        ("a: " + "[" * 5000, "nested over 32 deep"),
        (
            "a0: &a0 [1, 1]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30)),
            "over 100,000 values",
        ),
        ("#" * 300_000, "over 256 KiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_fault_is_named_with_its_line(load, text, message):
    with pytest.raises(ConfigError) as error:
        load(text)
    assert message in str(error.value)


def test_a_config_copied_from_a_web_page_reads_the_same(load):
    assert load(f"```yaml\n{EVERYTHING}```\n".replace(" ", "\xa0")) == load(EVERYTHING)


def test_a_legacy_code_page_is_not_guessed_at(load):
    with pytest.raises(ConfigError, match=r"c\.yaml:3: this is not UTF-8"):
        load(MODEL.replace("a.gguf", "é.gguf"), encoding="cp1252")


@pytest.mark.parametrize(
    "text",
    [
        "api_keys: [sk-secret\n" + MODEL,
        "api_keys: [sk-secreté]\n" + MODEL,
        "api_keys: {sk-secret: 1}\n" + MODEL,
        "api_keys: [{sk-secret: 1}]\n" + MODEL,
        "api_key: sk-secret\n" + MODEL,
        "api_keys: [*sk-secret]\n" + MODEL,
        PROFILE + "        url: http://me:sk-secret@box\n",
        MODEL.replace("-m", "--api-key 'sk-secret -m"),
    ],
)
def test_errors_never_show_a_key(load, text):
    with pytest.raises(ConfigError) as error:
        load(text)
    assert "secret" not in str(error.value)


def test_reprs_and_notices_never_show_a_key(load):
    config = load(
        "api_keys: [secret]\nmodels:\n  m:\n    args: -m a --api-key secret -hft secret\n"
        "    env: {HF_TOKEN: secret}\n    profiles: {p: {url: 'http://a', api_key: secret}}"
    )
    assert "secret" not in f"{config!r} {config} {config.notices}"


def test_the_gateway_keeps_host_port_key_and_slot_folder(load):
    config = load(
        MODEL.replace("-m", "--port 1 --slot-save-path s -m") + "    env: [LLAMA_API_KEY=k]"
    )
    assert (config.args_of("m", "off"), config.env_of("m", "off")) == (read_args("-m a.gguf"), {})
    assert [notice.split()[1] for notice in config.notices] == [
        "--api-key",
        "--port",
        "--slot-save-path",
    ]


def test_profiles_that_answer_differently_are_warned_of(load, caplog):
    assert load(PROFILE + "        args: --spec-type ngram-mod -ngl 9 -t 2").notices == []
    config = load(PROFILE + "        args: --temp 0.2\n        env: {LLAMA_ARG_THINK: none}")
    log_notices(config.notices)
    ((level, message),) = [(record.levelname, record.message) for record in caplog.records]
    assert level == "WARNING" and "m differ in --temp, LLAMA_ARG_THINK" in message
    (finding,) = check_answers(config.answer_differences("m"))
    assert "--temp, LLAMA_ARG_THINK" in finding.cause


def test_off_never_inherits_a_drafter(load):
    config = load(MODEL.replace("a.gguf", "a.gguf -md b"))
    assert [str(config.args_of(*names)) for names in config.launched()] == [
        "-m a.gguf -md b",
        "-m a.gguf",
    ]
    config = load(PROFILE.replace("a.gguf", "a.gguf -md b") + "        args: --draft-max 4")
    assert str(config.args_of("m", "p")) == "-m a.gguf -md b --draft-max 4"
    assert not config.args_of("m", "off").drafts()


@pytest.mark.parametrize("profile", ["{url: 'http://a'}", "{args: -m a.gguf}"])
def test_off_is_not_added_where_it_could_not_run(load, profile):
    assert list(load(f"models: {{m: {{profiles: {{p: {profile}}}}}}}").models["m"].profiles) == [
        "p"
    ]


def test_option_beats_environment_beats_dotenv_beats_file(load, tmp_path):
    text = "listen: 1\nmax_queue: 1\nheartbeat: 1\ndrain_timeout: 1\n" + MODEL
    dotenv = "OTHER=3\nexport DRAFTGATE_LISTEN=2\nDRAFTGATE_MAX_QUEUE=2\n"
    dotenv += "draftgate_heartbeat = ${OTHER}m # x\n"
    (tmp_path / ".env").write_bytes(dotenv.replace("\n", "\r\n").encode("utf-16"))
    config = load(
        text, "4", DRAFTGATE_LISTEN="3", DRAFTGATE_MAX_QUEUE="3", DRAFTGATE_DRAIN_TIMEOUT=""
    )
    assert (config.listen.port, config.max_queue) == (4, 3)
    assert (config.heartbeat, config.drain_timeout) == (180, 1)


@pytest.mark.parametrize("keys", ["a,007", " a, 007, ", '["a", "007"]', "[a, 007]"])
def test_a_list_in_a_variable(load, keys):
    config = load("listen: 0.0.0.0:1\n" + MODEL, DRAFTGATE_API_KEYS=keys)
    assert config.api_keys == ["a", "007"]


def test_faults_in_variables_name_the_variable(load, tmp_path):
    with pytest.raises(ConfigError, match=r"^DRAFTGATE_MEMORY: expected a size"):
        load(MODEL, DRAFTGATE_MEMORY="lots")
    with pytest.raises(ConfigError, match=r"^--listen: expected HOST:PORT"):
        load(MODEL, "box")
    assert load(MODEL, DRAFTGATE_API_KEY="k", DRAFTGATE_CACHE="x").notices == [
        "DRAFTGATE_API_KEY sets nothing. Did you mean DRAFTGATE_API_KEYS?"
    ]
    (tmp_path / ".env").write_text("A=1\n\nDRAFTGATE_API_KEYS='unclosed\n")
    with pytest.raises(ConfigError, match=r"\.env:3: expected NAME=value"):
        load(MODEL)


def test_a_folder_that_cannot_be_entered(tmp_path, monkeypatch):
    closed = tmp_path / ("x" * 300)  # unlike a folder's mode, too long a name stops root too
    with pytest.raises(ConfigError, match=r"c\.yaml cannot be read"):
        load_config(closed / "c.yaml")
    (tmp_path / "c.yaml").write_text(MODEL)
    monkeypatch.setattr(Path, "cwd", lambda: closed)
    assert list(load_config(tmp_path / "c.yaml").models) == ["m"]


def test_a_key_file(load, tmp_path):
    text = "api_keys: [a]\napi_key_file: keys\n" + MODEL
    (tmp_path / "keys").write_bytes("# set_profiles\r\n\r\nb \r\nc".encode("utf-8-sig"))
    assert load(text).api_keys == ["a", "b", "c"]
    (tmp_path / "keys").write_text("\n")
    with pytest.raises(ConfigError, match=r"c\.yaml:2: api_key_file: .* holds no key"):
        load(text)


def test_missing_binaries_and_files_are_all_named(load, tmp_path):
    config = load(
        "llama_server: bin/server\n"
        + PROFILE
        + "        args: -md folder --lora-scaled l.gguf:0.5\n"
        "      q: {llama_server: no-such-server}\n      r: {args: -md unused, enabled: false}\n"
    )
    (tmp_path / "folder").mkdir()
    (tmp_path / "A.gguf").touch()
    with pytest.raises(ConfigError) as error:
        check_files(config)
    faults = str(error.value).replace(f"{tmp_path}{os.sep}", "").splitlines()
    assert [fault.split(". ")[0] for fault in faults[:5]] == [
        f"m: the binary {Path('bin/server')} does not exist",
        "m: --model a.gguf does not exist",
        "m: --model-draft folder is a folder",
        "m: --lora-scaled l.gguf does not exist",
        "m: the binary no-such-server is not on PATH",
    ]
    assert len(faults) == 5 and faults[1].endswith("Did you mean A.gguf?")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no executable bit")
def test_paths_start_at_the_configs_folder(tmp_path):
    (path := tmp_path / "c.yaml").write_text("llama_server: ./server\nmodels: {m: {args: -hf a/b}}")
    (tmp_path / "server").touch()
    config = load_config(path)
    with pytest.raises(ConfigError, match="chmod"):
        check_files(config)
    (tmp_path / "server").chmod(0o755)
    check_files(config)
    assert binary_of(config, "m", "off").path == tmp_path / "server"


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")
    keys = {*Config.model_fields, *ModelConfig.model_fields, *ProfileConfig.model_fields}
    assert [key for key in keys - {"base_dir"} if f"| `{key}` |" not in manual] == []


def test_values_stay_as_they_are_written():
    words = ["off", "no", "true", "010", "1e3", "1:30", "2024-01-01"]
    assert parse_yaml(f"a: [~, '~', {', '.join(words)}]", "f").data == {"a": [None, "~", *words]}


VALUES = st.recursive(
    st.none() | st.text(max_size=6) | st.sampled_from(["-m a", "1", "1e999", "http://[", "_"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


def section(kind):
    keys = sorted(set(kind.model_fields) - {"base_dir", "api_key_file"})
    return st.dictionaries(st.sampled_from(keys), VALUES, max_size=2)


@given(section(Config), section(ModelConfig), section(ProfileConfig))
@settings(max_examples=200)
def test_any_value_is_accepted_or_explained(top, model, profile):
    try:
        config = validate({"models": {"m": {"profiles": {"p": profile}} | model}} | top)
    except ConfigError as error:
        assert all(line.endswith((".", "?")) for line in str(error).split("\n"))
    else:
        assert all(model.profiles for model in config.models.values())
