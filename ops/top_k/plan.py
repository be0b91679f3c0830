"""The launch plan."""

from collections.abc import Sequence

from ..cosines.spec import operand_type
from ..cosines.tiling import MOST_SPLITS, Tiling, reads_in_place
from ..launch import Launch, Machine, Plan, cdiv, opaque, power_of_two
from ..primitive import ITEM_SIZE, Array, accumulator
from ..tuning import settings
from . import kernels
from .spec import Options

MOST_MERGED = 8192  # a row's kept classes, over all splits
KEPT_PER_WARP = 512  # that its registers hold beside a tile


def cosine_top_k(
    machine: Machine, options: Options, outputs: Sequence[Array], embeddings: Array, weight: Array, labels: Array | None
) -> Plan:
    # Products of unrounded 16-bit numbers are exact in float32, so those need no copy and no wider product.
    raw = options.exact and ITEM_SIZE[weight.dtype] == 2 and reads_in_place(weight, embeddings.dtype)
    operand = operand_type(options.operands, embeddings, weight)
    if options.exact:
        operand, machine = (
            weight.dtype if raw else accumulator(operand, weight.dtype),
            machine._replace(allow_tf32=False),
        )
    tiling = Tiling(machine, outputs, (embeddings, weight, labels), options.sub_centers, operand, raw)
    plan, rows, slots = tiling.plan, tiling.rows, power_of_two(options.k, least=2)
    tuned = settings(machine, "top_k", tiling.variant)
    if options.sub_centers > 1:  # their winners take registers too
        tuned["classes"] = min(tuned["classes"], 64)
    tuned["rows"] = min(tuned["rows"], max(KEPT_PER_WARP * tuned["warps"] // slots, 16))
    length, row_tiles = tiling.classes if tiling.shape.direct else tiling.chunk, cdiv(rows, tuned["rows"])
    entries = min(MOST_SPLITS * slots, MOST_MERGED)
    splits = min(tiling.splits(tuned, row_tiles, cdiv(length, tuned["classes"])), entries // slots)
    factors, inverse_norms = plan.allocate((rows,), tiling.real), plan.allocate(weight.shape[:1], tiling.real)
    kept = plan.allocate((rows, splits, slots), tiling.real), plan.allocate((rows, splits, slots), "int32")

    tiling.launch(
        kernels.top_k_prepare_kernel,
        rows,
        (tiling.units, factors, tiling.targets),
        embeddings=embeddings,
        labels=labels,
        units=tiling.units,
        factors=factors,
        targets=tiling.targets,
        RAW=raw,
        EXACT=options.exact,
    )
    for chunk, count in tiling.chunks(length):
        tiling.normalise(chunk, count, inverse_norms)
        tiling.launch(
            kernels.top_k_search_kernel,
            row_tiles * splits,
            kept,
            tuned,
            units=tiling.units,
            centres=tiling.centres,
            inverse_norms=inverse_norms,
            targets=tiling.targets,
            kept=kept,
            chunk=chunk,
            splits=opaque(splits),
            K=options.k,
            SLOTS=slots,
        )
    cosines, classes = outputs
    merging = {"kept": kept, "factors": factors, "cosines": cosines, "classes": classes, "splits": opaque(splits)}
    sizes = {"K": options.k, "SLOTS": slots, "ENTRIES": entries, "EXACT": options.exact}
    return plan.add(Launch(kernels.top_k_merge_kernel, rows, merging | sizes, outputs, warps=8))
