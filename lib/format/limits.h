/* These are the format's limits. Writers refuse to exceed them, and readers treat an excess as damage. */
#ifndef FORMAT_LIMITS_H
#define FORMAT_LIMITS_H

#include "base/size.h"

#define FORMAT_VERSION 1

#define LIMIT_RANKS (1 << 20)
#define LIMIT_ENTRIES (1 << 22)
#define LIMIT_ENTRY_NAME 4096
#define LIMIT_OBJECTS (1 << 20) /* One rank writes at most so many data objects. */
#define LIMIT_ENTRY_BYTES (INT64_C(1) << 60)
#define LIMIT_BASES 63 /* A checkpoint needs at most so many saves, and a chunk has as many differences. */
#define LIMIT_METADATA (64 * KIB)
#define LIMIT_MANIFEST (4 * MIB)
#define LIMIT_FRAME (512 * MIB) /* This bounds a catalog or a part of an index, stored or decoded. */

#endif
