"""Machines, processes, threads, locks, a clock and an object store, all simulated in one thread.

A thread is a greenlet that gives way only when it sleeps, waits or makes a request. So one seed gives one order of
events, and a minute passes in milliseconds. `patch` puts the storage code on top of this.
"""

import heapq
import itertools
import math
import random
from contextlib import contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import greenlet
import tenacity
from filelock import Timeout
from obstore.exceptions import GenericError, PreconditionError

from lmkiln.storage import files, lease, threads, timing
from lmkiln.storage.bucket import client, mirror, uploader
from lmkiln.storage.bucket import lease as bucket_lease
from lmkiln.storage.bucket.connection import Connection
from lmkiln.storage.bucket.working_copy import WorkingCopy
from lmkiln.storage.formats import jsonl_log, manifest


class Machine:
    def __init__(self, root, clock_error):
        self.root = root
        self.clock_error = clock_error
        self.frozen_until = 0
        self.offline_until = 0
        self.wipes = 0
        self.locks = {}


class Process:
    def __init__(self, world, machine):
        self.world = world
        self.machine = machine
        self.is_alive = True
        self.ended = Event(world)
        self.locks = []
        self.connection = Connection("az", "kiln")
        self.connection.client = lambda timeout: Client(self)

    def end(self):
        """Like SIGKILL: no thread runs again, not even a `finally`, and the kernel frees the locks."""
        self.is_alive = False
        for lock in list(self.locks):
            lock.release(self)
        self.ended.set()


class World:
    """The scheduler. `on_write` is called with the process and the key of each write that the bucket accepts."""

    def __init__(self, seed, on_write):
        self.dice = random.Random(seed)
        self.now = 0.0
        self.on_write = on_write
        self.objects = {}
        self.fault_share = 0
        self.is_late_request = False  # whether the sender of the present request has given it up
        self.numbers = itertools.count(1)
        self._agenda = []
        self._threads = []
        self._scheduler = greenlet.getcurrent()
        self._is_over = False

    def after(self, seconds, action):
        heapq.heappush(self._agenda, (self.now + seconds, next(self.numbers), action))

    def start_thread(self, process, work):
        thread = greenlet.greenlet(work, self._scheduler)
        thread.process = process
        self._threads.append(thread)
        self.after(0, lambda: self._resume(thread))

    def start_process(self, machine, main):
        process = Process(self, machine)

        def run():
            main(process)
            process.end()

        self.start_thread(process, run)
        return process

    def _resume(self, thread):
        if (seconds := thread.process.machine.frozen_until - self.now) > 1e-9:
            self.after(seconds, lambda: self._resume(thread))
        elif thread.process.is_alive:
            thread.switch()

    def sleep(self, seconds, wakers=None):
        """Give way for so long. If `wakers` is a list, it gets a function that ends the sleep early."""
        if self._is_over:
            raise greenlet.GreenletExit
        asleep = [greenlet.getcurrent()]

        def wake():
            if asleep:
                self._resume(asleep.pop())

        if wakers is not None:
            wakers.append(wake)
        if seconds < math.inf:
            self.after(seconds, wake)
        self._scheduler.switch()

    def run_until(self, moment, is_done=lambda: False):
        while self._agenda and self._agenda[0][0] <= moment and not is_done():
            self.now, _, action = heapq.heappop(self._agenda)
            action()

    def close(self):
        """Unwind the threads that are left, so that their files are closed."""
        self._is_over = True
        for thread in self._threads:
            while thread:
                try:
                    thread.throw()
                except Exception:  # a dead process's `finally` may find anything
                    break


class Event:
    def __init__(self, world):
        self._world = world
        self._is_set = False
        self._wakers = []

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        for wake in self._wakers:
            self._world.after(0, wake)

    def wait(self, seconds=None):
        if not self._is_set and seconds != 0:
            self._world.sleep(math.inf if seconds is None else seconds, self._wakers)
        return self._is_set


def this_process():
    return greenlet.getcurrent().process


class Thread:
    def __init__(self, target, args, daemon):
        self._done = Event(this_process().world)
        self.join = self._done.wait
        self._work = lambda: (target(*args), self._done.set())

    def start(self):
        this_process().world.start_thread(this_process(), self._work)


class Pool:
    """Makes its calls one after another, in an order that the seed chooses."""

    def __init__(self, threads):
        pass

    def map(self, function, items):
        order = sorted(items)
        this_process().world.dice.shuffle(order)
        results = {item: function(item) for item in order}
        return [results[item] for item in items]

    def shutdown(self, **_):
        pass


