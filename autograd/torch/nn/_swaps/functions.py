"""The calls that swap other libraries' functions, in the whole process."""

from .handles import Handle
from .keypoints import LOCATING
from .masks import CROPPING, INDEXING
from .operator import ROI_ALIGN
from .pasting import PASTING


def replace_functions() -> Handle:
    """Make torchvision, detectron2 and mmdetection pool, crop and paste with tricaffe, in this whole process.

    It swaps every call of torchvision's `roi_align`, however that was imported; the cropping of mask targets; the
    pasting of predicted masks; and the locating of keypoints. Results are the library's, up to rounding. A call that
    tricaffe cannot serve, such as a paste that needs a gradient, goes to the library. Only the libraries that are
    already imported are changed. `mmcv.ops.roi_align` is not swapped.

    Returns:
        A handle whose `remove()` undoes the change, and whose `repr` lists it. It is also a context manager.

    Raises:
        ImportError: If none of the three libraries has been imported.

    Examples:
        >>> from torchvision.ops import roi_align
        >>> with tc.nn.replace_functions():
        ...     roi_align(torch.ones(1, 1, 8, 8), [torch.tensor([[1.0, 1, 5, 5]])], 1)
        tensor([[[[1.]]]])
    """
    return Handle("replace_functions", (*ROI_ALIGN, *CROPPING, INDEXING, *PASTING, *LOCATING))


def replace_mask_targets() -> Handle:
    """Swap only the cropping of mask targets, as [`replace_functions`][tricaffe.torch.nn.replace_functions] does.

    The libraries convert whole ground-truth masks to float before they crop them, and ours reads them as they are.

    Returns:
        A handle whose `remove()` undoes the change. It is also a context manager.

    Raises:
        ImportError: If none of torchvision, detectron2 and mmdetection has been imported.

    Examples:
        >>> from torchvision.models.detection import roi_heads
        >>> masks, boxes = torch.ones(1, 8, 8, dtype=torch.uint8), torch.tensor([[1.0, 1, 5, 5]])
        >>> with tc.nn.replace_mask_targets():
        ...     roi_heads.project_masks_on_boxes(masks, boxes, torch.tensor([0]), 1)
        tensor([[[1.]]])
    """
    return Handle("replace_mask_targets", CROPPING)
