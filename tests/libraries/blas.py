"""Holds cuBLAS's results and extents to a plain reference.

Each operand is a table of where its elements are stored, written from the rules of BLAS. Every routine runs with
buffers that end at the last of those, and then with each buffer one element short. It prints how many were.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from memory import BLAS, CUDART, LT, call, download, make, status, upload

TYPES = {"S": np.float32, "D": np.float64, "C": np.complex64, "Z": np.complex128}
CODES = {np.float32: 0, np.float64: 1, np.float16: 2, np.int8: 3, np.complex64: 4, np.complex128: 5, np.int32: 10}
RANDOM = np.random.default_rng(1)
HANDLE = make(BLAS.cublasCreate_v2)
shortened = 0


@dataclass
class Operand:
    """`places` has -1 for an element that is not stored."""

    places: np.ndarray
    dtype: type

    def __post_init__(self):
        parts = RANDOM.integers(1, 5, (2, self.places.max() + 1)) * RANDOM.choice([-1, 1], (2, self.places.max() + 1))
        self.stored = (parts[0] + 1j * parts[1] if np.issubdtype(self.dtype, np.complexfloating) else parts[0]).astype(
            self.dtype
        )
        self.value = np.where(self.places >= 0, self.stored[self.places], 0).astype(
            np.result_type(self.dtype, np.float64)
        )


def vector(count, increment, dtype):
    return Operand((np.arange(count) * abs(increment))[:: 1 if increment > 0 else -1], dtype)


def matrix(shape, leading, dtype, batch=None):
    rows, columns = np.indices(shape)
    places = rows + columns * leading
    return Operand(places if batch is None else np.stack([places + item * batch[1] for item in range(batch[0])]), dtype)


def structured(shape, below, above, storage, leading, dtype, unit=False):
    rows, columns = np.indices(shape)
    kept = (rows - columns <= below) & (columns - rows <= above)
    packed = np.cumsum(kept.T).reshape(shape[::-1]).T - 1
    places = {"full": rows + columns * leading, "band": above + rows - columns + columns * leading, "packed": packed}
    return Operand(np.where(kept & ~((rows == columns) & unit), places[storage], -1), dtype)


def scalar(value, dtype):
    return np.array([value if np.issubdtype(dtype, np.complexfloating) else np.real(value)], dtype)


def under(operation, value):
    return [value, value.swapaxes(-1, -2), value.swapaxes(-1, -2).conj()][operation]


def check(function, arguments, *results, prepare=lambda pointers: None):
    """Each result is an operand or an array of the host's, with the value that it should get."""
    global shortened
    operands = [it for it in [*arguments, *(result for result, _ in results)] if isinstance(it, Operand)]
    operands = list({id(it): it for it in [*operands, *getattr(prepare, "operands", [])]}.values())
    for short in [*operands, None]:
        pointers = {id(it): upload(it.stored[:-1] if it is short else it.stored) for it in operands}
        prepare(pointers)
        call(function, *(pointers.get(id(it), it) for it in arguments))
        for it in operands:
            expected = it.stored[:-1] if it is short else it.stored.copy()
            for value in (value for result, value in results if result is it and not short):
                expected[it.places[it.places >= 0]] = np.asarray(value)[it.places >= 0]
            got = download(pointers[id(it)], expected)
            np.testing.assert_allclose(got, expected, 2e-3, 2e-3, err_msg=f"{function.__name__}{arguments}")
            call(CUDART.cudaFree, pointers[id(it)])
        shortened += short is not None
    for result, value in (pair for pair in results if isinstance(pair[0], np.ndarray)):
        np.testing.assert_allclose(result, value, 1e-5, err_msg=function.__name__)


def blas(name, arguments, *results):
    check(BLAS[f"cublas{name}"], [HANDLE, *arguments], *results)


