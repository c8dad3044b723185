#include "runs.h"

#include <errno.h>
#include <string.h>

#include "output.h"

const struct option metrics_options[] = {
    {"prometheus", "FILE", OPTION_TEXT, SETTING(prometheus), "write metrics there; - for standard output", 0},
    {0},
};

int runs_init(struct runs *runs, const struct command_line *settings)
{
    const char *path = settings->prometheus;
    bool to_output = path && strcmp(path, "-") == 0;
    *runs = (struct runs){.prints_tables = !settings->json && !to_output};
    session_init(&runs->session, settings);
    if (to_output && settings->json)
        return wrong_usage(settings, "--json takes standard output, so give --prometheus a file");
    if (path && strstr(path, "://"))
        return wrong_usage(settings, "--prometheus needs a local file, or - for standard output");
    int status = session_take_policy(&runs->session);
    if (status == EXIT_DONE)
        runs->rows = need(json_array());
    return status;
}

void note_text(void *user, const char *text)
{
    push(user, json_string_nocheck(text));
}

/* One run that fails does not hold up the others. */
static s3ckpt_status visit_all(struct runs *runs, s3ckpt_status (*visit)(struct runs *, const char *),
                               const char *done)
{
    struct session *session = &runs->session;
    const char *top = session->settings->operands[0];
    json_auto_t *roots = need(json_array());
    size_t failures = 0;
    s3ckpt_status status = session_open(session, top);
    if (status == S3CKPT_OK)
        status = s3ckpt_find_roots(session->root, note_text, roots, &session->error);
    size_t count = json_array_size(roots);
    for (size_t i = 0; status == S3CKPT_OK && i < count; i++) {
        const char *url = json_string_value(json_array_get(roots, i));
        s3ckpt_status visited = visit(runs, url);
        metrics_add_outcome(&runs->metrics, url, visited == S3CKPT_OK);
        if (visited == S3CKPT_CANCELLED)
            status = visited;
        else
            failures += report(visited, &session->error) != EXIT_DONE;
    }
    if (status == S3CKPT_OK && count == 0) {
        complain("warning: there are no checkpoints under %s; check the URL", top);
        metrics_add_run(&runs->metrics, top, false);
    }
    if (status == S3CKPT_OK && failures)
        return session_fail(session, S3CKPT_IO_ERROR, "%zu of %zu runs under %s were not %s", failures, count,
                            top, done);
    return status;
}

s3ckpt_status runs_visit(struct runs *runs, s3ckpt_status (*visit)(struct runs *, const char *),
                         const char *done)
{
    const struct command_line *settings = runs->session.settings;
    s3ckpt_status status =
        settings->recursive ? visit_all(runs, visit, done) : visit(runs, settings->operands[0]);
    metrics_add_outcome(&runs->metrics, settings->operands[0], status == S3CKPT_OK);
    return status;
}

int runs_end(struct runs *runs, s3ckpt_status status)
{
    const struct command_line *settings = runs->session.settings;
    if (settings->json && (status == S3CKPT_OK || json_array_size(runs->rows) > 0))
        print_json(json_incref(runs->rows));
    json_decref(runs->rows);
    int exit_status = session_end(&runs->session, status);
    if (settings->prometheus && !metrics_write(&runs->metrics, settings->prometheus)) {
        complain("cannot write the metrics to %s: %s", settings->prometheus, strerror(errno));
        exit_status = exit_status == EXIT_DONE ? EXIT_FAILED : exit_status;
    }
    metrics_free(&runs->metrics);
    return exit_status;
}
