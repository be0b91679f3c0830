"""One drawn call of a public function. Its repr is Python, so a failure can be pasted."""

import torch


class Call:
    """`arguments` go to the function `name` by keyword. The tensors that require a gradient get one.

    In an `exact` call, rounding decides nothing: which side of an edge a sample is on, say, or which of two equal
    cosines wins. Only there can a result that lies on an edge be held against the reference.
    """

    def __init__(self, name, exact=False, **arguments):
        self.name, self.exact, self.arguments = name, exact, arguments
        tensors = {
            f"{key}[{i}]" if isinstance(value, list) else key: x
            for key, value in arguments.items()
            for i, x in enumerate(value if isinstance(value, list) else [value])
            if isinstance(x, torch.Tensor)
        }
        self.leaves = {key: x for key, x in tensors.items() if x.requires_grad}
        self.tensors = self.leaves | tensors
        self.dtype = next(iter(tensors.values())).dtype

    def given(self, *tensors):
        """The arguments, with these arrays in place of the first of `self.tensors`."""
        new = dict(zip(self.tensors, tensors, strict=False))
        return {
            key: [new.get(f"{key}[{i}]", x) for i, x in enumerate(old)] if isinstance(old, list) else new.get(key, old)
            for key, old in self.arguments.items()
        }

    def __call__(self, api, *tensors):
        return getattr(api, self.name)(**self.given(*tensors))

    def named(self, results):
        """The outputs and then the gradients, by name."""
        outputs = ["out", *[f"out[{i}]" for i in range(1, len(results) - len(self.leaves))]]
        return dict(zip([*outputs, *self.leaves], results, strict=True))

    def replaced(self, **arguments):
        return Call(self.name, self.exact, **self.arguments | arguments)

    def mapped(self, function):
        """With `function(name, tensor)` in place of each tensor."""
        tensors = [function(key, x.detach()).requires_grad_(x.requires_grad) for key, x in self.tensors.items()]
        return Call(self.name, self.exact, **self.given(*tensors))

    def without_gradients(self):
        return Call(self.name, self.exact, **self.given(*[x.detach() for x in self.leaves.values()]))

    def direction(self, key, seed=0):
        """A fixed random direction for one tensor. Labels and a box's image number stay where they are."""
        x, generator = self.tensors[key], torch.Generator().manual_seed(100 * seed + [*self.tensors].index(key))
        draw = torch.rand(x.shape, dtype=torch.float64, generator=generator) - 0.5
        draw = (draw + draw.sign() / 2) * (key not in ("labels", "levels", "exclude"))
        return draw.index_fill(1, torch.tensor(0), 0) if key in ("boxes", "rois") else draw

    def moved(self, step, seed=0):
        """In float64, with every number moved by about `step` of its size."""
        return self.mapped(
            lambda key, x: x + step * (x.abs() + 1) * self.direction(key, seed) if x.is_floating_point() else x
        )

    def __repr__(self):
        def text(x):
            if isinstance(x, list):
                return f"[{', '.join(map(text, x))}]"
            if not isinstance(x, torch.Tensor):
                return repr(x)
            values = f"tensor({x.tolist()}, " if x.numel() else f"torch.zeros({[*x.shape]}, "
            return f"{values}dtype={x.dtype}{', requires_grad=True' * x.requires_grad})"

        arguments = ", ".join(f"{key}={text(x)}" for key, x in self.arguments.items())
        return f"Call({self.name!r}, exact={self.exact}, {arguments})"
