import datetime
import typing

import pytest
import tidegate
from tidegate.testing import CommitStep, TestJob

SOURCE = "WITH ('connector' = 'filesystem', 'path' = 'in', 'format' = '{}')"
SPENT = f"""CREATE TABLE payments (card STRING, amount INT) {SOURCE.format("debezium-json")};
    CREATE MATERIALIZED VIEW spent AS SELECT card, SUM(amount) AS total FROM payments GROUP BY card"""


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("step", typing.get_args(CommitStep))
def test_a_crash_at_any_step_doubles_nothing(tidegate_job, step, seed):
    job = tidegate_job(SPENT, seed=seed, batch_rows=1)
    job.push("payments", "visa,10", "visa,7")
    job.retract("payments", "visa,7")
    job.barrier()
    job.push("payments", "visa,5")
    job.crash_at(step)
    job.restart(workers=3)
    assert job.query("SELECT total FROM spent") == ["10" if step in ("collected", "prepared") else "15"]
    job.barrier()
    assert job.output("spent")[-2:] == ["-U,visa,10", "+U,visa,15"]


def test_a_watermark_closes_a_window_and_cleans_its_state(tidegate_job):
    job = tidegate_job(
        f"""CREATE TABLE e (k STRING, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) {SOURCE.format("csv")};
        CREATE MATERIALIZED VIEW hourly AS SELECT same(k) AS k, COUNT(*) AS n
          FROM TUMBLE(TABLE e, DESCRIPTOR(ts), INTERVAL '1' HOUR) GROUP BY window_start, window_end, k""",
        functions={"same(STRING) RETURNS STRING": lambda k: k},
    )
    job.push("e", "a,2026-01-01 09:15:00")
    job.barrier()
    assert job.state("hourly") == ["2026-01-01T10:00:00,a"]
    job.watermark("e", datetime.datetime.fromisoformat("2026-01-01 10:00"))
    job.barrier()
    assert (job.state("hourly"), job.metric("tidegate_state_range_deletes_total")) == ([], 1)
    job.push("e", "b,2026-01-01 10:15:00")
    job.end_input("e")
    job.barrier()
    assert job.output("hourly") == ["+I,a,1", "+I,b,1"]


@pytest.mark.parametrize(
    ("hold", "release", "name"),
    [
        (TestJob.hold_barriers, TestJob.release_barriers, "payments"),
        (TestJob.pause_output, TestJob.resume_output, "spent"),
    ],
)
def test_a_barrier_that_is_held_up_commits_once_it_is_let_go(tidegate_job, hold, release, name):
    job = tidegate_job(SPENT)
    hold(job, name)
    job.push("payments", "visa,1")
    job.inject_barrier()
    assert job.output("spent") == []
    release(job, name)
    job.wait_for_commit()
    job.barrier()
    assert job.output("spent") == ["+I,visa,1"]


def test_a_failed_commit_restarts_the_flow_and_the_clock_ends_a_ttl(tidegate_job):
    job = tidegate_job(f"SET 'table.exec.state.ttl' = '1 h'; {SPENT}")
    job.push("payments", "visa,1")
    job.fail_at("prepared")
    job.barrier()
    assert (job.state("spent"), job.metric("tidegate_flow_restarts_total")) == (["visa"], 1)
    job.advance_clock(datetime.timedelta(hours=3))
    job.barrier()
    assert job.state("spent") == []


def test_misuse_is_named_and_closing_removes_the_folder():
    with TestJob(SPENT) as job:
        folder = job.folder
        with pytest.raises(tidegate.InvalidError, match="collected, prepared"):
            job.crash_at("later")
        job.crash()
        with pytest.raises(tidegate.InvalidError, match="restart"):
            job.barrier()
        assert folder.is_dir()
    assert not folder.exists()
    with pytest.raises(tidegate.UnavailableError, match="closed"):
        job.restart()
