"""The log protocol and the pool, against a real nats-server."""

import asyncio
import random
import uuid
from contextlib import suppress

import msgspec
import nats.errors
import numpy as np
import psutil
import pytest

from stagemesh.bus import jobs, wire
from stagemesh.bus.connection import Bus
from stagemesh.bus.logs import Entry, Reader, Record, Superseded, Writer
from stagemesh.bus.streams import LOGS
from stagemesh.connector import Stale
from stagemesh.errors import RequestError
from stagemesh.messages import Audio, End, Request, Text
from stagemesh.settings import Settings


@pytest.fixture(scope="module")
def on_bus(shared_cluster):
    shared_cluster.broker()

    def run(scenario, **settings):
        async def main():
            url = shared_cluster.env["STAGEMESH_NATS_URL"]
            buses = [await Bus.connect(Settings(nats_url=url, **settings)) for _ in range(3)]
            try:
                await asyncio.wait_for(scenario(Request(uuid.uuid4().hex, "", "chat", {}, 0, 0), *buses), 60)
            finally:
                for bus in buses:
                    await bus.close()

        asyncio.run(main())

    return run


async def read_all(reader):
    chunks = []
    async with reader:
        while batch := await reader.read():
            chunks += batch
    return chunks


async def write(bus, request, chunks, end=True):
    writer = Writer(bus, request, "s")
    task = asyncio.create_task(writer.run())
    for output in enumerate(chunks):
        writer.append(output)
        await writer.flushed()
    if end:
        writer.append(End("done"))
        await task
    task.cancel()


@pytest.mark.parametrize("seed", range(12))
def test_every_reader_sees_one_history_whatever_goes_wrong(on_bus, seed):
    """Rival writers die at random and lose acks. Readers join late, and lose, repeat and reorder live messages."""
    rng, total = random.Random(seed), 60

    class Unlucky(Reader):
        def _on_live(self, message):
            for _ in range(rng.choice([0, 1, 1, 1, 2])):
                super()._on_live(message)
            if rng.random() < 0.2:
                rng.shuffle(self._live)

    def lose_acks(bus):
        call = bus.nc.call

        async def lossy(*arguments, **keywords):
            reply = await call(*arguments, **keywords)
            if rng.random() < 0.02:
                raise nats.errors.TimeoutError
            return reply

        bus.nc.call = lossy

    async def replica(bus, request, name):
        """Each chunk names the one before it, so a mix of two writers' continuations would show."""
        while not (writer := Writer(bus, request, "s")).end:
            texts = [chunk.text for chunk in await writer.recover()]
            if writer.end:
                return
            storing = asyncio.create_task(writer.run())
            for _ in range(min(rng.randrange(1, 20), total - len(texts))):
                texts.append(f"{texts[-1].split()[1] if texts else 'start'} {name}{rng.randrange(10**9)}")
                writer.append((len(texts) - 1, Text(texts[-1])))
                await asyncio.sleep(rng.choice([0, 0.002]))
            if len(texts) == total:
                writer.append(End("done"))
            else:
                storing.cancel()
            with suppress(Superseded, asyncio.CancelledError):
                await storing

    async def late(bus, request, delay):
        await asyncio.sleep(delay)
        return [chunk.text for chunk in await read_all(Unlucky(bus, request, "s"))]

    async def scenario(request, one, two, three):
        lose_acks(one)
        readers = asyncio.gather(*(late(three, request, delay) for delay in (0, 0.01, 0.05)))
        await asyncio.gather(replica(one, request, "a"), replica(two, request, "b"))
        for doubt in list(three.doubts):  # spares the wait for the idle check, which has a test of its own
            doubt()
        first, *others = await readers
        assert len(first) == total and all(other == first for other in others)
        assert [text.split()[0] for text in first] == ["start", *(text.split()[1] for text in first[:-1])]

    on_bus(scenario)


