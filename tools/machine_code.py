"""Reads the kernels' machine code, and counts what their streaming loops execute."""

import dataclasses
import functools
import importlib.metadata
import os
import re
import subprocess

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@(!?U?P\w+) )?(\S+) ?(.*?) ?;", re.M)
_KERNEL = re.compile(
    r"batch_norm_kernel\w*?LoopsI(\w+?)Lb([01])ELb([01])EL\w*?FamilyE(\d)E", re.ASCII
)
_DTYPES = {"f": "float32", "d": "float64", "NS_7Float16E": "float16", "NS_8BFloat16E": "bfloat16"}
FAMILIES = (
    "general",
    "lean, common",
    "lean, other activations",
    "general, dropout",
    "lean, dropout",
)
_DOUBLE = re.compile(r"D(ADD|MUL|FMA|SETP|MNMX)|(F2F|I2F|F2I|FRND)\S*\.F64|MUFU\.\w+64H")
# Integer division starts from a reciprocal or a high product, and a switch is an indexed branch.
_DIVIDES_OR_SWITCHES = re.compile(r"I2F\S*\.RP|IMAD\.HI|BRX|JMX|CALL")


@dataclasses.dataclass(frozen=True)
class Instruction:
    address: int
    guard: str
    opcode: str
    operands: str

    @property
    def target(self):
        is_branch = self.opcode.split(".")[0] == "BRA"
        return int(self.operands.rpartition("0x")[2], 16) if is_branch else None

    def moves_pack(self, *kinds):
        return self.opcode.startswith(kinds) and ".128" in self.opcode

    @property
    def registers(self):
        return [int(number) for number in re.findall(r"(?<!U)\bR(\d+)", self.operands)]


@dataclasses.dataclass(frozen=True)
class Loop:
    """Every instruction counts, even one that a predicate or a branch would skip."""

    body: list[Instruction]

    def accesses(self, *kinds):
        return sum(each.moves_pack(*kinds or ("LDG", "STG")) for each in self.body)

    @property
    def instructions_an_access(self):
        return len(self.body) / self.accesses()

    @property
    def divides_or_switches(self):
        return any(_DIVIDES_OR_SWITCHES.match(each.opcode) for each in self.body)

    @property
    def has_narrow_access(self):
        return sum(each.opcode.startswith(("LDG", "STG")) for each in self.body) > self.accesses()

    @property
    def packs_in_flight(self):
        """The most 16-byte loads that a thread has issued before it touches the result of one."""
        pending, most = [], 0
        for each in self.body:
            registers = each.registers
            pending = [first for first in pending if not any(0 <= r - first < 4 for r in registers)]
            if each.moves_pack("LDG"):
                pending.append(registers[0])
            most = max(most, len(pending))
        return most


@dataclasses.dataclass(frozen=True)
class Kernel:
    dtype: str
    planes: bool
    backward: bool
    family: str
    registers: int
    stack_bytes: int
    code: list[Instruction]

    @functools.cached_property
    def loops(self):
        """The innermost loops that move packs."""
        ends = {}
        for each in self.code:
            if each.target is not None and each.target < each.address:
                ends[each.target] = each.address
        spans = {
            (start, end): Loop([each for each in self.code if start <= each.address <= end])
            for start, end in ends.items()
        }
        spans = {span: loop for span, loop in spans.items() if loop.accesses("LDG")}
        return [
            loop
            for (start, end), loop in spans.items()
            if not any(start <= a and b <= end and (a, b) != (start, end) for a, b in spans)
        ]

    @property
    def double_instructions(self):
        """On the path with the most of them, with one pass of each loop and no subroutines.

        The subroutines are the slow paths of division and square root, for extreme arguments.
        """
        ahead, following, most = {}, 0, 0
        for each in reversed(self.code):
            always = not each.guard and "P" not in each.operands
            if each.opcode.startswith(("EXIT", "RET")) and always:
                following = 0
            elif each.opcode.startswith("BRX"):
                following = most
            elif each.target in ahead:
                following = max(ahead[each.target], 0 if always else following)
            following += bool(_DOUBLE.match(each.opcode))
            ahead[each.address], most = following, max(most, following)
        return following


def _tool(name):
    files = importlib.metadata.files(f"nvidia-cuda-{name}")
    return next(file.locate() for file in files if file.name == name)


def _dump(binary, architecture, option):
    """The text about each kernel, by its mangled name."""
    text = subprocess.run(
        [_tool("cuobjdump"), option, "--gpu-architecture", architecture, binary],
        env=os.environ | {"NVDISASM_PATH": str(_tool("nvdisasm").parent)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    parts = re.split(r"Function (?:: )?(\w+)", text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def parse_code(text):
    return [Instruction(int(at, 16), *rest) for at, *rest in _INSTRUCTION.findall(text)]


def read_kernels(binary, architecture="sm_90"):
    usage, kernels = _dump(binary, architecture, "--dump-resource-usage"), []
    for name, text in _dump(binary, architecture, "--dump-sass").items():
        if match := _KERNEL.search(name):
            dtype, planes, backward, family = match.groups()
            registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage[name]).groups())
            traits = _DTYPES[dtype], planes == "1", backward == "1", FAMILIES[int(family)]
            kernels.append(Kernel(*traits, registers, stack, parse_code(text)))
    return kernels