def level_1(letter, dtype, end):
    real, is_complex = dtype(0).real.dtype.type, letter in "CZ"
    x, y, alpha = vector(7, 2, dtype), vector(7, -3, dtype), scalar(2 - 1j, dtype)
    sizes, norms = abs(x.value.real) + abs(x.value.imag), {"C": "Sc", "Z": "Dz"}.get(letter, letter)
    index, number, total = np.zeros(1, np.int64 if "64" in end else np.int32), scalar(0, real), scalar(0, dtype)
    blas(f"I{letter.lower()}amax{end}", [7, x, 2, index], (index, sizes.argmax() + 1))
    blas(f"I{letter.lower()}amin{end}", [7, x, 2, index], (index, sizes.argmin() + 1))
    blas(f"{norms}asum{end}", [7, x, 2, number], (number, sizes.sum()))
    blas(f"{norms}nrm2{end}", [7, x, 2, number], (number, np.linalg.norm(x.value)))
    for name, product in {"dotu": np.dot, "dotc": np.vdot}.items() if is_complex else [("dot", np.dot)]:
        blas(f"{letter}{name}{end}", [7, x, 2, y, -3, total], (total, product(x.value, y.value)))
    blas(f"{letter}axpy{end}", [7, alpha, x, 2, y, -3], (y, alpha * x.value + y.value))
    blas(f"{letter}scal{end}", [7, alpha, x, 2], (x, alpha * x.value))
    blas(f"{letter}copy{end}", [7, x, 2, y, -3], (y, x.value))
    blas(f"{letter}swap{end}", [7, x, 2, y, -3], (y, x.value), (x, y.value))
    turned = (x, 3 * x.value + alpha * y.value), (y, 3 * y.value - alpha.conj() * x.value)
    blas(f"{letter}rot{end}", [7, x, 2, y, -3, scalar(3, real), alpha], *turned)
    a, b, cos, sin = scalar(3 + 0j, dtype), scalar(4 + 0j, dtype), scalar(0, real), scalar(0, dtype)
    blas(f"{letter}rotg_v2", [a, b, cos, sin], (a, 5), (cos, 0.6), (sin, 0.8))
    if not is_complex:
        turned = (x, 2 * x.value + 4 * y.value), (y, 3 * x.value + 5 * y.value)
        blas(f"{letter}rotm{end}", [7, x, 2, y, -3, np.array([-1, 2, 3, 4, 5], dtype)], *turned)


def modified_rotations():
    """The matrix must zero the second component, and keep the weighted length of every vector."""
    cases = {(2, 1, 3, 1): 0, (2, -1, 3, 1): 0, (1, 2, 1, 3): 1, (1e-9, 1e9, 3, 1): -1, (2, 1, 3, 0): -2}
    for given, flag in cases.items():
        (d1, d2, x, y), param = (scalar(value, np.float64) for value in given), np.zeros(5)
        call(BLAS.cublasDrotmg_v2, HANDLE, d1, d2, x, y, param)
        rows = upload(np.eye(2))
        call(BLAS.cublasDrotm_v2, HANDLE, 2, rows, 1, rows + 16, 1, param)
        turn = download(rows, np.eye(2))
        assert param[0] == flag and 2**-24 < d1 < 2**24 and 2**-24 < abs(d2) < 2**24, (given, param)
        np.testing.assert_allclose(turn @ given[2:], [x[0], 0], atol=1e-12)
        np.testing.assert_allclose(turn.T @ np.diag([d1[0], d2[0]]) @ turn, np.diag(given[:2]), atol=1e-15)


def general(letter, dtype, end):
    alpha, beta = scalar(2 - 1j, dtype), scalar(3 + 1j, dtype)
    for trans, (m, n) in itertools.product(range(3), [(3, 9), (8, 4)]):
        x, y = vector(m if trans else n, -1, dtype), vector(n if trans else m, 2, dtype)
        for name, a, widths in (
            ("gemv", matrix((m, n), 10, dtype), []),
            ("gbmv", structured((m, n), 1, 2, "band", 10, dtype), [1, 2]),
        ):
            result = alpha * under(trans, a.value) @ x.value + beta * y.value
            blas(f"{letter}{name}{end}", [trans, m, n, *widths, alpha, a, 10, x, -1, beta, y, 2], (y, result))
    a, x, y = matrix((3, 5), 4, dtype), vector(3, 2, dtype), vector(5, -1, dtype)
    for name, right in {"geru": y.value, "gerc": y.value.conj()}.items() if letter in "CZ" else [("ger", y.value)]:
        blas(f"{letter}{name}{end}", [3, 5, alpha, x, 2, y, -1, a, 4], (a, a.value + alpha * np.outer(x.value, right)))


