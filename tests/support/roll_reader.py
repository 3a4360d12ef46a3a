"""A reader of the roll container, written from docs/container.md. It shares no code with the product."""

import json
import math
import re

import gguf
import numpy as np
from safetensors import deserialize, safe_open


def bits(data, count, width):
    unpacked = np.unpackbits(data, axis=-1, count=count * width, bitorder="little").astype(np.uint64)
    return unpacked.reshape(*data.shape[:-1], count, width) @ (1 << np.arange(width, dtype=np.uint64))


def words(seed, count):
    z = np.uint64(seed) + np.uint64(0x9E3779B97F4A7C15) * np.arange(1, count + 1, dtype=np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = (z ^ z >> shift) * np.uint64(factor)
    return z


class Stream:
    def __init__(self, data):
        self.data, self.at = np.frombuffer(data, np.uint8), 0

    def take(self, count, dtype="u1", align=1):
        start = self.at + -self.at % align
        self.at = start + count * np.dtype(dtype).itemsize
        return self.data[start : self.at].view(dtype)

    def scales(self, count):
        return self.take(1, "<f4")[0] * 2.0 ** (self.take(count) / -8)

    def leaf(self, form, shape, rows, columns):
        if not (code := re.fullmatch(r"(INT|CB|TCQ|FP)([\d.]+)(?::(.*))?", form["format"])):
            size, length = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[form["format"]]]
            return gguf.dequantize(self.take(-(-rows * columns // size) * length), kind)[: rows * columns]
        family, rate, layout = code[1], float(code[2]), code[3] or ("32" if code[1] in ("INT", "CB") else "channel")
        n = np.arange(2 ** int(rate))
        if family == "TCQ":
            radix = max(r for r in range(1, 129) if r**8 <= 2 ** (width := int(8 * rate) - 8))
            levels = self.take(4 * radix, "<f2")
        elif family == "FP":
            levels = np.where(n & 120, (8 + n % 8) * 2.0 ** ((n >> 3 & 15) - 10), n % 8 / 512) * (1 - 2 * (n >> 7))
        else:
            levels = self.take(len(n), "<f4") if family == "CB" else n - len(n) // 2
        sides = {"tensor": f"{rows}x{columns}", "channel": f"1x{columns}"}.get(layout, layout).split("x")
        seen = (shape or [1]) if "x" in layout else [rows, columns]
        block = ([1] * len(seen) + [int(side) for side in sides])[-len(seen) :]
        places = [np.arange(length) // side for length, side in zip(seen, block, strict=True)]
        grid = [int(place[-1]) + 1 for place in places]
        scales = self.scales(math.prod(grid)).reshape(grid)[np.ix_(*places)].reshape(rows, columns)
        height = -(-rows // 32) * 32 if form.get("by_columns") else rows
        runs = self.take(-(-height * columns // 256) * int(32 * rate), align=4).reshape(-1, int(32 * rate))
        if family == "TCQ":
            b, fraction, digits = np.pad(bits(runs, 256, 1), ((0, 0), (5, 0))), bits(runs[:, 32:], 32, width), []
            for _ in range(8):
                digit, fraction = np.divmod(fraction * np.uint64(radix), np.uint64(2**width))
                digits.append(digit)
            codes = 4 * np.stack(digits, -1).reshape(-1, 256) + 2 * (b[:, 5:] ^ b[:, 3:-2] ^ b[:, :-5]) + b[:, 2:-3]
        else:
            codes = bits(runs, 256, int(rate))
        flat = levels[codes].ravel()[: height * columns]
        return scales * (flat.reshape(columns, -1).T[:rows] if form.get("by_columns") else flat.reshape(rows, -1))

    def read(self, form, shape):
        self.take(0, align=4)
        size, kind = math.prod(shape), form["form"]
        rows = shape[0] if len(shape) > 2 and shape[-1] < 64 else math.prod(shape[:-1])
        return getattr(self, kind)(form, list(shape), rows, size // rows).reshape(shape).astype(np.float64)

    def parts(self, form, *shapes):
        return [self.read(part, shape) for part, shape in zip(form["parts"], shapes, strict=True)]

    def balanced(self, form, shape, rows, columns):
        rows, columns = (columns, rows) if form.get("transposed") else (rows, columns)
        scales = self.scales(columns) * np.where(words(form["seed"], columns) >> 63, -1, 1)
        values = self.parts(form, [rows, columns])[0] * scales
        return values.T if form.get("transposed") else values

    def unrotated(self, form, rows, columns, matrix):
        n = len(matrix)
        inner = [rows, columns] if rows > 1 and columns % n == 0 else [-(-rows * columns // n), n]
        return (self.parts(form, inner)[0].reshape(-1, n) @ matrix).ravel()[: rows * columns]

    def circuit(self, form, shape, rows, columns):
        return self.unrotated(form, rows, columns, unitary(form["n_qubits"], form.get("angles", 0), form["entangled"]))

    def haar(self, form, shape, rows, columns):
        u = ((words(form["seed"], 2 * form["size"] ** 2) >> 12) + 0.5) / 2**52
        q, r = np.linalg.qr((np.sqrt(-2 * np.log(u[::2])) * np.cos(2 * np.pi * u[1::2])).reshape(form["size"], -1))
        return self.unrotated(form, rows, columns, (q * np.sign(np.diag(r))).T)

    def routed(self, form, shape, rows, columns):
        width, values = (len(form["counts"]) - 1).bit_length(), np.empty((rows, columns))
        groups = bits(self.take(-(-rows * width // 8)), rows, width)
        for group, part in enumerate(self.parts(form, *([count, columns] for count in form["counts"]))):
            values[groups == group] = part
        return values

    def product(self, form, shape, rows, columns):
        left, right = self.parts(form, [form["rank"], rows], [form["rank"], columns])
        return left.T @ right

    def sparse(self, form, shape, rows, columns):
        values, keep = np.zeros(size := rows * columns), form["keep"]
        if keep:
            at = self.take(keep, "<u4") if 32 * keep < size else bits(self.take(-(-size // 8)), size, 1) == 1
            values[at] = self.parts(form, [keep])[0]
        return values

    def sum(self, form, shape, rows, columns):
        return sum(self.parts(form, shape, shape))

    def split(self, form, shape, rows, columns):
        halves = np.array_split(np.empty(shape), 2, form["axis"])
        return np.concatenate(self.parts(form, *(half.shape for half in halves)), form["axis"])


def unitary(qubits, angles, entangled):
    """Gate by gate. Qubit q is bit q of the index."""
    matrix, index = np.eye(1), np.arange(2**qubits)
    for half in np.broadcast_to(angles, qubits) / 2:
        matrix = np.kron([[np.cos(half), -np.sin(half)], [np.sin(half), np.cos(half)]], matrix)
    for control in range(qubits - 1) if entangled else ():
        matrix = matrix[index ^ (index >> control & 1) << control + 1]
    return matrix


def read(path):
    """The tensors of floats that the manifest describes."""
    with safe_open(path, "np") as file:
        manifest, stored = json.loads(file.metadata()["tensorroll.roll"]), dict(deserialize(path.read_bytes()))
    found = {}
    for name, tensor in manifest["tensors"].items():
        for part in (part for part in tensor["parts"] if part["form"]["form"] != "raw"):
            box = tuple(slice(*pair or [None]) for pair in part.get("slices", []))
            window = found.setdefault(name, np.empty(tensor["shape"]))[*box, ...]
            window[...] = Stream(stored[part["data"]]["data"]).read(part["form"], window.shape)
    return found
