"""Name the encoding of a user's file."""

import math

WINDOWS = "cp1252"
_UNICODE = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
# How messy, by charset-normalizer's measure, a text may be. The 0.5 of the others keeps out Cyrillic
# taken for Windows-1252. UTF-8 is hardly ever valid by chance, but for UTF-16 with no BOM, which scores 4.
_MESS = {"utf_8": 3.5}


def encoding_of(content: bytes, only_unicode: bool = False) -> str:
    """Return the codec for `content`, which must end with a whole character.

    What fits none is called UTF-8, so that decoding it finds the place of the fault.
    """
    from charset_normalizer import from_bytes

    allowed = _UNICODE + [WINDOWS] * (not only_unicode)
    matches = from_bytes(content, threshold=math.inf, cp_isolation=allowed, preemptive_behaviour=False)
    names = [
        each.encoding
        for each in matches
        # Any bytes make Chinese of a sort as UTF-16, but with no space, digit or line break in it.
        if each.bom or (each.chaos < _MESS.get(each.encoding, 0.5) and min(str(each), default="") < "~")
    ]
    return "utf-8-sig" if "utf_8" in names or not names else names[0]
