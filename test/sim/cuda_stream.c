/* The simulated driver: streams, events, graphs, and the choice of what runs when. */
#include <stdlib.h>
#include <string.h>

#include "test/sim/internal.h"

/* A graph is its own executable form. None is ever freed. */
struct CUgraph_st {
    CUgraph next;
    struct work *first, *last;
};

struct CUstream_st {
    CUstream next, next_ever;
    CUcontext context;
    bool blocking, destroyed, capturing, capture_spoilt;
    uint64_t eagerness; /* the chance in 100 that its next work runs unasked, after any call */
    uint64_t added, finished;
    struct work *first, *last;
    double clock;
    CUgraph graph; /* of the last capture */
};

struct CUevent_st {
    CUcontext context;
    CUstream stream; /* NULL until it is recorded */
    uint64_t count;
    double clock;
};

/* Events and queued waits outlive a stream, so none is ever freed. `streams` lists those that still matter.
 */
static CUstream streams, streams_ever;
static CUgraph graphs;

static uint64_t draw_eagerness(void)
{
    static const uint64_t choices[] = {0, 0, 5, 50, 100, 100};
    return choices[draw(sizeof choices / sizeof *choices)];
}

static CUstream stream_new(bool blocking)
{
    CUstream stream = allocate(sizeof *stream);
    *stream = (struct CUstream_st){.next = streams,
                                   .next_ever = streams_ever,
                                   .context = context_current(),
                                   .blocking = blocking,
                                   .eagerness = draw_eagerness()};
    return streams = streams_ever = stream;
}

CUstream stream_resolve(CUstream handle)
{
    CUcontext context = context_current();
    if ((uintptr_t)handle > 2 && !handle->destroyed)
        return handle;
    if ((uintptr_t)handle > 2 || !context) {
        sim_violation("a destroyed stream is used, or a default stream without a context");
        return NULL;
    }
    if (!context->legacy)
        context->legacy = stream_new(false);
    return context->legacy;
}

static void append(CUstream stream, struct work *work)
{
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    stream->added++;
    stream->clock = (work->not_before > stream->clock ? work->not_before : stream->clock) + work->seconds;
    sim.queued_bytes += work->bytes;
    if (sim.queued_bytes > sim.counts.most_queued_bytes)
        sim.counts.most_queued_bytes = sim.queued_bytes;
}

static struct work *wait_new(CUstream awaited, uint64_t count, double clock)
{
    struct work *work = allocate(sizeof *work);
    *work = (struct work){.awaited = awaited, .awaited_count = count, .not_before = clock};
    return work;
}

/* The default stream and the blocking streams of its context wait for one another. */
static bool are_coupled(CUstream a, CUstream b)
{
    return a->context == b->context &&
           ((a->blocking && b == b->context->legacy) || (b->blocking && a == a->context->legacy));
}

/* Runs the stream's next work if it can. With `pull`, it may instead run something that this work waits for.
 */
static bool step(CUstream stream, bool pull)
{
    while (pull && stream->first && stream->first->awaited &&
           stream->first->awaited->finished < stream->first->awaited_count)
        stream = stream->first->awaited;
    struct work *work = stream->first;
    if (!work || sim.hung || (work->awaited && work->awaited->finished < work->awaited_count))
        return false;
    if (work->step && !sim.dead && !work->step(work))
        return false;
    stream->first = work->next;
    stream->finished++;
    sim.queued_bytes -= work->bytes;
    free(work);
    return true;
}

/* Graphs hold kernels. Whatever else the trainer captures is dropped. */
static CUresult capture(CUgraph graph, struct work *work)
{
    if (!call_is_trainers()) {
        free(work);
        return violate(CUDA_ERROR_INVALID_VALUE, "the library adds work to a graph under capture");
    }
    if (work->size)
        graph->last = *(graph->first ? &graph->last->next : &graph->first) = work;
    else
        free(work);
    return CUDA_SUCCESS;
}

