"""What decides part of a command is either followed or named."""

import re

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
    "text",
    [f"\n{OPEN} $(cat flags)", f'if [ -n "$BIG" ]; then SPEC="-md d.gguf"; fi\n{OPEN} $SPEC'],
)
def test_flags_that_only_running_the_script_would_tell_are_refused_by_line(text):
    with pytest.raises(ConfigError, match="paste:2: only running the script") as refusal:
        imported(text)
    assert WAY_OUT in str(refusal.value)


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
    "start",
    [
        r"& (Join-Path 'D:\w' 'llama-server.exe') -m (Join-Path -Path D:\w -ChildPath \owl.gguf)",
        '$d = \'D:\\w\'\n& "$($d)\\llama-server.exe" -m "$(Join-Path $d "owl.gguf")"',
        "cd D:\\w\n$m = (Resolve-Path owl.gguf).Path\ncd E:\\\n"
        "& (Resolve-Path 'D:\\w\\llama-server.exe') -m $m",
        "Push-Location D:\\w\nPush-Location x\nPop-Location\n.\\llama-server.exe -m owl.gguf",
        "@echo off\npushd D:\\w\npushd x\npopd\n.\\llama-server.exe -m owl.gguf",
        "$d = 'C:'\n[string]$d = 'D:\\w' # mine\n& $d\\llama-server.exe -m $d\\owl.gguf",
        file(r"""
        <#
        .EXAMPLE
          llama-server.exe -m tit.gguf
        #>
        [CmdletBinding()]
        param(
            # It's big, (very).
            [Parameter(Mandatory = $false)]
            [ValidateSet('D:\w', 'E:\w')][string]$Root = 'D:\w',
            [switch]$Quiet, $Model = (Join-Path $Root 'owl.gguf')
        )
        $env:LLAMA_ARG_THREADS = 3
        Remove-Item Env:LLAMA_ARG_THREADS
        $exe = Join-Path $Root 'llama-server.exe'
        $started = (Get-Date).ToString()
        & $exe -m $Model"""),
    ],
)
def test_paths_that_a_windows_script_puts_together(start):
    config, model, notices = imported(f"{start} --port 7000")
    assert (config.llama_server, len(config.models)) == (r"D:\w\llama-server.exe", 1)
    assert model.args.tokens == ("-m", r"D:\w\owl.gguf") and "warning" not in notices


def test_the_defaults_of_a_scripts_parameters():
    config, model, notices = imported(
        "param([int]$Context = 65536, [int]$Port = 8100)\n"
        "llama-server -m owl.gguf -c $Context --port $Port",
        {"PORT": "1"},
    )
    assert (str(model.args), config.listen.port) == ("-m owl.gguf -c 65536", 8100)
    assert "as if it were given no arguments" in notices


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("(cd build && make)\nllama-server -m owl.gguf", "owl.gguf"),
        ("cd /w\n(\n  cd x\n  llama-server -m owl.gguf\n)", "/w/x/owl.gguf"),
        ("cd /w\npushd x >/dev/null\npopd\nllama-server -m owl.gguf", "/w/owl.gguf"),
        ('cd /w\nM="$PWD/owl.gguf"\ncd x\nllama-server -m "$M"', "/w/owl.gguf"),
        ('D=$(dirname "$0")\ncd "$D/build"\nllama-server -m "$D/owl.gguf"', "./owl.gguf"),
        ("cd D:\\x\n& llama-server.exe -m $PSScriptRoot\\owl.gguf", ".\\owl.gguf"),
        ("cd -\nllama-server -m /w/owl.gguf", "/w/owl.gguf"),
    ],
)
def test_a_path_starts_where_the_script_then_was(text, path):
    _, model, notices = imported(text, {"PWD": "/elsewhere"})
    assert model.args.value("-m") == path and "warning" not in notices


@pytest.mark.parametrize(
    "code",
    [
        *("$c = 32*1024", "$c = 32KB", "$c = $c + 1", "$c = '8' | foo", "$c = hostname", "$c++"),
        *("$c *= 2", "$c, $d = 1, 2", "Set-Variable c 16", "$c = $c.Trim()", "$c = $c[0]"),
        *("$c = [Math]::Max(1, 2)", "$c = (Get-Item x).Length", "$c = Resolve-Path *.gguf"),
        *("$c = Join-Path a b -Resolve", "$env:CUDA_VISIBLE_DEVICES = Get-Gpu", "cd (Get-Dir)"),
        *("((c *= 2))", "((++c))", "let c++", "printf -v c %d 16", "declare -i c=8*2", "eval c=16"),
        *("c[0]=16", "c=$[8*2]", "cd -", "cd"),
    ],
)
def test_a_value_from_code_that_is_not_understood_is_refused_by_line(code):
    start = "$c = 8" if re.search(r"^\$|[A-Z]", code) else "c=8"
    with pytest.raises(ConfigError, match=f"paste:4: .* on line 2 .*{WAY_OUT}"):
        imported(f"{start}\n{code}\necho ready\nllama-server -m owl.gguf -c $c")


@pytest.mark.parametrize(
    "text",
    [
        "& (Get-Command llama-server.exe).Source -m owl.gguf",
        "& (Find-Server) -m (Find-Model)",
        "llama-server.exe -m owl.gguf -c (32*1024)",
        "llama-server.exe -m (Get-Item owl.gguf).FullName",
        "$d = 'w'; & llama-server.exe -m ($d + '\\owl.gguf')",
        "$d = 'w'; & llama-server.exe -m $d.gguf",
        "llama-server -m owl.gguf --api-key-file <(pass show llm)",
        "llama-server -m owl.gguf --cache-type-{k,v}=q8_0",
    ],
)
def test_such_code_in_the_command_itself(text):
    with pytest.raises(ConfigError, match=f"paste:1: .* on line 1 .*{WAY_OUT}"):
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