def triangles(letter, dtype, end):
    alpha, beta, n = scalar(2 - 1j, dtype), scalar(3 + 1j, dtype), 5
    x, y, real = vector(n, 2, dtype), vector(n, -1, dtype), scalar(2, dtype(0).real.dtype.type)
    for upper, (storage, mark, other) in itertools.product(
        range(2), [("full", "r", "y"), ("band", "b", "b"), ("packed", "p", "p")]
    ):
        widths = [0, 2 if storage == "band" else n][:: 1 if upper else -1]
        sizes, leading = [n, 2] if storage == "band" else [n], [] if storage == "packed" else [6]
        for trans, unit in itertools.product(range(3), range(2)):
            a = structured((n, n), *widths, storage, 6, dtype, unit == 1)
            used = under(trans, a.value + unit * np.eye(n))
            for name, result in ("mv", used @ x.value), ("sv", np.linalg.solve(used, x.value)):
                blas(f"{letter}t{mark}{name}{end}", [upper, trans, unit, *sizes, a, *leading, x, 2], (x, result))
        a = structured((n, n), *widths, storage, 6, dtype)
        stem = letter + ("h" + other.replace("y", "e") if letter in "CZ" else "s" + other)
        whole = a.value + a.value.conj().T - np.diag(a.value.diagonal().real)
        blas(
            f"{stem}mv{end}",
            [upper, *sizes, alpha, a, *leading, x, 2, beta, y, -1],
            (y, alpha * whole @ x.value + beta * y.value),
        )
        if storage != "band":
            blas(
                f"{stem}r{end}", [upper, n, real, x, 2, a, *leading], (a, whole + 2 * np.outer(x.value, x.value.conj()))
            )
            term = alpha * np.outer(x.value, y.value.conj())
            blas(f"{stem}r2{end}", [upper, n, alpha, x, 2, y, -1, a, *leading], (a, whole + term + term.conj().T))


def factors(transa, transb, dtype, output, count=None):
    """The A, B and C of a product with m, n and k of 3, 4 and 5."""
    shapes = (5, 3) if transa else (3, 5), (4, 5) if transb else (5, 4), (3, 4)
    layouts = zip(shapes, (8, 8, 4), (dtype, dtype, output), (48, 0, 20), strict=True)
    a, b, c = (matrix(shape, leading, kind, count and (count, stride)) for shape, leading, kind, stride in layouts)
    return a, b, c, under(transa, a.value) @ under(transb, b.value)


def products(letter, dtype, end):
    alpha, beta, plain = scalar(2 - 1j, dtype), scalar(3 + 1j, dtype), end.removeprefix("_v2")
    for transa, transb in itertools.product(range(3), repeat=2):
        a, b, c, product = factors(transa, transb, dtype, dtype)
        blas(
            f"{letter}gemm{end}",
            [transa, transb, 3, 4, 5, alpha, a, 8, b, 8, beta, c, 4],
            (c, alpha * product + beta * c.value),
        )
    a, b, c, product = factors(1, 0, dtype, dtype, 3)
    arguments = [1, 0, 3, 4, 5, alpha, a, 8, 48, b, 8, 0, beta, c, 4, 20, 3]
    blas(f"{letter}gemmStridedBatched{plain}", arguments, (c, alpha * product + beta * c.value))
    # What a zero leaves unread may be null.
    c, zero = matrix((3, 4), 4, dtype), scalar(-0.0, dtype)
    blas(f"{letter}gemm{end}", [0, 0, 3, 4, 5, zero, 0, 8, 0, 8, beta, c, 4], (c, beta * c.value))
    blas(f"{letter}gemm{end}", [0, 0, 3, 0, 5, alpha, 0, 8, 0, 8, beta, 0, 4])
    a, x = matrix((4, 3), 5, dtype), vector(4, 2, dtype)
    blas(f"{letter}geam{plain}", [2, 0, 3, 4, alpha, a, 5, zero, 0, 3, c, 4], (c, alpha * under(2, a.value)))
    a = matrix((3, 4), 5, dtype)
    blas(f"{letter}dgmm{plain}", [1, 3, 4, a, 5, x, 2, c, 4], (c, a.value * x.value))


def mixed():
    for dtype, output, compute, kind in (
        (np.float16, np.float16, 64, np.float16),
        (np.float16, np.float32, 68, np.float32),
        (np.int8, np.int32, 72, np.int32),
    ):
        a, b, c, product = factors(1, 0, dtype, output)
        typed = [a, CODES[dtype], 8, b, CODES[dtype], 8, scalar(3, kind), c, CODES[output], 4]
        blas("GemmEx", [1, 0, 3, 4, 5, scalar(2, kind), *typed, compute, -1], (c, 2 * product + 3 * c.value))
    x, y, total = vector(7, 1, np.float16), vector(7, 1, np.float16), scalar(0, np.float16)
    blas("DotEx", [7, x, 2, 1, y, 2, 1, total, 2, 0], (total, x.value @ y.value))
    # bfloat16 is the upper half of a float.
    ones, result = upload((np.full(4, 3, np.float32).view(np.uint32) >> 16).astype(np.uint16)), np.zeros(4, np.uint16)
    c, one = upload(result), scalar(1, np.float32)
    call(BLAS.cublasGemmEx, HANDLE, 0, 0, 2, 2, 2, one, ones, 14, 2, ones, 14, 2, one, c, 14, 2, 68, -1)
    assert ((download(c, result).astype(np.uint32) << 16).view(np.float32) == 18).all()
    assert status(BLAS.cublasSgemm_v2, HANDLE, 0, 0, 2, 2, 2, one, c, 1, c, 2, one, c, 2) == 7


