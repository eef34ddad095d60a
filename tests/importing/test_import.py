import io
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from draftgate.cli.main import main
from draftgate.config.fields import read_args
from draftgate.config.load import load_config, validate
from draftgate.config.text import decode, without_web_marks
from draftgate.config.yaml_file import parse_yaml
from draftgate.errors import ConfigError
from draftgate.importing.conversion import import_config
from draftgate.importing.scope import Scope
from draftgate.importing.shells import Shell
from draftgate.importing.statements import READERS
from tests.support import real
from tests.support.imports import NOWHERE, imported

COMMANDS = Path(__file__).with_name("commands")


def sample(name):
    return imported((COMMANDS / name).read_text())


def test_two_commands_for_one_model_become_its_profiles():
    config, model, notices = sample("two-drafters.txt")
    assert list(config.models) == ["Big 0731"]
    assert str(config.listen) == "0.0.0.0:8000"
    assert list(model.profiles) == ["dspark", "mtp", "off"]
    own = {name: str(profile.args.non_speculative()) for name, profile in model.profiles.items()}
    assert own == {"dspark": "--tensor-split 2,3 --n-cpu-moe 13", "mtp": "", "off": ""}
    assert model.profiles["mtp"].args.value("--device-draft") == "CUDA1"
    assert not model.args.speculative() and not model.args.has("-ts", "-ncmoe")
    assert "differ in more than speculation" in notices
    assert config.allow_anonymous and "--api-key KEY" in notices


def test_powershell():
    config, model, notices = sample("powershell.txt")
    assert config.llama_server == r".\llama-server.exe"
    assert model.args.files() == [
        r"D:\Local Models\vision-30B.gguf",
        r"D:\Local Models\mmproj.gguf",
    ]
    assert model.profiles["dflash"].args.files() == [r"D:\Local Models\dflash.gguf"]
    assert model.profiles["dflash"].args.has("-ngld") and not model.args.has("-ngld")
    assert "-np" in model.args.tokens and "--np" not in model.args.tokens
    assert "--np 1 becomes -np 1" in notices


def test_cmd():
    config, model, _ = sample("cmd.txt")
    assert config.llama_server == r"D:\fork\llama-server.exe"
    assert model.env == {"CUDA_VISIBLE_DEVICES": "0"}
    assert model.args == read_args(r"-m D:\new\tern-27B.gguf -ngl 999 -fa on -c 16384 -np 1")
    assert list(model.profiles) == ["dspark", "off"]


def test_old_flags_in_a_fence():
    _, model, _ = sample("old-flags.txt")
    assert model.env == {"CUDA_VISIBLE_DEVICES": "1"}
    assert model.args.value("-m") == f"{Path.home()}/gguf/large.gguf"
    assert model.args.tokens[-2:] == ("--chat-template-kwargs", '{"enable_thinking": false}')
    assert model.profiles["draft"].args.without("-md") == read_args(
        "--spec-draft-n-min 2 --spec-draft-n-max 8 --spec-type draft-simple"
    )


