/* s3ckpt from C: the rate of a blocking save and a restore, or the memory that an asynchronous save takes. */
#include "base/buffer.h"
#include "scripts/bench/workload.h"

static s3ckpt_error error;

static void check(s3ckpt_status status)
{
    if (status != S3CKPT_OK)
        errx(1, "%s: %s", s3ckpt_status_name(status), error.message);
}

/* Names the same memory `copies` times, to make a state larger than the machine could hold twice. */
static s3ckpt_state *describe(const struct workload *load, char *memory, size_t copies)
{
    s3ckpt_state *state;
    check(s3ckpt_state_new(&state));
    for (size_t i = 0; i < copies * load->pieces.count; i++) {
        struct piece piece = load->pieces.items[i % load->pieces.count];
        int64_t elements = (int64_t)(piece.size / s3ckpt_dtype_size(load->dtype));
        char name[32];
        text_print(name, sizeof name, "tensors/%06zu", i);
        check(s3ckpt_add_tensor(state, name,
                                &S3CKPT_TENSOR(.data = memory + piece.offset, .dtype = load->dtype, .ndim = 1,
                                               .shape = {elements})));
    }
    return state;
}

static double status_mebibytes(const char *field)
{
    char line[256];
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status)) {
        if (!strncmp(line, field, strlen(field))) {
            fclose(status);
            return strtod(line + strlen(field), NULL) / 1024;
        }
    }
    errx(1, "/proc/self/status has no %s", field);
}

static void measure_memory(const struct workload *load, const char *url, size_t copies, uint64_t budget)
{
    s3ckpt_root *root;
    double before = status_mebibytes("VmRSS:");
    s3ckpt_state *state = describe(load, load->data, copies);
    check(s3ckpt_open(&root, url, &S3CKPT_OPTIONS(.memory_budget = budget), &error));
    struct stopwatch watch = stopwatch_start();
    check(s3ckpt_save(root, 1, state, NULL, NULL, NULL, &error));
    check(s3ckpt_close(root, &error));
    stopwatch_report(watch, "save", copies * load->size);
    report("memory", status_mebibytes("VmHWM:") - before);
    s3ckpt_state_free(state);
}

static void measure_rates(const struct workload *load, const char *url, bool restore, const char *setting)
{
    s3ckpt_compression compression = !strcmp(setting, "on")    ? S3CKPT_COMPRESS_ON
                                     : !strcmp(setting, "off") ? S3CKPT_COMPRESS_OFF
                                                               : S3CKPT_COMPRESS_AUTO;
    s3ckpt_root *root;
    s3ckpt_job *job;
    s3ckpt_state *saved = describe(load, load->data, 1), *restored = describe(load, load->back, 1);
    check(s3ckpt_open(&root, url, &S3CKPT_OPTIONS(.compression = compression), &error));

    struct stopwatch watch = stopwatch_start();
    check(s3ckpt_save(root, 1, saved, NULL, &S3CKPT_SAVE_OPTIONS(.blocking = true), &job, &error));
    stopwatch_report(watch, "save", load->size);
    report("stored", 100 * (double)s3ckpt_job_report(job)->stored_bytes / (double)load->size);
    if (restore) {
        watch = stopwatch_start();
        check(s3ckpt_restore(root, 1, restored, NULL, NULL, NULL, &error));
        stopwatch_report(watch, "restore", load->size);
        workload_compare(load);
    }
    s3ckpt_job_free(job);
    check(s3ckpt_close(root, &error));
    s3ckpt_state_free(saved);
    s3ckpt_state_free(restored);
}

int main(int argc, char **argv)
{
    bool memory = argc == 6 && !strcmp(argv[3], "memory");
    if (argc != 5 && !memory)
        errx(2, "usage: save_restore FILE ROOT (save|both auto|on|off | memory COPIES BUDGET)");
    static struct workload load;
    load = workload_read(argv[1]);
    if (memory)
        measure_memory(&load, argv[2], strtoul(argv[4], NULL, 10), strtoul(argv[5], NULL, 10));
    else
        measure_rates(&load, argv[2], !strcmp(argv[3], "both"), argv[4]);
    return 0;
}