def pointer_arrays():
    items, one = [factors(0, 0, np.float32, np.float32) for _ in range(3)], np.ones(2, np.float32)
    arrays, results = (
        [upload(np.zeros(3, np.int64)) for _ in "ABC"],
        [(c, product + c.value) for *_, c, product in items],
    )

    def prepare(pointers):
        for index, array in enumerate(arrays):
            call(CUDART.cudaMemcpy, array, np.array([pointers[id(item[index])] for item in items]), 24, 1)

    prepare.operands = [operand for item in items for operand in item[:3]]
    a, b, c = arrays
    check(BLAS.cublasSgemmBatched, [HANDLE, 0, 0, 3, 4, 5, one, a, 8, b, 8, one, c, 4, 3], *results, prepare=prepare)
    zero, m, n, k, wide, narrow, sizes = np.array([[0, 0], [3, 3], [4, 4], [5, 5], [8, 8], [4, 4], [1, 2]], np.int32)
    arguments = [HANDLE, zero, zero, m, n, k, one, a, wide, b, wide, one, c, narrow, 2, sizes]
    check(BLAS.cublasSgemmGroupedBatched, arguments, *results, prepare=prepare)


def scalars_on_the_device():
    call(BLAS.cublasSetPointerMode_v2, HANDLE, 1)
    x, y, result = vector(7, 1, np.float32), vector(7, 1, np.float32), vector(1, 1, np.float32)
    blas("Sdot_v2", [7, x, 1, y, 1, result], (result, [x.value @ y.value]))
    blas("Saxpy_v2", [7, result, x, 1, y, 1], (y, result.value * x.value + y.value))
    c, two = matrix((3, 4), 3, np.float32), upload(np.array([0, 2], np.float32))
    blas("Sgemm_v2", [0, 0, 3, 4, 5, two, 0, 3, 0, 5, two + 4, c, 3], (c, 2 * c.value))
    call(BLAS.cublasSetPointerMode_v2, HANDLE, 0)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def matmul(epilogue, row_major):
    m, n, k, f32 = 8, 4, 16, np.float32
    a, b, c, d, aux = (matrix(shape, 16, f32) for shape in [(m, k), (k, n), (m, n), (m, n), (m, n)])
    if row_major:
        a, b, c, d = (Operand(matrix(it.places.shape[::-1], 16, f32).places.T, f32) for it in (a, b, c, d))
    layouts = [make(LT.cublasLtMatrixLayoutCreate, 0, *it.places.shape, 16) for it in (a, b, c, d)]
    for layout in layouts:
        call(LT.cublasLtMatrixLayoutSetAttribute, layout, 1, scalar(row_major, np.int32), 4)
    bias, workspace = vector(n if epilogue == 512 else m, 1, f32), vector(256, 1, np.int8)
    value = a.value @ b.value / 16 + c.value / 2 + (bias.value[:, None] if epilogue & 4 else 0)
    results = [(aux, value)] if epilogue == 164 else []
    if epilogue & 64:
        value = value * (gelu(aux.value + 1e-6) - gelu(aux.value - 1e-6)) / 2e-6
    value = gelu(value) if epilogue & 32 else np.maximum(value, 0) if epilogue & 2 else value
    sums = {208: value.sum(1), 256: a.value.sum(1), 512: b.value.sum(0)}
    results += [(d, value), *([(bias, sums[epilogue])] if epilogue in sums else [])]
    described = make(LT.cublasLtMatmulDescCreate, 68, 0)
    call(LT.cublasLtMatmulDescSetAttribute, described, 7, scalar(epilogue, np.int32), 4)
    call(LT.cublasLtMatmulDescSetAttribute, described, 12, scalar(16, np.int64), 8)

    def prepare(pointers):
        for number, operand in (8, bias), (11, aux):
            call(
                LT.cublasLtMatmulDescSetAttribute, described, number, scalar(pointers.get(id(operand), 0), np.int64), 8
            )

    prepare.operands = [bias] * bool(epilogue & (4 | 16 | 256 | 512)) + [aux] * bool(epilogue & 128)
    inputs = [scalar(1 / 16, f32), a, layouts[0], b, layouts[1], scalar(0.5, f32), c, layouts[2]]
    arguments = [make(LT.cublasLtCreate), described, *inputs, d, layouts[3], 0, workspace, 256, 0]
    check(LT.cublasLtMatmul, arguments, *results, prepare=prepare)


