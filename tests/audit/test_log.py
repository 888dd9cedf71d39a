import os
import shutil
import stat
import time
from contextlib import closing, suppress

from gateway.audit.log import BACKLOG_BYTES, DAY, AuditLog, Stream
from gateway.config.settings import AuditSettings
from harness.records import facts, lines_of, refused, run_json, write_log
from harness.servers import eventually


def opened(home, **settings):
    return closing(AuditLog(AuditSettings(console=False, **settings), home))


def fits(folder, size):
    with suppress(FileNotFoundError):
        return sum(path.stat().st_size for path in folder.iterdir()) < size


def test_only_the_owner_can_read_the_log(tmp_path):
    folder = write_log(tmp_path, facts())
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_the_log_rotates_and_its_oldest_files_make_room(tmp_path):
    requests = [facts() for _ in range(200)]
    with opened(tmp_path, max_size="40kB") as log:
        for request in requests:
            log.write(request)
            # File times are as coarse as the kernel's tick.
            time.sleep(0.002)
        eventually(lambda: fits(log.folder, 41_000))
    ids = {line["request_id"] for line in lines_of(log.folder)}
    assert len(ids) > 40
    assert ids == {request.request_id for request in requests[-len(ids) :]}


def test_a_new_day_opens_a_new_file(tmp_path, monkeypatch):
    with opened(tmp_path) as log:
        log.write(facts())
        tomorrow = time.time() + DAY
        monkeypatch.setattr(time, "time", lambda: tomorrow)
        log.write(facts())
    assert len(list(log.folder.iterdir())) == 2


def test_files_past_the_retention_go_and_other_files_stay(tmp_path):
    [old] = write_log(tmp_path, facts()).iterdir()
    copy = shutil.copy(old, old.with_name("my-copy.jsonl"))
    write_log(tmp_path, recent := facts())
    for path in (old, copy):
        os.utime(path, (0, time.time() - 8 * DAY))
    with opened(tmp_path, retention="7d") as log:
        eventually(lambda: not old.exists())
    assert copy.exists()
    assert recent.request_id in str(lines_of(log.folder))


def test_writing_goes_on_after_the_folder_is_deleted(tmp_path):
    with opened(tmp_path) as log:
        log.write(facts())
        shutil.rmtree(log.folder)
        log.write(after := facts())
    assert [line["request_id"] for line in lines_of(log.folder)] == [after.request_id]


def test_records_that_cannot_be_made_or_written_are_counted_by_the_next(tmp_path, caplog):
    (tmp_path / "audit").write_text("a file where the folder should be")
    with opened(tmp_path) as log:
        log.write(facts())
        log.write(facts())
        log.folder.unlink()
        log.lose("0123", ValueError())
        log.write(facts())
        log.write(facts())
    assert [line.get("lost") for line in lines_of(log.folder)] == [3, None]
    assert run_json("report", log.folder)["lost_records"] == 3
    assert b"winnow_audit_lost_records_total 3.0" in log.metrics.exposition()
    assert caplog.text.count("Audit records are being lost") == 1


def test_a_pipe_that_nobody_reads_refuses_lines_and_holds_nobody_up():
    reading, writing = os.pipe()
    lost, line = [], b"x" * (2**20 - 1) + b"\n"
    stream = Stream(writing, lost.append)
    taken = sum(stream.write(line) for _ in range(40))
    assert taken == BACKLOG_BYTES // len(line) + 1
    os.close(reading)
    eventually(lambda: sum(lost) == taken)
    stream.close()
    os.close(writing)


def test_the_console_has_one_line_a_request_whatever_the_model_is_called(tmp_path, capfd):
    with closing(AuditLog(AuditSettings(), tmp_path)) as log:
        log.write(first := facts(time=0.0))
        log.write(refused(404, model="a\nb\x1b[2J\u202e", policy=None, plan=None, error="model_not_found"))
    one, two = capfd.readouterr().err.splitlines()
    assert one == (
        "00:00:00Z 200 m dycp  1,000 -> 400 tokens (60% saved)  relevant spans  $0.40  +1.0 ms  first token 100 ms  "
        + first.request_id
    )
    assert r"404 a\nb\x1b[2J\u202e -  +1.0 ms  error: model_not_found" in two


def test_names_that_clients_invent_cannot_multiply_the_metrics_or_crowd_out_real_models(tmp_path):
    with opened(tmp_path) as log:
        for number in range(300):
            log.write(refused(404, model=f"unrouted-{number}"), routed=False)
            log.write(refused(404, model=f"unserved-{number}"))
        for number in range(300):
            log.write(facts(model=f"served-{number}"))
    series = [line for line in log.metrics.exposition().decode().splitlines() if line.startswith("winnow_requests_")]
    assert [sum(f'"{kind}-' in line for line in series) for kind in ("unrouted", "unserved", "served")] == [0, 20, 80]
    assert sum(float(line.split()[-1]) for line in series) == 900


def test_the_metrics_count_signs_of_harm_and_a_conversation_can_recover(tmp_path):
    def shown():
        return log.metrics.exposition().decode()

    with opened(tmp_path) as log:
        log.write(facts(cost=0.95, session="a", asks=2, discarded_cost=0.125))
        log.write(facts(cost=1.1, session="a", rereads=3))
        log.write(facts(cost=1.1, session="a", shadow=True))
        log.write(facts(1000, 1000, 1.0, session="b"))
        log.write(refused(429, blame="upstream"))
        log.write(refused(499, blame="client"))
        labels = '{mode="live",model="m",policy="dycp"}'
        totals = {"pruned_requests": 2, "asking_requests": 1, "asks": 2, "rereads": 3, "discarded_cost_dollars": 0.125}
        for name, total in totals.items():
            assert f"winnow_{name}_total{labels} {float(total)}\n" in shown()
        assert 'winnow_conversations_total{mode="live"} 2.0' in shown()
        assert 'winnow_losing_conversations{mode="live"} 1.0' in shown()
        assert 'winnow_failures_total{blame="upstream"} 1.0' in shown()
        assert 'blame="client"' not in shown()
        log.write(facts(session="a"))
        assert 'winnow_losing_conversations{mode="live"} 0.0' in shown()
        assert 'winnow_losing_conversations{mode="shadow"} 1.0' in shown()
