"""An offer as bytes: two that name the policy, a CRC-16 of all the rest, and the packed values."""

import binascii
import struct
import zlib

import numpy as np

from marl.errors import UsageError
from marl.nn import Actor

_HEADER = struct.Struct("<HH")


class Wire:
    def __init__(self, actor: Actor) -> None:
        """`actor` is the whole team's, so that every agent of it gets the same name."""
        exchange = actor.network.exchange
        self._bits = actor.config.bits
        self._exact = exchange.quantiser is None
        self.width = exchange.width
        weights = b"".join(each.detach().numpy().tobytes() for each in actor.network.parameters())
        self._policy = zlib.crc32(weights, self._bits) & 0xFFFF
        self._places = np.arange(self._bits)
        self.size = _HEADER.size + -(-self.width * self._bits // 8)

    def pack(self, levels: np.ndarray) -> bytes:
        """[value], which go one after another, the lowest bit first. Exact values are floats."""
        if self._exact:
            body = levels.astype("<f4").tobytes()
        else:
            body = np.packbits(levels.astype(np.int64)[:, None] >> self._places & 1, bitorder="little").tobytes()
        return _HEADER.pack(self._policy, _checksum(self._policy, body)) + body

    def body_of(self, offer: object, sender: str) -> bytes:
        if not isinstance(offer, bytes | bytearray | memoryview):
            raise UsageError(f"The offer from {sender} must be bytes, not a {type(offer).__name__}.")
        data = bytes(offer)
        policy, check = _HEADER.unpack_from(data) if len(data) >= _HEADER.size else (0, None)
        body = data[_HEADER.size :]
        intact = check == _checksum(policy, body)
        if intact and policy != self._policy:
            raise UsageError(f"The offer from {sender} is from another policy, checkpoint or number of bits.")
        if not intact or len(data) != self.size:
            wrong = "its checksum is wrong" if len(data) == self.size else f"it has {len(data)} bytes, not {self.size}"
            raise UsageError(f"The offer from {sender} is damaged: {wrong}.")
        return body

    def unpack(self, bodies: list[bytes]) -> np.ndarray:
        """[offer, value]"""
        data = np.frombuffer(b"".join(bodies), np.uint8).reshape(len(bodies), -1)
        if self._exact:
            return data.view("<f4")
        bits = np.unpackbits(data, 1, self.width * self._bits, "little").reshape(len(bodies), self.width, -1)
        return bits @ (1 << self._places)


def _checksum(policy: int, body: bytes) -> int:
    return binascii.crc_hqx(policy.to_bytes(2, "little") + body, 0xFFFF)  # from 0, a dead radio's zeros would pass
