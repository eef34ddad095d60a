from draftgate.state import log
from draftgate.state.log import SharedLog


def test_it_stays_bounded_and_a_follower_gets_each_line_once(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "MAX_SIZE", 100)
    gateways, lines = [SharedLog(tmp_path), SharedLog(tmp_path)], [f"line {n}" for n in range(200)]
    to_write = list(enumerate(lines))

    def write_some():
        for number, line in (some := to_write[:5]):
            gateways[number % 2].append(f"{line}\n")
        del to_write[:5]
        return bool(some)

    assert [line for new in SharedLog(tmp_path).read(write_some) for line in new] == lines
    [kept] = SharedLog(tmp_path).read()
    assert kept == lines[-len(kept) :] and 100 < len("\n".join(kept)) < 220
