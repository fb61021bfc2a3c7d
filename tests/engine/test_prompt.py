import numpy as np

from antiphon.engine.prompt import join_finite


def test_joined_samples_are_finite():
    pieces = [np.array(piece, np.float32) for piece in ([np.nan, 0.25], [np.inf, -np.inf])]
    assert join_finite(np.array([0.5], np.float32), pieces).tolist() == [0.5, 0, 0.25, 1, -1]
    assert np.isnan(pieces[0][0])  # the caller's own are left alone
