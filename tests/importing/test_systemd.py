import pytest

from draftgate.config.fields import read_args
from draftgate.errors import ConfigError
from tests.support.imports import file, imported

OPEN = "[Service]\nExecStart=/bin/llama-server -m /owl.gguf --host 0.0.0.0 --port 7000\n"


def test_a_unit_keeps_its_key_variables_and_folders():
    config, model, _ = imported(
        file(r"""
        [Unit]
        Description=Owl's server

        [Service]
        WorkingDirectory="/opt/birds"
        Environment=CUDA_VISIBLE_DEVICES=2
        Environment="LLAMA_API_KEY=sk-unit"
        ExecStart=%h/tools/llama-server -m w/owl.gguf \
        # -c 4 \
            --spec-type draft-mtp --host 0.0.0.0 --port 7000
        Restart=always
        """)
    )
    assert (str(config.listen), config.api_keys) == ("0.0.0.0:7000", ["sk-unit"])
    assert not config.allow_anonymous and config.llama_server == "~/tools/llama-server"
    assert (str(model.args), model.env) == (
        "-m /opt/birds/w/owl.gguf",
        {"CUDA_VISIBLE_DEVICES": "2"},
    )


@pytest.mark.parametrize("is_given", [False, True])
def test_a_file_of_variables_and_an_instances_name(tmp_path, is_given):
    variables = '; shared\nMORE="-c 8 -t 2"\nTITLE=two words\nLLAMA_API_KEY=sk-file\n'
    texts = {
        "llm@owl.service": file(f"""
        [Service]
        EnvironmentFile=-{"/nowhere" if is_given else tmp_path}/llm.env
        Environment=LLAMA_API_KEY=sk-unit
        ExecStart=/bin/llama-server -m /w/%i.gguf $MORE -a ${{TITLE}} -r 100%%
        """)
    }
    if is_given:
        texts = {"llm.env": variables} | texts
    else:
        (tmp_path / "llm.env").write_text(variables)
    config, model, _ = imported(texts, cwd=tmp_path)
    assert (config.api_keys, list(config.models), model.env) == (["sk-file"], ["two words"], {})
    assert model.args == read_args("-m /w/owl.gguf -c 8 -t 2 -r 100%")


def test_drop_ins_apply_beside_the_unit_or_pasted_after_it(tmp_path):
    drop_in = "[Service]\nEnvironment=LLAMA_API_KEY=k\nExecStart=\nExecStart=llama-server -m /t\n"
    (tmp_path / "a.service.d").mkdir()
    (tmp_path / "a.service.d/own.conf").write_text(drop_in)
    for texts in ({"a.service": OPEN}, OPEN + drop_in):
        config, _, _ = imported(texts, cwd=tmp_path)
        assert (config.api_keys, list(config.models)) == (["k"], ["t"])


def test_the_script_that_a_unit_starts_is_read_with_its_variables():
    unit = "[Service]\nEnvironment=N=8 LLAMA_API_KEY=k\nExecStart=/nowhere/go.sh /owl.gguf\n"
    script = '#!/bin/sh\nexec llama-server -m "$1" -c ${N:-4}\n'
    config, model, _ = imported({"go.sh": script, "a.service": unit})
    assert (config.api_keys, str(model.args)) == (["k"], "-m /owl.gguf -c 8")
    with pytest.raises(ConfigError, match=r"starts go\.sh, which is not here"):
        imported(unit)


def test_a_podman_unit():
    config, model, _ = imported(
        "[Container]\nImage=llama.cpp:server\nPublishPort=127.0.0.1:7000:8080\nVolume=/w:/m:Z\n"
        "Environment=LLAMA_API_KEY=k\nExec=-m /m/owl.gguf\n"
    )
    assert (str(config.listen), config.api_keys) == ("127.0.0.1:7000", ["k"])
    assert str(model.args) == "-m /w/owl.gguf"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("EnvironmentFile=/nowhere/llm.env", "llm.env cannot be read here"),
        ("IPAddressDeny=any", "limits who can reach it"),
        ("PassEnvironment=LLAMA_API_KEY", "is not followed"),
        ("Environment=A=one two", "line 3 has a word that is not NAME=value"),
    ],
)
def test_it_stays_closed_where_the_unit_may_have_been(line, cause):
    assert str(imported(OPEN)[0].listen) == "0.0.0.0:7000"
    config, _, notices = imported(OPEN + line)
    assert str(config.listen) == "127.0.0.1:7000" and cause in notices