def narrow_matmul(b_type, d_type, has_vectors):
    """A is E4M3, which is type 28, and E5M2 is 29. Their values are those of float16 with the same bits."""
    m, n, k, f32, codes = 16, 4, 16, np.float32, np.arange(256, dtype=np.uint16)
    values = {28: 256 * ((codes & 128) << 8 | (codes & 127) << 7).view(np.float16), 29: (codes << 8).view(np.float16)}
    finite = {28: codes[codes % 128 < 0x7F], 29: codes[codes % 128 < 0x7C]}

    def narrow(shape, kind):
        operand = matrix(shape, 16, np.uint8)
        operand.stored = RANDOM.choice(finite[kind][abs(values[kind][finite[kind]]) < 9], operand.stored.shape).astype(
            np.uint8
        )
        operand.value = values[kind][operand.stored[operand.places]].astype(np.float64)
        return operand

    def nearest(exact, kind):
        alike = np.signbit(exact)[..., None] == np.signbit(values[kind][finite[kind]])
        return finite[kind][np.where(alike, abs(exact[..., None] - values[kind][finite[kind]]), np.inf).argmin(-1)]

    a, b, c, aux = narrow((k, m), 28), narrow((k, n), b_type), matrix((m, n), 16, np.float16), narrow((m, n), 28)
    d = narrow((m, n), d_type) if d_type in values else matrix((m, n), 16, np.float16)
    # By their attributes: the scales of A, B, C and D, the largest of D, and then those two for the auxiliary matrix.
    counts = {17: m if has_vectors else 1, 18: n if has_vectors else 1, 19: 1, 20: 1, 21: 1, 23: 1, 24: 1}
    extra = {number: vector(count, 1, f32) for number, count in counts.items()}
    scale = {number: it.value for number, it in extra.items()}
    before = 0.37 * scale[17][:, None] * scale[18] * (a.value.T @ b.value) + 0.5 * scale[19] * c.value
    value = np.maximum(before, 0) if has_vectors else gelu(before)
    results = [(d, nearest(scale[20] * value, d_type) if d_type in values else value), (extra[21], [abs(value).max()])]
    if has_vectors:
        del extra[23], extra[24]
    else:
        extra[11] = aux
        results += [(aux, nearest(scale[23] * before, 28)), (extra[24], [abs(before).max()])]
    described = make(LT.cublasLtMatmulDescCreate, 68, 0)
    for number, given in {3: 1, 7: 2 if has_vectors else 160, 22: 28, 31: 3 * has_vectors, 32: 3 * has_vectors}.items():
        call(LT.cublasLtMatmulDescSetAttribute, described, number, scalar(given, np.int32), 4)
    call(LT.cublasLtMatmulDescSetAttribute, described, 12, scalar(16, np.int64), 8)

    def prepare(pointers):
        for number, operand in extra.items():
            call(LT.cublasLtMatmulDescSetAttribute, described, number, scalar(pointers[id(operand)], np.int64), 8)

    prepare.operands = list(extra.values())
    kinds = zip((a, b, c, d), (28, b_type, 2, d_type), strict=True)
    a, b, c, d = ([it, make(LT.cublasLtMatrixLayoutCreate, kind, *it.places.shape, 16)] for it, kind in kinds)
    arguments = [make(LT.cublasLtCreate), described, scalar(0.37, f32), *a, *b, scalar(0.5, f32), *c, *d, 0, 0, 0, 0]
    check(LT.cublasLtMatmul, arguments, *results, prepare=prepare)


for letter, end in zip(TYPES, ["_v2", "_v2_64", "_v2_64", "_v2"], strict=True):
    for group in level_1, general, triangles, products:
        group(letter, TYPES[letter], end)
modified_rotations()
mixed()
pointer_arrays()
scalars_on_the_device()
matmul(1, row_major=True)
for epilogue in 1, 4, 6, 32, 36, 164, 192, 208, 256, 512:
    matmul(epilogue, row_major=False)
for b_type, d_type, has_vectors in (28, 28, False), (29, 29, False), (29, 2, True):
    narrow_matmul(b_type, d_type, has_vectors)
print(shortened)
