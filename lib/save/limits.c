#include "save/limits.h"

#include "save/job.h"

/* Sending counts as bound by the processors once it takes this much of them. */
#define BUSY_SHARE 0.7

static double *waits_for(s3ckpt_job *job)
{
    s3ckpt_limits *limits = &job->report.limits;
    const struct stream *stream = &job->stream;
    const struct capture *capture = &job->capture;
    if (job->state > JOB_UPLOADING)
        return &limits->commit;
    double *store = job->state == JOB_QUEUED ? &limits->earlier_saves
                    : stream->parts_running  ? &limits->network
                                             : &limits->commit;
    if (stream->waiting.count || stream->next_batch == job->batch_count)
        return store;
    bool copying = capture->host_copies || capture->callback_copies || capture->device_copies;
    size_t next = job->encoding.next;
    bool backlog = next < job->batch_count && job->batches[next].state == BATCH_CAPTURED;
    if (job->encoding.running && (backlog || !copying))
        return &limits->processors;
    /* Otherwise the capture waits for blocks that uploads hold, or an incremental save for its bases. */
    return copying || (store == &limits->commit && !backlog) ? &limits->copy : store;
}

void limits_observe(s3ckpt_job *job)
{
    struct limit_clock *clock = &job->limit_clock;
    double now = clock_now();
    if (job->state == JOB_ENDED)
        return;
    if (clock->charged)
        *clock->charged += now - clock->since;
    else
        job->report.limits.copy += now - job->started; /* It has been planned, and given its memory. */
    clock->charged = waits_for(job);
    clock->since = now;
}

/* Time spent on uploads is divided as the parts' own time was. */
static void divide_network(s3ckpt_job *job)
{
    const struct limit_clock *clock = &job->limit_clock;
    s3ckpt_limits *limits = &job->report.limits;
    if (clock->sending_seconds <= 0)
        return;
    double capped = (double)atomic_load(&job->traffic.capped_micros) / 1e6;
    double throttled = (double)atomic_load(&job->traffic.throttled_micros) / 1e6;
    double share = limits->network / MAX(clock->sending_seconds, capped + throttled);
    limits->cap = capped * share;
    limits->throttling = throttled * share;
    limits->network = MAX(limits->network - limits->cap - limits->throttling, 0);
    double cpus = (double)MIN((size_t)job->engine->cpus, job->stream.parts_ended);
    if (clock->sending_cpu_seconds > BUSY_SHARE * cpus * job->report.transfer_seconds) {
        limits->processors += limits->network;
        limits->network = 0;
    }
}

static const char *advise_on_copy(const s3ckpt_job *job)
{
    return job->devices
               ? "the GPU's copy waits for the work queued before the save, and shares PCIe; save less, "
                 "or spread the state over more ranks"
               : "reading the state was slowest; raise `threads`, or read it from faster storage";
}

static const char *advise_on_processors(const s3ckpt_job *job)
{
    const s3ckpt_options *options = job->engine->options;
    if (options->threads < job->engine->cpus)
        return "raise `threads`, which is below this rank's processors";
    return options->compression == S3CKPT_COMPRESS_ON
               ? "set `compression` to auto, or give each rank more processors"
               : "give each rank more processors, or fewer data loader workers";
}

static const char *advise_on_network(const s3ckpt_job *job)
{
    const s3ckpt_options *options = job->engine->options;
    if (options->compression == S3CKPT_COMPRESS_OFF)
        return "set `compression` to auto, so that fewer bytes are stored";
    if (!store_is_remote(job->commit.series->store))
        return "save to a faster disk, or save less";
    if (job->capture.pool_exhausted && options->memory_budget / job->stream.part_size < job->connections)
        return "raise `memory_budget`, which holds too few parts to keep the connections busy";
    if (job->connections == (size_t)options->connections && job->stream.parts_ended > job->connections)
        return "raise `connections`, or if the link is full, spread the state over more machines";
    return "use a faster link or a nearer store, or spread the state over more machines";
}

static void advise(s3ckpt_job *job)
{
    s3ckpt_report *report = &job->report;
    const s3ckpt_limits *limits = &report->limits;
    char *words = job->limit_clock.advice;
    text_print(words, sizeof job->limit_clock.advice,
               "rank %d took the longest to upload, so see its report; a rank that starts late holds up the "
               "commit too",
               report->ranks.slowest_rank);
    const struct {
        double seconds;
        const char *name, *advice;
    } causes[] = {
        {limits->copy, "copy", advise_on_copy(job)},
        {limits->processors, "processors", advise_on_processors(job)},
        {limits->network, "network", advise_on_network(job)},
        {limits->throttling, "throttling",
         "the store limits its requests; raise `part_size`, lower `connections`, or ask for a higher quota"},
        {limits->cap, "cap", "raise or remove `max_bytes_per_second` (--limit-rate)"},
        {limits->earlier_saves, "earlier_saves", "save less often, or see what limited the save before"},
        {limits->commit, "commit",
         job->among_peers && job->commit.world_size > 1
             ? words
             : "most of the time went on round trips, which only a nearer store shortens"},
    };
    size_t largest = 0;
    for (size_t i = 1; i < COUNT_OF(causes); i++)
        if (causes[i].seconds > causes[largest].seconds)
            largest = i;
    report->limited_by = causes[largest].name;
    report->advice = causes[largest].advice;
}

void limits_report(s3ckpt_job *job, bool with_advice)
{
    limits_observe(job);
    divide_network(job);
    job->report.limited_by = job->report.advice = "";
    if (with_advice)
        advise(job);
}
