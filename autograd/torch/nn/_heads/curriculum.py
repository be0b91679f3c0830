"""CurricularFace's `t`.

Activation checkpointing repeats a call during backward. The repeat must not move `t`, and needs the value that the call
itself used, although later calls may have moved it. So a head keeps a signature of each of its last calls. A repeat
that fits two of them raises.
"""

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from ..._framework import is_portable, scalar_type
from ..._private import backward_keeps_graph, is_exporting

RATE = 0.01  # the share of `t` that each batch replaces
REMEMBERED_CALLS = 256
SIGNATURE, USED, DONE = slice(0, 4), 4, 5  # a call is done once a backward has repeated it and freed its graph
ROUNDING, APART = 0.01, 8  # a repeat may round otherwise, but must be that many times nearer than any other call
_UNKNOWN = (
    "activation checkpointing repeated a call of a curricular head that cannot be told from {}, so its t is not known. "
    "Leave the head out of the checkpoint, or make any further call on the same batch in eval mode"
)


def no_calls(device: torch.device) -> Tensor:
    """A row for each call, the latest first."""
    with torch.inference_mode(False):
        return torch.full((REMEMBERED_CALLS, 6), torch.inf, device=device, dtype=scalar_type(device))


def advance(t: Tensor, calls: Tensor, label_cosines: Tensor, labels: Tensor) -> Tensor:
    """Move `t` towards the mean of the cosines whose `labels` are not negative, and return the value for this call."""
    cosines = torch.where(counted := labels >= 0, label_cosines, 0)
    mean = (cosines.sum() / counted.sum()).to(t.dtype)
    stateless = is_exporting() or torch.jit.is_tracing()
    if is_portable() and (stateless or torch.compiler.is_compiling()):
        t.view(1).copy_(moved := _moved(t, mean))  # compiled, PyTorch 2.11 drops a write to a 0-d float64 tensor
        return moved
    if stateless:
        return torch.ops.tricaffe.curriculum(t, mean, 0)
    finite, places = cosines.nan_to_num(0, 0, 0), torch.arange(1, len(labels) + 1, device=labels.device)
    terms = finite, finite * places.sin(), finite * (2 * places).sin(), torch.where(counted, labels + 1, 0).sin()
    signature = torch.stack([x.sum().to(t.dtype) for x in terms]) / counted.sum().clamp(min=1)
    return (_remembered if is_portable() else torch.ops.tricaffe.remembered_curriculum)(t, calls, mean, signature)


def _moved(t: Tensor, mean: Tensor) -> Tensor:
    return torch.where(mean.isfinite(), torch.lerp(t, mean, RATE), t)


def _stateless(t: Tensor, mean: Tensor, head: int) -> Tensor:
    """For exported and traced graphs. Stored ones pass a `head`, which means nothing now."""
    if ModuleTracker().is_bw:
        raise RuntimeError(_UNKNOWN.format("others, since an exported graph remembers none"))
    return t.copy_(_moved(t, mean)).clone()


def _remembered(t: Tensor, calls: Tensor, mean: Tensor, signature: Tensor) -> Tensor:
    """As an op, this runs at each call of compiled code too."""
    if not ModuleTracker().is_bw:
        moved = _moved(t, mean)
        call = torch.cat([signature, moved[None], moved.new_zeros(1)]).to(calls)
        calls.copy_(torch.cat([call[None], calls[:-1]]))
        t.copy_(moved)
        return moved
    known, signature = calls.cpu(), signature.cpu()
    if not signature.any():  # no row counts, so neither does t
        return t.clone()
    gaps, waiting = (known[:, SIGNATURE] - signature).abs().amax(1), known[:, DONE] == 0
    nearest = gaps == gaps.min()
    found = int((nearest.int() + (nearest & waiting)).argmax())
    if not gaps[found] <= ROUNDING:
        raise RuntimeError(_UNKNOWN.format(f"the others, since it is none of its last {REMEMBERED_CALLS}"))
    if (waiting & (gaps <= APART * gaps[found]) & (known[:, USED] != known[found, USED])).any():
        raise RuntimeError(_UNKNOWN.format("another call on the same batch"))
    calls[found, DONE] = not backward_keeps_graph()
    return calls[found, USED].to(t, copy=True)


_LIBRARY = torch.library.Library("tricaffe", "FRAGMENT")
for _head, _kernel in (
    ("curriculum(Tensor(a!) t, Tensor mean, int head)", _stateless),
    ("remembered_curriculum(Tensor(a!) t, Tensor(b!) calls, Tensor mean, Tensor signature)", _remembered),
):
    _name = _LIBRARY.define(f"{_head} -> Tensor", tags=(torch.Tag.cudagraph_unsafe,))
    _LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tricaffe::{_name}", lambda t, *_: t.new_empty(()), lib=_LIBRARY)
