#!/bin/sh
# Installs this checkout as $PREFIX/bin/llmgw, for `make install`.
# Each release has a folder of its own, and one link switches between them, so a failed upgrade changes nothing.
set -eu
umask 022
cd "$(dirname "$0")/.."
. scripts/tools.sh

[ -z "${DESTDIR:-}" ] || fail "an installed llmgw cannot be moved, so DESTDIR cannot work; set PREFIX"
case $PREFIX in /*) ;; *) fail "PREFIX must be an absolute path, not '$PREFIX'" ;; esac
releases=${PREFIX%/}/lib/llmgw
link=${PREFIX%/}/bin/llmgw
{ mkdir -p "$releases" "${link%/*}" && [ -w "$releases" ] && [ -w "${link%/*}" ]; } 2>/dev/null ||
    fail "cannot write to $PREFIX; run \`sudo make install\`, or choose another PREFIX"
releases=$(cd "$releases" && pwd -P)
exec 9<"$releases"
flock 9

# Ours leads into a release, of this prefix or of a node.
previous=$(readlink "$link") || previous=
case $previous in
"$releases"/*/bin/llmgw | /opt/llmgw/current/bin/llmgw) ;;
*)
    [ ! -e "$link" ] && [ ! -L "$link" ] ||
        fail "$link is not from \`make install\`, so it is not replaced; remove it, or choose another PREFIX"
    ;;
esac

# Built from a copy, or root would leave its files in the checkout.
build=$releases/.build
rm -rf "$build"
mkdir "$build"
trap 'rm -rf "$build"' EXIT
trap 'exit 130' HUP INT TERM
tar -cf "$build/source.tar" --exclude=__pycache__ pyproject.toml README.md $lock llmgw scripts
cd "$build"
tar -xf source.tar --no-same-owner --no-same-permissions
rm source.tar

# The gateway's user sees no home, and root should not run what another user can change.
fit_for_services() {
    "$1" -I - 2>/dev/null <<'END'
import pathlib, sys
program = pathlib.Path(sys.executable).resolve()
paths = [program, *program.parents]
hidden = {"/root", "/home", "/tmp", "/var/tmp"} & set(map(str, paths))
if sys.version_info < (3, 11) or hidden or any(p.stat().st_uid or not p.stat().st_mode & 1 for p in paths):
    sys.exit(1)
print(program)
END
}

base=
for candidate in ${PYTHON:-/usr/bin/python3 $candidates}; do
    base=$(fit_for_services "$candidate") && break
done

digest=$({ echo "$base"; find . -type f -exec sha256sum {} + | LC_ALL=C sort; } | sha256sum | cut -c 1-12)
release=$releases/$digest

# Installs llmgw and the lock's packages for the Python in $1; further arguments go to `uv pip install`.
fill() {
    list_packages "$1"
    # Copied, since links would share their mode and content with files in the caller's cache.
    $uv pip install --link-mode copy --require-hashes -r .venv/packages.txt --python "$@" || fail "$unreachable"
    $uv pip install --link-mode copy --no-deps --no-build-isolation --no-cache . --python "$@"
}

if ! { [ -f "$release/complete" ] && "$release/bin/llmgw" --version >/dev/null 2>&1; }; then
    echo "Installing llmgw from $lock into $release" >&2
    rm -rf "$release"
    bring_uv
    if [ -z "$base" ]; then
        echo "No Python here is one that every user can run, so llmgw brings its own from conda-forge" >&2
        fill $python
        $python scripts/bring_python.py "$release/python"
        base=$release/python/bin/python3
        # It would otherwise trust only its own list of authorities, and not the site's.
        if store=$(system_certificates); then
            ln -sf "$store" "$release/python/ssl/cacert.pem"
        fi
    fi
    $uv venv --no-project --allow-existing --python "$base" "$release"
    fill "$release/bin/python" --compile-bytecode
    chmod -R go+rX,go-w "$release"
    "$release/bin/llmgw" --version >/dev/null
    sync -f "$release"
    touch "$release/complete"
fi

ln -sfn "$release/bin/llmgw" "$link.new"
mv -fT "$link.new" "$link"

# A running server goes on importing from its own release.
for old in "$releases"/????????????; do
    [ "$old" = "$release" ] || [ "$old/bin/llmgw" = "$previous" ] || grep -qsF "$old/" /proc/[0-9]*/maps ||
        rm -rf "$old"
done

# Red Hat's sudo leaves /usr/local/bin out of its path.
name=$link
if [ "$link" = /usr/local/bin/llmgw ]; then
    ln -sT "$link" /usr/bin/llmgw 2>/dev/null || true
    if [ /usr/bin/llmgw -ef "$link" ]; then
        name=llmgw
    else
        echo "/usr/bin/llmgw is taken or cannot be made, so sudo may need the whole path" >&2
    fi
fi
echo "Installed $("$link" --version) as $link. To start the services, or move them to this release:" >&2
echo "  sudo $name server init" >&2
