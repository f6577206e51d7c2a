"""Holds im2col, gather4 and scatter4 copies to a plain list of the elements that each touches.

Every copy runs with a buffer that ends at the last of those, and then with one that is too short at either end, and
with too small a tile. It prints how many copies were bad.
"""

import itertools
import random
import sys
from array import array
from ctypes import CDLL, addressof, byref, c_char, c_int32, c_size_t, c_uint32, c_uint64, c_void_p, create_string_buffer
from dataclasses import dataclass

driver = CDLL("libcuda.so.1")
CHANNELS, WIDTH, INT32 = 12, 8, 3
# The tile is the launch's shared memory. It starts as the words of `tile`, and they are given back.
KERNEL = """
.visible .entry {name}(.param .align 64 .b8 given[128], .param .u64 stored, .param .u64 tile, .param .u32 bytes,
    .param .u32 owed, .param .align 4 .b8 numbers[32])
{{
    .reg .b64 %map, %tile; .reg .b32 %x<8>, %end, %owed; .reg .b16 %o<8>; .reg .pred %p;
    {map}
    ld.param.u64 %tile, [tile]; ld.param.u32 %end, [bytes]; ld.param.u32 %owed, [owed];
    {numbers}
    {{ {each_word} ld.global.u32 %word, [%at]; st.shared.u32 [%in], %word; {next_word} }}
    mbarrier.init.shared.b64 [barrier], 1;
    fence.proxy.async;
    mbarrier.arrive.expect_tx.shared.b64 _, [barrier], %owed;
    {copy};
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
    wait: mbarrier.try_wait.parity.shared.b64 %p, [barrier], 0; @!%p bra wait;
    {{ {each_word} ld.shared.u32 %word, [%in]; st.global.u32 [%at], %word; {next_word} }}
}}
"""
PARTS = {
    "numbers": "".join(f"ld.param.u32 %x{at}, [numbers+{4 * at}]; cvt.u16.u32 %o{at}, %x{at};" for at in range(8)),
    "each_word": ".reg .b32 %done, %word, %in; .reg .b64 %at; mov.u32 %done, 0;"
    " again: mad.wide.u32 %at, %done, 1, %tile; mov.u32 %in, shared; add.u32 %in, %in, %done;",
    "next_word": "add.u32 %done, %done, 4; setp.lt.u32 %p, %done, %end; @%p bra again;",
}
MAPS = {"given": "mov.u64 %map, given; cvta.param.u64 %map, %map;", "stored": "ld.param.u64 %map, [stored];"}


def instruction(mode, rank):
    coordinates = ", ".join(f"%x{at}" for at in range(5 if rank == 2 else rank))
    start, tensor = f"cp.async.bulk.tensor.{rank}d", f"[%map, {{{coordinates}}}]"
    if mode in ("tile::scatter4", "im2col_no_offs"):
        return f"{start}.global.shared::cta.{mode}.bulk_group {tensor}, [shared]"
    offsets = ", {" + ", ".join(f"%o{5 + at}" for at in range(rank - 2)) + "}" if rank > 2 else ""
    return f"{start}.shared::cluster.global.{mode}.mbarrier::complete_tx::bytes [shared], {tensor}, [barrier]{offsets}"


def call(name, *arguments):
    assert (status := getattr(driver, name)(*arguments)) == 0, (name, status)


def create(name, *arguments):
    result = c_uint64()
    call(name, byref(result), *arguments)
    return result


def upload(data):
    pointer = create("cuMemAlloc_v2", c_size_t(len(data)))
    call("cuMemcpyHtoD_v2", pointer, data, c_size_t(len(data)))
    return pointer


def download(pointer, count):
    data = create_string_buffer(4 * count)
    call("cuMemcpyDtoH_v2", data, pointer, c_size_t(4 * count))
    return list(array("i", data.raw))


def of(kind, values):
    return (kind * len(values))(*values)


