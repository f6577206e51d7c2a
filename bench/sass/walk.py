"""Run some threads of a launch through a listing."""

import math
import struct
from collections import Counter
from dataclasses import dataclass
from random import Random

from bench.observer import Launch
from bench.sass.listing import INSTRUCTION_BYTES, Listing
from bench.sass.operations import OPERATIONS
from bench.sass.state import LOCAL_WINDOW, SHARED_WINDOW, Thread

SAMPLES = 8
MOST_INSTRUCTIONS = 2_000_000
GLOBAL_LOADS = {"LD", "LDG", "ATOM", "ATOMG"}


@dataclass
class Counts:
    """What a thread executes."""

    instructions: float = 0
    # Round trips to global memory that cannot overlap, going by the scoreboards that each instruction waits for.
    waits: float = 0
    # Loads and stores of local memory: all of them, and those that one instruction makes again.
    spills: float = 0
    spills_in_loops: float = 0


def walk(listing: Listing, launch: Launch) -> Counts:
    """The mean over threads that are spread through the grid, and are the same for every launch of a shape."""
    random, blocks, threads = Random(1), math.prod(launch.grid), math.prod(launch.block)
    banks, total = _banks(listing, launch), Counts()
    for sample in range(SAMPLES):
        block, thread = int((sample + random.random()) / SAMPLES * blocks), random.randrange(threads) * (sample > 0)
        special = {"SR_LANEID": thread % 32, "SR_LTMASK": (1 << thread % 32) - 1, "SR_CgaCtaId": 0}
        special |= {"SR_VIRTUALSMID": 0}
        special |= {"SR_SWINHI": SHARED_WINDOW, "SR_SMEMSZ": listing.shared_bytes + launch.shared + 1024}
        for name, number, sizes in (("CTAID", block, launch.grid), ("TID", thread, launch.block)):
            special |= {
                f"SR_{name}.{'XYZ'[axis]}": number // math.prod(sizes[:axis]) % sizes[axis] for axis in range(3)
            }
        for name, value in vars(_run(listing, Thread(special, banks, launch.byte))).items():
            setattr(total, name, getattr(total, name) + value / SAMPLES)
    return total


def _banks(listing: Listing, launch: Launch) -> dict[int, bytearray]:
    banks = {number: bytearray(data) for number, data in listing.banks.items()}
    sizes = [*launch.block, *launch.grid, 0, SHARED_WINDOW, 0, LOCAL_WINDOW, 0xFF_F000, launch.shared]
    banks[0] = bytearray(struct.pack("12I", *sizes).ljust(listing.parameters_at, b"\0") + launch.parameters)
    for name, (address, size) in launch.variables().items():
        if name in listing.constants:
            bank, offset = listing.constants[name]
            banks[bank][offset : offset + size] = launch.read(address, size)
        if name in listing.addresses:
            bank, offset = listing.addresses[name]
            struct.pack_into("Q", banks[bank], offset, address)
    return banks


def _run(listing: Listing, thread: Thread) -> Counts:
    counts, ready, spills, at = Counts(), [0.0] * 8, Counter[int](), 0
    while counts.instructions < MOST_INSTRUCTIONS:
        instruction, at = listing.instructions[at], at + 1
        opcode, how, operands = instruction.opcode, instruction.modifiers, instruction.operands
        counts.instructions += 1
        if instruction.awaits:
            counts.waits = max(counts.waits, *(ready[index] for index in range(6) if instruction.awaits >> index & 1))
        if instruction.guard and not thread.word(instruction.guard):
            continue
        if opcode == "EXIT":
            counts.spills, counts.spills_in_loops = spills.total(), spills.total() - len(spills)
            return counts
        if opcode == "RET":
            at = listing.labels[operands[1][2:-1]] + thread.word(operands[0]) // INSTRUCTION_BYTES
        elif opcode == "BRA" or (opcode == "CALL" and "REL" in how):
            if "DIV" not in how and ("CONV" in how or all(map(thread.word, operands[:-1]))):
                at = listing.labels[operands[-1][2:-1]]
        elif opcode in OPERATIONS:
            OPERATIONS[opcode](thread, how, *operands)
        else:
            raise NotImplementedError(f"the opcode {'.'.join([opcode, *how])} is not known")
        if opcode in GLOBAL_LOADS:
            ready[instruction.sets] = counts.waits + 1
        elif opcode in ("LDL", "STL"):
            spills[at] += 1
    raise RuntimeError(f"a thread did not end within {MOST_INSTRUCTIONS} instructions")
