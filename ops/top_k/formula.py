"""The formula."""

import math
from collections.abc import Sequence

from ..arrays import Arrays
from ..cosines.products import Products, normalised
from ..primitive import Tensor
from .spec import Options

# A small tile of cosines stays in the cache. But each ends in a merge whose cost grows with k, so its width does too.
WIDTH_PER_K, ROWS = 400, 512
TILE_SHARE, MOST_SHARE = 2, 8  # in `Arrays.entries`: a tile's usual size, and the most of a tile or a chunk of centres


def cosine_top_k(
    xp: Arrays, options: Options, embeddings: Tensor, weight: Tensor, labels: Tensor | None
) -> list[Tensor]:
    products = Products(xp, embeddings, weight, labels, options.sub_centers)

    depth, subs = 1 if xp.traced else weight.shape[1], options.sub_centers
    wanted = max(WIDTH_PER_K * options.k * subs, TILE_SHARE * xp.entries // ROWS)
    centres_at_once = max(min(wanted, MOST_SHARE * xp.entries // depth) // subs, 1) * subs
    rows_at_once = max(min(ROWS, MOST_SHARE * xp.entries // centres_at_once), 1)

    def step(best: tuple[Tensor, ...], first: Tensor, chunk: Tensor) -> tuple[tuple[Tensor, ...], tuple]:
        centres, _ = normalised(xp, xp.cast(chunk, products.real))

        def tile(_: None, __: Tensor, units: Tensor, skipped: Tensor, *kept: Tensor) -> tuple[None, Sequence[Tensor]]:
            return None, products.with_nearest(kept, products.cosines(units, centres)[0], first, skipped, options.exact)

        return tuple(xp.scan(tile, None, [products.units, products.skipped, *best], rows_at_once)[1]), ()

    (cosines, classes), _ = xp.scan(step, products.no_classes(options.k), [weight], centres_at_once)
    if options.exact and labels is not None:
        classes = xp.np.where(products.beyond[:, None], -1, classes)
    return [xp.np.where(classes < 0, math.nan, cosines), classes]
