# `make dist` leaves in build/dist what installs with no compiler and no system library. See docs/building.md.

DIST := $(BUILD)/dist
DIST_WORK := $(BUILD)/dist-work
DIST_NAME = s3ckpt-$(VERSION)-linux-$(shell uname -m)
dist_tree = $(DIST_WORK)/$(DIST_NAME)

.PHONY: dist dist-files
dist:
	@scripts/setup build
	+@bundle=$$(scripts/bundle) && $(MAKE) -s --no-print-directory dist-files BUNDLE="$$bundle"
	@ls -d $(DIST)/*

# The wheel is built from the sdist, which shows that the sdist is whole.
dist-files:
	$(RM) -r $(DIST) $(DIST_WORK)
	tools=$$(scripts/setup python) && unset MAKEFLAGS && \
	    S3CKPT_BUNDLE="$(BUNDLE)" S3CKPT_BUILD="$(abspath $(DIST_WORK))" CC="$(BUNDLE)/bin/cc" CFLAGS=-O2 \
	    LDFLAGS=-Wl,-z,defs,-z,relro,-z,now,-z,noexecstack PKG_CONFIG_PATH= PKG_CONFIG_LIBDIR="$(BUNDLE)/lib/pkgconfig" \
	    $$tools/bin/python -m build --quiet --outdir $(DIST)
	install -D -s $(DIST_WORK)/bin/s3ckpt $(dist_tree)/bin/s3ckpt
	install -D -m 644 tools/s3ckpt.1 $(dist_tree)/share/man/man1/s3ckpt.1
	install -D -m 644 tools/s3ckpt.bash $(dist_tree)/share/bash-completion/completions/s3ckpt
	install -D -m 644 -t $(dist_tree)/share/doc/s3ckpt LICENSE
	cp -r "$(BUNDLE)/licences" $(dist_tree)/share/doc/s3ckpt
	cp -r "$(BUNDLE)/licences" $(DIST)
	tar -czf $(DIST)/$(DIST_NAME).tar.gz --owner=0 --group=0 --sort=name -C $(DIST_WORK) $(DIST_NAME)

# `make aarch64` cross-builds the library, the command and the C tests, in build/aarch64.
.PHONY: aarch64
aarch64:
	+@sysroot=$$(scripts/setup arm64) && libraries=$$sysroot/usr/lib/aarch64-linux-gnu && \
	    PKG_CONFIG_PATH= PKG_CONFIG_LIBDIR=$$libraries/pkgconfig PKG_CONFIG_SYSROOT_DIR=$$sysroot \
	    $(PARALLEL_MAKE) BUILD=$(BUILD)/aarch64 FLAVOUR= WERROR=1 CC="aarch64-linux-gnu-gcc --sysroot=$$sysroot" \
	    $(foreach tool,AR=ar LD=ld OBJCOPY=objcopy,$(subst =,=aarch64-linux-gnu-,$(tool))) \
	    CPPFLAGS="-idirafter $$sysroot/usr/include -idirafter $$sysroot/usr/include/aarch64-linux-gnu" \
	    LDFLAGS="-L$$libraries -Wl,-rpath-link,$$libraries:$$sysroot/lib/aarch64-linux-gnu" test-programs

# Only `make test-full` runs these two suites.
ifeq ($(filter test-full,$(MAKECMDGOALS)),)
SEPARATE_SUITES += dist aarch64
else
CONDA_SUITES += dist
endif
TEST_NEEDS_dist += dist
TEST_NEEDS_aarch64 += aarch64
