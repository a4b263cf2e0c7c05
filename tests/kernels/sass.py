"""Finds registers that a kernel's machine code reads before it has written them.

The ptxas that Triton ships, 12.8, sometimes moves the sum that makes a wgmma's descriptor above the
instruction that defines its operand. The product then reads shared memory at a random address.
"""

import re
import subprocess
import tempfile

_LINE = re.compile(r"^(\.L\w+):$|\*/\s+(@!?U?P\d )?([A-Z][\w.]+) ?([^;]*);", re.MULTILINE)
_REGISTER = re.compile(r"\b(U?R)(\d+)")
_DESTINATION = re.compile(r"(?:U?P\w+, )?(U?R)(\d+)")


def machine_code(cubin):
    """Triton's own listing, `asm["sass"]`, stops without a word after 4,096 instructions."""
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


def unset_operands(sass):
    """The integer additions in nvdisasm's listing that some path reaches with an operand unset."""
    lines = _LINE.findall(sass)
    labels = {label: at for at, (label, *_) in enumerate(lines) if label}
    written, pending = {}, [(0, frozenset())]  # Before each line: what every path has written.
    while pending:
        at, known = pending.pop()
        while at < len(lines) and not (at in written and written[at] <= known):
            known = written[at] = written.get(at, known) & known
            _, predicate, opcode, operands = lines[at]
            known |= _destinations(opcode, operands)
            if opcode.startswith("BRA"):
                pending.append((labels[re.search(r"\.L\w+", operands)[0]], known))
            if opcode in ("BRA", "EXIT") and not predicate and "," not in operands:
                break
            at += 1
    return [
        f"{opcode} {operands}"
        for at, (_, _, opcode, operands) in enumerate(lines)
        if "IADD3" in opcode and at in written and not _sources(operands) <= written[at]
    ]


def _destinations(opcode, operands):
    if not (first := _DESTINATION.match(operands)):
        return set()
    if columns := re.search(r"GMMA\.64x(\d+)", opcode):
        count = int(columns[1]) // 2
    elif re.search(r"128|\.4$|MMA", opcode):
        count = 4
    else:
        count = 2 if re.search(r"64|WIDE|CS2R|\.2$", opcode) else 1
    return {(first[1], int(first[2]) + nth) for nth in range(count)}


def _sources(operands):
    return {(kind, int(number)) for kind, number in _REGISTER.findall(operands.partition(",")[2])}
