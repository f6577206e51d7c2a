"""Write a random kernel twice: as CUDA C++, so that the compiler gives it real shapes, and as Python, to predict it.

Every loaded value reaches the result, so the compiler can drop no load, and no thread reads what another writes.
"""

from dataclasses import dataclass, field
from random import Random

SIGNATURE = (
    "const int* a, Strided b, const int4* quads, const int* index, const unsigned char* mask, int* out, "
    "const int* const* table, unsigned* sums, int n, int m, int k"
)


@dataclass(frozen=True)
class Code:
    """One expression or line in both languages."""

    cuda: str
    python: str


def same(text):
    return Code(str(text), str(text))


def form(cuda, python, *parts):
    return Code(cuda.format(*(part.cuda for part in parts)), python.format(*(part.python for part in parts)))


def load(array, position):
    cuda = {"b": "b.data[{}]", "stored": "table[0][{}]"}.get(array, array + "[{}]")
    return form(cuda, f"load('{'a' if array == 'stored' else array}', {{}})", position)


@dataclass
class Kernel:
    name: str
    lines: list[Code] = field(default_factory=list)
    dynamic_tile: bool = False
    # Whether its blocks have a second dimension.
    has_rows: bool = False
    # The lengths of `tile` and `local`, which `plans` fits to the first launch.
    lengths: dict[str, int] = field(default_factory=dict)

    def uses(self, array):
        return any(f"'{array}'" in line.python for line in self.lines)

    def cuda(self):
        head = [
            "const unsigned block = blockDim.x" + " * blockDim.y" * self.has_rows + ";",
            "const int x = threadIdx.x, y = threadIdx.y, t = x" + " + y * blockDim.x" * self.has_rows + ";",
            "const int g = blockIdx.x * block + t;",
            "unsigned acc = 1;",
        ]
        if any("warp" in line.cuda for line in self.lines):
            head += ["const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);"]
        if self.uses("tile"):
            length = self.lengths["tile"]
            head += [
                "extern __shared__ int tile[];" if self.dynamic_tile else f"__shared__ int tile[{length}];",
                f"for (int j = t; j < {length}; j += block) tile[j] = j * 7 + 1;",
                "__syncthreads();",
            ]
        if self.uses("local"):
            length = self.lengths["local"]
            head += [f"int local[{length}];", f"for (int j = 0; j < {length}; ++j) local[j] = j * 7 + 1;"]
        body = [f"    {line}" for line in head] + [line.cuda for line in self.lines if line.cuda.strip()]
        return "\n".join([f'extern "C" __global__ void {self.name}({SIGNATURE}) {{', *body, "    sums[g] = acc;", "}"])

    def python(self):
        body = [line.python for line in self.lines if line.python.strip()]
        head = "def thread(x, y, t, g, warp, block, threads, n, m, k, load, store):"
        return "\n".join([head, "    acc = 1", *body, "    return acc"])


