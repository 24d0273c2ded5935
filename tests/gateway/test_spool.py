import sqlite3
from contextlib import closing

from llmgw.gateway.spool import SPOOL_FILE, Spool
from llmgw.proto.traffic import Batch, KeyUse


def batch(number, sender="s", keys=1):
    use = KeyUse(key="k" * 64, model="chat", requests=1, prompt_tokens=1, completion_tokens=1)
    return Batch(sender=sender, number=number, at=1, usage=[use] * keys)


def send_all(spool):
    sent = []
    while True:
        pending = spool.oldest()
        sent.append([(each.sender, each.number) for each in pending.batches])
        spool.remove(pending)
        if not pending.more:
            return sent


def test_batches_stay_until_they_are_stored_and_one_added_meanwhile_stays_longer(tmp_path):
    spool = Spool(tmp_path)
    spool.add(batch(1))
    pending = spool.oldest()
    assert spool.oldest().batches == pending.batches == [batch(1)]
    spool.add(batch(2))
    spool.remove(pending)
    assert send_all(spool) == [[("s", 2)]]
    assert send_all(spool) == [[]]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_each_worker_inherits_its_number_and_the_first_those_that_are_gone(tmp_path):
    for worker in range(3):
        Spool(tmp_path, worker, 3).add(batch(1, f"w{worker}"))
    assert send_all(Spool(tmp_path, 0, 2)) == [[("w0", 1), ("w2", 1)]]
    assert send_all(Spool(tmp_path, 1, 2)) == [[("w1", 1)]]


def test_a_full_spool_drops_the_oldest_and_sends_the_rest_in_order_in_several_reports(tmp_path, caplog):
    spool = Spool(tmp_path, most=2**20)
    for number in range(1, 201):
        spool.add(batch(number, keys=100))
    spool.close()
    assert (tmp_path / SPOOL_FILE).stat().st_size <= 2**20
    reports = send_all(spool)
    numbers = [number for report in reports for _, number in report]
    assert len(reports) > 2
    assert numbers == list(range(numbers[0], 201))
    assert caplog.text.count("dropping the oldest usage") == 1


def test_without_a_disk_batches_are_sent_from_memory_and_written_when_it_is_back(tmp_path):
    spool = Spool(tmp_path / "missing")
    spool.add(batch(1))
    assert send_all(spool) == [[("s", 1)]]
    spool.add(batch(2))
    (tmp_path / "missing").mkdir()
    spool.add(batch(3))
    assert send_all(Spool(tmp_path / "missing")) == [[("s", 2), ("s", 3)]]


def test_a_batch_in_memory_never_overtakes_one_on_a_disk_that_is_away(tmp_path):
    folder = tmp_path / "gateway"
    folder.mkdir()
    spool = Spool(folder)
    spool.add(batch(1))
    spool.close()
    folder.rename(tmp_path / "away")
    spool.add(batch(2))
    assert send_all(spool) == [[]]
    (tmp_path / "away").rename(folder)
    assert send_all(spool) == [[("s", 1), ("s", 2)]]


def test_a_damaged_file_is_set_aside_and_a_damaged_batch_is_skipped(tmp_path):
    (tmp_path / SPOOL_FILE).write_bytes(b"not a database" * 100)
    spool = Spool(tmp_path)
    for number in (1, 2, 3):
        spool.add(batch(number))
    assert (tmp_path / "usage.damaged").read_bytes().startswith(b"not a database")
    with closing(sqlite3.connect(tmp_path / SPOOL_FILE)) as db, db:
        db.execute("UPDATE batches SET body = '{' WHERE id = 2")
    assert send_all(spool) == [[("s", 1), ("s", 3)]]


def test_batches_that_wait_in_memory_go_in_reports_that_a_server_takes(tmp_path):
    (tmp_path / SPOOL_FILE).mkdir()
    spool = Spool(tmp_path)
    for number in (1, 2, 3):
        spool.add(batch(number, keys=3000))
    assert send_all(spool) == [[("s", 1)], [("s", 2)], [("s", 3)]]
