#include <stdlib.h>

#include "output.h"
#include "session.h"

static int run(const struct command_line *settings)
{
    bool pin = settings->command == &pin_command;
    struct session session;
    session_init(&session, settings);
    s3ckpt_status status = session_target(&session, settings->operands[0]);
    if (status == S3CKPT_OK)
        status = (pin ? s3ckpt_pin : s3ckpt_unpin)(session.root, session.step, session.name, &session.error);
    if (status == S3CKPT_OK) {
        char *name = session_target_name(&session);
        if (settings->json)
            print_json(json_pack("{sosb}", "name", text_json(name), "pinned", pin));
        else if (!settings->quiet)
            say("%s %s", pin ? "pinned" : "unpinned", name);
        free(name);
    }
    return session_end(&session, status);
}

const struct command pin_command = {
    .name = "pin",
    .operands = {"ROOT"},
    .required = "(--step N | --name NAME)",
    .summary = "protect a checkpoint from prune and rm",
    .description = "Protects a checkpoint from every pruner and from rm, until it is unpinned.\n",
    .examples = "  s3ckpt pin s3://bucket/run --step 1000\n"
                "  s3ckpt pin s3://bucket/run/1000steps\n",
    .options = {which_options},
    .run = run,
};

const struct command unpin_command = {
    .name = "unpin",
    .operands = {"ROOT"},
    .required = "(--step N | --name NAME)",
    .summary = "take a pin off",
    .description = "Takes the pin off a checkpoint, so that the next prune may delete it.\n",
    .examples = "  s3ckpt unpin s3://bucket/run --step 1000\n",
    .options = {which_options},
    .run = run,
};
