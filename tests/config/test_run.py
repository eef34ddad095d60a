import pytest

from tests.support import gateway, real


@pytest.mark.real
def test_run_on_a_new_build_serves_a_command_written_for_an_old_one(tmp_path):
    small = real.model("135m-q8")
    command = [real.conda_build(9222), "-m", small, "-md", small, "-t", 1, "--np", 1, "-c", 512]
    old_flags = ["--draft-max", 4, "--draft-p-min", 0, "-cd", 512]
    stale = {"LLAMA_ARG_DRAFT_MIN": "1", "LLAMA_API_KEY": "sk-old", "DRAFTGATE_PROBE": "false"}
    with gateway.run(tmp_path, *command, *old_flags, env=stale, key="sk-old") as served:
        reply = served.chat("Count from one to ten.", pin="draft", max_tokens=12, temperature=0)
        assert reply.json()["timings"]["draft_n"] > 0
        assert served.http.get("/v1/models", headers={"authorization": ""}).status_code == 401
        assert "--draft-max 4 becomes --spec-draft-n-max 4" in served.output()
        assert "--spec-draft-n-min 1" in served.output()
        assert "sk-old" not in served.output()


@pytest.mark.real
def test_run_serves_the_models_of_a_router_command(tmp_path):
    (tmp_path / "models.ini").write_text(
        f"[*]\nmodel = {real.tiny_model('moe')}\nignore-eos = true\nc = 512\n"
        "[brief]\nn-predict = 2\n[long]\nn-predict = 7\n"
    )
    command = [real.llama_server(), "--models-preset", "models.ini", "--models-max", 1, "-t", 1]
    with gateway.run(tmp_path, *command, env={"DRAFTGATE_PROBE": "false"}) as served:
        for name, tokens in (("long", 7), ("brief", 2)):
            reply = served.chat("Count to fifty.", model=name).raise_for_status()
            assert reply.json()["usage"]["completion_tokens"] == tokens
