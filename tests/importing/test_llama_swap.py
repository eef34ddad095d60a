import httpx
import pytest

from draftgate.config.fields import read_args
from draftgate.config.yaml_file import parse_yaml
from draftgate.errors import ConfigError
from draftgate.importing.conversion import import_config
from tests.support import gateway, real
from tests.support.imports import file, imported, profiles_of


def test_names_on_one_file_stay_models_with_their_own_flags():
    config, slow, _ = imported(
        file("""
        models:
          "owl-slow":
            aliases: [agent]
            cmd: |
              llama-server --port ${PORT} -m /w/owl.gguf
              --spec-type draft-mtp -c 65536 --temp 0.5 --reasoning on
          "owl-fast":
            cmd: |
              llama-server --port ${PORT} -m /w/owl.gguf
              --spec-type draft-mtp -c 8192 --temp 0.9 --reasoning off
          owl-again:
            cmd: llama-server --port ${PORT} -m /w/owl.gguf -c 8192 --temp 0.9 --reasoning off
          vectors:
            cmd: llama-server --port ${PORT} -m /w/tit.gguf --embeddings
        """)
    )
    assert {name: str(model.args) for name, model in config.models.items()} == {
        "owl-slow": "-m /w/owl.gguf -c 65536 --temp 0.5 --reasoning on",
        "owl-fast": "-m /w/owl.gguf -c 8192 --temp 0.9 --reasoning off",
        "owl-again": "-m /w/owl.gguf -c 8192 --temp 0.9 --reasoning off",
        "vectors": "-m /w/tit.gguf --embeddings",
    }
    assert slow.aliases == ["agent"]
    assert [model.search for model in config.models.values()] == [True, True, True, False]


def test_macros_comments_ttl_and_variables():
    config, model, notices = imported(
        file("""
        globalTTL: 90
        macros:
          root: /opt/birds
          start: ${root}/llama-server --port ${PORT} -ngl 40
          depth: 8
        models:
          owl:
            aliases: [agent]
            ttl: 300
            macros: {depth: 3}
            env: ["CUDA_VISIBLE_DEVICES=2"]
            cmd: |
              ${start}
              -m ${env.STORE}/${MODEL_ID}.gguf
              # it's best at three
              --spec-type draft-mtp --spec-draft-n-max ${depth}
          tit: {cmd: "${start} -m tit.gguf"}
          jay: {cmd: "${start} -m jay.gguf", ttl: 0}
        """),
        {"STORE": "/w"},
    )
    assert config.llama_server == "/opt/birds/llama-server"
    assert (model.aliases, model.env) == (["agent"], {"CUDA_VISIBLE_DEVICES": "2"})
    assert model.args == read_args("-ngl 40 -m /w/owl.gguf")
    assert profiles_of(model) == {"mtp": "--spec-type draft-mtp --spec-draft-n-max 3", "off": ""}
    assert [each.ttl for each in config.models.values()] == [300, 90, None]
    assert "STORE is taken from this shell" in notices


FOUR = "models:\n" + "".join(f"  {n}:\n    cmd: llama-server -m {n}.gguf\n" for n in "abcd")


def test_models_load_on_demand_and_one_at_a_time():
    config = imported(f"hooks: {{on_startup: {{preload: [b]}}}}\n{FOUR}")[0]
    assert (config.router, config.models_max) == (True, 1)
    assert [name for name, model in config.models.items() if model.preload] == ["b"]


@pytest.mark.parametrize("place", ["groups: %s", "routing: {router: {settings: {groups: %s}}}"])
@pytest.mark.parametrize(
    ("groups", "kept"),
    [
        ("{g: {members: [a, b], exclusive: false}}", ["g", "g", "exclusive", "exclusive"]),
        ("{g: {members: [a, b], swap: false}}", [None, None, "exclusive", "exclusive"]),
        ("{g: {members: [a], persistent: true}, h: {members: [b]}}", ["g", *["exclusive"] * 3]),
    ],
)
def test_models_that_took_turns_still_do(place, groups, kept):
    config = imported(f"{place % groups}\n{FOUR}")[0]
    assert (config.models_max, [model.group for model in config.models.values()]) == (0, kept)