@dataclass
class Copy:
    """`pixels` has the coordinates of each row of the tile, but for the channel. All lists have the innermost first."""

    mode: str
    sizes: list[int]
    numbers: list[int]
    pixels: list[tuple[int, ...]]
    steps: list[int]
    corners: tuple[list[int], list[int]] | None = None

    def __post_init__(self):
        self.strides = list(itertools.accumulate(self.sizes[:-1], lambda stride, size: stride * size + 4))
        self.loads = self.mode in ("tile::gather4", "im2col")
        rows = itertools.product(self.pixels, range(self.numbers[0], self.numbers[0] + WIDTH))
        self.elements = [self.element([channel, *pixel]) for pixel, channel in rows]

    def element(self, place):
        is_inside = all(0 <= index < size for index, size in zip(place, self.sizes, strict=True))
        return (
            sum(index * stride for index, stride in zip(place, [1, *self.strides], strict=True)) if is_inside else None
        )

    def encode(self, base):
        room = create_string_buffer(192)
        out = (c_char * 128).from_buffer(room, -addressof(room) % 64)
        shape = [of(c_uint64, self.sizes), of(c_uint64, [4 * stride for stride in self.strides])]
        box = (
            [*(of(c_int32, it) for it in self.corners), WIDTH, len(self.pixels)]
            if self.corners
            else [of(c_uint32, [WIDTH, 1])]
        )
        name = "cuTensorMapEncodeIm2col" if self.corners else "cuTensorMapEncodeTiled"
        call(name, out, INT32, len(self.sizes), c_uint64(base), *shape, *box, of(c_uint32, self.steps), 0, 0, 0, 0)
        return out

    def run(self, kernel, first, end, missing=0):
        """The buffer has the elements from `first` to `end`, and each holds its own number plus 1."""
        before, tile = list(range(first + 1, end + 1)), [-1 - at for at in range(len(self.elements) - missing)]
        buffer, words = upload(array("i", before).tobytes()), upload(array("i", tile).tobytes())
        given = self.encode(buffer.value - 4 * first)
        sizes = c_uint32(4 * len(tile)), c_uint32(4 * len(self.elements) * self.loads)
        arguments = [given, upload(given.raw), words, *sizes, of(c_int32, self.numbers)]
        call(
            "cuLaunchKernel", kernel, *[1] * 6, sizes[0], None, of(c_void_p, [addressof(it) for it in arguments]), None
        )
        after = download(buffer, end - first), download(words, len(tile))
        is_bad = missing or any(not first <= it < end for it in self.elements if it is not None)
        if not is_bad and self.loads:
            tile = [0 if it is None else it + 1 for it in self.elements]
        elif not is_bad:
            for element, value in zip(self.elements, tile, strict=True):
                if element is not None:
                    before[element - first] = value
        assert after == (before, tile), (self, first, end, missing, after)
        return bool(is_bad)


def random_copy(mode, rank):
    loads = mode in ("tile::gather4", "im2col")
    channel = random.choice([-4, 0, 4, 8][not loads :])
    if rank == 2:
        rows = random.sample(range(-2 * loads, 12), 4)
        return Copy(mode, [CHANNELS, 9], [channel, *rows, 0, 0, 0], [(row,) for row in rows], [1, 1])
    sizes, steps, lower, upper, offsets = (
        random.choices(values, k=rank - 2)
        for values in ([3, 4, 5], [1, 1, 2], [-2, -1, 0] if loads else [0, 1], [-1, 0, loads], range(1 + 2 * loads))
    )
    axes = [range(low, size + high, step) for size, step, low, high in zip(sizes, steps, lower, upper, strict=True)]
    places = [place[::-1] for place in itertools.product(range(99), *axes[::-1])]
    start = random.randrange(3 * len(places) // 99)
    taken = places[start : start + random.randint(1, 20)]
    pixels = [tuple(map(sum, zip(place, [*offsets, 0], strict=True))) for place in taken]
    numbers = [*[channel, *taken[0], 0, 0][:5], *[*offsets, 0, 0][:3]]
    return Copy(mode, [CHANNELS, *sizes, 3], numbers, pixels, [1, *steps, 1], (lower, upper))


FORMS = [
    ("tile::gather4", 2),
    ("tile::scatter4", 2),
    ("im2col", 3),
    ("im2col", 4),
    ("im2col", 5),
    ("im2col_no_offs", 4),
]
KERNELS = {f"k{index}_{where}": (*form, where) for index, form in enumerate(FORMS) for where in MAPS}
text = (
    ".version 8.6\n.target sm_100a\n.address_size 64\n.extern .shared .align 128 .b8 shared[];\n.shared .b64 barrier;"
)
for name, (mode, rank, where) in KERNELS.items():
    text += KERNEL.format(name=name, map=MAPS[where], copy=instruction(mode, rank), **PARTS)

random.seed(int(sys.argv[1]))
call("cuInit", 0)
call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", 0))
module, bad = create("cuModuleLoadData", text.encode()), 0
for (name, (mode, rank, _)), _ in itertools.product(KERNELS.items(), range(int(sys.argv[2]))):
    kernel, copy = create("cuModuleGetFunction", module, name.encode()), random_copy(mode, rank)
    touched = [it for it in copy.elements if it is not None] or [-8, -5]
    first, end = min(touched), max(touched) + 1
    # The last buffer holds the whole tensor, so that the host checks a map which is an argument.
    whole = 0, copy.strides[-1] * copy.sizes[-1]
    runs = [(first, end), (first + 4, end + 4), (first - 4, end - 4), (first, end, 1), whole, (*whole, 1)]
    bad += sum(copy.run(kernel, *how) for how in runs)
print(bad)
