"""The rules by which models come and go, on models that only record what happens to them."""

import asyncio
from contextlib import ExitStack, closing

import attrs
import pytest

from infermux import ModelError
from infermux.server.errors import ApiError
from infermux.server.pool import Pool, Slot


@attrs.define
class Recorder:
    """Both a recipe and its model."""

    name: str
    size: int
    history: list

    def prepare(self, _):
        return self.size

    def load(self, _):
        if self.name == "!":
            raise ModelError("It is damaged.")
        self.history.append(f"+{self.name}")
        return self

    def close(self):
        self.history.append(f"-{self.name}")


def run(scenario, **limits):
    """What was loaded and unloaded, in a pool that has room for two of `a`, `b` and `c`."""
    history, sizes = [], {"a": 1, "b": 1, "c": 1, "!": 0, "huge": 3}
    slots = {name: Slot(name=name, recipe=Recorder(name, size, history)) for name, size in sizes.items()}

    async def hold(name):
        with ExitStack() as cleanup:
            assert (await pool.acquire(slots[name], cleanup)).name == name
            return cleanup.pop_all()

    with closing(pool := Pool(list(slots.values()), max_bytes=2, **limits)):
        hold.pool = pool
        asyncio.run(asyncio.wait_for(scenario(hold, slots), 30))
        return " ".join(history)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def in_order(*names):
    async def scenario(hold, _):
        for name in names:
            (await hold(name)).close()

    return scenario


def test_the_least_recently_used_goes():
    assert run(in_order(*"abac")) == "+a +b -b +c"


def test_a_retired_model_finishes_its_replies():
    async def scenario(hold, slots):
        with await hold("a"):
            hold.pool.retire(slots["a"])
            (await hold("b")).close()
            assert slots["a"].model is not None
        await until(lambda: "-a" in slots["a"].recipe.history)

    assert run(scenario) == "+a +b -a"


def test_a_model_over_the_bound_is_alone():
    assert run(in_order("a", "b", "huge", "a")) == "+a +b -a -b +huge -huge +a"


def test_a_model_in_use_stays_and_a_busy_one_cannot_keep_another_out():
    async def scenario(hold, slots):
        first, second = await hold("a"), await hold("b")
        third = asyncio.create_task(hold("c"))
        await until(lambda: slots["a"].is_leaving)
        again = asyncio.create_task(hold("a"))
        await until(lambda: slots["a"].waiting)
        assert slots["a"].model and not third.done()
        first.close()
        (await third).close()
        await again
        second.close()

    assert run(scenario) == "+a +b -a +c -c +a"


def test_requests_share_a_load_even_if_one_leaves():
    async def scenario(hold, slots):
        leaving, *others = (asyncio.create_task(hold("a")) for _ in range(3))
        await asyncio.sleep(0)  # All three start, and the load cannot have been reported yet.
        assert len(slots["a"].waiting) == 3
        leaving.cancel()
        for held in await asyncio.gather(*others):
            held.close()
        assert not slots["a"].users

    assert run(scenario) == "+a"


def test_a_failure_is_only_that_models():
    async def scenario(hold, _):
        for _ in range(2):
            with pytest.raises(ApiError, match="damaged"):
                await hold("!")
            await hold("a")

    assert run(scenario) == "+a"


def test_only_an_idle_model_expires():
    async def scenario(hold, slots):
        with await hold("a"):
            (await hold("b")).close()
            await until(lambda: slots["b"].model is None)
            await hold("c")

    assert run(scenario, idle_seconds=0) == "+a +b -b +c"
