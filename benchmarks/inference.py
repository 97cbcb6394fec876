"""The association scan of the examples."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from examples.association_scan import scan_responses, simulate_responses

from .harness import Race, benchmark

LOOP_SHARE = 0.05


@benchmark("Association scan, 20,000 responses, 1,000×25", "statsmodels `OLS` loop", 20)
def association_scan(rng):
    from statsmodels.regression.linear_model import OLS

    X, responses = simulate_responses(rng)
    inputs = jnp.asarray(X), jnp.asarray(responses)
    design = np.column_stack([np.ones(len(X)), X])
    looped = responses[: int(len(responses) * LOOP_SHARE)].astype(float)

    def loop():
        present = zip(looped, ~np.isnan(looped), strict=True)
        return [OLS(y[keep], design[keep]).fit().pvalues[1] for y, keep in present]

    def agree(ours, p_values):
        log_p, status = ours
        assert not status.any()
        assert_allclose(log_p[: len(looped)], np.log(p_values), rtol=1e-4, atol=1e-4)
        use = jax.jit(scan_responses).lower(*inputs).compile().memory_analysis()
        size = (
            use.argument_size_in_bytes
            + use.temp_size_in_bytes
            + use.output_size_in_bytes
        )
        assert size < 2e9
        return f"float32; arrays take {size / 1e9:.2f} GB"

    return Race(functools.partial(scan_responses, *inputs), loop, agree, LOOP_SHARE)
