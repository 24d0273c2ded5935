import os
import subprocess
import sys

import pytest

from tests.support.places import CHECKOUT


@pytest.mark.parametrize(("ci", "summary"), [("", "2 skipped"), ("true", "1 failed, 1 error")])
def test_a_skip_is_a_failure_only_in_ci(tmp_path, ci, summary):
    (tmp_path / "test_one.py").write_text("import pytest\ndef test_it(): pytest.skip('no such tool')\n")
    (tmp_path / "test_all.py").write_text("import pytest\npytest.importorskip('no_such_module')\n")
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers =\n real\n long\n")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--continue-on-collection-errors", tmp_path],
        cwd=CHECKOUT,
        env=os.environ | {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert summary in done.stdout.splitlines()[-1]
    assert done.returncode == bool(ci)
