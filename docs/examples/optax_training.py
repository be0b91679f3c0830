"""Train on scikit-learn's digits with JAX and Optax: RoIAlign crops, then the fused ArcFace loss with a rising margin.

python docs/examples/optax_training.py [--quick]    (needs optax, scikit-learn and tqdm)
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from tqdm import tqdm

import tricaffe.jax as tj

Params = dict[str, jax.Array]
BATCH, BINS, CHANNELS, EMBEDDING, HELD_OUT = 64, 4, 16, 32, 360
OPTIMIZER = optax.adam(1e-2)


def embed(params: Params, images: jax.Array, corners: jax.Array) -> jax.Array:
    """`images` is [N, 8, 8, 1], and `corners` is [N, 4]: one box on each."""
    maps = jax.lax.conv_general_dilated(
        images, params["filters"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    boxes = jnp.column_stack([jnp.arange(len(images)), corners])
    crops = tj.roi_align(jax.nn.relu(maps), boxes, BINS, sampling_ratio=2, aligned=True)
    return crops.reshape(len(images), -1) @ params["projection"]


@jax.jit
def train_step(
    params: Params, state: optax.OptState, images: jax.Array, corners: jax.Array, labels: jax.Array, margin: jax.Array
) -> tuple[Params, optax.OptState, jax.Array]:
    def loss_of(params: Params) -> jax.Array:
        return tj.margin_cross_entropy(embed(params, images, corners), params["centres"], labels, margin, scale=16.0)

    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="train briefly")
    steps = 80 if parser.parse_args().quick else 500

    random, data = np.random.default_rng(0), load_digits()
    images, labels = (data.images[..., None] / 16).astype(np.float32), data.target
    held_out, training = np.split(random.permutation(len(images)), [HELD_OUT])
    shapes = {
        "filters": (3, 3, 1, CHANNELS),
        "projection": (BINS * BINS * CHANNELS, EMBEDDING),
        "centres": (10, EMBEDDING),
    }
    params = {name: jnp.asarray(random.normal(0, 0.1, shape), jnp.float32) for name, shape in shapes.items()}
    state, whole = OPTIMIZER.init(params), np.array([0, 0, 8, 8], np.float32)
    margin = optax.linear_schedule(0.0, 0.4, steps // 2)  # traced, so a new value compiles nothing

    for step in (bar := tqdm(range(steps), desc="training")):
        batch = random.choice(training, BATCH, replace=False)
        corners = whole + random.uniform(-0.5, 0.5, (BATCH, 4)).astype(np.float32)  # jitter, as augmentation
        params, state, loss = train_step(params, state, images[batch], corners, labels[batch], margin(step))
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)

    embeddings = embed(params, jnp.asarray(images[held_out]), jnp.tile(whole, (HELD_OUT, 1)))
    centres = params["centres"] / jnp.linalg.norm(params["centres"], axis=1, keepdims=True)
    print(f"Held-out accuracy: {jnp.mean((embeddings @ centres.T).argmax(1) == labels[held_out]):.1%}")


if __name__ == "__main__":
    main()