SAVED_AS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "trailing blanks": lambda text: text.replace("\n", " \t\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "double-spaced": lambda text: text.replace("\n", "\n\n").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "colour codes": lambda text: text.replace("\n", "\x1b[0m\n").encode(),
    "en dashes": lambda text: text.replace(" --", " –").encode(),
    "em dashes": lambda text: text.replace(" --", " —").replace(" -", " –").encode(),
    "quoted in Markdown": lambda text: "".join(f"> {x}" for x in text.splitlines(True)).encode(),
    "among prose": lambda text: f"Here's what I run:\n\n{text}\nIt's slow, isn't it?".encode(),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("path", sorted(COMMANDS.iterdir()), ids=lambda path: path.name)
def test_a_variant_imports_like_the_clean_file(path, saved_as):
    text = path.read_text()
    assert imported(decode(SAVED_AS[saved_as](text), "paste"))[0] == imported(text)[0]


@pytest.mark.parametrize(
    "text",
    [
        "llama-server -m a.gguf -c 4096",
        "llama-server --model=a.gguf --ctx_size=4096",
        "-m a.gguf -c 4096",
        "me@box:~/llama$ llama-server -m a.gguf -c 4096",
        "(venv) [me@box llama]$ llama-server -m a.gguf -c 4096",
        "root@box:/# llama-server -m a.gguf \\\n> -c 4096",
        "➜  llama git:(main) llama-server -m a.gguf -c 4096",
        "C:\\Users\\me>llama-server -m a.gguf ^\nMore? -c 4096",
        "PS C:\\> llama-server -m a.gguf `\n>> -c 4096",
        "Run `llama-server -m a.gguf -c 4096` and it's up.",
        "llama-server -m a.gguf\n  -c 4096",
        "llama-server -m a.gguf \\ -c 4096",
        "llama-server -m a.gguf\\\n-c 4096 \\",
        "llama-server -m a.gguf \\\n # -ngl 99 \\\n -c 4096 # it's enough",
        "llama-server -m “a.gguf” −c 4096",
        "nohup llama-server -m a.gguf -c 4096 >out.log 2>&1 </dev/null &",
        "llama-server -m a.gguf &> out.log -c 4096",
        'llama-server.exe -m a.gguf -c 4096 > "out file.log" 2>&1',
        "pkill llama-server; llama-server --version && llama-server -m a.gguf -c 4096",
        '#!/bin/sh\nset -e\nM=a.gguf\nMORE="-c ${N:-4096}"\nexec llama-server -m "$M" $MORE "$@"',
        '$m = "a.gguf"\n$env:LLAMA_ARG_CTX_SIZE="4096"\n& "C:\\a b\\llama-server.exe" -m $M',
        'set "M=a.gguf"\nrem it\'s fine\nstart "" /B llama-server.exe -m "%m%" -c 4096 %*',
        "LLAMA_ARG_MODEL=a.gguf LLAMA_ARG_CTX_SIZE=4096 llama-server",
        "[Service]\nExecStart=/usr/bin/llama-server -m a.gguf -c 4096\nRestart=always",
        "./my-fork -m a.gguf -c 4096",
        "draftgate run llama-server -m a.gguf -c 4096",
        "llama-server -m a.gguf -c 4096\nmain: it's listening\nllama-server -c 4096 -m a.gguf",
    ],
)
def test_ways_to_paste_one_command(text):
    _, model, _ = imported(text)
    assert model.args.as_dict() == {"--model": ("a.gguf",), "--ctx-size": ("4096",)}
    assert (model.env, list(model.profiles)) == ({}, ["off", "ngram"])


@pytest.mark.parametrize(
    "text",
    [
        r'llama-server.exe -m a.gguf --chat-template-kwargs "{\"a\": 1}"',
        r"""PS> llama-server.exe -m a.gguf --chat-template-kwargs '{\"a\": 1}'""",
        'PS> llama-server.exe -m a.gguf --chat-template-kwargs "{`"a`": 1}"',
        "llama-server -m a.gguf --chat-template-kwargs ‘{“a”: 1}’",
        "llama-server -m a.gguf --chat-template-kwargs '{“a”: 1}'",
        r"llama-server -m a.gguf --chat-template-kwargs {\"a\":\ 1}",
    ],
)
def test_json_survives_each_way_of_quoting_it(text):
    assert imported(text)[1].args.value("--chat-template-kwargs") == '{"a": 1}'


def test_windows_paths_survive_bash_continuations():
    _, model, _ = imported("llama-server.exe \\\n -m C:\\new\\a.gguf \\\n -c 8")
    assert model.args.value("-m") == r"C:\new\a.gguf"


def test_cd_moves_relative_paths():
    config, model, _ = imported("cd /opt/l && ./bin/llama-server -m ./a.gguf --lora b,/c")
    assert config.llama_server == "/opt/l/bin/llama-server"
    assert model.args.files() == ["/opt/l/a.gguf", "/opt/l/b", "/c"]


def test_docker_run_becomes_the_same_server_on_the_host():
    config, model, notices = imported(
        "sudo docker run --rm -it --gpus '\"device=1\"' -v /data/gguf:/models:ro \\\n"
        '  --mount type=bind,src="$(pwd)"/d,dst=/drafts -p 127.0.0.1:9000:8000 \\\n'
        "  -e LLAMA_API_KEY=k1 --env=LLAMA_ARG_CTX_SIZE=64 example/llama.cpp:server-cuda \\\n"
        "  -m /models/a.gguf -md /drafts/b.gguf --mmproj /other/c.gguf --host 0.0.0.0 --port 8000"
    )
    assert (str(config.listen), config.api_keys) == ("127.0.0.1:9000", ["k1"])
    assert config.llama_server == "llama-server"
    assert model.env == {"CUDA_VISIBLE_DEVICES": "1"}
    assert (model.args.value("-m"), model.args.value("-c")) == ("/data/gguf/a.gguf", "64")
    assert model.profiles["draft"].args.value("-md") == "./d/b.gguf"
    assert "/other/c.gguf is not in a folder mounted" in notices


@pytest.mark.parametrize(
    ("options", "listen"),
    [("-dp8000:8080", "0.0.0.0:8000"), ("--network host", "0.0.0.0:8080"), ("", "127.0.0.1:8080")],
)
def test_docker_is_as_open_as_it_was(options, listen):
    text = rf"docker run {options} -v C:\m:/m llama.cpp:full --server -m /m/a"
    assert imported(text)[0].listen.is_loopback  # as it is inside this image
    config, model, _ = imported(f"{text} --host 0.0.0.0")
    assert (str(config.listen), model.args) == (listen, read_args(r"-m C:\m\a"))


def test_several_models_and_binaries():
    config, _, notices = imported(
        "llama-server -m a.gguf -ngl 8 -a chat,gpt --spec-type ngram-mod\n"
        "X=1 /fork/llama-server -m a.gguf -ngl 16 --spec-type ngram-mod --port 1\n"
        "/fork/llama-server -m e.gguf --embeddings -a chat --port 2\n"
        "llama-bench -m a.gguf"
    )
    chat, embedder = config.models["chat"], config.models["chat-2"]
    assert chat.aliases == ["gpt"]
    layers = {name: profile.args.value("-ngl") for name, profile in chat.profiles.items()}
    assert layers == {"ngram": "8", "ngram-2": "16", "off": "8"}
    assert chat.profiles["ngram-2"].llama_server == embedder.llama_server == "/fork/llama-server"
    assert chat.profiles["ngram-2"].env == {"X": "1"}
    assert list(embedder.profiles) == ["off"]
    assert "different addresses" in notices and "paste:4 is skipped" in notices


def test_keys_are_never_dropped_nor_shown_in_notices(tmp_path):
    (tmp_path / "keys").write_text("# set_profiles\r\nsk-file\r\n")
    config, model, notices = imported(
        "export KEY=sk-b\nllama-server -m a --host :: --api-key 007,$KEY --api-key-file keys",
        {"LLAMA_API_KEY": "sk-env"},
        tmp_path,
    )
    assert config.api_keys == ["sk-env", "007", "sk-b", "sk-file"]
    assert not config.allow_anonymous and not model.env
    assert "LLAMA_API_KEY is taken" in notices and "sk-" not in notices


def test_a_key_file_from_another_machine_stays_required(tmp_path):
    text = "llama-server -m a --host 0.0.0.0 --api-key-file keys"
    written, _ = import_config([("paste", text)], {}, tmp_path)
    (path := tmp_path / "draftgate.yaml").write_text(written)
    with pytest.raises(ConfigError, match=r"api_key_file: .*keys does not exist"):
        load_config(path)
    (tmp_path / "keys").write_text("sk-1")
    config = load_config(path)
    assert (config.api_keys, config.allow_anonymous) == (["sk-1"], False)


@pytest.mark.parametrize(
    "text",
    [
        "llama-server -m a.gguf --api-key-file keys",
        "services:\n  owl:\n    image: llama.cpp:server\n    command: -hf a/b",
        "[Service]\nExecStart=llama-server -m /a.gguf",
    ],
)
def test_a_folder_that_cannot_be_entered_counts_as_empty(text, tmp_path):
    closed = tmp_path / ("x" * 300)  # unlike a folder's mode, too long a name stops root too
    written, notices = import_config([("paste", text)], {"PATH": ""}, closed)
    (tmp_path / "empty").mkdir()
    assert (written, notices) == import_config([("paste", text)], {"PATH": ""}, tmp_path / "empty")


def test_dockers_file_of_variables_may_be_given_as_a_second_file():
    command = "docker run -p 7000:8080 --env-file /nowhere/llm.env llama.cpp:server -hf a/b"
    config, _, notices = imported({"llm.env": "# mine\nLLAMA_API_KEY=k\n", "run.sh": command})
    assert (config.api_keys, str(config.listen)) == (["k"], "0.0.0.0:7000")
    assert "cannot be read" not in notices


def test_a_blank_entrypoint_is_not_the_binary():
    assert imported("docker run --entrypoint ' ' x -m a.gguf")[0].llama_server == "llama-server"


def test_nothing_pasted_is_run(tmp_path):
    ran = tmp_path / "ran"
    (binary := tmp_path / "llama-server").write_text(f"#!/bin/sh\ntouch {ran}\n")
    binary.chmod(0o755)
    _, model, notices = imported(
        f'touch {ran}; {binary} -m "$(touch {ran})" -t `touch {ran}` -c $N', cwd=tmp_path
    )
    assert not ran.exists()
    assert model.args.value("-m") == f"$(touch {ran})"
    assert notices.count("has no value here") == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no llama-server command"),
        ("ollama run x\ndocker run nginx", "holds no llama-server command"),
        ("\nllama-server -m 'a.gguf", "paste:2: a quote or a bracket is never closed"),
        ('llama-server.exe -m "a.gguf', "paste:1: a quote"),
        ("llama-server -c 4", "paste:1: the command names no model"),
        ("llama-server -m My Models/a.gguf", "Quote a value that holds a space"),
        ("```\n\nllama-server -m a --ssl-key-file k\n```", "paste:3: --ssl-key-file cannot be"),
        ("llama-server -m a --api-key $UNSET", "--api-key holds a variable"),
        ("A=xx\n" + "A=$A$A\n" * 40, "variables expand to over"),
        ("llama-server -m a" + " -v" * 3000, "500 words"),
        ("llama-server -m a -r " + "$x" * 600, "over 500 variables"),
        ("llama-server -m “a.gguf", "never closed"),
        (r"llama-server --models-dir $'a\x00'", "code on line 1 that is not understood"),
        ("llama-server -m a\n" * 257, "over 256 commands"),
    ],
)
def test_refusals_name_the_cause(text, message):
    with pytest.raises(ConfigError, match=message):
        imported(text)


