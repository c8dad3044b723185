#include "engine/scratch.h"

#include <stdlib.h>

#include "base/scope.h"

struct scratch *scratch_take(struct scratches *scratches)
{
    pthread_mutex_lock(&scratches->lock);
    struct scratch *scratch = scratches->idle;
    if (scratch)
        scratches->idle = scratch->next;
    pthread_mutex_unlock(&scratches->lock);
    if (scratch)
        return scratch;
    scratch = malloc(sizeof *scratch);
    if (!scratch)
        return NULL;
    scratch->coder = coder_new();
    if (scratch->coder)
        return scratch;
    free(scratch);
    return NULL;
}

void scratch_give(struct scratches *scratches, struct scratch *scratch)
{
    if (!scratch)
        return;
    LOCKED(&scratches->lock);
    scratch->next = scratches->idle;
    scratches->idle = scratch;
}

void scratches_free(struct scratches *scratches)
{
    while (scratches->idle) {
        struct scratch *scratch = scratches->idle;
        scratches->idle = scratch->next;
        coder_free(scratch->coder);
        free(scratch);
    }
}
