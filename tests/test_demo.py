import pytest
from numpy.testing import assert_allclose

from examples import demo


@pytest.mark.usefixtures("x32")
def test_demo_finds_what_it_claims(tmp_path):
    boot, peer_samples, history, accuracy = demo.main(400, 30, tmp_path / "demo.png")
    assert boot.n_failed == 0
    # Two sets of 400 resamples differ by about 5% in a well-determined standard error.
    assert_allclose(boot.std_error[2], peer_samples[:, 2].std(), rtol=0.2)
    assert history[-1, 0] < history[0, 0]
    assert accuracy > 0.95
    assert (tmp_path / "demo.png").stat().st_size > 0
