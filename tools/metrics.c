#include "metrics.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "output.h"

static const struct {
    const char *name, *help;
} gauges[GAUGES] = {
    [GAUGE_LATEST_TIME] = {"latest_commit_timestamp_seconds",
                           "When the latest whole checkpoint was committed."},
    [GAUGE_LATEST_STEP] = {"latest_step", "The step of the latest whole checkpoint."},
    [GAUGE_LATEST_BYTES] = {"latest_bytes", "The size of the latest whole checkpoint, before compression."},
    [GAUGE_CHECKPOINTS] = {"checkpoints", "The number of checkpoints in each state."},
    [GAUGE_STORED_BYTES] = {"stored_bytes", "The bytes that the run's checkpoints take in the store."},
    [GAUGE_PROGRESS] = {"save_progress_ratio", "How much of the newest unfinished save has been sent."},
    [GAUGE_DELETED] = {"prune_deleted_checkpoints", "The number of saves that the last prune deleted."},
    [GAUGE_FREED_BYTES] = {"prune_freed_bytes", "The bytes that the last prune freed."},
    [GAUGE_SUCCESS] = {"check_success", "1 if the command succeeded for this root, and otherwise 0."},
    [GAUGE_CHECK_TIME] = {"check_timestamp_seconds", "When the command looked at this root."},
};

/* A value must be UTF-8, with its backslashes, quotes and line feeds escaped. */
static void print_label(FILE *to, const char *name, const char *value)
{
    json_auto_t *text = need(text_json(value));
    fprintf(to, "%s=\"", name);
    for (const char *at = json_string_value(text); *at; at++) {
        if (strchr("\\\"\n", *at))
            fputc('\\', to);
        fputc(*at == '\n' ? 'n' : *at, to);
    }
    fputc('"', to);
}

/* Finds a sample, which starts at 0. It has the label `root`, and one more unless `name` is NULL. */
static json_t *sample(struct metrics *metrics, enum gauge gauge, const char *root, const char *name,
                      const char *value)
{
    /* A run keeps its label, whether or not it was typed with a final slash. */
    char *url = need(strdup(root)), *labels;
    size_t size = strlen(url);
    while (size > 1 && url[size - 1] == '/')
        url[--size] = '\0';
    FILE *to = need(open_memstream(&labels, &size));
    print_label(to, "root", url);
    if (name) {
        fputc(',', to);
        print_label(to, name, value);
    }
    need(fclose(to) == 0 ? labels : NULL);
    if (!metrics->samples[gauge])
        metrics->samples[gauge] = need(json_object());
    if (!json_object_get(metrics->samples[gauge], labels))
        put(metrics->samples[gauge], labels, json_real(0));
    json_t *found = json_object_get(metrics->samples[gauge], labels);
    free(labels);
    free(url);
    return found;
}

static void add(json_t *to, double more)
{
    json_real_set(to, json_real_value(to) + more);
}

void metrics_add_item(struct metrics *metrics, const char *root, const s3ckpt_item *item, bool gone)
{
    const s3ckpt_info *info = item->info;
    if (gone) {
        add(sample(metrics, GAUGE_DELETED, root, NULL, NULL), 1);
        add(sample(metrics, GAUGE_FREED_BYTES, root, NULL, NULL), (double)item->freed_bytes);
        return;
    }
    add(sample(metrics, GAUGE_CHECKPOINTS, root, "state", condition_name(item->condition)), 1);
    add(sample(metrics, GAUGE_STORED_BYTES, root, NULL, NULL), (double)info->stored_bytes);
    if (item->progress)
        json_real_set(sample(metrics, GAUGE_PROGRESS, root, NULL, NULL), progress_fraction(item->progress));
    const char *series = info->name_template;
    if (item->condition != S3CKPT_IS_COMMITTED || !*series)
        return;
    json_real_set(sample(metrics, GAUGE_LATEST_TIME, root, "series", series),
                  (double)info->committed_ms / 1e3);
    json_real_set(sample(metrics, GAUGE_LATEST_STEP, root, "series", series), (double)info->step);
    json_real_set(sample(metrics, GAUGE_LATEST_BYTES, root, "series", series), (double)info->bytes);
}

void metrics_add_run(struct metrics *metrics, const char *root, bool pruned)
{
    for (s3ckpt_condition state = S3CKPT_IS_COMMITTED; state <= S3CKPT_IS_DAMAGED; state++)
        sample(metrics, GAUGE_CHECKPOINTS, root, "state", condition_name(state));
    if (!pruned)
        return;
    sample(metrics, GAUGE_DELETED, root, NULL, NULL);
    sample(metrics, GAUGE_FREED_BYTES, root, NULL, NULL);
}

void metrics_add_outcome(struct metrics *metrics, const char *root, bool succeeded)
{
    json_real_set(sample(metrics, GAUGE_SUCCESS, root, NULL, NULL), succeeded);
    json_real_set(sample(metrics, GAUGE_CHECK_TIME, root, NULL, NULL), (double)time(NULL));
}

static void print_samples(const struct metrics *metrics, FILE *to)
{
    for (int gauge = 0; gauge < GAUGES; gauge++) {
        const char *name = gauges[gauge].name, *labels;
        json_t *value;
        if (metrics->samples[gauge])
            fprintf(to, "# HELP s3ckpt_%s %s\n# TYPE s3ckpt_%s gauge\n", name, gauges[gauge].help, name);
        json_object_foreach(metrics->samples[gauge], labels, value)
            fprintf(to, "s3ckpt_%s{%s} %.15g\n", name, labels, json_real_value(value));
    }
}

static bool print_to_file(const struct metrics *metrics, const char *path, const char *mode)
{
    FILE *to = fopen(path, mode);
    if (!to)
        return false;
    print_samples(metrics, to);
    bool written = !ferror(to);
    return fclose(to) == 0 && written;
}

bool metrics_write(const struct metrics *metrics, const char *path)
{
    struct stat found;
    if (strcmp(path, "-") == 0) {
        print_samples(metrics, stdout);
        return true;
    }
    /* A rename would replace a link, a pipe or a device such as /dev/stdout, rather than write to it. */
    if (lstat(path, &found) == 0 && !S_ISREG(found.st_mode))
        return print_to_file(metrics, path, "we");
    /* A collector reads only names that end in .prom, so it never sees this file. */
    char *partial = text_format("%s.%jd.partial", path, (intmax_t)getpid());
    unlink(partial);
    bool written = print_to_file(metrics, partial, "wxe") && rename(partial, path) == 0;
    int number = errno;
    unlink(partial);
    free(partial);
    errno = number;
    return written;
}

void metrics_free(struct metrics *metrics)
{
    for (int gauge = 0; gauge < GAUGES; gauge++)
        json_decref(metrics->samples[gauge]);
}
