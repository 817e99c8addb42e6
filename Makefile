# `make install` fills PREFIX. LuaRocks sets the four folders itself.
PREFIX  ?= /usr/local
LUADIR  ?= $(PREFIX)/share/lua/5.1
LIBDIR  ?= $(PREFIX)/lib/lua/5.1
BINDIR  ?= $(PREFIX)/bin
CONFDIR ?= $(PREFIX)/share/ratelimitly

# Cargo.toml holds the one version number.
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
TARGET  := $(or $(CARGO_TARGET_DIR),target)
# Cargo's profile. What is installed, packed or measured is `release`. The other two are quicker to build.
PROFILE := release
BUILT   := $(TARGET)/$(if $(filter dev test,$(PROFILE)),debug,$(PROFILE))
STAGE   := $(CURDIR)/build/stage
STAGED  := PATH="$(STAGE)/bin:$$PATH:$(CURDIR)/build/bin" RATELIMITLY_PREFIX="$(STAGE)"
TOOLS   := PATH="$$PATH:$(CURDIR)/build/tools/bin"
MODULES := $(shell cd lua && find resty kong apisix -name "*.lua")
GIT_URL ?= file://$(CURDIR)
ROCKS   ?= build/rocks
SCM     := lua-resty-ratelimitly-scm-1.rockspec
# Its floods need the whole machine.
ALONE   := t/http/crowds_spec.lua
SCRIPTS := .ci/run $(wildcard scripts/*)

.PHONY: build install stage optimized demo run test specs packages soak gateways bench lint format rock rockspec clean

build:
	@scripts/need build
	cargo build --profile $(PROFILE) --locked

install: build
	mkdir -p "$(DESTDIR)$(LIBDIR)/resty/ratelimitly" "$(DESTDIR)$(BINDIR)" "$(DESTDIR)$(CONFDIR)"
	for module in $(MODULES); do install -D -m 644 "lua/$$module" "$(DESTDIR)$(LUADIR)/$$module" || exit; done
	sed 's/@VERSION@/$(VERSION)/' lua/resty/ratelimitly/native.lua > "$(DESTDIR)$(LUADIR)/resty/ratelimitly/native.lua"
	install -m 755 "$(BUILT)/libratelimitly_core.so" "$(DESTDIR)$(LIBDIR)/resty/ratelimitly/core.so"
	install -m 755 "$(BUILT)/ratelimitly" "$(DESTDIR)$(BINDIR)/"
	install -m 644 nginx-conf/*.conf deploy/alerts.yml deploy/grafana.json deploy/ratelimitly.service "$(DESTDIR)$(CONFDIR)/"

# The demo, the specs and the benchmark all run an installed copy.
stage: PROFILE := test
stage:
	@rm -rf "$(STAGE)"
	@$(MAKE) --no-print-directory --silent install PREFIX="$(STAGE)" PROFILE=$(PROFILE)

optimized:
	@$(MAKE) --no-print-directory stage PROFILE=release

demo run:
	@$(MAKE) --no-print-directory stage PROFILE=dev
	@scripts/need demo
	@$(STAGED) scripts/demo $@

test:
	@scripts/need build test
	cargo test --workspace --locked
	@$(MAKE) --no-print-directory specs
	$(STAGED) scripts/luajit t/run_inside.lua

# `make specs SPECS=t/http/limits_spec.lua` runs one file; SPECS takes any arguments of busted.
specs: stage
	@scripts/need test
ifndef SPECS
	$(STAGED) scripts/specs $(filter-out $(ALONE),$(wildcard t/http/*_spec.lua))
endif
	$(STAGED) scripts/luajit t/run.lua $(or $(SPECS),$(ALONE) t/command)

# PACKAGES takes any arguments of busted.
packages: stage
	@scripts/need test rock
	$(STAGED) scripts/luajit t/run.lua t/packages $(PACKAGES)

soak: optimized
	@scripts/need test
	$(STAGED) scripts/luajit t/run.lua t/soak

# Needs a real Kong and a real APISIX; docs/architecture.md says how it finds them.
gateways: optimized
	@scripts/need test bench
	REAL_GATEWAYS=1 $(STAGED) scripts/luajit t/run.lua $(or $(SPECS),t/http/plugin*_spec.lua t/gateways)
ifndef SPECS
	REAL_GATEWAYS=1 $(STAGED) scripts/luajit t/gateways/speed.lua
endif

bench: optimized
	@scripts/need test bench
	@$(STAGED) scripts/luajit t/bench/run.lua $(BENCH)

rock:
	@scripts/need build rock
	scripts/rock $(VERSION) $(ROCKS)

# A rockspec that `luarocks install` takes in any folder, and that builds what is committed at GIT_URL.
rockspec:
	@mkdir -p "$(ROCKS)"
	sed 's|^    url = .*|    url = "git+$(GIT_URL)",|; /^-- .luarocks make/d' rockspec/$(SCM) > "$(ROCKS)/$(SCM)"

lint:
	@scripts/need build lint
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --manifest-path fuzz/Cargo.toml --target-dir "$(TARGET)" --no-default-features --locked -- -D warnings
	luacheck --quiet .
	$(TOOLS) stylua --check .
	for folder in lua rust/valkey/lua; do \
	    $(TOOLS) lua-language-server --check $$folder --checklevel Information --logpath build/luals --metapath build/luals/meta || exit; \
	done
	shellcheck $(SCRIPTS)
	$(TOOLS) actionlint

format:
	cargo fmt --all
	cargo fmt --manifest-path fuzz/Cargo.toml
	$(TOOLS) stylua .

clean:
	rm -rf build target
