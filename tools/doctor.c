#include "output.h"
#include "session.h"

static const char *verdict_name(s3ckpt_verdict verdict)
{
    if (verdict == S3CKPT_CHECK_PASSED)
        return "ok";
    return verdict == S3CKPT_CHECK_WARNED ? "warning" : "failed";
}

/* Each check is printed as soon as it ends, since the next may take a while. */
static void print_check(void *user, const s3ckpt_check *check)
{
    const struct command_line *settings = user;
    if (settings->quiet && check->verdict == S3CKPT_CHECK_PASSED)
        return;
    say("%-8s %-18s %s", verdict_name(check->verdict), check->name, check->detail);
    if (*check->remedy)
        say("%-27s %s", "", check->remedy);
    fflush(stdout);
}

static void note_check(void *user, const s3ckpt_check *check)
{
    push(user,
         json_pack("{sosssoso}", "name", text_json(check->name), "verdict", verdict_name(check->verdict),
                   "detail", text_json(check->detail), "remedy", text_json(check->remedy)));
}

static int run(const struct command_line *settings)
{
    struct session session;
    session_init(&session, settings);
    s3ckpt_status status = session_open(&session, settings->operands[0]);
    if (status != S3CKPT_OK)
        return session_end(&session, status);
    if (settings->json) {
        json_t *checks = need(json_array());
        status = s3ckpt_diagnose(session.root, note_check, checks, &session.error);
        print_json(checks);
    } else {
        status = s3ckpt_diagnose(session.root, print_check, (void *)settings, &session.error);
    }
    return session_end(&session, status) == EXIT_DONE ? EXIT_DONE : EXIT_FAILED;
}

const struct command doctor_command = {
    .name = "doctor",
    .operands = {"ROOT"},
    .summary = "try everything that a run will need",
    .description = "Tries everything that a run will need of this machine and of ROOT, says what to\n"
                   "do about each failure, and cleans up after itself.\n",
    .examples = "  s3ckpt doctor s3://bucket/run\n"
                "  s3ckpt doctor s3://bucket/run --profile train --json\n",
    .run = run,
};
