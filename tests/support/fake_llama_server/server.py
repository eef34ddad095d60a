"""The routes."""

import asyncio
import json
import re
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path

from . import process, prompts
from .event_formats import Messages, Responses
from .formats import BUILD, Chat, Completions, Native
from .generation import Generation
from .slots import Slot, Slots
from .web import HttpError, now

_FORMATS = {
    "/v1/chat/completions": Chat,
    "/chat/completions": Chat,
    "/v1/completions": Completions,
    "/completion": Native,
    "/completions": Native,
    "/v1/messages": Messages,
    "/v1/responses": Responses,
}
_PUBLIC = {"/", "/health", "/v1/health", "/models", "/v1/models"}
_VLLM_ROUTES = {"/health", "/metrics", "/v1/models", "/v1/chat/completions", "/v1/completions"}


class Server:
    def __init__(self, options, settings, record):
        self.options, self.settings, self._record = options, settings, record
        self.slots = Slots(options)
        self.loading = True
        self.model_path = options.get("-m") or options.get("-hf") or "fake.gguf"
        self.name = options.get("--alias", Path(self.model_path).name).split(",")[0]
        self.batch_size = options.number("-b", 2048)
        self.last_timings = {}
        self._keys = [key for value in options.all("--api-key") for key in value.split(",")]
        self._keys += [
            key for name in options.all("--api-key-file") for key in Path(name).read_text().split()
        ]
        self._frozen = False
        self._worked = now()
        self._waking = asyncio.Lock()
        self._counts = Counter()
        self._received = []
        has_drafter = options.get("-md") and options.era in ("old", "new")
        has_drafter = has_drafter and not settings.needs_spec_type
        asked = has_drafter or set(options.spec_types) - {"none"}
        asked = asked or (settings.vllm and settings.draft_speed)
        length = options.number("--spec-draft-n-max", options.number("--draft-max", 8))
        length = int(options.stage_keys.get("n_max", length))
        self.draft_length = length if asked and not settings.never_drafts else 0

    async def handle(self, request, connection):
        with suppress(ValueError, RecursionError):
            request.body = json.loads(request.raw)
        entry = self._note(request)
        try:
            await self._route(request, connection, entry)
        except HttpError as error:
            self._note_end(entry, "error")
            connection.reply({"error": error.error}, error.status)
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            self._note_end(entry, "error")
            connection.reply({"error": HttpError(400, repr(error)).error}, 400)
        except ConnectionAbortedError:
            self._note_end(entry, "dropped")
            connection.transport.close()

    def _note(self, request):
        if self.settings.instant or request.path.startswith(("/fake/", "/health")):
            return None
        entry = {key: getattr(request, key) for key in ("method", "path", "query", "headers")}
        entry |= {"body": request.body, "number": len(self._received), "outcome": None}
        self._received.append(entry)
        self._record("request", entry)
        return entry

    def _note_end(self, entry, outcome, generation=None):
        if entry is not None and entry["outcome"] is None:
            end = {"number": entry["number"], "outcome": outcome}
            end["timings"] = generation and generation.timings()
            entry |= end
            self._record("end", end)

    async def _route(self, request, connection, entry):
        path = request.path
        if path == "/fake/requests":
            return connection.reply(self._received)
        if path == "/fake/settings":
            self.settings = self.settings.changed(request.body)
            return connection.reply({})
        self._admit(request)
        if path not in _PUBLIC and path != "/props":
            await self._be_awake()
        if path == "/health" and self.settings.era == "ik":
            while self.slots.working and not all(s.decoded for s in self.slots.all if s.busy):
                await asyncio.sleep(0.02)  # it waits for the batch
        if request.method == "POST" and path in _FORMATS:
            return await self._generate(_FORMATS[path], request.body, connection, entry)
        if path == "/":
            page = "<!doctype html><title>llama.cpp</title>"
            return connection.reply(page, content_type="text/html; charset=utf-8")
        if path == "/metrics":
            return connection.reply(self._metrics(), content_type="text/plain; version=0.0.4")
        reply = self._get(path) if request.method == "GET" else await self._post(request)
        self._note_end(entry, "done")
        return connection.reply(reply)

    @property
    def _is_asleep(self):
        after = self.options.number("--sleep-idle-seconds", 0)
        return not self.slots.working and 0 < after < now() - self._worked

    async def _be_awake(self):
        async with self._waking:
            if self._is_asleep:
                self.slots.forget_all()
                await asyncio.sleep(self.settings.load_seconds)
            self._worked = now()
        if self._frozen:
            await asyncio.Event().wait()

    def _admit(self, request):
        if self.loading:
            raise HttpError(503, "Loading model")
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        offered = bearer or request.headers.get("x-api-key")
        if self._keys and request.path not in _PUBLIC and offered not in self._keys:
            raise HttpError(401, "Invalid API Key")
        if self.settings.vllm and request.path not in _VLLM_ROUTES:
            raise HttpError(404, "Not Found")
        is_form = request.headers.get("content-type", "").startswith("multipart/")
        if request.method == "POST" and request.raw and request.body is None and not is_form:
            raise HttpError(500, "[json.exception.parse_error.101] parse error")

    def _prompt(self, form, body):
        if form in (Completions, Native):
            return prompts.raw_prompt(body), None
        messages = prompts.input_of(body) if form is Responses else prompts.messages_of(body)
        is_late = any(each.get("role") in ("system", "developer") for each in messages[1:])
        if is_late and self.settings.strict_template:
            raise HttpError(500, "System message must come first.")
        continues = self.options.switch("--prefill-assistant", True)
        if self.settings.vllm:
            continues = body.get("continue_final_message")
        thinks_on = self.settings.era in ("new", "current")
        return prompts.render(messages, body.get("tools"), continues, thinks_on)

    async def _generate(self, form, body, connection, entry):
        if self.settings.vllm and body.get("model", self.name) != self.name:
            raise HttpError(404, f"The model `{body['model']}` does not exist.")
        if form is Messages:  # its conversion keeps only the fields that it knows
            body = {key: value for key, value in body.items() if not key.startswith("speculative")}
        generation = Generation(self, body, *self._prompt(form, body))
        wire = form(generation)
        number = -1 if form is Messages else body.get("id_slot", -1)
        holding = self.slots.hold(None if number < 0 else number, generation.tokens)
        try:
            async with nullcontext(Slot(0)) if self.settings.instant else holding as slot:
                async for kind, piece in generation.run(slot):
                    await self._send(wire, kind, piece, connection)
        except asyncio.CancelledError:
            self._note_end(entry, "cancelled", generation)
            raise
        except HttpError as error:
            if not connection.streaming:
                raise
            self._note_end(entry, "error", generation)
            await connection.stream(wire.error(error.error))
            return connection.end_stream()
        self._note_end(entry, "done", generation)
        if not body.get("stream"):
            return connection.reply(wire.whole())
        await connection.stream("".join(wire.last()))
        return connection.end_stream()

    async def _send(self, wire, kind, piece, connection):
        if not wire.body.get("stream"):
            if kind == "garbage":
                connection.reply("<html>not JSON</html>")
                raise ConnectionAbortedError
        elif kind == "garbage":
            await connection.stream(piece)
        elif kind != "progress":
            if frames := wire.token(kind, piece):
                await connection.stream("".join(frames))
        elif wire.body.get("return_progress") and not (
            self.settings.vllm or self.settings.era == "ik"
        ):
            for frame in wire.progress():
                await connection.stream(frame)

    def count_prompt(self, generation):
        self._counts["llamacpp:prompt_tokens_total"] += generation.read
        self._counts["llamacpp:prompt_seconds_total"] += generation.prompt_ms / 1000

    def count_answer(self, generation):
        timings, self._worked = generation.timings(), now()
        self.last_timings = {key: timings[key] for key in timings if key.startswith("predicted")}
        self._counts["llamacpp:tokens_predicted_total"] += generation.generated
        self._counts["llamacpp:tokens_predicted_seconds_total"] += generation.predicted_ms / 1000
        if drafted := timings.get("draft_n"):
            accepted = timings["draft_n_accepted"]
            self._counts["vllm:spec_decode_num_drafts_total"] += generation.generated - accepted
            self._counts["vllm:spec_decode_num_draft_tokens_total"] += drafted
            self._counts["vllm:spec_decode_num_accepted_tokens_total"] += accepted

    def _metrics(self):
        if self.settings.vllm:
            kinds = ("drafts", "draft_tokens", "accepted_tokens") if self.draft_length else ()
            names = [f"vllm:spec_decode_num_{kind}_total" for kind in kinds]
            return "".join(f'{name}{{engine="0"}} {self._counts[name]}\n' for name in names)
        if not self.options.get("--metrics"):
            raise HttpError(501, "This server does not support metrics endpoint.")
        totals = ("prompt_tokens", "prompt_seconds", "tokens_predicted", "tokens_predicted_seconds")
        values = {f"{name}_total": self._counts[f"llamacpp:{name}_total"] for name in totals}
        values["requests_processing"] = self.slots.working
        values["requests_deferred"] = self.slots.waiting
        return "".join(f"llamacpp:{name} {value}\n" for name, value in values.items())

    def _get(self, path):
        context, is_ik = self.slots.context, self.settings.era == "ik"
        if path in ("/health", "/v1/health"):
            return "" if self.settings.vllm else {"status": "ok"}
        if path in ("/models", "/v1/models"):
            model = {"id": self.name, "object": "model", "created": 0}
            if self.settings.vllm:
                model |= {"owned_by": "vllm", "max_model_len": context}
            else:
                meta = {"n_ctx": context} if self.settings.era != "old" else {}
                model |= {"owned_by": "llamacpp", "meta": meta | {"n_ctx_train": 32768}}
            return {"object": "list", "data": [model]}
        if path == "/props":
            return {
                "default_generation_settings": {"params": {"temperature": 0.8}, "n_ctx": context},
                "total_slots": len(self.slots.all),
                "model_alias": self.name,
                "model_path": self.model_path,
                "modalities": {"vision": bool(self.options.get("--mmproj")), "audio": False},
                "chat_template": "strict" if self.settings.strict_template else "fake",
                "build_info": BUILD,
                **(
                    {"system_prompt": "", "model_name": self.name}
                    if is_ik
                    else {"is_sleeping": self._is_asleep}
                ),
            }
        if path == "/slots":
            if not self.options.switch("--slots", True):
                raise HttpError(501, "This server does not support slots endpoint.")
            return list(map(self._describe, self.slots.all))
        raise HttpError(404, "File Not Found")

    def _describe(self, slot):
        state = {"id": slot.id, "n_ctx": self.slots.context}
        if self.settings.era == "ik":
            state |= {"id_task": -1 if slot.task is None else slot.task, "state": int(slot.busy)}
            return state | {"next_token": {"n_decoded": slot.decoded}}
        state |= {"speculative": bool(self.draft_length), "is_processing": slot.busy}
        if slot.task is not None:
            state |= {"id_task": slot.task, "params": {}}
            state["next_token"] = [{"has_next_token": slot.busy, "n_decoded": slot.decoded}]
        return state

    async def _post(self, request):
        path, body = request.path, request.body or {}
        if match := re.fullmatch(r"/slots/(\d+)", path):
            return await self._slot_action(int(match[1]), request.query.get("action"), body)
        if path == "/tokenize":
            pieces = prompts.tokenize(body.get("content", ""))
            if body.get("with_pieces"):
                return {"tokens": [{"id": prompts.token_id(p), "piece": p} for p in pieces]}
            return {"tokens": list(map(prompts.token_id, pieces))}
        if path == "/detokenize":
            return {"content": prompts.detokenize(body.get("tokens", []))}
        if path == "/apply-template":
            prompt, partial = self._prompt(Chat, body)[:2]
            if partial is not None and self.settings.no_continuation:
                raise HttpError(400, "Assistant response prefill is incompatible with thinking.")
            return {"prompt": prompt}
        if path == "/v1/messages/count_tokens":
            return {"input_tokens": len(prompts.tokenize(self._prompt(Messages, body)[0]))}
        if self.settings.era == "current":
            if path.endswith("/input_tokens"):
                prompt = self._prompt(Responses if "responses" in path else Chat, body)[0]
                return {"input_tokens": len(prompts.tokenize(prompt))}
            if path == "/v1/audio/transcriptions":
                return {"text": f"{self.name} heard {len(request.raw)} bytes"}
        if path == "/v1/embeddings" and self.options.get("--embeddings"):
            texts = body["input"] if isinstance(body["input"], list) else [body["input"]]
            rows = [
                {"embedding": [len(text) / 100, 1.0], "index": index, "object": "embedding"}
                for index, text in enumerate(texts)
            ]
            usage = {"prompt_tokens": len(texts), "total_tokens": len(texts)}
            return {"model": self.name, "object": "list", "usage": usage, "data": rows}
        if path in ("/v1/embeddings", "/v1/rerank", "/infill"):
            raise HttpError(501, f"This server does not support {path.rpartition('/')[2]}.")
        raise HttpError(404, "File Not Found")

    async def _slot_action(self, number, action, body):
        folder = self.options.get("--slot-save-path")
        if not folder or self.options.get("--mmproj"):
            raise HttpError(501, "This server does not support slots action.")
        if action not in ("save", "restore", "erase"):
            raise HttpError(400, "Invalid action")
        name = body.get("filename", "")
        if action != "erase" and not re.fullmatch(r"(?!.*\.\.)[^/\\:*?\"<>|]+", name):
            raise HttpError(400, "Invalid filename")
        async with self.slots.hold(number) as slot:
            if action == "erase":
                erased, slot.tokens, slot.left_in_drafter = len(slot.tokens), [], 0
                return {"id_slot": number, "n_erased": erased}
            await asyncio.sleep(self.settings.slot_seconds)
            if self.settings.slot_fault == f"crash-{action}":
                process.current.get().abort("llama-kv-cache.cpp:1: GGML_ASSERT(fake crash) failed")
            if self.settings.slot_fault == f"hang-{action}":
                self._frozen = True
                await asyncio.Event().wait()
            if action == "save":
                result = self.slots.save(slot, Path(folder, name))
            else:
                result = self.slots.restore(slot, Path(folder, name), self.settings)
        return {"id_slot": number, "filename": name} | result
