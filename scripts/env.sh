# shellcheck shell=sh
# Prepares a build. Source it before cargo; `make` does.
#
# It checks the tools, links a prebuilt RocksDB if one can be had, and keeps build output in the user's
# cache, so that every checkout shares the compiled dependencies. TIDEGATE_ROCKSDB=bundled skips the prebuilt one.

tidegate_cache=${XDG_CACHE_HOME:-$HOME/.cache}/tidegate

tidegate_has() {
  command -v "$1" >/dev/null 2>&1
}

# Installs Debian packages, if that needs no password.
tidegate_apt() {
  tidegate_has apt-get || return 1
  tidegate_sudo=$([ "$(id -u)" = 0 ] || echo sudo -n)
  $tidegate_sudo apt-get update -qq >&2 &&
    $tidegate_sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2
}

# Installs a conda-forge package in a folder of the cache.
tidegate_conda() {
  for tidegate_tool in micromamba mamba conda; do
    tidegate_has "$tidegate_tool" || continue
    "$tidegate_tool" create -y -q -p "$tidegate_cache/$1" -c conda-forge --override-channels "$2" >&2
    return
  done
  return 1
}

tidegate_missing() {
  echo "error: $1" >&2
  return 1
}

tidegate_has_libclang() {
  [ -n "${LIBCLANG_PATH:-}" ] || [ "$(uname)" = Darwin ] ||
    PATH=$PATH:/sbin ldconfig -p 2>/dev/null | grep -q 'libclang[-.][0-9s]'
}

tidegate_prepare() {
  tidegate_has cargo ||
    tidegate_missing "Rust is missing. Install version 1.95 or later, for example with rustup." || return
  tidegate_has c++ || tidegate_apt g++ ||
    tidegate_missing "a C++ compiler is missing. Install g++ or clang." || return
  tidegate_has_libclang || tidegate_apt libclang-dev ||
    tidegate_missing "libclang is missing. Install libclang-dev (Debian, Ubuntu) or clang-devel (Fedora), or set LIBCLANG_PATH." || return
  [ "$(uname)" = Darwin ] || [ -n "${OPENSSL_DIR:-}" ] || pkg-config --exists openssl zlib 2>/dev/null ||
    tidegate_apt pkg-config libssl-dev zlib1g-dev ||
    tidegate_missing "the headers of OpenSSL or zlib are missing. Install pkg-config, libssl-dev and zlib1g-dev (Fedora: openssl-devel, zlib-devel)." || return
  export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$tidegate_cache/target}"

  [ "${TIDEGATE_ROCKSDB:-}" != bundled ] || return 0
  # The version must be the one that the `rocksdb` crate bundles.
  if [ -z "${ROCKSDB_LIB_DIR:-}" ] && [ "$(uname)" = Linux ]; then
    if [ -e "$tidegate_cache/rocksdb/lib/librocksdb.so" ] || tidegate_conda rocksdb 'rocksdb=11.8.1=*default*'; then
      export ROCKSDB_LIB_DIR="$tidegate_cache/rocksdb/lib"
    fi
  fi
  if [ -z "${ROCKSDB_LIB_DIR:-}" ]; then
    echo "note: with no prebuilt RocksDB (micromamba or conda can fetch one), the first build compiles it, which takes about 20 minutes on two cores." >&2
    return 0
  fi
  tidegate_rpath="-C link-arg=-Wl,-rpath,$ROCKSDB_LIB_DIR"
  case ${RUSTFLAGS:-} in
    *"$tidegate_rpath"*) ;;
    *) export RUSTFLAGS="${RUSTFLAGS:+$RUSTFLAGS }$tidegate_rpath" ;;
  esac
  export RUSTDOCFLAGS="$RUSTFLAGS"
}

# The tests start real servers: Prometheus, Kafka, PostgreSQL, etcd, and SeaweedFS for S3.
tidegate_prepare_tests() {
  { tidegate_has prometheus && tidegate_has promtool && tidegate_has curl; } || tidegate_apt prometheus curl ||
    tidegate_missing "the tests need prometheus, promtool and curl on the PATH. Install the packages prometheus and curl." || return
  { tidegate_has java && tidegate_has mvn && tidegate_has openssl; } || tidegate_apt default-jre-headless maven openssl ||
    tidegate_missing "the tests need Java 17, Maven and openssl. Install the packages default-jre-headless, maven and openssl." || return
  scripts/kafka.sh --classpath >/dev/null || return
  tidegate_has initdb || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || tidegate_apt postgresql ||
    tidegate_missing "the tests need PostgreSQL's initdb on the PATH. Install the package postgresql." || return
  for tidegate_folder in /usr/lib/postgresql/*/bin; do
    PATH=$PATH:$tidegate_folder
  done
  PATH=$PATH:$tidegate_cache/etcd/bin:$tidegate_cache/seaweedfs/bin
  tidegate_has etcd || tidegate_conda etcd etcd ||
    tidegate_missing "the tests need etcd 3.4 or later on the PATH. Install it, or micromamba, which can fetch it." || return
  tidegate_has weed || tidegate_conda seaweedfs 'seaweedfs=4' ||
    tidegate_missing "the tests need weed, of SeaweedFS 4, on the PATH. Install it, or micromamba, which can fetch it."
}

# Enters the project's own Python environment, and installs there what pip's arguments name.
tidegate_python() {
  [ -x "$tidegate_cache/python/bin/pip" ] || python3 -m venv "$tidegate_cache/python" ||
    { tidegate_apt python3-venv && python3 -m venv "$tidegate_cache/python"; } ||
    tidegate_missing "Python 3.11 or later is missing, or its venv module. Install the package python3-venv." || return
  export VIRTUAL_ENV="$tidegate_cache/python" PATH="$tidegate_cache/python/bin:$PATH"
  pip install -q --disable-pip-version-check "$@"
}

tidegate_prepare
