"""Find a steering vector by gradient descent, with chainprobe's gradients and NumPy alone.

    python examples/optimise_vector.py [MODEL]

The vector is added to the residual stream at one layer and the last token, and is trained to prefer " no" to " yes".
"""

import sys

import numpy as np

import chainprobe
from chainprobe import Edit

PROMPTS = ["Is the sky blue? Answer:", "Do dogs bark? Answer:", "Is snow cold? Answer:", "Can birds fly? Answer:"]
HELD_OUT = ["Is fire hot? Answer:", "Do fish swim? Answer:"]


def margins(
    model: chainprobe.Model, prompts: list[str], site: str, vector: np.ndarray, words: tuple[str, str]
) -> tuple[np.ndarray, np.ndarray]:
    """Each prompt's margin for the first word over the second, and that margin's gradient in the vector."""
    batch, steer = model.batch(), Edit.add(site, -1, vector)
    metrics = [batch.margin(batch.branch(batch.prompt(prompt), steer), *words) for prompt in prompts]
    # The vector is added to the activation, so the two have the same gradient.
    slopes = [batch.gradient(metric, site, -1) for metric in metrics]
    results = model.run(batch)
    return np.array([results[metric] for metric in metrics]), np.concatenate([results[slope] for slope in slopes])


def optimise(model: chainprobe.Model, words: tuple[str, str] = (" no", " yes"), steps: int = 20) -> list[float]:
    """Trains the vector towards a margin of 3. Gives the mean held-out margin before and after."""
    site, vector = f"resid.{model.layers // 2}", np.zeros(model.width, np.float32)
    before = margins(model, HELD_OUT, site, vector, words)[0]
    for _ in range(steps):
        values, slopes = margins(model, PROMPTS, site, vector, words)
        gradient = (values - 3) @ slopes / len(PROMPTS)
        # Dividing by the slopes' size makes each step about a third of the way, whatever the model's scale.
        vector -= 0.3 * gradient / np.square(slopes).sum(1).mean()
    return [before.mean(), margins(model, HELD_OUT, site, vector, words)[0].mean()]


if __name__ == "__main__":
    print(
        "The held-out margin goes from {:.2f} to {:.2f}.".format(
            *optimise(chainprobe.load((sys.argv[1:] or ["gpt2"])[0], quiet=True))
        )
    )
