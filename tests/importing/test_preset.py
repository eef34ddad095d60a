import pytest

from draftgate.config.fields import read_args
from draftgate.errors import ConfigError
from tests.support.hub_cache import put_in_cache
from tests.support.imports import file, imported, profiles_of

PRESET = file("""
    version = 1

    [*]
    c = 16384
    flash-attn = on  ; for every model
    dedup-cache-models = true

    [owl]
    model = /w/owl.gguf
    jinja = true
    spec-type = draft-mtp
    spec-draft-n-max = 3
    load-on-startup = true

    [birds/Tit-GGUF:UD-Q4_K_XL]
    alias = tit
    ctx-size = 512
    mmap = off
    LLAMA_ARG_N_GPU_LAYERS = 7
    """)


def test_each_section_is_a_model_over_the_shared_one():
    config, owl, notices = imported(PRESET)
    tit = config.models["birds/Tit-GGUF:UD-Q4_K_XL"]
    assert owl.args == read_args("--ctx-size 16384 --flash-attn on --model /w/owl.gguf --jinja")
    assert profiles_of(owl) == {"mtp": "--spec-type draft-mtp --spec-draft-n-max 3", "off": ""}
    assert tit.aliases == ["birds/Tit-GGUF:Q4_K_XL", "tit"]
    assert tit.args == read_args(
        "--hf-repo birds/Tit-GGUF:UD-Q4_K_XL --ctx-size 512 --flash-attn on --no-mmap "
        "--n-gpu-layers 7"
    )
    assert str(config.listen) == "127.0.0.1:8080"
    assert "--dedup-cache-models: left out" in notices
    assert (owl.preload, tit.preload, config.router, config.models_max) == (True, False, True, 4)


@pytest.mark.parametrize(
    ("line", "preload"),
    [("", True), *((f"load-on-startup = {v}", v in "1 on") for v in ("1", "on", "0", "false"))],
)
def test_a_section_overrules_what_all_do_at_the_start(line, preload):
    assert imported(f"[*]\nload-on-startup = true\n[a]\nmodel = a\n{line}\n")[1].preload is preload


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("llama-server --models-max 1", (1, True)),
        ("llama-server --models-max 0 --no-models-autoload", (0, False)),
        ("LLAMA_ARG_MODELS_MAX=2 LLAMA_ARG_MODELS_AUTOLOAD=0 llama-server", (2, False)),
    ],
)
def test_a_routers_limit_is_kept(command, keys):
    config = imported({"p.ini": PRESET, "s.sh": f"{command} --models-preset p.ini"})[0]
    assert (config.models_max, config.autoload) == keys


def test_a_routers_limit_does_not_unload_another_commands_model():
    config, _, notices = imported({"p.ini": PRESET, "s.sh": "llama-server -m own.gguf"})
    assert (config.router, config.models_max) == (False, 0)
    assert "`router: true`, `models_max: 4`: left out" in notices


@pytest.fixture
def cache(tmp_path, monkeypatch):
    for name in ("tit-UD-Q4_K_XL", "tit.q8_0", "mmproj-F16", "mtp-tit-Q4_0", "plain"):
        put_in_cache(tmp_path / "hub", "birds/Tit-GGUF", f"{name}.gguf")
    for part in (1, 2):
        put_in_cache(tmp_path / "hub", "birds/Jay", f"BF16/jay-BF16-0000{part}-of-00002.gguf")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return ["birds/Jay:BF16", "birds/Tit-GGUF:Q4_K_XL", "birds/Tit-GGUF:Q8_0"]


def test_cached_models_are_served_with_the_shared_settings_and_only_once(cache):
    models = imported(PRESET)[0].models
    assert list(models) == ["owl", "birds/Tit-GGUF:UD-Q4_K_XL", cache[0], cache[2]]
    assert str(models[cache[0]].args) == f"--hf-repo {cache[0]} --ctx-size 16384 --flash-attn on"


def test_a_router_needs_no_preset(cache, tmp_path):
    assert list(imported("llama-server --port 9 -c 64")[0].models) == cache
    docker = f"docker run -v {tmp_path}/hub:/root/.cache/llama.cpp llama.cpp:server -c 64"
    assert list(imported(docker)[0].models) == cache


@pytest.mark.parametrize(
    "text",
    [
        "llama-server --port 9 $MODEL",
        "llama-server a.gguf -c 9",
        "docker run llama.cpp:server -c 9",
    ],
)
def test_this_machines_cache_does_not_stand_in_for_a_model_that_is_not_known(cache, text):
    with pytest.raises(ConfigError):
        imported(text)


def test_quotes_and_capitals_as_other_ini_files_have_them():
    text = '[owl]\nModel = "/w/my owl.gguf"\nJINJA = "false"\nC = 3\nc = \'8\'\nr = "end"\n'
    assert imported(text)[1].args.tokens == (
        *("--model", "/w/my owl.gguf", "--no-jinja", "--cpu-mask", "3", "--ctx-size", "8"),
        *("--reverse-prompt", '"end"'),
    )


@pytest.mark.parametrize("is_given", [False, True])
def test_a_routers_address_keys_and_flags_apply_to_its_preset(tmp_path, is_given):
    texts = {"start.sh": "llama-server --models-preset p.ini --host :: --port 9 --api-key k -c 64"}
    if is_given:
        texts = {"copy.ini": PRESET} | texts
    else:
        (tmp_path / "p.ini").write_text(PRESET)
    config, _, _ = imported(texts, cwd=tmp_path)
    assert (str(config.listen), config.api_keys) == ("[::]:9", ["k"])
    assert [model.args.values("-c") for model in config.models.values()] == [["64"], ["64"]]


def test_a_folder_of_models(tmp_path):
    (tmp_path / "w/jay").mkdir(parents=True)
    for name in ("tit.gguf", "notes.txt", "jay/jay-q4.gguf", "jay/mmproj-f16.gguf"):
        (tmp_path / "w" / name).touch()
    (tmp_path / "p.ini").write_text("[tit]\ntemp = 0.1\n[gone]\ntemp = 1\n")
    config, _, notices = imported("llama-server --models-dir w --models-preset p.ini", cwd=tmp_path)
    assert {name: str(model.args) for name, model in config.models.items()} == {
        "tit": "--model w/tit.gguf --temp 0.1",
        "jay": "--model w/jay/jay-q4.gguf --mmproj w/jay/mmproj-f16.gguf",
    }
    assert "[gone] is left out" in notices


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("llama-server --models-preset p.ini", "p.ini is not here. Name it as a second file"),
        ("[owl]\nmodel = a.gguf\njinja\n", "line 3 is neither"),
        ("[*]\nctx-size = 1\n", "names no model"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(ConfigError, match=message):
        imported(text)
