"""What decides part of a command is either followed or named."""

import pytest

from draftgate.config.fields import read_args
from draftgate.errors import ConfigError
from tests.support.imports import file, imported, profiles_of

OPEN = "llama-server -m owl.gguf --host 0.0.0.0 --port 7000"
WAY_OUT = "paste the running server's command line"


@pytest.mark.parametrize(
    "text",
    [
        file("""
        #!/bin/bash
        flags=(
          -m owl.gguf  # it's the big one
          --port 7000
        )
        flags+=(--spec-type draft-mtp --spec-draft-n-max 3)
        exec llama-server "${flags[@]}"
        """),
        file("""
        @echo off
        setlocal enabledelayedexpansion
        if not defined AT set "AT=7000"
        if "%N%"=="" set "N=3"
        llama-server.exe -m owl.gguf --spec-type draft-mtp --spec-draft-n-max !N! --port %AT%
        """),
        "llama-server -m owl.gguf `# the big one` --spec-type draft-mtp --spec-draft-n-max 3 "
        "--port 7000",
        "I start it with llama-server -m owl.gguf --port 7000 --spec-type draft-mtp "
        "--spec-draft-n-max 3 and it's no faster.",
        r"Mine: llama-server -m owl.gguf \ --port 7000 \ --spec-type draft-mtp "
        r"\ --spec-draft-n-max 3 Any ideas?",
        "So 'llama-server -m owl.gguf --port 7000 --spec-type draft-mtp --spec-draft-n-max 3' dies",
        "4242 /usr/bin/llama-server -m owl.gguf --port 7000 --spec-type draft-mtp "
        "--spec-draft-n-max 3",
    ],
)
def test_followed(text):
    config, model, notices = imported(text)
    assert (str(config.listen), str(model.args), notices) == ("127.0.0.1:7000", "-m owl.gguf", "")
    assert profiles_of(model) == {"mtp": "--spec-type draft-mtp --spec-draft-n-max 3", "off": ""}


@pytest.mark.parametrize(
    "start",
    [
        "LLAMA_API_KEY=k\n4242 ",
        "LLAMA_API_KEY=k 4242 ",
        "LLAMA_API_KEY=k\n     └─4242 ",
        "LLAMA_API_KEY=k\nme    4242  9.0  1.2 9012 345 ?   Sl   10:00   0:01 ",
        "LLAMA_API_KEY=k\nme    4242     1  9 Dec01 pts/0    1-02:03:04 ",
    ],
)
def test_a_process_list_has_no_quotes_to_remove(start):
    words = ["-m", "/my w/owl.gguf", "--chat-template-kwargs", '{"a": "it\'s $5"}', "--jinja"]
    words += ["-ot", r"blk\.(1|2)\.ffn=CPU", "--cache-ram", "-1"]
    config, model, notices = imported(f"{start}/bin/llama-server {' '.join(words)} --port 7000")
    assert (list(model.args.tokens), config.api_keys) == (words, ["k"])
    assert "warning" not in notices


def test_the_shells_history_does_have_quotes():
    assert imported("  512  llama-server -m 'my owl.gguf'")[1].args.value("-m") == "my owl.gguf"


def test_a_config_is_not_imported_again():
    with pytest.raises(ConfigError, match="is a draftgate config"):
        imported("models:\n  owl:\n    args: >-\n      -m owl.gguf\n")


def test_a_batch_file_that_starts_from_its_own_folder():
    config, model, _ = imported(
        '@echo off\ncd /d "%~dp0"\nstart "Owl" "%~dp0app\\llama-server.exe" -m owl.gguf --port 7000'
    )
    assert (config.llama_server, config.listen.port) == (r".\app\llama-server.exe", 7000)
    assert str(model.args) == "-m owl.gguf"


