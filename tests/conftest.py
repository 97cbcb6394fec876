import gc
import os
from importlib.metadata import version
from pathlib import Path

# The tests' time goes on compiling, not running, so XLA is told not to optimise. Each core
# has a worker already, so cutting a program into parts would only add work.
QUICK_COMPILE = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
if version("jaxlib").startswith("0.9."):
    QUICK_COMPILE += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILE)
os.environ.setdefault("MPLBACKEND", "Agg")
QUICK_ROWS = ("ols", "lasso", "logistic")
# To keep CI short, it leaves these to `make test-all`. Each also has tests of its own answers.
EXHAUSTIVE_ROWS = """
    backward_stepwise cox_cv cox_path elastic_net forward_stagewise glm:groups
    glm:negative_binomial glm:tweedie glm_cv glm_path indicator_regression
    kernel_density_classifier knn_classifier logistic_cv logistic_path mixture_discriminant
    gam:poisson gam:surface kernel_ridge:centers kernel_svm:centers
    best_subset bridge cox forward_stepwise gam lars_path lasso_cv local_logistic pls
    nadaraya_watson naive_bayes qda ridge_path select_bandwidth
""".split()  # noqa: SIM905
# It also leaves out these, which take over ten seconds each, unless they are marked `quick`.
SLOW_TESTS = set(
    Path(__file__).with_name("slow.txt").read_text(encoding="utf-8").split()
)
# These tests are of a mechanism that all fits share, so CI tries only the rows after them.
SAMPLED_TESTS = (
    "test_gradient_of_a_batch_is_the_batch_of_gradients",
    "test_batch_and_gradient_lower_for_cuda",
)
SAMPLED_ROWS = (*QUICK_ROWS, "lasso_path", "lda", "pcr", "knn_regression", "svm")

import jax  # noqa: E402
import pytest  # noqa: E402

jax.config.update("jax_enable_x64", True)
# Tracing makes many small objects, and records a source line for each.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 20, 20)


@pytest.fixture
def x32():
    """JAX's default mode, in which there is no float64."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """The tests' own programs hold memory maps too, and Linux allows only so many."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep tests that share compiled programs on one worker: a file, or a battery row."""
    for item in items:
        row = getattr(item, "callspec", None) and item.callspec.params.get("row")
        item.add_marker(pytest.mark.xdist_group(row.name if row else item.path.stem))
        if f"{item.path.name}::{item.name}" in SLOW_TESTS:
            item.add_marker(pytest.mark.exhaustive)
        if row and row.name in QUICK_ROWS:
            item.add_marker(pytest.mark.quick)
        if row and (
            row.name not in SAMPLED_ROWS
            if item.originalname in SAMPLED_TESTS
            else row.name in EXHAUSTIVE_ROWS
        ):
            item.add_marker(pytest.mark.exhaustive)
