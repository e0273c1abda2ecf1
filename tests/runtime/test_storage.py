"""Reading JSON and writing CSV."""

import pytest

from brats_jax.errors import UserError
from brats_jax.runtime.storage import MAX_JSON_DEPTH, read_json, write_csv


@pytest.mark.parametrize("depth", [MAX_JSON_DEPTH + 1, 2000, 500_000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_deeply_nested_json_is_refused(depth, opening, closing, tmp_path):
    path = tmp_path / "dataset.json"
    path.write_text(opening * MAX_JSON_DEPTH + "1" + closing * MAX_JSON_DEPTH)
    assert read_json(path)
    path.write_text(opening * depth + "1" + closing * depth)
    with pytest.raises(UserError, match=r"dataset\.json is nested more than 64 levels"):
        read_json(path)


def test_csv_escapes_formulas_in_headers_and_cells(tmp_path):
    write_csv(tmp_path / "a.csv", ["case", "=A1_ml"], [{"case": "@a", "=A1_ml": -0.5}])
    assert (tmp_path / "a.csv").read_bytes() == b"case,'=A1_ml\r\n'@a,-0.500000\r\n"
