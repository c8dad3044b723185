# `make install` and `make uninstall`, with PREFIX and DESTDIR.

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
VERSION := $(shell sed -n 's/.*define S3CKPT_VERSION "\(.*\)"/\1/p' lib/include/s3ckpt.h)

installed_man = $(DESTDIR)$(DATADIR)/man/man1/s3ckpt.1
installed_completion = $(DESTDIR)$(DATADIR)/bash-completion/completions/s3ckpt
installed_licence = $(DESTDIR)$(DATADIR)/doc/s3ckpt/LICENSE
installed_lib = $(DESTDIR)$(LIBDIR)
# The loader's cache is rebuilt only if it covers LIBDIR, which may be listed under another name.
refresh_loader = $(if $(DESTDIR),,@PATH=$$PATH:/sbin; [ "$$(id -u)" != 0 ] || \
    for folder in $$(ldconfig -NXv 2>/dev/null | sed -n 's|^\(/[^:]*\):.*|\1|p'); do \
        if [ "$$folder" -ef "$(LIBDIR)" ]; then echo ldconfig && exec ldconfig; fi; \
    done)

.PHONY: install uninstall
install: all
	install -D -m 755 $(BUILD)/bin/s3ckpt "$(DESTDIR)$(BINDIR)/s3ckpt"
	install -D -m 644 lib/include/s3ckpt.h "$(DESTDIR)$(INCLUDEDIR)/s3ckpt.h"
	install -D -m 644 $(BUILD)/lib/libs3ckpt.a "$(installed_lib)/libs3ckpt.a"
	install -m 644 $(BUILD)/lib/$(SONAME) "$(installed_lib)/libs3ckpt.so.$(VERSION)"
	ln -sf libs3ckpt.so.$(VERSION) "$(installed_lib)/$(SONAME)"
	ln -sf $(SONAME) "$(installed_lib)/libs3ckpt.so"
	sed -e 's|@PREFIX@|$(PREFIX)|' -e 's|@LIBDIR@|$(LIBDIR)|' -e 's|@INCLUDEDIR@|$(INCLUDEDIR)|' \
	    -e 's|@VERSION@|$(VERSION)|' -e 's|@PACKAGES@|$(PACKAGES)|' lib/s3ckpt.pc.in | \
	    install -D -m 644 /dev/stdin "$(installed_lib)/pkgconfig/s3ckpt.pc"
	install -D -m 644 tools/s3ckpt.1 "$(installed_man)"
	install -D -m 644 tools/s3ckpt.bash "$(installed_completion)"
	install -D -m 644 LICENSE "$(installed_licence)"
	$(refresh_loader)

uninstall:
	$(RM) "$(DESTDIR)$(BINDIR)/s3ckpt" "$(DESTDIR)$(INCLUDEDIR)/s3ckpt.h" "$(installed_man)" \
	    "$(installed_completion)" "$(installed_licence)" \
	    $(foreach file,libs3ckpt.a libs3ckpt.so $(SONAME) libs3ckpt.so.$(VERSION) pkgconfig/s3ckpt.pc,\
	        "$(installed_lib)/$(file)")
	$(refresh_loader)
