from llmgw.runner.log import EngineLog


def test_the_files_stay_bounded_while_a_follower_misses_nothing(tmp_path):
    log = EngineLog(tmp_path / "log", file_limit=1000, memory_limit=500)
    written = "".join(f"line {index} é€😀\n" for index in range(400))
    data, followed, offset = written.encode(), "", 0
    for start in range(0, len(data), 7):
        log.append(data[start : start + 7])
        chunk = log.read(offset)
        followed, offset = followed + chunk.text, chunk.offset
    assert followed == written
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 2020
    assert len(log.read(0).text) <= 500


def test_a_new_runner_shows_the_old_lines_and_survives_an_old_offset(tmp_path):
    EngineLog(tmp_path / "log").append(b"old\n")
    log = EngineLog(tmp_path / "log")
    log.append(b"new \xff\n")
    assert log.read(None).text == log.read(10**9).text == "old\nnew \ufffd\n"
    assert log.since(4) == "new \ufffd\n"
