# Sourced by the scripts beside it: installs the project into .venv-X.Y, and activates that.
# PYTHON selects the interpreter. No other environment is changed, not even an existing .venv.
pushd "$(dirname "${BASH_SOURCE[0]}")/.." >/dev/null
venv_directory=$("${PYTHON:-python3}" -c '
import sys
version = "{}.{}".format(*sys.version_info)
if sys.version_info < (3, 14):
    sys.exit("Python 3.14 or later is required, got " + version + ". Set PYTHON=python3.14.")
print(".venv-" + version)')
if ! cmp -s setup.py "$venv_directory/installed_setup.py"; then
    echo "Installing into $venv_directory, which takes a few minutes." >&2
    "${PYTHON:-python3}" -m venv "$venv_directory"
    "$venv_directory/bin/python" -m pip install -qq --disable-pip-version-check --editable '.[test]'
    cp setup.py "$venv_directory/installed_setup.py"
fi
export PATH="$PWD/$venv_directory/bin:$PATH"
popd >/dev/null
