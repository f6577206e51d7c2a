"""Choose launches for a kernel, and work out what each one does.

The first launch is legal, with every buffer exactly as long as it needs to be. Each later one differs from it in one
respect, and the Python form of the kernel says whether that makes it a bug.
"""

from dataclasses import dataclass, replace
from random import Random

from .kernels import Kernel, Writer

# The buffers in the order of replay.h, with the bytes of an element.
BUFFERS = {"a": 4, "b": 4, "quads": 16, "index": 4, "mask": 1, "out": 4}
LIMITS = {"tile": 4096, "local": 64}
MOST_ELEMENTS = 20_000
MOST_ACCESSES = 6_000
# `index` and `mask` repeat their contents with this period.
PERIOD = 16


class UnsuitableError(Exception):
    """The launch has undefined behaviour other than a bad access, or is too long."""


@dataclass(frozen=True)
class Buffer:
    size: int
    # The argument's distance from the start. Both are in bytes.
    offset: int
    freed: bool = False


@dataclass(frozen=True)
class Launch:
    change: str
    grid: int
    block: int
    n: int
    m: int
    k: int
    index: tuple[int, ...]
    mask: tuple[int, ...]
    # With none, every access is legal.
    buffers: dict[str, Buffer] | None = None
    shared_bytes: int = 0


@dataclass
class Outcome:
    launch: Launch
    kinds: set[str]
    checksum: int
    touched: dict[str, list[int]]


def fit(value):
    if not -(2**31) <= value < 2**31:
        raise UnsuitableError
    return value


def wrap(value, bits=32, signed=True):
    lowest = -(2 ** (bits - 1)) if signed else 0
    return (value - lowest) % 2**bits + lowest


def div(left, right):
    return left // right if left >= 0 else -(-left // right)


def rem(left, right):
    return left - div(left, right) * right


def rows(kernel: Kernel, launch: Launch) -> int:
    return next(count for count in (4, 3, 1) if launch.block % count == 0) if kernel.has_rows else 1


def predict(kernel: Kernel, launch: Launch) -> Outcome:
    """Run the Python form. As under capsan, a bad load gives zero."""
    outcome = Outcome(launch, set(), 0, {name: [] for name in [*BUFFERS, *LIMITS]})
    budget = [MOST_ACCESSES]

    def store(array, position):
        budget[0] -= 1
        if budget[0] < 0:
            raise UnsuitableError
        outcome.touched[array].append(position)
        faults = set() if launch.buffers is None else faults_of(kernel, launch, array, position)
        outcome.kinds |= faults
        return not faults

    def load(array, position):
        if not store(array, position):
            return 0
        if array in ("index", "mask"):
            return getattr(launch, array)[position % PERIOD]
        return 4 * (4 * position * 7 + 1) + 42 if array == "quads" else position * 7 + 1

    scope = {"fit": fit, "wrap": wrap, "div": div, "rem": rem}
    exec(kernel.python(), scope)
    threads, width = launch.grid * launch.block, launch.block // rows(kernel, launch)
    for g in range(threads):
        t = g % launch.block
        y, x = divmod(t, width)
        warp = (t & -32) % width // 32
        result = scope["thread"](x, y, t, g, warp, launch.block, threads, launch.n, launch.m, launch.k, load, store)
        outcome.checksum = (outcome.checksum * 33 + result) % 2**32
    if launch.buffers and kernel.dynamic_tile and kernel.uses("tile"):
        outcome.kinds |= faults_of(kernel, launch, "tile", kernel.lengths["tile"] - 1)
    return outcome


def faults_of(kernel, launch, array, position):
    if array in LIMITS:
        # These have 32-bit addresses, so a far subscript may wrap back inside.
        if abs(position) >= 2**28:
            raise UnsuitableError
        length = launch.shared_bytes // 4 if array == "tile" and kernel.dynamic_tile else kernel.lengths[array]
        return set() if 0 <= position < length else {"out-of-bounds"}
    buffer, size = launch.buffers[array], BUFFERS[array]
    start = buffer.offset + position * size
    failed = {
        "use-after-free": buffer.freed,
        "out-of-bounds": not 0 <= start <= buffer.size - size,
        "misaligned": start % size != 0,
    }
    return {kind for kind, has_failed in failed.items() if has_failed}