class Lock:
    """Stands for a file lock, and for a thread's."""

    def __init__(self):
        self._holders = []
        self._freed = None

    def share(self):
        self._holders.append(this_process())
        this_process().locks.append(self)

    def acquire(self, timeout=None, poll_interval=None):
        while self._holders:
            self._freed = self._freed or Event(this_process().world)
            if not self._freed.wait(timeout):
                raise Timeout("a lock")
        self.share()
        return self._held()

    @contextmanager
    def _held(self):
        try:
            yield
        finally:
            self.release(this_process())

    def release(self, process):
        if process in self._holders:
            self._holders.remove(process)
            process.locks.remove(self)
        if self._freed:
            self._freed.set()
            self._freed = None

    def __enter__(self):
        self.acquire()

    def __exit__(self, *_):
        self.release(this_process())


class Client:
    """What lmkiln uses of an obstore client. A request may be refused, lose its answer, or arrive late."""

    def __init__(self, process):
        self._process = process
        self._world = process.world
        self._objects = process.world.objects

    def _send(self, carry_out, *, may_be_late=False):
        world = self._world
        dice = world.dice
        fault = dice.choice(["refused", "lost answer", "late"]) if dice.random() < world.fault_share else None
        if world.now < self._process.machine.offline_until:
            fault = "refused"

        def outcome():
            try:
                return carry_out()
            except (FileNotFoundError, PreconditionError) as error:
                return error

        def arrive_late():
            world.is_late_request = True
            outcome()
            world.is_late_request = False

        if fault == "late" and may_be_late:
            world.after(dice.uniform(0, 4), arrive_late)  # within the margin that a confirmed lease has left
        answer = outcome() if fault in (None, "lost answer") else None
        world.sleep(dice.uniform(0.5, 2) if fault else dice.uniform(0.01, 0.3))
        if fault:
            raise GenericError("status code: 503")
        if isinstance(answer, Exception):
            raise answer
        return answer

    def list(self, folder, chunk_size):
        def carry_out():
            return [stored.meta for path, stored in self._objects.items() if path.startswith(f"{folder}/")]

        return SimpleNamespace(collect=lambda: self._send(carry_out))

    def get(self, path, options=None):
        def carry_out():
            if path not in self._objects:
                raise FileNotFoundError(path)
            return self._objects[path]

        return self._send(carry_out)

    def put(self, path, content, mode=None, attributes=None, **_):
        data = content if isinstance(content, bytes) else content.read()

        def carry_out():
            current = self._objects.get(path)
            if mode and mode != ({"e_tag": current.meta["e_tag"]} if current else "create"):
                raise PreconditionError(path)
            modified = datetime.fromtimestamp(self._world.now, UTC)
            meta = {
                "path": path,
                "size": len(data),
                "e_tag": f'"{next(self._world.numbers)}"',
                "last_modified": modified,
            }
            self._objects[path] = SimpleNamespace(
                data=data, meta=meta, attributes=attributes or {}, bytes=lambda: data, stream=lambda size: [data]
            )
            self._world.on_write(self._process, path)
            return meta

        # A known limit: a manifest that arrived after its checkpoint was pruned would list files that are gone.
        return self._send(carry_out, may_be_late="/checkpoints/" not in path or not path.endswith(manifest.NAME))

    def delete(self, path):
        def carry_out():
            if self._objects.pop(path, None):
                self._world.on_write(self._process, path)

        # A deletion takes no condition, so nothing could guard against a late one but a checkpoint's hashes.
        return self._send(carry_out)


def patch(monkeypatch):
    """Run the storage code on the simulation. The working copies stay real folders, without their size limit."""
    clock = SimpleNamespace(
        time=lambda: 1e9 + this_process().world.now + this_process().machine.clock_error,
        monotonic=lambda: this_process().world.now,
        sleep=lambda seconds: this_process().world.sleep(seconds),
    )
    for module in (timing, lease, bucket_lease, mirror, uploader, jsonl_log, manifest, tenacity, tenacity.nap):
        monkeypatch.setattr(module, "time", clock)
    threading = SimpleNamespace(Thread=Thread, Lock=Lock, Event=lambda: Event(this_process().world))
    monkeypatch.setattr(threads, "threading", threading)
    monkeypatch.setattr(threads, "ThreadPoolExecutor", Pool)
    monkeypatch.setattr(bucket_lease, "threading", SimpleNamespace(Lock=Lock, Event=Event))
    monkeypatch.setattr(client, "connect", lambda *_: this_process().connection)
    monkeypatch.setattr(files, "fsync", lambda path: None)

    def lock(copy, name):
        if name == "marker":  # a real lock's file makes the folder
            copy.root.mkdir(exist_ok=True)
        return this_process().machine.locks.setdefault(name, Lock())

    monkeypatch.setattr(WorkingCopy, "lock", lock)
    monkeypatch.setattr(WorkingCopy, "share_lock", lambda copy, name: lock(copy, name).share())
    monkeypatch.setattr(WorkingCopy, "_in_ledger", lambda copy, work: None)
