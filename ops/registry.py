"""Every primitive, by name."""

from .keypoints import derivatives as keypoints
from .margin import derivatives as margin
from .margin_loss import derivatives as margin_loss
from .one_hot import derivatives as one_hot
from .paste import derivatives as paste
from .power import derivatives as power
from .roi_align import derivatives as roi_align
from .roi_align_3d import derivatives as roi_align_3d
from .step import derivatives as step
from .tile import derivatives as tile
from .top_k import derivatives as top_k

PRIMITIVES = {
    primitive.name: primitive
    for family in (keypoints, margin, margin_loss, one_hot, paste, power, roi_align, roi_align_3d, step, tile, top_k)
    for primitive in family.PRIMITIVES
}