class Writer:
    """Writes one kernel. `n` is about the number of threads, `m` is small, and `k` is only multiplied with wrapping."""

    def __init__(self, random: Random, name):
        self.random = random
        self.kernel = Kernel(name, dynamic_tile=random.random() < 0.3, has_rows=random.random() < 0.25)
        self.counters = []
        self.depth = 1
        self.names = 0
        # Kernels whose addresses and branches depend on no data are the ones that launches can prove.
        self.reads_addresses = random.random() < 0.4

    def write(self):
        for _ in range(self.random.randint(1, 3)):
            self.statement()
        return self.kernel

    def emit(self, cuda, python, *parts):
        indent = "    " * self.depth
        self.kernel.lines.append(form(indent + cuda, indent + python, *parts))

    def fresh(self, prefix):
        self.names += 1
        return same(f"{prefix}{self.names}")

    def constant(self, low, high):
        return same(self.random.randint(low, high))

    def variable(self):
        if self.counters and self.random.random() < 0.6:
            return self.random.choice(self.counters)
        return same(self.random.choice("ggtxy" if self.kernel.has_rows else "ggt"))

    def uniform(self):
        return self.random.choice([same("m"), Code("b.stride", "m"), self.constant(1, 9), self.constant(1, 4)])

    def position(self, depth=2):
        pick = self.random.choice
        if depth == 0 or self.random.random() < 0.2:
            return self.variable()
        x, u = self.position(depth - 1), self.uniform()
        narrow, bits, signed = pick([("int8_t", 8, True), ("uint8_t", 8, False), ("uint16_t", 16, False)])
        group = same("min(m + 3 - (g >> 6), 4)")
        shapes = [
            lambda: form("({} + {})", "fit({} + {})", x, pick([u, self.variable()])),
            lambda: form("({} - {})", "fit({} - {})", x, pick([u, same(1), self.variable()])),
            lambda: form("({} * {} + {})", "fit(fit({} * {}) + {})", x, u, self.variable()),
            lambda: form("(n - 1 - {})", "fit(n - 1 - {})", x),
            lambda: form("({} / {})", "div({}, {})", x, u),
            lambda: form("({} % {})", "rem({}, {})", x, pick([u, same("n")])),
            lambda: form("({0} / m * (m + 1) + {0} % m)", "fit(div({0}, m) * (m + 1) + rem({0}, m))", x),
            lambda: form("min({}, n - 1)", "min({}, n - 1)", x),
            lambda: form("max({} - {}, 0)", "max(fit({} - {}), 0)", x, u),
            lambda: form("({} & {})", "({} & {})", x, same(pick([3, 15, 31, -4]))),
            lambda: form("({} ^ {})", "({} ^ {})", x, same(pick([1, 16]))),
            lambda: form("({} >> {})", "({} >> {})", x, self.constant(1, 5)),
            lambda: form("abs({} - {})", "abs(fit({} - {}))", x, u),
            lambda: form("(~{} + n)", "fit(~{} + n)", x),
            lambda: form(f"int({narrow}({{}} * 5))", f"wrap(fit({{}} * 5), {bits}, {signed})", x),
            lambda: form("int(__umulhi({}, 0x55555556))", "({} % 2**32 * 0x55555556 >> 32)", x),
            lambda: form("(2 * {} | 1)", "(fit(2 * {}) | 1)", x),
            lambda: form("({} ? {} : {})", "({1} if {0} else {2})", self.comparison(), x, self.variable()),
            lambda: form("int(unsigned({}) * unsigned(k))", "wrap({} * k)", x),
            lambda: form("int(unsigned({}) + unsigned(k))", "wrap({} + k)", x),
            lambda: form("int(unsigned({}) % unsigned({}))", "({} % 2**32 % {})", x, u),
            lambda: form("(4 * {} % {})", "rem(fit(4 * {}), {})", x, pick([u, same("n")])),
            lambda: form("({0} / {1} * 8 + {0} % {1})", "fit(div({0}, {1}) * 8 + rem({0}, {1}))", x, group),
            lambda: form("({} >> 1 & 3)", "({} >> 1 & 3)", x),
            lambda: form("(({} & 4 ? 41 : 0) ^ (t & 3) | (t & 16))", "((41 if {} & 4 else 0) ^ (t & 3) | (t & 16))", x),
            lambda: form("(warp * 8 + {})", "fit(warp * 8 + {})", x),
        ]
        return pick(shapes)()

    def address(self):
        """A subscript, which may be loaded, unsigned or 64 bits wide."""
        position, chance = self.position(), self.random.random()
        if self.reads_addresses and chance < 0.4:
            name = self.fresh("at")
            self.emit("const int {} = {};", "{} = {}", name, load("index", position))
            self.consume(name)
            return self.random.choice([name, form("({} + {})", "fit({} + {})", name, self.variable())])
        if chance > 0.9:
            return form("unsigned({}) + unsigned(k)", "({} + k) % 2**32", position)
        if chance > 0.8:
            return form("(long long){} * m + {}", "{} * m + {}", position, self.variable())
        return position

    def comparison(self):
        x = self.position(self.random.randint(0, 1))
        bound = self.random.choice([same("n"), same("n"), self.uniform(), self.constant(8, 40)])
        operator = self.random.choice(["<", "<", "<", "<=", ">=", "!=", "=="])
        if self.random.random() < 0.15:
            return form("unsigned({}) < unsigned({})", "{} % 2**32 < {}", x, bound)
        return form(f"{{}} {operator} {{}}", f"{{}} {operator} {{}}", x, bound)

    def condition(self):
        chance = self.random.random()
        if self.reads_addresses and chance < 0.5:
            name = self.fresh("on")
            self.emit("const int {} = {};", "{} = {}", name, load("mask", self.position(1)))
            self.consume(name)
            return name
        if chance > 0.7:
            cuda, python = self.random.choice([("&&", "and"), ("||", "or")])
            return form(f"{{}} {cuda} {{}}", f"{{}} {python} {{}}", self.comparison(), self.comparison())
        return self.comparison()

    def consume(self, value):
        self.emit("acc = acc * 31 + {};", "acc = (acc * 31 + {}) % 2**32", value)

    def statement(self):
        nested = [self.guard, self.guard, self.loop, self.loop, self.loop] if self.depth < 3 else []
        self.random.choice([self.access, self.access, *nested, self.leave])()

    def block(self, *counter):
        self.depth += 1
        self.counters += counter
        if self.random.random() < 0.5:
            self.statement()
        self.access()
        del self.counters[len(self.counters) - len(counter) :]
        self.depth -= 1

    def guard(self):
        self.emit("if ({}) {{", "if {}:", self.condition())
        self.block()
        if self.random.random() < 0.2:
            self.emit("}} else {{", "else:")
            self.block()
        self.emit("}}", "")

    def leave(self):
        condition = self.condition()
        if self.counters and self.random.random() < 0.7:
            jump = self.random.choice(["break", "continue"])
            self.emit(f"if (!({{}})) {jump};", f"if not ({{}}): {jump}", condition)
        else:
            self.emit("if (!({})) {{ sums[g] = acc; return; }}", "if not ({}): return acc", condition)
        self.access()

    def loop(self):
        i, pick = self.fresh("i"), self.random.choice
        count = pick([same("m"), same("m"), self.constant(2, 9), same("(t & 7)")])
        if self.reads_addresses and self.random.random() < 0.3:
            count = self.fresh("count")
            self.emit("const int {} = {} & 7;", "{} = {} & 7", count, load("index", self.variable()))
            self.consume(count)
        # Each header, and the range that it runs through.
        headers = [
            ("int {0} = 0; {0} < {1}; ++{0}", "{1}"),
            ("int {0} = 0; {0} != {1}; ++{0}", "{1}"),
            ("int {0} = -1; {0} <= {1}; {0} += 2", "-1, {1} + 1, 2"),
            ("int {0} = {1} - 1; {0} >= 0; --{0}", "{1} - 1, -1, -1"),
            ("int {0} = g * {1}; {0} < min(g * {1} + {1}, 3 * n); ++{0}", "g * {1}, min(g * {1} + {1}, 3 * n)"),
            ("int {0} = g; {0} < n * {1}; {0} += gridDim.x * block", "g, n * {1}, threads"),
            ("int {0} = 0; {0} <= {1} && {0} < t; ++{0}", "min({1} + 1, t)"),
            ("int {0} = t; {0} < 3 * n; {0} += block", "t, 3 * n, block"),
            ("int {0} = 1; {0} < block / 8; ++{0}", "1, block // 8"),
        ]
        headers = [(cuda, f"range({python})") for cuda, python in headers] + [
            ("int {0} = block / 2; {0} > 0; {0} >>= 1", "[block >> s for s in range(1, block.bit_length())]"),
            ("int {0} = n / 2; {0} >= 1; {0} /= 2", "[n >> s for s in range(1, max(n, 0).bit_length())]"),
            ("int {0} = 1; {0} < {1}; {0} *= 2", "[1 << s for s in range(5) if 1 << s < {1}]"),
        ]
        cuda, python = pick(headers)
        if unroll := pick([0, 0, 0, 1, 2, 4]):
            self.emit(f"#pragma unroll {unroll}", "")
        self.emit(f"for ({cuda}) {{{{", f"for {{0}} in {python}:", i, count)
        self.block(i)
        self.emit("}}", "")

    def access(self):
        kinds = [self.read, self.read, self.neighbours, self.write_out, self.write_out, self.vector, self.either]
        kinds += [self.pipeline, *[self.masked] * 3 * self.reads_addresses]
        self.random.choice([*kinds, self.walk, self.wide_loop, self.call, self.shared, self.shared, self.stack])()

    def read(self):
        self.consume(load(self.random.choice(["a", "b", "stored" if self.reads_addresses else "a"]), self.address()))

    def neighbours(self):
        array, centre = self.random.choice("ab"), self.position(1)
        for step in self.random.sample(range(-2, 4), 3):
            self.consume(load(array, form("{} + {}", "fit({} + {})", centre, same(step))))

    def write_out(self):
        cuda = self.random.choice(["out[{}] = acc;", "out[{}] = acc;", "atomicAdd(&out[{}], 1);"])
        self.emit(cuda, "store('out', {})", self.address())

    def vector(self):
        self.consume(form("total(quads[{}])", "load('quads', {})", self.address()))

    def masked(self):
        """An address that depends on no data, under a loaded mask that alone keeps it inside its buffer."""
        on = self.fresh("on")
        self.emit("const int {} = {};", "{} = {}", on, load("mask", same("t & 7")))
        self.consume(on)
        position = form("(t & 7) * 500 + {}", "(t & 7) * 500 + {}", self.variable())
        self.emit("if ({}) out[{}] = acc;", "if {}: store('out', {})", on, position)

    def either(self):
        self.consume(form("({} ? a : b.data)[{}]", "load('a' if {} else 'b', {})", self.condition(), self.address()))

    def walk(self):
        """A pointer that steps on its own, to an end pointer."""
        p, start, step = self.fresh("p"), self.position(1), self.constant(1, 3)
        cuda = "for (const int *{0} = a + {1}, *end = {0} + m * {2}; {0} != end; {0} += {2}) acc = acc * 31 + *{0};"
        python = "for {0} in range({1}, {1} + m * {2}, {2}): acc = (acc * 31 + load('a', {0})) % 2**32"
        self.emit(cuda, python, p, start, step)

    def pipeline(self):
        """Each iteration works out the next one's address and mask. The first may be unlike the rest."""
        i, at, on, start = self.fresh("i"), self.fresh("at"), self.fresh("on"), self.position(1)
        first = form("{} + {}", "fit({} + {})", start, same(self.random.choice([0, 0, 40])))
        self.emit("int {0} = {2}; bool {1} = {3} < n;", "{0} = {2}; {1} = {3} < n", at, on, first, start)
        self.emit("#pragma unroll 1", "")
        step = "if ({2}) acc = acc * 31 + a[{1}]; {1} = {3} + {0} * 16; {2} = {1} < n;"
        python = "acc = (acc * 31 + load('a', {1})) % 2**32 if {2} else acc; {1} = fit({3} + {0} * 16); {2} = {1} < n"
        loop = "for (int {0} = 1; {0} <= m; ++{0}) {{ " + step + " }}"
        self.emit(loop, "for {0} in range(1, m + 1): " + python, i, at, on, start)

    def wide_loop(self):
        """A loop whose counter is a size_t, or an unsigned that ends by wrapping."""
        i = self.fresh("i")
        cuda, python = self.random.choice(
            [
                ("size_t {0} = g; {0} < size_t(n) * m; {0} += size_t(gridDim.x) * block", "g, n * m, threads"),
                ("unsigned {0} = m - 1; {0} < unsigned(m); --{0}", "m - 1, -1, -1"),
            ]
        )
        step = "acc = (acc * 31 + load('b', {0})) % 2**32"
        self.emit(f"for ({cuda}) acc = acc * 31 + b.data[{{0}}];", f"for {{0}} in range({python}): {step}", i)

    def call(self):
        array = self.random.choice(["a", "tile"])
        position, step = self.position(1), self.variable()
        self.consume(form(f"fetch({array} + {{}}, {{}})", f"load('{array}', {{}} + {{}})", position, step))

    def shared(self):
        self.consume(load("tile", self.address()))

    def stack(self):
        # The compiler keeps an array in memory only while a subscript is unknown to it.
        position = form("({} & 15) + m", "({} & 15) + m", self.position(1))
        self.consume(load("local", position))
