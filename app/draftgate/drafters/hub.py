"""The Hugging Face Hub. Only `draftgate drafters` imports this. Everything here blocks."""

import errno
import logging
import re
import shutil
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from draftgate.engine.files.gguf import Gguf, GgufError, read_header
from draftgate.errors import DraftgateError

TIMEOUT = 15  # seconds of silence
MOST_LISTED = 1000  # repositories in one search, the most downloaded first
RANGE_BYTES = 2**22  # of a header, in one request

_REPOSITORY = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_COMMIT = re.compile("[0-9a-f]{40,64}")
# No part of it can leave its folder, or pass for a flag or a terminal's escape.
_GGUF = re.compile(r"(\w[\w .+()-]{0,99}/){0,2}\w[\w .+()-]{0,199}\.gguf", re.IGNORECASE)


class HubError(DraftgateError):
    """No repository can be read now."""


class Offline(HubError):
    """The user has turned the network off."""


class RepositoryError(DraftgateError):
    """One repository cannot be read. Others may be."""


@dataclass(frozen=True, slots=True)
class File:
    repository: str
    commit: str
    path: str
    size: int


@dataclass(frozen=True, slots=True)
class Repository:
    name: str
    bases: list[str]
    files: list[File]  # its GGUF files. A search does not give their sizes


def is_repository(name: str) -> bool:
    return _REPOSITORY.fullmatch(name) is not None and "--" not in name and ".." not in name


def connect() -> None:
    """Fails at once with no network, where a search would be retried for half a minute."""
    for handler in logging.getLogger("huggingface_hub").handlers:
        # Its other messages quote the server, and repeat what the errors here say.
        handler.addFilter(lambda record: str(record.msg).startswith("Rate limited."))
    with _explained("the Hub"):
        hf.get_session().event_hooks["request"].append(_limit_time)
        hf.get_session().head(constants.ENDPOINT)


def repository(name: str) -> Repository | None:
    """None where there is none, or it is private."""
    with _explained(name):
        try:
            return _read(hf.HfApi().model_info(name, files_metadata=True))
        except errors.HfHubHTTPError as error:
            is_refusal = isinstance(error, errors.GatedRepoError) or _refuses_the_token(error)
            if is_refusal or error.response.status_code not in (401, 404):
                raise
            return None


def based_on(name: str) -> list[Repository]:
    return _search(f"base_model:{name}", None)


def named(words: str) -> list[Repository]:
    return _search("gguf", words)


def header(file: File) -> Gguf:
    with _explained(file.repository), closing(_bytes_of(file)) as chunks:
        return read_header(lambda _: next(chunks, b""), file.size, file.path)


def download(file: File, cache: Path) -> Path:
    """The library gives the file its name only once it is whole."""
    with _explained(file.repository, cache):
        cache.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(cache).free) < file.size:
            raise HubError(
                f"{file.path} needs {file.size:,} bytes, and the disk of {cache} has {free:,}: "
                "free some space, and run this again."
            )
        # By commit, since moving `main` would hide the model's own snapshot from llama-server.
        return Path(
            hf.hf_hub_download(file.repository, file.path, revision=file.commit, cache_dir=cache)
        )


def _search(tag: str, words: str | None) -> list[Repository]:
    with _explained("the Hub's search"):
        listed = hf.HfApi().list_models(
            filter=tag, search=words, sort="downloads", limit=MOST_LISTED, full=True
        )
        return list(filter(None, map(_read, listed)))


def _read(info: hf.ModelInfo) -> Repository | None:
    if not is_repository(info.id):
        return None
    bases = (tag.rpartition(":")[2] for tag in info.tags or () if tag.startswith("base_model:"))
    files = [
        File(info.id, str(info.sha), each.rfilename, int(each.size or 0))
        for each in info.siblings or ()
        if _GGUF.fullmatch(each.rfilename) and _COMMIT.fullmatch(str(info.sha))
    ]
    return Repository(info.id, list(filter(is_repository, dict.fromkeys(bases))), files)


def _bytes_of(file: File) -> Generator[bytes, None, None]:
    url = hf.hf_hub_url(file.repository, file.path, revision=file.commit)
    for start in range(0, file.size, RANGE_BYTES):
        wanted = f"bytes={start}-{min(start + RANGE_BYTES, file.size) - 1}"
        headers = {**build_hf_headers(), "Range": wanted}
        with hf.get_session().stream("GET", url, headers=headers) as reply:
            hf_raise_for_status(reply)
            yield from reply.iter_bytes()
            if reply.status_code != httpx.codes.PARTIAL_CONTENT:
                return


def _refuses_the_token(error: errors.HfHubHTTPError) -> bool:
    """The Hub also answers 401 for a repository that does not exist."""
    return "Invalid credentials" in error.response.headers.get("X-Error-Message", "")


def _limit_time(request: httpx.Request) -> None:
    """The library would wait for ever for a search or a listing."""
    if request.extensions["timeout"]["read"] is None:
        request.extensions["timeout"] = httpx.Timeout(TIMEOUT).as_dict()


@contextmanager
def _explained(subject: str, cache: Path | None = None) -> Iterator[None]:
    """`cache` is given for a download."""
    try:
        yield
    except GgufError as error:
        raise RepositoryError(f"In {subject}, {str(error).partition('. ')[0]}.") from None
    except errors.OfflineModeIsEnabled:
        raise Offline("HF_HUB_OFFLINE is set: unset it to look on the Hub.") from None
    except errors.GatedRepoError:
        raise RepositoryError(
            f"{subject} is gated: accept its terms on its page on the Hub, and set HF_TOKEN."
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == httpx.codes.TOO_MANY_REQUESTS:
            raise HubError("The Hub limits requests: wait five minutes, or set HF_TOKEN.") from None
        if _refuses_the_token(error):
            raise HubError("The Hub refused the token: check HF_TOKEN, or unset it.") from None
        raise RepositoryError(f"A request for {subject} got status {status}: try later.") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        if cache and isinstance(error, OSError) and error.errno:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            fix = "free some space" if is_full else "run this as the user who owns it"
            raise HubError(f"Cannot write to {cache} ({error.strerror}): {fix}.") from None
        fault = "The download broke off, and was not kept" if cache else "The Hub does not answer"
        raise HubError(f"{fault}: check the network and HF_ENDPOINT, and run this again.") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise HubError("What answered is not the Hub: check HF_ENDPOINT and HF_TOKEN.") from None
