import numpy as np
import pytest

from splinterjax.audit.leaks import Leak, audit_leaks, figures
from splinterjax.audit.leaks.table import _standardised

TABLE = np.random.default_rng(0).standard_normal((40, 6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": TABLE[:9]}, "at least 32 rows"),
        ({"table": TABLE[:, :1]}, "from 2 to"),
        ({"table": np.ones((40, 1025))}, "1,024 columns"),
        ({"table": np.full((40, 6), 0.1)}, "not all alike"),
        ({"table": np.ones((40, 6)), "image_shape": (2, 3)}, "not all alike"),
        ({"table": np.outer(TABLE[:, 0], [1, -2, 0]) + 7}, "all on one line"),
        ({"table": np.vstack([TABLE, [np.nan] * 6])}, "Row 40"),
        ({"labels": np.arange(40)}, "into bins"),
        ({"image_shape": (2, 2)}, "of 6 pixels"),
    ],
)
def test_bad_input_is_refused_before_any_scheme_runs(options, message):
    with pytest.raises(ValueError, match=message):
        audit_leaks(**{"table": TABLE} | options, progress=pytest.fail)


def test_a_fill_value_cannot_overflow_the_decoys():
    rows = _standardised(np.vstack([TABLE] * 5 + [[1e30] * 6]), as_images=False)
    assert np.abs(rows).max() ** 2 < np.finfo(np.float32).max / len(rows)
    np.testing.assert_allclose(rows[:-1].std(axis=0), 1, atol=0.05)


def test_pictures_are_drawn_and_labels_stay_text(tmp_path):
    labels = np.array([r"$\oops$", "_b"] * 20)
    figure = figures.plot_classes(TABLE, TABLE, labels)
    figure.savefig(tmp_path / "labels.png")
    assert len(figure.axes[1].get_legend().texts) == 2
    figure = figures.plot_estimates({"row": TABLE, "estimate": -2 * TABLE})
    np.testing.assert_allclose(figure.axes[1].images[0].get_array(), TABLE)


def test_a_count_of_columns_stays_inside_the_picture():
    read = Leak("Lattice", "client", "a removed record", "columns", 11.5, 2, broken=True)
    (axes,) = figures.plot_scores([read]).axes
    assert [line.get_xdata().tolist() for line in axes.lines] == [[11.5 / 12], [], [2 / 12]]
    assert axes.get_yticklabels()[0].get_text().endswith("(÷ 12)")
