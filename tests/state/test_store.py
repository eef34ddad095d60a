from draftgate.state.store import Store


def test_a_file_that_a_newer_release_has_written_meanwhile_is_left_alone(tmp_path, caplog):
    store = Store(tmp_path)
    store.load()
    store.put("models", "key", field=1)
    store.path.write_text('{"format": 99}')
    for _ in range(2):
        store.snapshot()()
    assert store.path.read_text() == '{"format": 99}'
    assert caplog.text.count("newer draftgate") == 1