@pytest.mark.parametrize("followed", [0, 1])
@pytest.mark.parametrize("again", ["b", "a rival's"])
def test_a_record_that_is_stored_twice_is_read_once_and_a_fork_is_an_error(on_bus, again, followed):
    """As a cluster of nats-server 2.9.10 may store them. The writer goes on from the one that it has heard of."""

    async def scenario(request, bus, *_):
        def store(previous, index, text, end=None):
            entry = Entry(index, "Text", wire.store(bus.pool, request.id, Text(text)))
            return bus.nc.store(writer.subject, msgspec.msgpack.encode(Record(bus.id, previous, [entry], end)))

        writer, early = Writer(bus, request, "s"), asyncio.create_task(read_all(Reader(bus, request, "s")))
        first = await store(0, 0, "a")
        twins = [await store(first, 1, text) for text in ("b", again)]
        await store(twins[followed], 2, "c", End("done"))
        for reading in early, read_all(Reader(bus, request, "s")), writer.recover():
            if again == "b":
                assert [chunk.text for chunk in await reading] == ["a", "b", "c"]
            else:
                with pytest.raises(RequestError, match="The broker has lost"):
                    await reading

    on_bus(scenario)


def test_a_reader_that_hears_nothing_live_still_gets_everything(on_bus):
    class Deaf(Reader):
        def _on_live(self, message):
            pass

    async def scenario(request, bus, *_):
        reading = asyncio.create_task(read_all(Deaf(bus, request, "s", empty=True)))
        await write(bus, request, [Text("a"), Text("b")])
        assert await reading == [Text("a"), Text("b")]

    on_bus(scenario)


def test_a_truncated_log_is_an_error(on_bus):
    async def scenario(request, bus, *_):
        await write(bus, request, [Text("a"), Text("b")])
        reader = Reader(bus, request, "s")
        await bus.js.purge_stream(LOGS, subject=reader.subject, keep=2)
        with pytest.raises(RequestError, match="has lost"):
            await read_all(reader)

    on_bus(scenario)


@pytest.mark.parametrize("shm_mb", [64, 1, 0])
def test_a_large_payload_is_mapped_or_pulled_and_never_read_stale(on_bus, shm_mb):
    async def scenario(request, producer, consumer, _):
        samples = np.random.default_rng(0).random(700_000, np.float32)
        handle = wire.store(producer.pool, "one", Audio(samples, 1))
        assert (handle.segment is not None) == (shm_mb == 64)
        first, second = [(await wire.load(consumer.pool, handle, Audio)).samples for _ in range(2)]
        assert np.array_equal(first, samples) and not first.flags.writeable
        assert np.shares_memory(first, second) == (shm_mb == 64)
        producer.pool.release("one")
        assert wire.store(producer.pool, "two", Audio(samples + 1, 1)).offset == handle.offset
        with pytest.raises(Stale):
            await wire.load(consumer.pool, handle, Audio)

    on_bus(scenario, shm_mb=shm_mb)


def test_an_idle_pool_gives_its_memory_back(on_bus):
    async def scenario(request, producer, consumer, _):
        def shared():
            return psutil.Process().memory_info().shared

        before = shared()
        for name in ("first", "after a rest"):
            handle = wire.store(producer.pool, name, Audio(np.ones(10**7, np.float32), 1))
            producer.pool.tidy(idle=0)
            assert (await wire.load(consumer.pool, handle, Audio)).samples.all() and shared() > before + 3e7
            producer.pool.release(name)
            producer.pool.tidy(idle=0)
            assert shared() < before + 1e7

    on_bus(scenario)


def test_another_hosts_segment_number_is_not_taken_for_ours(on_bus):
    async def scenario(request, producer, neighbour, consumer):
        handle, decoy = (
            wire.store(bus.pool, "r", Audio(np.full(10**5, i, np.float32), 1))
            for i, bus in enumerate([producer, neighbour])
        )
        handle.segment = decoy.segment
        assert not (await wire.load(consumer.pool, handle, Audio)).samples.any()

    on_bus(scenario)


def test_a_long_queue_is_pulled_in_batches_and_what_was_not_begun_goes_back(on_bus):
    async def scenario(request, first, second, _):
        queues = [jobs.Queue.of_stage(bus, "f", "s") for bus in (first, second)]
        for number in range(40):
            await jobs.enqueue(first, Request(str(number), "f", "chat", {}, 0, 0), b"%d" % number, "s")
        for queue in queues:
            await queue.open()
        taken = [await queues[0].pull(100), await queues[0].pull(100)]
        while len(queues[0].held) < 10:
            await asyncio.sleep(0.01)
        await queues[0].stop_pulling()
        assert len(queues[0].held) == 2
        while len(taken) < 40:
            taken += filter(None, [await queues[1].pull(3)])
            for delivery in taken[:2]:
                await delivery.message.in_progress()
        assert sorted(int(delivery.payload) for delivery in taken) == list(range(40))

    on_bus(scenario)
