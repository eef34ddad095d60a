"""A Hugging Face cache, laid out as llama-server reads it."""

COMMIT = "a" * 40


def put_in_cache(cache, repository, name, weights=None):
    folder = cache / f"models--{repository.replace('/', '--')}"
    path = folder / "snapshots" / COMMIT / name
    path.parent.mkdir(parents=True, exist_ok=True)
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs/main").write_text(COMMIT)
    if weights:
        path.symlink_to(weights)
    else:
        path.touch()
