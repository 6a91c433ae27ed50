"""An offer as bytes: two that name the policy, a CRC-16 of all the rest, and the packed values."""

import binascii
import struct

import numpy as np

from marl.deploy.portable.role import Role
from marl.errors import UsageError

BYTES = (bytes, bytearray, memoryview)
FLOAT = 32  # bits
_HEADER = struct.Struct("<HH")


class Wire:
    def __init__(self, role: Role) -> None:
        self._bits = role.bits
        self._width = role.width
        self._policy = role.policy
        self._checksum = _checksum_of(self._policy)
        self._places = np.arange(self._bits)
        self.size = -(-self._width * self._bits // 8)  # of the encoded values

    def encode(self, levels: np.ndarray) -> bytes:
        """[value], which go one after another, the lowest bit first. Exact values are floats."""
        if self._bits == FLOAT:
            return levels.astype("<f4").tobytes()
        return np.packbits(levels.astype(np.int64)[:, None] >> self._places & 1, bitorder="little").tobytes()

    def decode(self, bodies: list[bytes]) -> np.ndarray:
        """[offer, value]"""
        data = np.frombuffer(b"".join(bodies), np.uint8).reshape(len(bodies), -1)
        if self._bits == FLOAT:
            return data.view("<f4")
        bits = np.unpackbits(data, 1, self._width * self._bits, "little").reshape(len(bodies), self._width, -1)
        return bits @ (1 << self._places)

    def pack(self, body: bytes) -> bytes:
        return _HEADER.pack(self._policy, binascii.crc_hqx(body, self._checksum)) + body

    def body_of(self, offer: object, sender: str, size: int | None = None) -> bytes:
        """It must have that `size`, or else that of the encoded values."""
        if not isinstance(offer, BYTES):
            raise UsageError(f"The offer from {sender} must be bytes, not a {type(offer).__name__}.")
        data = bytes(offer)
        body = data[_HEADER.size :]
        size = self.size if size is None else size
        if len(body) != size or self.pack(body) != data:
            raise UsageError(f"The offer from {sender} {self._fault_in(data, _HEADER.size + size)}.")
        return body

    def _fault_in(self, data: bytes, expected: int) -> str:
        policy, check = _HEADER.unpack_from(data) if len(data) >= _HEADER.size else (0, None)
        if policy != self._policy and check == binascii.crc_hqx(data[_HEADER.size :], _checksum_of(policy)):
            return "is from another policy, checkpoint or number of bits"
        wrong = "its checksum is wrong" if len(data) == expected else f"it has {len(data)} bytes, not {expected}"
        return f"is damaged: {wrong}"


def require_round(sender: str, theirs: int, turn: int) -> None:
    if theirs != turn:
        raise UsageError(f"The offer from {sender} is for round {theirs + 1}, and this is round {turn + 1}.")


def _checksum_of(policy: int) -> int:
    """That of the body goes on from this."""
    return binascii.crc_hqx(policy.to_bytes(2, "little"), 0xFFFF)  # from 0, a dead radio's zeros would pass
