"""Launch plans. The classes go by in chunks, so that scratch stays within a fixed budget."""

from collections.abc import Iterator, Sequence

from triton import JITFunction
from triton.language import constexpr

from ..blocks import TYPES
from ..launch import Launch, Machine, Plan, Varying, cdiv, float_parts, needs_wide_offsets, opaque, power_of_two
from ..margin.plan import parameter
from ..margin.spec import Values
from ..primitive import ITEM_SIZE, Array, accumulator
from ..tuning import settings
from . import kernels, row_kernels
from .spec import BackwardOptions, Gradients, Inputs, Options, Results, backward_inputs, operand_type

MOST_SPLITS = 512
FINISH_ENTRIES = 2048


class _Loss:
    """What the launches of one call share."""

    def __init__(self, machine: Machine, options: Options, outputs: Sequence[Array], inputs: Inputs) -> None:
        self.inputs, embeddings, self.weight = inputs, inputs.embeddings, inputs.weight
        self.machine, self.plan = machine, Plan(outputs)
        self.rows, depth = embeddings.shape
        self.classes, self.sub_centers = self.weight.shape[0] // options.sub_centers, options.sub_centers
        self.operand, self.real = (
            operand_type(options.operands, embeddings, self.weight),
            accumulator(embeddings.dtype, self.weight.dtype),
        )
        # In float16 a raw centre's gradient factor, 1/norm, may be out of range.
        direct = self.weight.dtype == self.operand != "float16" and self.weight.strides[1] == 1
        direct &= depth % 16 == 0 and self.weight.strides[0] % 16 == 0
        padded = cdiv(depth, 16) * 16
        self.variant = self.operand if ITEM_SIZE[self.operand] > 2 else "small" if self.rows <= 128 else "large"
        limits = settings(machine, "loss", self.variant)
        self.granule = limits["granule"]
        per_class = (self.rows + (0 if direct else padded)) * ITEM_SIZE[self.operand] * self.sub_centers
        most = min(limits["scratch_bytes"] // max(per_class, 1), limits["most_classes"])
        self.chunk = min(max(most // self.granule, 1), cdiv(self.classes, self.granule)) * self.granule
        self.width = self.chunk * self.sub_centers
        largest = Array((max(self.rows + 256 * MOST_SPLITS, self.width), padded), self.real, (0, 0))
        logit_grads = Array((self.rows, self.width), self.real, (0, 0))
        self.shape = row_kernels.Shape(
            depth,
            padded,
            options.sub_centers,
            self.granule,
            constexpr(options.fallback),  # Triton 3.6 cannot pass a bare string from a tuple on
            options.straight_through,
            smoothed=options.label_smoothing > 0,
            sharded=bool(options.shard_of),
            direct=direct,
            boosted=self.operand == "float16",
            real=TYPES[self.real],
            precision=constexpr(machine.float32_products(machine.allow_tf32)),
            wide=needs_wide_offsets((*inputs, largest, logit_grads)),
        )
        self.problem = row_kernels.Problem(
            opaque(self.rows),
            opaque(self.classes),
            opaque(inputs.labels.strides[0]),
            embeddings.strides,
            self.weight.strides,
            float_parts(options.label_smoothing, self.real),
            float_parts(options.label_smoothing / (*options.shard_of, self.classes)[0], self.real),
        )
        self.values = Values(*map(parameter, inputs.values))
        self.units = self.plan.allocate((self.rows, padded), self.operand)
        self.copies = None if direct else self.plan.allocate((self.width, padded), self.operand)
        self.centres = self.copies or self.weight
        self.targets = self.plan.allocate((self.rows,), "int32")
        self.row_terms = self.plan.allocate((self.rows, 3), self.real)

    def tuned(self, kernel: str) -> dict[str, int]:
        # Beside a copied operand, the centres' gradient holds a wider weight or more factors in its registers.
        copied = kernel == "loss_centres" and not self.shape.direct and ITEM_SIZE[self.operand] == 2
        tuned = settings(self.machine, kernel, "copied" if copied else self.variant)
        if self.sub_centers > 1 and kernel in ("loss_statistics", "loss_logits"):
            tuned["classes"] = min(tuned["classes"], 64)  # the best cosine and its winner take registers too
            if kernel == "loss_logits":
                tuned["rows"] = min(tuned["rows"], 16 * tuned["warps"])
        return tuned

    def launch(
        self,
        kernel: JITFunction,
        programs: int,
        writes: Sequence[Array | None],
        tuned: dict[str, int] | None = None,
        **arguments: object,
    ) -> None:
        """Every kernel takes the problem and the shape, and a tuned one its tile's three sizes."""
        arguments |= {"problem": self.problem, "SHAPE": self.shape}
        warps, stages = 4, 1
        if tuned:
            arguments |= {"ROWS": tuned["rows"], "CLASSES": tuned["classes"], "DEPTH": tuned["depth"]}
            warps, stages = tuned["warps"], tuned["stages"]
        self.plan.add(Launch(kernel, programs, arguments, [x for x in writes if x], warps, stages))

    def chunks(self, length: int) -> Iterator[tuple[kernels.Chunk, int]]:
        """Each chunk, and its class count."""
        for first in range(0, self.classes, length):
            count = min(length, self.classes - first)
            yield kernels.Chunk(Varying(opaque(first)), Varying(opaque(count)), self.width), count

    def prepare(
        self,
        others: Array | None = None,
        divisor: Array | None = None,
        grads: row_kernels.Grads | None = None,
        boost: Array | None = None,
    ) -> None:
        self.launch(
            row_kernels.loss_prepare_kernel,
            self.rows,
            (self.units, self.targets, self.row_terms, boost),
            embeddings=self.inputs.embeddings,
            weight=self.weight,
            labels=self.inputs.labels,
            values=self.values,
            others=others,
            divisor=divisor,
            grads=grads,
            units=self.units,
            targets=self.targets,
            row_terms=self.row_terms,
            boost=boost,
        )

    def normalise(self, chunk: kernels.Chunk, count: int, inverse_norms: Array | None) -> None:
        depth = power_of_two(self.shape.padded_depth, most=512)
        centres = max(4096 // depth // max(ITEM_SIZE[self.weight.dtype] // 4, 1), 1)
        self.launch(
            kernels.loss_norms_kernel,
            cdiv(count * self.sub_centers, centres),
            (inverse_norms, self.copies),
            weight=self.weight,
            inverse_norms=inverse_norms,
            centres=self.copies,
            chunk=chunk,
            CENTRES=centres,
            DEPTH=depth,
        )

    def splits(self, tuned: dict[str, int], programs_per_split: int, tiles: int) -> int:
        """As many as keep every processor busy, and no more."""
        return max(min(tuned["waves"] * self.machine.processors // programs_per_split, tiles, MOST_SPLITS), 1)


def _zeros(outputs: Sequence[Array]) -> Plan:
    plan = Plan(outputs)
    plan.zeroed += outputs
    return plan


def margin_cross_entropy(machine: Machine, options: Options, outputs: Sequence[Array], *arrays: Array) -> Plan:
    out = Results(*outputs)
    if not out.losses.shape[0]:
        return _zeros(outputs)
    loss = _Loss(machine, options, outputs, Inputs(*arrays))
    loss.prepare()

    tuned = loss.tuned("loss_statistics")
    length = loss.classes if loss.shape.direct else loss.chunk
    row_tiles = cdiv(loss.rows, tuned["rows"])
    splits = loss.splits(tuned, row_tiles, cdiv(length, tuned["classes"]))
    make_norms = bool(tuned["fuse"]) and loss.shape.direct and row_tiles == 1
    statistics = loss.plan.allocate((loss.rows, splits, 3), loss.real)
    for chunk, count in loss.chunks(length):
        if not make_norms:
            loss.normalise(chunk, count, out.inverse_norms)
        loss.launch(
            kernels.loss_statistics_kernel,
            row_tiles * splits,
            (statistics, out.inverse_norms if make_norms else None),
            tuned,
            units=loss.units,
            centres=loss.centres,
            inverse_norms=out.inverse_norms,
            targets=loss.targets,
            scale=loss.values.scale,
            statistics=statistics,
            chunk=chunk,
            splits=opaque(splits),
            MAKE_NORMS=make_norms,
        )

    rows = FINISH_ENTRIES // MOST_SPLITS
    loss.launch(
        row_kernels.loss_finish_kernel,
        cdiv(loss.rows, rows),
        (out.losses, out.log_sums, out.others, out.divisor),
        labels=loss.inputs.labels,
        row_terms=loss.row_terms,
        statistics=statistics,
        losses=out.losses,
        log_sums=out.log_sums,
        others=out.others,
        divisor=out.divisor,
        splits=opaque(splits),
        MEAN=options.mean,
        ROWS=rows,
        SPLITS=MOST_SPLITS,
    )
    return loss.plan


def margin_cross_entropy_backward(
    machine: Machine, options: BackwardOptions, outputs: Sequence[Array], *arrays: Array | None
) -> Plan:
    out, (inputs, upstream) = Gradients(*outputs), backward_inputs(arrays)
    if not out.scale.shape[0]:
        return _zeros(outputs)
    loss = _Loss(machine, options.forward, outputs, inputs)
    depth = loss.shape.depth
    logits, centres, embeddings = (loss.tuned(f"loss_{name}") for name in ("logits", "centres", "embeddings"))
    for tuned in (centres, embeddings):
        tuned["depth"] = power_of_two(depth, least=16, most=tuned["depth"])
    row_tiles = cdiv(loss.rows, logits["rows"])
    fused = options.for_weight and bool(logits["fuse"]) and row_tiles == 1 and loss.sub_centers == 1
    separate = options.for_weight and not fused
    per_split = cdiv(loss.rows, embeddings["rows"]) * cdiv(depth, embeddings["depth"])
    splits = loss.splits(embeddings, per_split, cdiv(loss.width, embeddings["classes"]))

    def scratch(wanted: bool, shape: tuple[int, ...], dtype: str = loss.real) -> Array | None:
        return loss.plan.allocate(shape, dtype) if wanted else None

    grads = row_kernels.Grads(*(parameter(x) if x else ((0.0,),) for x in (upstream.grad_loss, upstream.grad_log_sum)))
    boost = scratch(loss.shape.boosted, (1,))
    logit_grads = scratch(options.for_embeddings or separate, (loss.rows, loss.width), loss.operand)
    radials = scratch(separate, (row_tiles, loss.width))
    partial = scratch(options.for_embeddings, (splits, loss.rows, depth))
    label_terms = scratch(options.for_weight, (loss.rows, depth))
    embedding_grad = out.embeddings if options.for_embeddings else None
    value_grads = Values(out.margin, out.cos_margin, out.scale)

    loss.prepare(upstream.others, upstream.divisor, grads, boost)
    for chunk, count in loss.chunks(loss.chunk) if options.for_embeddings or options.for_weight else ():
        if not loss.shape.direct:
            loss.normalise(chunk, count, None)
        # Whole granules, so that the two products below read no scratch that was never written.
        padded = cdiv(count, loss.granule) * loss.granule
        loss.launch(
            kernels.loss_logits_backward_kernel,
            row_tiles * (padded // logits["classes"]),
            (logit_grads, radials, out.weight if fused else None),
            logits,
            units=loss.units,
            centres=loss.centres,
            inverse_norms=upstream.inverse_norms,
            targets=loss.targets,
            row_terms=loss.row_terms,
            scale=loss.values.scale,
            boost=boost,
            weight=loss.weight,
            logit_grads=logit_grads,
            radials=radials,
            weight_grad=out.weight if fused else None,
            chunk=chunk,
            PREFETCH=logits["prefetch"],
        )
        if options.for_embeddings:
            loss.launch(
                kernels.loss_embeddings_backward_kernel,
                per_split * splits,
                (partial,),
                embeddings,
                logit_grads=logit_grads,
                centres=loss.centres,
                partial=partial,
                chunk=chunk,
                splits=opaque(splits),
            )
        if separate:
            loss.launch(
                kernels.loss_centres_backward_kernel,
                padded * loss.sub_centers // centres["classes"] * cdiv(depth, centres["depth"]),
                (out.weight,),
                centres,
                units=loss.units,
                logit_grads=logit_grads,
                radials=radials,
                inverse_norms=upstream.inverse_norms,
                scale=loss.values.scale,
                boost=boost,
                weight=loss.weight,
                weight_grad=out.weight,
                chunk=chunk,
                row_tiles=opaque(row_tiles),
            )
    loss.launch(
        row_kernels.loss_rows_backward_kernel,
        loss.rows,
        (partial, embedding_grad, *value_grads, loss.targets, label_terms),
        embeddings=inputs.embeddings,
        weight=loss.weight,
        labels=inputs.labels,
        values=loss.values,
        others=upstream.others,
        divisor=upstream.divisor,
        grads=grads,
        boost=boost,
        partial=partial,
        embedding_grad=embedding_grad,
        value_grads=value_grads,
        targets=loss.targets,
        label_terms=label_terms,
        splits=opaque(splits),
    )
    if options.for_weight:
        loss.launch(
            row_kernels.loss_labels_backward_kernel,
            loss.rows,
            (out.weight,),
            targets=loss.targets,
            label_terms=label_terms,
            weight_grad=out.weight,
        )
    return loss.plan
