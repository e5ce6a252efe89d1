"""Seeded random arguments for `check_step`."""

import random

import torch

from bn_ext._spec.activations import ACTIVATIONS
from tests.support.layouts import LAYOUTS
from tests.support.parity import DTYPES

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 129, 257, 513, 1025, 3000]


def random_shape(chance, most_elements):
    while True:
        shape = torch.Size(chance.choices(SIZES, k=chance.choice([2, 3, 3])))
        if shape.numel() <= most_elements and shape.numel() >= 4 * shape[1]:
            return shape


def random_call(chance):
    return {
        "dtypes": chance.choice(["float32", *DTYPES]),
        "training": chance.random() < 0.8,
        "layout": chance.choice(["contiguous", *LAYOUTS]),
        "other_layout": chance.choice([None] * 7 + [*LAYOUTS]),
        "affine": chance.random() < 0.8,
        "momentum": chance.choice([0.1, 0.7, None]),
    }


def random_extras(chance, shape):
    extras = {
        "activation": chance.choice([None, None, *ACTIVATIONS]),
        "negative_slope": chance.choice([0.01, -0.3]),
        "residual": chance.random() < 0.4,
        "channel_dim": chance.choice([1, -1]),
        "allow_single_element": chance.random() < 0.2,
        "frozen": chance.random() < 0.1,
    }
    if chance.random() < 0.25:
        extras["renorm"] = chance.choice([(3, 5), (1.5, 0.5)])
    padding = chance.choice([None, "mask", "lengths"])
    if padding == "mask":
        extras["mask"] = torch.rand(shape[:1] + shape[2:]) < chance.choice([0.6, 0.95])
    elif padding == "lengths":
        extras["lengths"] = torch.randint(shape[2:].numel() + 1, shape[:1])
    if chance.random() < 0.4:
        extras["ghost_batch_size"] = max(chance.randint(2, shape[0] + 1), shape[0] // 12, 8)
    return extras


def random_calls(seed, count, most_elements, with_extras):
    chance = random.Random(seed)
    for _ in range(count):
        shape, call = random_shape(chance, most_elements), random_call(chance)
        if with_extras:
            call |= random_extras(chance, shape)
            if call["channel_dim"] == -1:
                shape = (shape[0], *shape[2:], shape[1])
            if call.get("ghost_batch_size") and len(shape) == 2:
                call["allow_single_element"] = True
        print(shape, {name: getattr(value, "shape", value) for name, value in call.items()})
        yield shape, call
