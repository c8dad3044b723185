/*
 * A chunk's shadow is a copy of its raw bytes from the save before, from which a difference can be made.
 * Shadows take the part of the memory budget that staging leaves. A chunk in which most elements change, as
 * in an optimizer's moments, keeps only a sample, which shows if that ends.
 *
 * A root encodes one incremental save at a time, and each chunk of it has a shadow of its own.
 */
#ifndef SAVE_SHADOWS_H
#define SAVE_SHADOWS_H

#include <stdatomic.h>

#include "base/size.h"
#include "codec/digest.h"

enum { SHADOW_SAMPLES = 64 };

struct shadow {
    uint64_t place; /* This is a hash of the entry, the box and the chunk's position in it. */
    size_t size;
    char *bytes;          /* This is NULL if no copy is kept. */
    struct digest digest; /* It is that of the copy, whether or not its save was committed. */
    bool sampled;
    uint32_t sample[SHADOW_SAMPLES];
};

/* It is empty when zeroed. */
struct shadows {
    ARRAY(struct shadow) all;
    atomic_int_least64_t room; /* Copies may take so many more bytes. */
};

struct save_plan;

/*
 * Gives a shadow to each of the plan's chunks that could be stored as a difference, and frees the others.
 * Copies may then take `budget` bytes in all. If memory runs out, no chunk gets one.
 */
void shadows_assign(struct shadows *shadows, struct save_plan *plan, uint64_t budget);
void shadows_free(struct shadows *shadows);

/* Samples the chunk's new bytes, and returns false if most elements have changed. */
bool shadow_sample(struct shadow *shadow, const void *raw, size_t item_size);
/* Makes the shadow a copy of these bytes if there is room, or with NULL gives up its copy. */
void shadow_set(struct shadows *shadows, struct shadow *shadow, const void *raw, const struct digest *digest);

#endif