def test_the_unified_binary():
    config, model, _ = imported("llama serve -hf a/b:Q4_K_M --spec-type draft-mtp --port 7000")
    assert (config.llama_server, config.listen.port) == ("llama serve", 7000)
    assert list(model.profiles) == ["mtp", "off"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            f'\nif [ "$1" = a ]; then\n  X="-c 8"\nelse\n  X=""\nfi\n{OPEN} $X',
            "paste:7: X is set by a condition on line 2",
        ),
        (f'X=()\n[[ $A ]] && X+=(-c 8)\n{OPEN} "${{X[@]}}"', "X is set by a condition on line 2"),
        (f"for n in 1 2; do\n  {OPEN}\ndone", "inside a loop on line 1"),
        (f"go() {{\n  {OPEN}\n}}", "inside a function"),
        (f"{OPEN} $MORE", "$MORE has no value here"),
        (f"setlocal enabledelayedexpansion\n{OPEN} !MORE!", "!MORE! has no value here"),
        (f"source secrets\n{OPEN}", "line 1 runs secrets"),
        (f"\nif [ -f .env ]; then . ./.env; fi\n{OPEN}", "line 2 runs .env"),
        (f"export $(cat .env | xargs)\n{OPEN}", "line 1 may set variables"),
        (f'eval "$(cat .env)"\n{OPEN}', "line 1 may set variables"),
        (f'while read k v; do export "$k=$v"; done < .env\n{OPEN}', "line 1 may set variables"),
        (f"@echo off\nfor /f %%a in (.env) do set %%a\n{OPEN}", "line 2 may set variables"),
        (f'gc .env | % {{ Set-Item "env:$k" $v }}\n{OPEN}', "line 1 may set variables"),
        (f"env $(cat .env) {OPEN}", "env is left out, with any variables"),
        (f"{OPEN}\nI also tried this:\n-c 8", "the flags on line 3 stand apart"),
        (f"{OPEN} -ot blk.(1|2).ffn=CPU -c 8", "ends inside a bracket"),
        (f"vault-run -- {OPEN}", "vault-run is left out, with any variables"),
    ],
)
def test_named_and_kept_closed(text, cause):
    config, _, notices = imported(text)
    assert cause in notices and WAY_OUT in notices
    assert (str(config.listen), config.allow_anonymous) == ("127.0.0.1:7000", False)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f'{OPEN} "$@"', "as if it were given no arguments"),
        ("llama-server -m /w/*/owl.gguf", "the * in /w/*/owl.gguf is not filled in"),
        (f"{OPEN}\ntmux new -d 'llama-server -m tit.gguf'", "paste:2 is skipped: what tmux starts"),
        (f'{OPEN} --chat-template-kwargs {{"a":1}}', "--chat-template-kwargs is not JSON"),
        (f"{OPEN}\nllama-swap -config c.yaml", "paste:2 starts llama-swap"),
        ('"$LLAMA_BIN" -m "$M" -c 8', "$LLAMA_BIN has no value here"),
    ],
)
def test_named(text, said):
    assert said in imported(text)[2]


@pytest.mark.parametrize(
    "text",
    [
        '$a = @("-m", "owl.gguf")\n& llama-server.exe @a',
        'Start-Process llama-server.exe -ArgumentList "-m owl.gguf"',
    ],
)
def test_refused_with_the_way_out(text):
    with pytest.raises(ConfigError, match=WAY_OUT):
        imported(text)


@pytest.mark.parametrize(
    "differing",
    ["--reasoning off", "--temp 0.2", "--lora x.gguf", "--chat-template chatml", "--later-flag 1"],
)
def test_a_difference_in_answers_makes_another_model(differing):
    start = "llama-server -m owl.gguf --spec-type ngram-mod"
    config, plain, notices = imported(f"{start} -a plain\n{start} -a other {differing}")
    other = config.models["other"]
    assert (plain.args, other.args) == tuple(
        map(read_args, ["-m owl.gguf", f"-m owl.gguf {differing}"])
    )
    assert profiles_of(plain) == profiles_of(other) == {"ngram": "--spec-type ngram-mod", "off": ""}
    assert f"differ in {differing.split()[0]}, which changes answers" in notices
    assert not config.notices


def test_another_spelling_of_a_setting_is_no_difference():
    config, model, _ = imported(
        "llama-server -m owl.gguf --temp 1 -ngl 9 --spec-type ngram-mod\n"
        "llama-server --temperature 1.0 --model owl.gguf --spec-type draft-mtp"
    )
    assert (len(config.models), list(model.profiles)) == (1, ["ngram", "mtp", "off"])
