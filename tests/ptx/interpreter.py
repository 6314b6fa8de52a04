"""Runs one block of a compiled PTX kernel, with a NumPy lane for each thread.

It knows only the instructions that the convolution kernels use, and refuses any other.
"""

import operator
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ptx import warps

TYPES = {"pred": np.uint8, "f32": np.float32, "f64": np.float64}
TYPES |= {f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)}
TYPES |= {f"{kind}{bits}": np.dtype(f"u{bits // 8}") for kind in "ub" for bits in (8, 16, 32, 64)}

ARITHMETIC = {
    "mov": lambda a: a,
    "cvta": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rem": np.fmod,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "min": np.fmin,
    "max": np.fmax,
    "max.NaN": np.maximum,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "popc": lambda a: np.array([int(each).bit_count() for each in a]),
    "selp": lambda a, b, chosen: np.where(chosen, a, b),
    "bfe": lambda a, start, length: a >> start & (1 << length) - 1,
    "bfi": lambda a, b, start, length: b ^ (b ^ a << start) & (1 << length) - 1 << start,
    "prmt": lambda a, b, chosen: sum(
        ((b.astype(np.uint64) << 32 | a) >> 8 * (chosen >> 4 * i & 7) & 0xFF) << 8 * i
        for i in range(4)
    ),
    # The product is exact. The sum is rounded twice, which shows about once in 2^29.
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
COMPARISONS["num"] = lambda a, b: ~np.isnan(a) & ~np.isnan(b)


class Instruction(NamedTuple):
    guard: str  # Such as "!%p1".
    name: str
    modifiers: list[str]
    operands: list[str | list[str]]


class Kernel:
    def __init__(self, text):
        self.parameters = re.findall(r"^\s*\.param .* (\w+)", text, re.MULTILINE)
        self.shared = {n: int(size) for n, size in re.findall(r"\.shared .* (\w+)\[(\d+)\]", text)}
        self.labels, self.code = {}, []
        body = re.sub(r"//.*", "", text[text.index("{") :])
        for label, guard, opcode, rest in re.findall(
            r"^(\$\w+):|^[\s{]*(?:@(\S+) )?([a-z][\w.]*)([^;]*);", body, re.MULTILINE
        ):
            if label:
                self.labels[label] = len(self.code)
                continue
            name, *modifiers = opcode.split(".")
            operands = [
                re.findall(r"[^\s{},]+", each) if each[0] == "{" else each
                for each in re.findall(r"\{.*?\}|[^\s,]+", rest)
            ]
            self.code.append(Instruction(guard, name, modifiers, operands))


def read_kernels(ptx):
    """Each kernel's text, by its mangled name."""
    return {text[: text.index("(")]: text for text in ptx.split(".entry ")[1:]}


class Memory:
    """Arrays at addresses. It refuses a misaligned access, and one outside every array."""

    def __init__(self):
        self.bytes, self._valid = np.zeros(0, np.uint8), np.zeros(0, bool)

    def add(self, array):
        data = np.frombuffer(bytes(array), np.uint8)
        gap = 256 + -len(self.bytes) % 256
        self.bytes = np.concatenate([self.bytes, np.zeros(gap, np.uint8), data])
        self._valid = np.concatenate([self._valid, np.zeros(gap, bool), np.ones(len(data), bool)])
        return len(self.bytes) - len(data)

    def places(self, addresses, size):
        places = addresses.astype(np.int64)[:, None] + np.arange(size)
        assert (addresses % size == 0).all(), "a misaligned access"
        assert self._valid[places].all(), "an access outside every array"
        return places


class Block:
    def __init__(self, kernel, memory, arguments, threads, index):
        self._kernel, self._threads = kernel, threads
        self._spaces = {"global": memory, "param": Memory(), "shared": Memory()}
        self._registers = defaultdict(lambda: np.zeros(threads, np.uint64))
        self._registers["%tid.x"][:] = np.arange(threads)
        self._registers["%ntid.x"][:] = threads
        for axis, place in zip("xyz", index, strict=True):
            self._registers[f"%ctaid.{axis}"][:] = place
        for name, argument in zip(kernel.parameters, arguments, strict=True):
            self._registers[name][:] = self._spaces["param"].add(argument)
        for name, size in kernel.shared.items():
            self._registers[name][:] = self._spaces["shared"].add(b"\xff" * size)
        self._closed_groups = np.zeros(threads, int)
        self._copies = []  # For each: its group or infinity for each thread, its places, its data.
        self._active = np.ones(threads, bool)

    def run(self):
        code = self._kernel.code
        at = np.zeros(self._threads, int)
        while (at < len(code)).any():
            instruction = code[self._choose(at)]
            at += self._active
            if instruction.guard:
                taken = self._read(instruction.guard.lstrip("!"), "pred") == 1
                self._active &= ~taken if instruction.guard[0] == "!" else taken
            if instruction.name == "bra":
                at[self._active] = self._kernel.labels[instruction.operands[0]]
            elif instruction.name == "ret":
                at[self._active] = len(code)
            elif self._active.any():
                with np.errstate(all="ignore"):
                    self._execute(*instruction[1:])

    def _choose(self, at):
        """The earliest instruction at which all the threads that it needs have arrived."""
        for place in np.unique(at[at < len(self._kernel.code)]):
            instruction, self._active = self._kernel.code[place], at == place
            if instruction.name == "bar" and "warp" not in instruction.modifiers:
                self._active &= self._active.all()
            elif instruction.name in ("bar", "shfl", "vote", "ldmatrix", "mma"):
                self._active = self._active.reshape(-1, 32).all(axis=1).repeat(32)
            if self._active.any():
                return place
        raise AssertionError("the threads wait for each other")

    def _read(self, operand, kind):
        dtype = np.dtype(TYPES[kind])
        if operand[0] in "%_":
            bits = self._registers[operand]
        else:
            value = int(operand[2:], 16) if operand.startswith(("0f", "0d")) else int(operand, 0)
            bits = np.full(self._threads, value % 2**64, np.uint64)
        return bits.astype(f"u{dtype.itemsize}").view(dtype)

    def _write(self, operand, kind, values):
        values = values.astype(TYPES[kind])
        bits = values & 1 if kind == "pred" else values.view(f"u{values.itemsize}")
        np.copyto(self._registers[operand], bits, where=self._active)

    def _words(self, operands):
        """As [thread, register]."""
        return np.stack([self._read(each, "b32") for each in operands], axis=1)

    def _write_all(self, operands, kind, values):
        for operand, column in zip(operands, values.T, strict=True):
            self._write(operand, kind, column)

    def _places(self, space, operand, size, threads):
        base, _, offset = operand.strip("[]").partition("+")
        addresses = self._read(base, "s64" if space == "global" else "s32") + int(offset or 0)
        return self._spaces[space].places(addresses[threads], size)

    def _load(self, space, operand, size, threads):
        """As [thread, byte], with zeros for the other threads."""
        loaded = np.zeros((self._threads, size), np.uint8)
        loaded[threads] = self._spaces[space].bytes[self._places(space, operand, size, threads)]
        return loaded

    def _execute(self, name, modifiers, operands):
        if name in ARITHMETIC:
            self._compute(name, modifiers, *operands)
        elif name != "bar":
            getattr(self, f"_{name}")(modifiers, *operands)

    def _compute(self, name, modifiers, target, *operands):
        kind = modifiers[-1]
        if isinstance(operands[0], list):  # Two halves.
            low, high = self._words(operands[0]).T
            return self._write(target, kind, high << 16 | low)
        values = [self._read(each, kind) for each in operands]
        if "wide" in modifiers or "hi" in modifiers:
            wide = f"{kind[0]}{2 * int(kind[1:])}"
            product = values[0].astype(TYPES[wide]) * values[1]
            if "hi" in modifiers:
                return self._write(target, kind, product >> int(kind[1:]))
            added = sum(self._read(each, wide) for each in operands[2:])
            return self._write(target, wide, product + added)
        assert name != "prmt" or (len(modifiers) == 1 and not (values[2] & 0x8888).any())
        operation = ARITHMETIC[f"{name}.NaN" if "NaN" in modifiers else name]
        return self._write(target, kind, operation(*values))

    def _setp(self, modifiers, target, a, b):
        comparison, kind = modifiers
        holds = COMPARISONS[comparison](self._read(a, kind), self._read(b, kind))
        self._write(target, "pred", holds)

    def _cvt(self, modifiers, target, *operands):
        to, source = modifiers[-2:]
        values = [self._read(each, source) for each in operands]
        if to.endswith(("f16", "f16x2")):
            self._write(target, "b32", warps.pack(to.removesuffix("x2"), *values))
        else:
            self._write(target, to, values[0])

    def _ld(self, modifiers, targets, address):
        targets, kind = np.atleast_1d(targets), modifiers[-1]
        size = np.dtype(TYPES[kind]).itemsize * len(targets)
        loaded = self._load(modifiers[0], address, size, self._active)
        self._write_all(targets, kind, loaded.view(TYPES[kind]))

    def _st(self, modifiers, address, sources):
        space, kind = modifiers[0], modifiers[-1]
        values = np.stack([self._read(each, kind) for each in np.atleast_1d(sources)], axis=1)
        data = values.view(np.uint8)[self._active]
        self._spaces[space].bytes[self._places(space, address, data.shape[1], self._active)] = data

    def _cp(self, modifiers, *operands):
        """A copy lands as late as it may. Until then its place holds NaN."""
        shared, active = self._spaces["shared"].bytes, self._active
        if "commit_group" in modifiers:
            self._closed_groups += active
        elif "wait_group" in modifiers:
            for groups, places, data in self._copies:
                due = active & (groups < self._closed_groups - int(operands[0]))
                shared[places[due]], groups[due] = data[due], np.inf
        else:
            to, source, size, read_size = operands
            places = np.zeros((self._threads, int(size)), int)
            places[active] = self._places("shared", to, int(size), active)
            present = active & (self._read(read_size, "u32") == int(size))
            data = self._load("global", source, int(size), present)
            self._copies.append((np.where(active, self._closed_groups, np.inf), places, data))
            shared[places[active]] = 0xFF

    def _shfl(self, modifiers, target, value, lane, *_):
        values = warps.shuffle(modifiers[1], self._read(value, "b32"), self._read(lane, "b32"))
        self._write(target.partition("|")[0], "b32", values)

    def _vote(self, modifiers, target, votes, _):
        assert "ballot" in modifiers
        self._write(target, "b32", warps.ballot(self._read(votes, "pred")))

    def _ldmatrix(self, modifiers, targets, address):
        assert [each for each in modifiers[2:] if each != "trans"] == [
            "m8n8",
            "x4",
            "shared",
            "b16",
        ]
        lines = self._load("shared", address, 16, self._active)
        self._write_all(targets, "b32", warps.load_matrices(lines, "trans" in modifiers))

    def _mma(self, modifiers, targets, a, b, c):
        a, b, c = map(self._words, (a, b, c))
        if modifiers[3:] == ["row", "col", "s32", "s8", "s8", "s32"]:
            self._write_all(targets, "s32", warps.multiply_codes(a, b, c))
        else:
            assert modifiers[3:6] == ["row", "col", "f32"]
            self._write_all(targets, "f32", warps.multiply(modifiers[6], a, b, c))