CUresult stream_add(CUstream stream, struct work *work)
{
    if (!stream) {
        free(work);
        return CUDA_ERROR_INVALID_HANDLE;
    }
    if (stream->capturing)
        return capture(stream->graph, work);
    if (!call_is_trainers()) {
        sim.counts.operations++;
        sim.counts.full_queue_waits += stream->added - stream->finished >= SIM_QUEUE_LIMIT;
    }
    while (stream->added - stream->finished >= SIM_QUEUE_LIMIT)
        if (!step(stream, true))
            call_yield();
    for (CUstream other = streams; other; other = other->next)
        if (other->first && are_coupled(stream, other))
            append(stream, wait_new(other, other->added, other->clock));
    append(stream, work);
    return CUDA_SUCCESS;
}

void stream_finish(CUstream stream)
{
    for (uint64_t count = stream->added; stream->finished < count;)
        if (!step(stream, true))
            call_yield();
}

void streams_finish(void)
{
    for (CUstream stream = streams_ever; stream; stream = stream->next_ever)
        stream_finish(stream);
}

void streams_advance(void)
{
    for (CUstream *link = &streams; *link;) {
        CUstream stream = *link;
        while (stream->first && (sim.dead || (!sim.held && draw(100) < stream->eagerness)) &&
               step(stream, sim.dead))
            continue;
        if (stream->destroyed && !stream->first)
            *link = stream->next;
        else
            link = &stream->next;
    }
}

void streams_reschedule(void)
{
    for (CUstream stream = streams; stream; stream = stream->next)
        stream->eagerness = draw_eagerness();
}

bool streams_touch(const void *start, size_t size)
{
    for (CUstream stream = streams; stream && !sim.dead; stream = stream->next)
        for (const struct work *work = stream->first; work; work = work->next)
            for (int i = 0; i < 2; i++)
                if ((uintptr_t)work->touches[i] - (uintptr_t)start < size)
                    return true;
    return false;
}

