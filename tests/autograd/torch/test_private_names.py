"""PyTorch's private names stand in one file, and tricaffe outlives the loss of any of them."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support.pages import ROOT
from tricaffe.torch import _derivatives, _private

pytestmark = pytest.mark.oldest

FORWARD_MODE = {
    "_SingleLevelFunction",
    "_functorch",
    "_C",
    "_is_fwd_grad_enabled",
    "_set_fwd_grad_enabled",
    "_AutoDispatchBelowAutograd",
    "_after_autograd_keyset",
}
OTHERS = {"_get_backend", "_device_types", "_timeout", "_apply", "_load_from_state_dict"}
OTHERS |= {"_make_subclass", "_coalesced_", "_version", "_indices"}
OTHERS |= {"_make_wrapper_subclass", "_set_storage_data_ptr_access_error_msg", "_cdata", "_schema"}
OTHERS |= {"_autograd", "_get_current_graph_task_keep_graph"}
OTHERS |= {"_dispatch_has_kernel_for_dispatch_key", "_python_dispatch", "_sleep"}
OTHERS |= {"_get_sequence_number_for_group", "_base"}
NAMED_TUPLES = {"_asdict", "_fields", "_field_defaults", "_make", "_replace"}


def _private_names(path):
    """Those that a file uses, and those that it binds. A method that overrides one of Module's is a use."""
    used, bound = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Attribute, ast.Name)):
            name = getattr(node, "attr", None) or node.id
            (bound if isinstance(node.ctx, ast.Store) else used if isinstance(node, ast.Attribute) else set()).add(name)
        elif isinstance(node, ast.FunctionDef):
            (used if hasattr(_private.torch.nn.Module, node.name) else bound).add(node.name)
        elif isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            used |= set(re.findall(r"\w+", ast.unparse(node))) if "tricaffe" not in ast.unparse(node) else set()
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("_find", "getattr", "hasattr"):
            used |= {
                word for x in node.args if isinstance(x, ast.Constant) for word in re.findall(r"\w+", str(x.value))
            }
    return {name for name in used if re.fullmatch(r"_[A-Za-z]\w*", name)}, bound


def test_the_private_names_are_these_and_stand_in_one_file():
    paths = [path for folder in ("torch", "_tune", "_check") for path in (ROOT / "autograd" / folder).rglob("*.py")]
    files = {str(path.relative_to(ROOT / "autograd")): _private_names(path) for path in paths}
    assert not [path for path in paths if "unittest" in path.read_text()]
    ours = NAMED_TUPLES.union(*(bound for _, bound in files.values()))
    foreign = {name: used - ours for name, (used, _) in files.items() if used - ours}
    assert foreign == {"torch/_private.py": FORWARD_MODE | OTHERS}
    assert _derivatives.HAS_FORWARD_MODE


# PyTorch itself still needs the name, so it is hidden only while tricaffe is imported.
WITHOUT = """
import sys, warnings, pytest, torch

hidden = torch._C._is_fwd_grad_enabled
del torch._C._is_fwd_grad_enabled
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import tricaffe.torch as tc
torch._C._is_fwd_grad_enabled = hidden
assert ["no forward-mode" in str(x.message) for x in caught].count(True) == 1

x, dual = torch.ones(2, 2), torch.autograd.forward_ad
def through_a_list(x):
    return tc.roi_align(x[None, None], torch.tensor([[0.0, 0, 0, 1, 1]]), 1).sum()
def with_duals(function):
    with dual.dual_level():
        function(dual.make_dual(x, x))
for function in (lambda x: tc.power(x, 3.0).sum(), through_a_list, lambda x: torch.ops.tricaffe.tile(x, 2, 0).sum()):
    for forward_mode in (
        lambda: with_duals(function),
        lambda: torch.func.jvp(function, (x,), (x,)),
        lambda: torch.func.hessian(function)(x),
        lambda: torch.compile(lambda x: torch.func.jvp(function, (x,), (x,)), backend="aot_eager")(x),
    ):
        with pytest.raises(RuntimeError, match="no forward-mode|functorch transforms"):
            forward_mode()
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "tests/autograd/torch/test_transforms.py", "-k", sys.argv[1]]))
"""


@pytest.mark.slow
def test_without_a_private_name_only_forward_mode_raises():
    cases = "(one_hot or angular_margin or caffe_max or multiscale or loss_options)"
    tests = f"func_grad or double_backward or (vmap_over_each and {cases}) or (dynamic_shapes and {cases})"
    result = subprocess.run([sys.executable, "-c", WITHOUT, tests], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-3000:]


def test_a_missing_name_is_none_and_the_sharded_heads_timeout_has_a_default():
    assert _private._find("torch._gone:name") is _private._find("torch:_gone") is None
    assert _private.timeout_of(object()).total_seconds() > 0
