"""Calls of the margins, the loss and the search for the nearest classes."""

import math

import torch
from hypothesis import strategies as st

from .calls import Call
from .values import among, each, generators, one_in, sizes, tensors, wide

# No threshold, ±cos(margin), is within rounding of a thousandth. Only an array may hold a margin beyond π.
MARGINS = (0.5, 0.0, 0.35, -0.4, 1.3, 2.5, 3.0, -2.0)
margins, array_margins = among(*MARGINS), among(*MARGINS, 3.5, -3.5)


@st.composite
def _labels(draw, rows, classes):
    ends = [n for n in (0, 1, 15, 16, 47, 48, classes - 1) if n < classes]  # of tiles and chunks
    labels = among(*ends) | st.integers(0, classes - 1) | among(*ends, -1, -100)
    return draw(each(labels, rows, draw(among(torch.int64, torch.int32, torch.int16))))


@st.composite
def _parameter(draw, dtype, shapes, numbers, in_arrays=None):
    """A float, or an array of one of the shapes, which mostly gets a gradient."""
    if (shape := draw(among(None, *shapes))) is None:
        return draw(numbers)
    values = draw(each(numbers if in_arrays is None else in_arrays, math.prod(shape), wide(dtype)))
    return values.reshape(shape).requires_grad_(not draw(one_in(5)))


@st.composite
def _margin_options(draw, dtype, rows):
    return {
        "margin": draw(_parameter(dtype, [(), (rows,)], margins, array_margins)),
        "cos_margin": draw(_parameter(dtype, [(), (rows,)], among(0.0, 0.35, -0.2))),
        "scale": draw(_parameter(dtype, [()], among(1.0, 4.0, 7.3, 64.0, -3.0))),
        "fallback": draw(among("linear", "continuous", "easy", "clip", "none")),
        "straight_through": draw(one_in(4)),
    }


@st.composite
def _cosines(draw, dtype, labels, classes, margin):
    """Each label's cosine is drawn: at ±1, at 0, or just beside its row's thresholds."""
    cosine = draw(tensors((len(labels), classes), dtype, among(1.0, -1.0, 1.25)))
    for row, m in enumerate(torch.as_tensor(margin, dtype=torch.float64).expand(len(labels)).tolist()):
        beside = [sign * math.cos(m) + gap for sign in (-1, 1) for gap in (-1e-4, 1e-4)]
        column = max(labels[row].item(), 0)
        cosine[row, column] = draw(among(*[cosine[row, column].item()] * 6, 0, 1, -1, 1.25, -1.25, 0.999, *beside))
    return cosine.requires_grad_()


@st.composite
def _matrix(draw):
    rows, classes = draw(sizes(65, 513))
    return 0 if draw(one_in(16)) else rows, classes


@st.composite
def cosin_add_m(draw, dtype):
    (rows, classes), m = draw(_matrix()), draw(margins)
    labels = draw(_labels(rows, classes))
    cosine = draw(_cosines(dtype, labels, classes, m))
    return Call("cosin_add_m", True, cosine=cosine, labels=labels.float() if draw(one_in(4)) else labels, m=m)


@st.composite
def angular_margin(draw, dtype):
    rows, classes = draw(_matrix())
    labels, options = draw(_labels(rows, classes)), draw(_margin_options(dtype, rows))
    cosine = draw(_cosines(dtype, labels, classes, options["margin"]))
    return Call("angular_margin", True, cosine=cosine, labels=labels, **options)


@st.composite
def _lattice(draw, count, depth):
    """Vectors whose length is a power of two, or 0. Their cosines are exact in every type, and often equal or ±1."""
    generator, x = draw(generators), torch.zeros(count, depth, dtype=torch.float64)
    used = torch.randperm(depth, generator=generator)[: draw(among(depth, 4, 6))]
    lengths = [0, *[n for n in (1, 1, 4, 4, 4, 4, 4, 4, 16, 16, 16, 16) if n <= len(used)] * 2]

    def pick(choices):
        return choices[torch.randint(len(choices), (), generator=generator)]

    for row in x:
        places = used[torch.randperm(len(used), generator=generator)[: pick(lengths)]]
        row[places] = (torch.randint(2, places.shape, generator=generator) * 2.0 - 1).double() * pick([0.5, 1, 2])
    return x


@st.composite
def _gallery(draw, dtype):
    """Whether the cosines are exact, and the embeddings, the weight and the number of sub-centres."""
    rows, classes, depth = draw(sizes(33, 129, 65, small=(2, 1, 3, 4, 5, 6)))
    subs, rows = draw(among(1, 1, 2, 3)), 0 if draw(one_in(16)) else rows
    depth = draw(among(depth, depth, 16, 32))  # the kernels read whole multiples of 16 in place, and copy the others
    # Rounding would decide between close cosines of 16-bit operands, and how near to ±1 those of short vectors are.
    if exact := dtype.itemsize == 2 or depth < 4 or draw(st.booleans()):
        both = draw(_lattice(rows + classes * subs, depth))
    else:
        both = draw(tensors((rows + classes * subs, depth), torch.float64, among(1.0, -1.0, 3.0)))
    embeddings, weight = both[:rows].to(dtype, copy=True), both[rows:].to(draw(among(dtype, wide(dtype))), copy=True)
    return exact, embeddings, weight, subs


@st.composite
def margin_cross_entropy(draw, dtype):
    exact, embeddings, weight, subs = draw(_gallery(dtype))
    rules = (
        st.just({}),
        st.fixed_dictionaries({"inter_top_k": among(1, 2, 3, 5, 32), "inter_margin": among(0.3, 0.06, -0.2)}),
        st.fixed_dictionaries({"inter_filter": among(0.25, 0.5, 0.1)}),
        st.fixed_dictionaries({"curriculum": among(0.4, 0.0, 0.9)}),
    )
    frozen = draw(among(*[None] * 6, "embeddings", "weight"))
    return Call(
        "margin_cross_entropy",
        exact,
        embeddings=embeddings.requires_grad_(frozen != "embeddings"),
        weight=weight.requires_grad_(frozen != "weight"),
        labels=draw(_labels(len(embeddings), len(weight) // subs)),
        **draw(_margin_options(dtype, len(embeddings))),
        sub_centers=subs,
        label_smoothing=draw(among(0.0, 0.2)),
        reduction=draw(among("none", "mean", "sum")),
        return_stats=draw(one_in(3)),
        **draw(st.one_of(rules)),
    )


@st.composite
def cosine_top_k(draw, dtype):
    exact, embeddings, weight, subs = draw(_gallery(dtype))
    k = min(draw(among(1, 2, 3, 5, 17, 128)), len(weight) // subs)
    exclude = draw(_labels(len(embeddings), len(weight) // subs)) if draw(st.booleans()) else None
    return Call("cosine_top_k", exact, embeddings=embeddings, weight=weight, k=k, sub_centers=subs, exclude=exclude)


def accesses(call, small_blocks):
    """About how many loads and stores the loss's kernels make, forward and backward."""
    return 70 * len(call.tensors["embeddings"])


def faults(call):
    options = call.arguments
    classes = options["cosine"].shape[1] if "cosine" in options else len(options["weight"]) // options["sub_centers"]
    not_whole = [0.5, math.nan] if options["labels"].is_floating_point() else []
    return [("labels", (), label) for label in (classes, 9999, *not_whole)]
