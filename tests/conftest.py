import gc

import hypothesis
import hypothesis.strategies
import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

jax.config.update("jax_num_cpu_devices", 8)
# Comparisons between devices need a GPU's matrix multiplications in full float32.
jax.config.update("jax_default_matmul_precision", "highest")

gc.set_threshold(100_000)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def share_compilation_cache(pytestconfig):
    """Compiles each distinct program once, across tests, workers, subprocesses and runs."""
    options = {
        "jax_compilation_cache_dir": str(pytestconfig.cache.mkdir("jax_compilation")),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in options.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))
        compilation_cache.reset_cache()
        yield


@pytest.fixture(scope="session")
def initialize_hypothesis():
    """Makes Hypothesis register its generator before the first `gc.freeze`.

    `register_random` warns unless `gc.get_referrers` finds the generator's owner, and that function
    does not search frozen objects.
    """
    hypothesis.given(hypothesis.strategies.none())(lambda _: None)()


@pytest.fixture(autouse=True)
def freeze_live_objects(initialize_hypothesis):
    """Excludes JAX's growing trace caches from later garbage collections."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def set_optimization_level(request):
    """Disables most compiler optimizations, which cost a short test more time than they save.

    Tests of the numerics and of the compiled program are marked `optimized`, and compile as for
    users. In a module with that marker, `quick` exempts a test.
    """
    markers = {marker.name for marker in request.node.iter_markers()}
    is_quick = "quick" in markers or "optimized" not in markers
    jax.config.update("jax_disable_most_optimizations", is_quick)


@pytest.fixture
def strict():
    """Makes implicit dtype promotion and rank promotion errors."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)