def first_launch(random: Random, kernel: Kernel) -> Launch:
    """Pick arguments, then fit the kernel's arrays and the buffers to what they touch."""
    grid, block = random.randint(1, 3), random.choice([8, 32, 33, 48, 64])
    index = tuple(random.randrange(40) for _ in range(PERIOD))
    mask = tuple(random.randrange(2) for _ in range(PERIOD))
    n, m, k = grid * block - random.randrange(6), random.randint(1, 11), random.randint(1, 3)
    launch = Launch("nothing", grid, block, n, m, k, index, mask)
    touched = predict(kernel, launch).touched
    if not any(touched.values()):
        raise UnsuitableError
    for array, limit in LIMITS.items():
        if not all(0 <= position < limit for position in touched[array]):
            raise UnsuitableError
        kernel.lengths[array] = max([3, *touched[array]]) + 1
    # A frame's padding counts as part of its last array.
    kernel.lengths["local"] += -kernel.lengths["local"] % 4
    buffers = {}
    for array, size in BUFFERS.items():
        low, high = min(touched[array], default=0), max(touched[array], default=0)
        # The argument may be an interior pointer, or lie a little before its buffer.
        low = min(low, 4)
        if max(high, 0) - low > MOST_ELEMENTS:
            raise UnsuitableError
        buffers[array] = Buffer((max(high, -1) - low + 1) * size, -low * size)
    return replace(launch, buffers=buffers, shared_bytes=4 * kernel.lengths["tile"] * kernel.dynamic_tile)


def variations(random: Random, kernel: Kernel, first: Launch):
    """Launches that differ from the first in one respect."""
    for array, buffer in first.buffers.items():
        if not kernel.uses(array) and not (array == "b" and kernel.uses("a")):
            continue
        step = min(BUFFERS[array], 4)
        changed = {
            "is longer": replace(buffer, size=buffer.size + step),
            "is shorter": replace(buffer, size=buffer.size - step),
            "is passed lower": replace(buffer, offset=buffer.offset - step),
            "is passed higher": replace(buffer, offset=buffer.offset + step, size=buffer.size + step * (step < 4)),
            "is freed": replace(buffer, freed=True),
        }
        for how, other in changed.items():
            if other.size > 0:
                yield replace(first, change=f"{array} {how}", buffers={**first.buffers, array: other})
    for name, values in {"index": [-1, 40, 1 << 20], "mask": [0, 1]}.items():
        for value in values if kernel.uses(name) else []:
            contents = list(getattr(first, name))
            for position in random.sample(range(PERIOD), PERIOD if name == "mask" else random.choice([1, PERIOD])):
                contents[position] = value
            yield replace(first, change=f"{name} holds {value}", **{name: tuple(contents)})
    for name in ("n", "m", "grid", "block"):
        for value in (getattr(first, name) - 1, getattr(first, name) + 1):
            if value > 0:
                yield replace(first, change=f"{name} is {value}", **{name: value})
    if "(k)" in kernel.cuda():
        for value in (first.k + 1, -1, 2**31 - 1, -(2**31), 2**30, 2**28 + first.k):
            yield replace(first, change=f"k is {value}", k=value)
    if first.shared_bytes:
        yield replace(first, change="shared memory is shorter", shared_bytes=first.shared_bytes - 4)


@dataclass
class Subject:
    """A kernel, with what is known about its launches."""

    kernel: Kernel
    first: Outcome
    legal: list[Outcome]
    bugs: list[Outcome]

    def story(self, number) -> list[Outcome]:
        """Legal launches, to earn every proof, and then perhaps one bug. Each `number` tells another story."""
        legal = self.legal[number % 3 :: 3][:3]
        bug = self.bugs[number : number + 1] or self.legal[-1:]
        if number == 0:
            return [*[self.first] * 3, *self.legal, self.first]
        return [*[self.first] * 3, *(legal if number % 2 else []), *[self.first] * 2, *bug]


def subjects(seed: int, count: int) -> list[Subject]:
    random, made = Random(seed), []
    while len(made) < count:
        kernel = Writer(random, f"kernel_{len(made)}").write()
        try:
            first = first_launch(random, kernel)
        except UnsuitableError:
            continue
        subject = Subject(kernel, predict(kernel, first), [], [])
        assert not subject.first.kinds
        for launch in variations(random, kernel, first):
            try:
                outcome = predict(kernel, launch)
            except UnsuitableError:
                continue
            (subject.bugs if outcome.kinds else subject.legal).append(outcome)
        random.shuffle(subject.bugs)
        random.shuffle(subject.legal)
        # Few kernels have a bug that only a mask brings out.
        subject.bugs.sort(key=lambda bug: not bug.launch.change.startswith("mask holds"))
        made.append(subject)
    return made


def program(made: list[Subject]) -> str:
    kernels = [subject.kernel for subject in made]
    table = f"const std::vector<Kernel> kernels = {{{', '.join(kernel.name for kernel in kernels)}}};"
    return "\n\n".join(['#include "replay.h"', *(kernel.cuda() for kernel in kernels), table]) + "\n"


def plan_line(number: int, kernel: Kernel, launch: Launch) -> str:
    """One launch, as replay.h reads it."""
    words = [number, launch.grid, launch.block, rows(kernel, launch), launch.shared_bytes]
    words += [launch.n, launch.m, launch.k, *launch.index, *launch.mask]
    for buffer in launch.buffers.values():
        words += [buffer.size, buffer.offset, int(buffer.freed)]
    return " ".join(map(str, words)) + "\n"
