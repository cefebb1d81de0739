# Every target does its own set-up; see scripts/env.sh.
ENV := . ./scripts/env.sh &&
PREFIX ?= $(HOME)/.local

.PHONY: demo test test-cluster test-python test-packages lint install wheel bench bench-python soak

# Runs a job, kills it midway, resumes it, and compares its answer with an undisturbed run's.
demo:
	@$(ENV) cargo build --locked && examples/demo.sh "$$CARGO_TARGET_DIR/debug/tidegate"

test:
	@$(ENV) tidegate_prepare_tests && cargo test --locked
	@$(MAKE) --no-print-directory test-python

# The part of `test` that runs nodes of a cluster. It prints how long each recovery took.
test-cluster:
	@$(ENV) tidegate_prepare_tests && cargo test --locked --test all cluster:: -- --nocapture

# With the command's features, the package shares the other tests' build. The prebuilt RocksDB needs a newer C++ library
# than the one that pyarrow may load first.
test-python:
	@$(ENV) tidegate_python -r python/tests/requirements.txt && cd python && maturin develop --features tidegate/default && \
		LD_PRELOAD=$$(ls "$$ROCKSDB_LIB_DIR/libstdc++.so.6" 2>/dev/null) pytest -q

# Installs the command, the crate and the wheel outside the checkout, and runs a job with each.
test-packages:
	@export TIDEGATE_ROCKSDB=bundled && $(ENV) tests/packages/run.sh

lint:
	@$(ENV) cargo fmt --all --check && cargo clippy --locked --workspace --all-targets -- -D warnings
	@$(ENV) cargo clippy --locked --all-targets --no-default-features -- -D warnings
	@$(ENV) cd benches/nexmark/dbsp && cargo fmt --check && cargo clippy --locked --all-targets -- -D warnings

install:
	@$(ENV) cargo build --locked --release && mkdir -p "$(PREFIX)/bin" && \
		install "$$CARGO_TARGET_DIR/release/tidegate" "$(PREFIX)/bin" && echo "Installed $(PREFIX)/bin/tidegate"

# A wheel in dist/ that carries RocksDB and OpenSSL. With the command's features it shares the command's build, and the
# linker drops what it does not call.
wheel:
	@export TIDEGATE_ROCKSDB=bundled && $(ENV) tidegate_python 'maturin[patchelf]>=1.9.4,<2' && rm -rf dist && \
		maturin build --release --strip --manifest-path python/Cargo.toml --features tidegate/default --out dist

# The figures of docs/performance.md.
bench: bench-python
	@export TIDEGATE_ROCKSDB=bundled && $(ENV) tidegate_prepare_tests && \
		tidegate_python -r benches/requirements.txt apache-flink-libraries==2.3.0 && benches/run.sh

bench-python: wheel
	@$(ENV) python3 benches/python/compare.py "$$tidegate_cache/peers" dist/*.whl

# The long tests, and the figures of docs/reliability.md.
soak:
	@$(ENV) tests/soak/run.sh
