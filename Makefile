# Every target does its own set-up; see scripts/env.sh.
ENV := . ./scripts/env.sh &&
PREFIX ?= $(HOME)/.local

.PHONY: demo test test-cluster lint install bench soak

# Runs a job, kills it midway, resumes it, and compares its answer with an undisturbed run's.
demo:
	@$(ENV) cargo build --locked && examples/demo.sh "$$CARGO_TARGET_DIR/debug/tidegate"

test:
	@$(ENV) tidegate_prepare_tests && cargo test --locked

# The part of `test` that runs nodes of a cluster. It prints how long each recovery took.
test-cluster:
	@$(ENV) tidegate_prepare_tests && cargo test --locked --test all cluster:: -- --nocapture

lint:
	@$(ENV) cargo fmt --all --check && cargo clippy --locked --all-targets -- -D warnings
	@$(ENV) cargo clippy --locked --all-targets --no-default-features -- -D warnings
	@$(ENV) cd benches/nexmark/dbsp && cargo fmt --check && cargo clippy --locked -- -D warnings

install:
	@$(ENV) cargo build --locked --release && mkdir -p "$(PREFIX)/bin" && \
		install "$$CARGO_TARGET_DIR/release/tidegate" "$(PREFIX)/bin" && echo "Installed $(PREFIX)/bin/tidegate"

# The figures of docs/performance.md.
bench:
	@$(ENV) tidegate_prepare_tests && benches/run.sh

# The long tests, and the figures of docs/reliability.md.
soak:
	@$(ENV) tests/soak/run.sh
