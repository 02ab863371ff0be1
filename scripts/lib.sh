# Shell functions that the scripts share. Source it from the project's root.

PATH=$PATH:$PWD/.tools/bin

say() { printf '\n== %s\n' "$*" >&2; }

# Installs Debian or Ubuntu packages where that needs no password; fails elsewhere.
apt_install() {
  command -v apt-get >/dev/null || return 1
  root=
  [ "$(id -u)" = 0 ] || root="sudo -n"
  say "Installing $*"
  $root apt-get -qq update && $root env DEBIAN_FRONTEND=noninteractive apt-get -qq install -y "$@" >/dev/null
}

# Puts uv into .tools unless the machine has it.
need_uv() {
  command -v uv >/dev/null && return
  say "Installing uv into .tools"
  python3 -m pip install -q --root-user-action=ignore --target .tools uv ||
    python3 -m pip install -q --target .tools uv ||
    curl -fsSL https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$PWD/.tools/bin sh
  command -v uv >/dev/null || { echo "uv could not be installed; install pip or uv and try again." >&2; return 1; }
}
