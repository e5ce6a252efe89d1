"""Philox4x32-10 in NumPy, and the dropout mask that it defines. It calls nothing of bn_ext's."""

import math

import numpy as np
import torch

WORD = 0xFFFFFFFF
DRAWS = 1 << 16


def philox(counter, key):
    """Four words from a counter of four and a key of two. Each may be an array."""
    a, b, c, d = (np.asarray(word, dtype=np.uint64) for word in counter)
    low, high = key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ low, second & WORD, (first >> 32) ^ d ^ high, first & WORD
        low, high = (low + 0x9E3779B9) & WORD, (high + 0xBB67AE85) & WORD
    return a, b, c, d


def draws(key, count):
    """The 16-bit draws of the first `count` elements, for a key of two int64."""
    cipher, stream = ((word & WORD, word >> 32 & WORD) for word in key.tolist())
    blocks = np.arange(math.ceil(count / 8), dtype=np.uint64)
    words = philox((blocks & WORD, blocks >> 32, *stream), cipher)
    return np.stack(words, axis=-1).astype("<u4").view("<u2").ravel()[:count]


def dropout_factors(key, shape, probability):
    """What dropout multiplies each element by, in float64."""
    threshold = round(probability * DRAWS)
    kept = torch.from_numpy(draws(key, math.prod(shape)).astype(np.int32) >= threshold)
    return kept.view(shape).double() * (DRAWS / (DRAWS - threshold) if threshold < DRAWS else 0)
