import asyncio
import concurrent.futures

import pyarrow as pa
import pytest
import tidegate
from conftest import TOTALS


def test_changes_come_with_their_kinds(engine):
    with engine.subscribe("totals") as subscription:
        engine.table("t").append([("a", 1)])
        assert list(next(subscription)) == [("+I", "a", 1)]
        engine.table("t").append([("a", 2)])
        changes = subscription.next()
        assert pa.table(changes).to_pydict() == {"op": ["-U", "+U"], "k": ["a", "a"], "total": [1, 3]}
        assert changes.starts_epoch and changes.epoch == changes.completed_epoch > 0
        with pytest.raises(TimeoutError):
            subscription.next(timeout=0)
    assert list(subscription) == []


def test_a_column_named_op_keeps_its_name(engine):
    engine.execute("CREATE TABLE calls (op STRING); INSERT INTO calls VALUES ('read')")
    assert next(engine.subscribe("calls", backfill=True)).to_dicts() == [{"_op": "+I", "op": "read"}]


def test_a_subscription_resumes_after_a_restart(tmp_path):
    with tidegate.open(tmp_path) as engine:
        engine.execute(TOTALS)
        subscription = engine.subscribe("totals")
        engine.table("t").append([("a", 1)])
        epoch = next(subscription).completed_epoch
        engine.table("t").append([("b", 2)])
    with tidegate.open(tmp_path) as engine:
        subscription = engine.subscribe("totals", after=epoch)
        assert list(next(subscription)) == [("+I", "b", 2)]
        engine.execute("DROP MATERIALIZED VIEW totals")
        with pytest.raises(tidegate.GoneError):
            next(subscription)
        with pytest.raises(tidegate.InvalidError, match="only one"):
            engine.subscribe("t", backfill=True, after=epoch)


def test_uncommitted_changes_need_no_checkpoint(engine):
    subscription = engine.subscribe("totals", uncommitted=True)
    engine.table("t").send([("a", 1)])
    changes = next(subscription)
    assert (list(changes), changes.epoch) == ([("+I", "a", 1)], None)


@pytest.mark.parametrize("closed", ["subscription", "engine"])
def test_closing_ends_the_loops_of_other_threads(engine, closed):
    subscription = engine.subscribe("t")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        loops = [pool.submit(list, subscription) for _ in range(3)]
        {"subscription": subscription, "engine": engine}[closed].close()
        assert [loop.result() for loop in loops] == [[]] * 3


def test_async_for_blocks_no_other_task_and_a_cancelled_wait_loses_nothing(engine):
    async def main():
        subscription, seen = engine.subscribe("t"), asyncio.Queue()

        async def follow():
            async for changes in subscription:
                seen.put_nowait(list(changes))

        for number in range(20):
            cancelled = asyncio.ensure_future(anext(subscription))
            for _ in range(number % 4):
                await asyncio.sleep(0)
            engine.table("t").append([("a", number)])
            cancelled.cancel()
            assert list(await anext(subscription)) == [("+I", "a", number)]

        followers = asyncio.gather(follow(), follow())
        for number in range(20):
            await asyncio.to_thread(engine.table("t").append, [("b", number)])
            assert await seen.get() == [("+I", "b", number)]
        await asyncio.to_thread(engine.close)
        await followers

    asyncio.run(main())


def test_a_backfill_of_nothing_is_not_taken_for_the_end(engine):
    changes = engine.subscribe("t", backfill=True).next()
    assert changes and len(changes) == 0 and changes.completed_epoch is not None
