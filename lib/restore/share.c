#include "restore/share.h"

#include "restore/fetch.h"

s3ckpt_status restore_shared(s3ckpt_checkpoint *checkpoint, struct read_plan *plan, void *stream,
                             const struct call *call)
{
    return fetch_state(checkpoint, plan, stream, call);
}