@pytest.mark.real
def test_flags_are_translated_for_the_binary_at_hand():
    old = real.conda_build(8646)
    text = "llama-server -m a -md b --spec-type draft-simple --spec-draft-n-max 5"
    for options in ({"llama_server": str(old)}, {"environ": {"PATH": str(old.parent)}}):
        _, model, notices = imported(text, **options)
        assert model.profiles["draft"].args == read_args("-md b --draft-max 5")
        assert "becomes --draft-max 5" in notices


def test_the_command_reads_files_and_standard_input(monkeypatch, capsys, tmp_path):
    pasted = io.BytesIO("llama-server -m é.gguf".encode("utf-16"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(pasted))
    with pytest.raises(SystemExit) as exit_:
        main(["import", str(COMMANDS / "powershell.txt"), "-"])
    output = capsys.readouterr()
    assert exit_.value.code == 0 and "--np 1 becomes" in output.err
    (path := tmp_path / "draftgate.yaml").write_text(output.out, encoding="utf-16")
    assert list(load_config(path).models) == ["vision-30B.gguf", "é.gguf"]
    with pytest.raises(SystemExit) as exit_:
        main(["import", str(tmp_path / "absent.txt")])
    assert exit_.value.code == 2 and "absent.txt does not exist" in capsys.readouterr().err


def escaped(marks, escape):
    return lambda word: "".join(escape + char if char in marks else char for char in word)


def for_cmd(word):
    quoted = subprocess.list2cmdline([word + " "]).replace("%", "%%")[:-2]
    trailing_slashes = len(quoted) - len(quoted.rstrip("\\"))
    return escaped('^"&|<>', "^")(quoted + "\\" * trailing_slashes + '"')


QUOTINGS = [
    (Shell.BASH, shlex.quote, " \\\n "),
    (Shell.BASH, lambda word: '"' + escaped('\\"$`', "\\")(word) + '"', " "),
    (Shell.POWERSHELL, lambda word: "'" + word.replace("'", "''") + "'", " `\n "),
    (Shell.POWERSHELL, lambda word: '"' + escaped('"$`', "`")(word) + '"', " "),
    (Shell.CMD, for_cmd, " ^\n "),
]
AWKWARD = st.text("ab1 \t\\\"'`$%^&|<>;#(){}=~*!,:@-é漢", max_size=12)


@pytest.mark.parametrize(("shell", "quote", "between"), QUOTINGS)
@given(words=st.lists(AWKWARD, max_size=5))
@example(words=["C:\\a b\\", '{"a": "b\\"c"}', "", "100%", "%PATH%", "$HOME"])
@settings(max_examples=200)
def test_quoting_round_trips(shell, quote, between, words):
    text = between.join(["x", *map(quote, words)])
    assert READERS[shell](text, 0, Scope({"PATH": "p", "HOME": "h"})) == (["x", *words], len(text))


@given(value=AWKWARD | st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8))
@settings(max_examples=150)
def test_any_value_survives_the_written_config(value):
    value = without_web_marks(f"v{value}")
    text = f"X={shlex.quote(value)} llama-server -m a --grammar {shlex.quote(value)}"
    _, model, _ = imported(text, shell=Shell.BASH)
    assert (model.args.value("--grammar"), model.env) == (value, {"X": value})


PROGRAM_WORDS = "llama-server docker run -m -md -v -p -e a.gguf --port --api-key -a cd set export"
SHELL_WORDS = "A=1 $A %A% $env:A= $( ( ) param( popd ' \" ` ``` ^ \\ | & ; > # – “ ” = : , /x"
FRAGMENTS = [*PROGRAM_WORDS.split(), *SHELL_WORDS.split(), "\n", "", "llama-server -m a.gguf"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map(" ".join))
@settings(max_examples=400)
def test_any_paste_gives_a_valid_config_or_a_message(text):
    try:
        written, _ = import_config([("paste", text)], {"PATH": ""}, NOWHERE)
    except ConfigError as error:
        assert str(error).endswith(".")
    else:
        assert validate(parse_yaml(written, "out").data).models
