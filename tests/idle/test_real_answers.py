"""The check of a candidate's answers, on real llama-servers."""

import asyncio
from dataclasses import replace

import pytest

from draftgate.api.replay import Replayed
from draftgate.engine.client.greedy import Greedy
from draftgate.engine.client.server import Server, read_facts
from draftgate.engine.client.upstream import Upstream, create_session
from draftgate.idle import answer_check
from tests.support import real
from tests.support.gateway import user

pytestmark = pytest.mark.real

ASKED = "Repeat this line four times: one red fox, two old owls, three tall elms, four wet dogs."


def test_a_sound_drafter_passes_and_one_wrong_token_does_not():
    # A penalty in the user's command must not make a sound token look wrong.
    common = "-m", real.model("135m-q8"), "-c", 1024, "--presence-penalty", 1.5
    drafting = real.spelled("--spec-type ngram-simple --spec-ngram-simple-size-n 4")

    async def check(*urls):
        async with create_session() as session:
            return await check_on([Upstream(session, url, None) for url in urls])

    async def check_on(upstreams):
        on, off = [Greedy(Server(each, await read_facts(each)), {}, 120) for each in upstreams]
        request = Replayed.of_chat({"messages": user(ASKED)})
        written = await answer_check.write(on, request, 80, has_tools=False)
        tokens = written.tokens
        spoiled = replace(written, tokens=[*tokens[:9], tokens[9] + 1000, *tokens[10:]])
        faults = [await answer_check.faults_of([each], off) for each in (written, spoiled)]
        return len(tokens), faults

    with real.direct_server(*common, *drafting) as drafter, real.direct_server(*common) as plain:
        length, (sound, spoiled) = asyncio.run(check(drafter.url, plain.url))
    assert length > 12 and sound == []
    assert "token 10 of one was no near-tie" in spoiled[0]