CUresult streams_check_capture(void)
{
    for (CUstream stream = streams; stream && !thread_is_relaxed(); stream = stream->next)
        if (stream->capturing) {
            stream->capture_spoilt = true;
            return violate((CUresult)CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a call spoils a graph capture");
        }
    return CUDA_SUCCESS;
}

/* Half of the queries see the work through; the others only help it along. */
static CUresult query(CUstream stream, uint64_t count)
{
    CUresult result = streams_check_capture();
    if (result != CUDA_SUCCESS || !stream)
        return result;
    uint64_t steps = sim.held ? 0 : draw(2) ? UINT64_MAX : draw(4);
    while (steps-- > 0 && stream->finished < count && step(stream, true))
        continue;
    return stream->finished < count ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

/* An entry point whose `work` uses `stream`, resolved from `handle`. */
#define STREAM_ENTRY(kind, work)                                                                             \
    CUstream stream;                                                                                         \
    ENTRY(kind, (stream = stream_resolve(handle)) ? (work) : CUDA_ERROR_INVALID_HANDLE)

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    ENTRY(IN_CONTEXT,
          (*stream = stream_new(!(flags & CU_STREAM_NON_BLOCKING)), sim.counts.streams++, CUDA_SUCCESS));
}

CUresult cuStreamDestroy_v2(CUstream handle)
{
    STREAM_ENTRY(RELEASING, (stream->destroyed = true, sim.counts.streams--, CUDA_SUCCESS));
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context)
{
    STREAM_ENTRY(ANY_TIME, (*context = stream->context, CUDA_SUCCESS));
}

CUresult cuStreamQuery(CUstream handle)
{
    STREAM_ENTRY(ANY_TIME, query(stream, stream->added));
}

CUresult cuStreamSynchronize(CUstream handle)
{
    STREAM_ENTRY(ANY_TIME, (stream_finish(stream), CUDA_SUCCESS));
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags)
{
    (void)flags;
    STREAM_ENTRY(ANY_TIME, event->stream
                               ? stream_add(stream, wait_new(event->stream, event->count, event->clock))
                               : violate(CUDA_SUCCESS, "a wait on an unrecorded event does nothing"));
}

static CUresult capture_status(CUstream stream, CUstreamCaptureStatus *status)
{
    for (CUstream other = streams; other; other = other->next)
        if (other->capturing && stream == stream->context->legacy && are_coupled(stream, other))
            return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    *status = stream->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status)
{
    STREAM_ENTRY(ANY_TIME, capture_status(stream, status));
}

static CUresult begin_capture(CUstream stream)
{
    stream->graph = allocate(sizeof *stream->graph);
    stream->graph->next = graphs;
    graphs = stream->graph;
    stream->capturing = true;
    stream->capture_spoilt = false;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode)
{
    (void)mode;
    STREAM_ENTRY(ANY_TIME, begin_capture(stream));
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph)
{
    *graph = NULL;
    STREAM_ENTRY(ANY_TIME, (*graph = stream->graph, stream->capturing = false,
                            stream->capture_spoilt ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags)
{
    ENTRY(IN_CONTEXT, (*executable = (CUgraphExec)graph, flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS));
}

static CUresult replay(CUgraph graph, CUstream stream)
{
    CUresult result = CUDA_SUCCESS;
    for (const struct work *work = graph->first; work && result == CUDA_SUCCESS; work = work->next) {
        struct work *again = memcpy(allocate(work->size), work, work->size);
        again->next = NULL;
        result = stream_add(stream, again);
    }
    return result;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle)
{
    STREAM_ENTRY(ANY_TIME, replay((CUgraph)executable, stream));
}

double sim_stream_seconds(CUstream handle)
{
    CUstream stream;
    double seconds;
    UNDER_LOCK(seconds = (stream = stream_resolve(handle)) ? stream->clock : 0);
    return seconds;
}

static CUresult event_new(CUevent *event)
{
    *event = allocate(sizeof **event);
    (*event)->context = context_current();
    sim.counts.events++;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    (void)flags;
    ENTRY(IN_CONTEXT, event_new(event));
}

CUresult cuEventDestroy_v2(CUevent event)
{
    ENTRY(RELEASING, (free(event), sim.counts.events--, CUDA_SUCCESS));
}

static CUresult record(CUevent event, CUstream stream)
{
    if (event->context != stream->context)
        return violate(CUDA_ERROR_INVALID_HANDLE, "an event is recorded on a stream of another context");
    CUresult result = stream_add(stream, wait_new(NULL, 0, 0));
    event->stream = stream;
    event->count = stream->added;
    event->clock = stream->clock;
    return result;
}

CUresult cuEventRecord(CUevent event, CUstream handle)
{
    STREAM_ENTRY(ANY_TIME, record(event, stream));
}

/* Returns a stream that waits for all the work of the context so far. */
static CUstream gather(CUcontext context)
{
    if (!context->gathering) {
        context->gathering = stream_new(false);
        context->gathering->context = context;
    }
    for (CUstream other = streams; other; other = other->next) {
        if (other->context == context && other->capturing)
            sim_violation("a wait for the whole context spoils a graph capture");
        if (other->context == context && other->first && other != context->gathering)
            append(context->gathering, wait_new(other, other->added, other->clock));
    }
    return context->gathering;
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event)
{
    ENTRY(ANY_TIME, record(event, gather(context)));
}

CUresult cuCtxSynchronize(void)
{
    ENTRY(IN_CONTEXT, (stream_finish(gather(context_current())), CUDA_SUCCESS));
}

CUresult cuEventQuery(CUevent event)
{
    ENTRY(ANY_TIME, query(event->stream, event->count));
}

struct foreign_work {
    struct work work;
    bool (*step)(void *user);
    void *user;
};

static bool step_foreign(struct work *work)
{
    struct foreign_work *foreign = (struct foreign_work *)work;
    return foreign->step(foreign->user);
}

static CUresult enqueue(CUstream stream, struct foreign_work foreign)
{
    struct foreign_work *copy = allocate(sizeof *copy);
    *copy = foreign;
    return stream_add(stream, &copy->work);
}

CUresult sim_enqueue(CUstream handle, bool (*foreign_step)(void *user), void *user)
{
    STREAM_ENTRY(ANY_TIME,
                 enqueue(stream, (struct foreign_work){{.step = step_foreign}, foreign_step, user}));
}
