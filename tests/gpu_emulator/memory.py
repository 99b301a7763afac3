"""The memory that one block sees, with the rules that hardware leaves to the programmer."""

from typing import NamedTuple

import numpy as np

SHARED_BASE = 1024
_NOBODY, _SEVERAL = -1, -2


class Fault(Exception):
    pass


class Tensor(NamedTuple):
    """A TMA descriptor, outermost dimension first. Strides count elements."""

    base: int
    sizes: list
    strides: list
    swizzle: int
    box: list


def global_address(number):
    return (number + 1) << 40


def swizzled(address, swizzle):
    return address ^ ((address >> 7) & (swizzle // 16 - 1)) << 4 if swizzle > 16 else address


class _Region:
    """Bytes, and who has touched each since the last barrier."""

    def __init__(self, name, data):
        self.name, self.data, self.touched = name, data, []
        self.writer, self.reader = (np.full(len(data), _NOBODY, np.int16) for _ in range(2))

    def touch(self, places, threads, writes):
        """`places` has a row of bytes for each of `threads`."""
        if places.size and (places.min() < 0 or places.max() >= len(self.data)):
            raise Fault(f"out of bounds in {self.name}: bytes {places.min()} to {places.max()} of {len(self.data)}")
        threads = np.broadcast_to(threads[:, None], places.shape)
        others = lambda log: (log[places] != _NOBODY) & ((log[places] != threads) | (threads == _SEVERAL))
        if others(self.writer).any() or (writes and others(self.reader).any()):
            raise Fault(f"threads race in {self.name}")
        log = self.writer if writes else self.reader
        shared = others(log)
        log[places] = threads
        shared |= log[places] != threads
        if writes and shared.any():
            raise Fault(f"two threads write one byte of {self.name} at once")
        log[places[shared]] = _SEVERAL
        self.touched.append(places)

    def barrier(self):
        for places in self.touched:
            self.writer[places] = self.reader[places] = _NOBODY
        self.touched.clear()


class _Barrier:
    def __init__(self, count):
        self.count, self.waiting, self.bytes, self.phase, self.copies = count, count, 0, 0, []


class Memory:
    def __init__(self, buffers, shared_bytes, tensors):
        self.buffers, self.tensors, self.barriers = buffers, tensors, {}
        self.regions = {-1: _Region("shared memory", np.full(shared_bytes, 255, np.uint8))}
        self.shared = self.regions[-1]
        self.unfenced, self.in_flight = np.zeros(shared_bytes, bool), np.zeros(shared_bytes, bool)

    def _locate(self, addresses, size):
        addresses = addresses.astype(np.int64)
        if (addresses % size).any():
            raise Fault(f"a {size}-byte access is misaligned")
        number = (int(addresses[0]) + 2**39 >> 40) - 1
        if number not in self.regions:
            self.regions[number] = _Region(f"buffer {number}", self.buffers[number].reshape(-1).view(np.uint8))
        return self.regions[number], (addresses - (global_address(number) or SHARED_BASE))[:, None] + np.arange(size)

    def load(self, addresses, size, threads):
        region, places = self._locate(addresses, size)
        region.touch(places, threads, False)
        if region is self.shared and self.in_flight[places].any():
            raise Fault("a copy is read before its wait")
        return region.data[places]

    def store(self, addresses, data, threads):
        region, places = self._locate(addresses, data.shape[1])
        region.touch(places, threads, True)
        region.data[places] = data
        if region is self.shared:
            self.unfenced[places] = True

    def atomic(self, address, size, change):
        """Applies `change` to the bytes at one address, and returns the old ones."""
        region, [places] = self._locate(np.array([address]), size)
        if (region.writer[places] != _NOBODY).any() or places[0] < 0:
            raise Fault(f"an atomic races with a store in {region.name}")
        old = region.data[places]
        region.data[places] = change(old)
        return old

    def barrier(self):
        for region in self.regions.values():
            region.barrier()

    def fence(self):
        self.unfenced[:] = False

    def read_async(self, addresses, size):
        """A read by the tensor cores or by TMA, on behalf of every thread."""
        data = self.load(addresses.reshape(-1), size, np.full(addresses.size, _SEVERAL))
        if self.unfenced[addresses - SHARED_BASE].any():
            raise Fault("an asynchronous read follows a store with no fence")
        return data

    def init_barrier(self, address, count):
        self.barriers[address] = _Barrier(count)

    def arrive(self, address, expected_bytes):
        barrier = self.barriers[address]
        barrier.waiting, barrier.bytes = barrier.waiting - 1, barrier.bytes + expected_bytes
        if barrier.waiting < 0:
            raise Fault("a barrier is reused before its wait")

    def _box(self, block, descriptor, starts):
        """For each element of a TMA copy: its global and its shared address, and whether it is inside the array."""
        tensor = self.tensors[descriptor]
        size = self.buffers[(tensor.base >> 40) - 1].dtype.itemsize
        if block % max(128, 8 * tensor.swizzle) or starts[-1] * size % 16 or max(tensor.box) > 256:
            raise Fault("a TMA copy is misaligned or too large")
        positions = [(axis + start).reshape(-1) for axis, start in zip(np.indices(tensor.box), starts)]
        inside = np.all([(x >= 0) & (x < n) for x, n in zip(positions, tensor.sizes)], 0)
        far = tensor.base + size * sum(x * stride for x, stride in zip(positions, tensor.strides))
        return far, swizzled(block + np.arange(len(far)) * size, tensor.swizzle), inside, size

    def _flat(self, block, address, count):
        if (block | address | count) % 16:
            raise Fault("a bulk copy is misaligned")
        return address + np.arange(count), block + np.arange(count), np.ones(count, bool), 1

    def copy(self, block, source, where, barrier=None):
        """A TMA load, whose data lands only when `barrier` is waited for, or without one a store.

        `source` and `where` are a descriptor and a list of starts, or a global address and a count of bytes.
        """
        far, near, inside, size = (self._box if isinstance(where, list) else self._flat)(block, source, where)
        everyone, places = np.full(inside.sum(), _SEVERAL), self._locate(near, size)[1]
        if barrier is None:
            region, far = self._locate(far[inside], size)
            region.touch(far, everyone, False)
            region.data[far] = self.read_async(near[inside], size)
            return
        if (self.shared.reader[places] != _NOBODY).any() or self.in_flight[places].any():
            raise Fault("a TMA copy overwrites a block that is in use")
        data, self.in_flight[places] = np.zeros(places.shape, np.uint8), True
        if inside.any():
            data[inside] = self.load(far[inside], size, everyone)
        self.barriers[barrier].copies.append((places, data))

    def wait(self, address, parity):
        barrier = self.barriers[address]
        if barrier.phase % 2 != parity:
            raise Fault("a wait is for a phase that has passed")
        if barrier.waiting or barrier.bytes != sum(data.size for _, data in barrier.copies):
            raise Fault("a wait never ends")
        for places, data in barrier.copies:
            self.shared.data[places], self.in_flight[places] = data, False
        barrier.waiting, barrier.bytes, barrier.phase, barrier.copies = barrier.count, 0, barrier.phase + 1, []

    def finish(self):
        if self.in_flight.any():
            raise Fault("the block ends while a copy is in flight")
