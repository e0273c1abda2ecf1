"""A user's mistake gives a short message and exit status 2."""

import subprocess
import sys

import pytest
from support import ROOT, STORED_RUN, command


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --config=omnet --config.train.stpes=5", "Did you mean 'train.steps'?"),
        ("train --config=omnet --config.train.steps=many", "must be a valid integer"),
        ("train --config=omnet --config.train=5", "train is a section"),
        ("train --config=omnet --config.data.fold=5", "folds are 0 to 4"),
        ("train --config=omnet --config.tasks.coarse.loss=hl3", "Unknown loss"),
        (
            "train --config=omnet --config.data.patch=(9,9,9) --data={data}",
            "multiples of (8, 8, 8)",
        ),
        ("train --config=omnett", "Did you mean 'omnet'?"),
        ("train --config=omnet:quik", "Did you mean 'quick'?"),
        ("train --config=omnet --dta=x", "Did you mean '--data'?"),
        ("train --config=omnet --data={empty}/nowhere", "does not exist"),
        ("train --config=omnet --data={empty}", "holds no cases"),
        ("train --config=omnet --data={data}/BraTS2021_phantom00", "too few"),
        ("train --config=omnet --data={data} --val_data={data}/BraTS2021_phantom00", "in both"),
        ("predict --run={empty} --data={data} --output={empty}", "not a run directory"),
        ("predict --run={run} --weight=1 --weight=1 --data={data} --output={empty}", "one weight"),
        ("evaluate --predictions={empty} --data={data} --output={empty}", "no prediction"),
        ("predict --run={run} --config.seed=1 --data={data} --output={empty}", "seed is fixed"),
        (
            "predict --run={run} --config.predict.tile=1,9,9 --data={data} --output={empty}",
            "predict.tile is (1, 9, 9)",
        ),
        ("check", "--data"),
        ("trian", "Did you mean 'train'?"),
    ],
)
def test_invalid_arguments_give_a_one_line_message(
    arguments, message, phantoms, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert command(*arguments.format(data=phantoms, empty=tmp_path, run=STORED_RUN).split()) == 2
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("train", "def get_config(preset): pass", "must return a ConfigDict"),
        ("train", "def get_config(preset)", "line 1"),
        ("train", "import absent", "No module named 'absent'"),
        ("train", "def get_config(preset):\n    x = 0\n    1 / x", "line 3: ZeroDivisionError"),
        ("train", "\n\nlimit = int('many')", "line 3: ValueError"),
        ("study", "def get_study(preset): return {}.arms", "AttributeError"),
    ],
)
def test_error_in_a_config_file_gives_a_message(name, source, message, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(source)
    assert command(name, f"--config={tmp_path}/mine.py", f"--workdir={tmp_path}") == 2
    assert message in capsys.readouterr().err


def test_help_and_usage_errors_do_not_import_jax():
    code = (
        "import sys; from brats_jax import cli, __main__ as m;"
        "cli.run_command(m.dispatch_command, []);"
        "cli.run_command(m.dispatch_command, ['train', '--config=omnet', '--config.x=1']);"
        "sys.exit('jax' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).returncode == 0
    )