def test_a_backends_address_is_not_the_gateways():
    config, owl, _ = imported(
        file("""
        models:
          owl:
            proxy: http://127.0.0.1:7001
            env:
              - CUDA_VISIBLE_DEVICES=0
            cmd: >
              llama-server --host 0.0.0.0 --port 7001 -m owl.gguf
          tit:
            proxy: http://127.0.0.1:7002
            aliases: [summaries]
            env:
              - CUDA_VISIBLE_DEVICES=1
            cmd: >
              llama-server --port 7002 -m tit.gguf
        """)
    )
    tit = config.models["tit"]
    assert (str(config.listen), list(config.models)) == ("127.0.0.1:8080", ["owl", "tit"])
    assert [model.env["CUDA_VISIBLE_DEVICES"] for model in (owl, tit)] == ["0", "1"]
    assert tit.aliases == ["summaries"]


def test_what_is_not_kept_is_named():
    config, model, notices = imported(
        file("""
        apiKeys: [sk-one, "${env.SECOND}"]
        matrix: {sets: {main: owl}}
        models:
          owl:
            cmd: llama-server -m owl.gguf --tools all --models-dir /w
            aliases: [agent, "owl:cold"]
            unlisted: true
            filters:
              stripParams: temperature
              setParamsByID: {"${MODEL_ID}:cold": {temperature: 0}}
          ears: {cmd: whisper-server -m ears.bin}
          secure: {cmd: llama-server -m tit.gguf --ssl-key-file k}
        """),
        {"SECOND": "sk-two"},
    )
    assert (config.api_keys, list(config.models)) == (["sk-one", "sk-two"], ["owl"])
    assert (str(model.args), model.aliases) == ("-m owl.gguf", ["agent"])
    for said in (
        "`matrix` is left out",
        "filters of owl are left out",
        "owl:cold had settings of their own",
        "owl was unlisted",
        "--tools is left out",
        "--models-dir is left out",
        "ears is left out: it runs whisper-server",
        "secure is left out: --ssl-key-file",
    ):
        assert said in notices
    assert "sk-" not in notices


@pytest.mark.parametrize(
    ("command", "path"),
    [
        (r"C:\l\llama-server.exe --port ${PORT} -m D:\new\owl.gguf", r"D:\new\owl.gguf"),
        ("sh -c 'exec llama-server --port ${PORT} -m /w/owl.gguf'", "/w/owl.gguf"),
        ("docker run -p ${PORT}:8080 -v /w:/m llama.cpp:server -m /m/owl.gguf", "/w/owl.gguf"),
    ],
)
def test_ways_to_start_the_server(command, path):
    config, model, _ = imported(f"models:\n  owl:\n    cmd: |\n      {command}\n")
    assert (model.args.tokens, str(config.listen)) == (("-m", path), "127.0.0.1:8080")


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("apiKeys: ['${env.UNSET}']", r"paste:1: apiKeys: \$\{env.UNSET\} has no value"),
        ("macros: {m: '${m}'}", "macros are nested over 32 deep"),
        ("macros: [m]", "paste:1: macros: expected `key: value` lines"),
        ("globalTTL: soon", "expected a number of seconds"),
    ],
)
def test_refusals(start, message):
    with pytest.raises(ConfigError, match=message):
        imported(f"{start}\nmodels:\n  owl:\n    cmd: llama-server -m ${{m}}\n")


@pytest.mark.real
def test_two_names_on_one_file_each_answer_with_their_own_settings(tmp_path):
    text = file(f"""
        apiKeys: [sk-swap]
        macros:
          start: {real.llama_server()} --port ${{PORT}} -m {real.tiny_model("moe")} -t 1 -c 512
        models:
          brief:
            cmd: ${{start}} --ignore-eos -n 3 --temp 0
          long:
            aliases: [wordy]
            cmd: ${{start}} --ignore-eos -n 9 --temp 0.5
        """)
    written, _ = import_config([("swap.yaml", text)], {"PATH": ""}, tmp_path)
    settings = parse_yaml(written, "out").data | {"probe": False}
    del settings["listen"]
    with gateway.serve(tmp_path, settings) as served:
        for name, tokens in (("brief", 3), ("long", 9), ("wordy", 9), ("brief", 3)):
            reply = served.chat("Count to fifty.", model=name).raise_for_status()
            assert reply.json()["usage"]["completion_tokens"] == tokens
        for name, temperature in (("brief", 0), ("long", 0.5)):
            reply = served.http.post("/completion", json={"model": name, "prompt": "One"})
            assert reply.json()["generation_settings"]["temperature"] == temperature
        assert httpx.get(f"{served.url}/v1/models", trust_env=False).status_code == 401
