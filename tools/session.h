/* From settings to an open root, and from a failure to an exit status. */
#ifndef TOOLS_SESSION_H
#define TOOLS_SESSION_H

#include "command.h"

/* The first SIGINT, SIGTERM or SIGHUP cancels the library's calls. The same signal again kills. */
void catch_signals(void);
bool was_interrupted(void);
/* If a signal was caught, dies of it, so that a calling shell stops too. */
void end_by_signal(void);

/* Prints the failure, if the status is one, and returns the exit status for it. */
int report(s3ckpt_status status, const s3ckpt_error *error);

struct session {
    const struct command_line *settings;
    s3ckpt_options options;
    s3ckpt_s3_options s3;
    s3ckpt_policy policy;
    s3ckpt_root *root;
    s3ckpt_error error;
    /* The checkpoint that is meant. The step is UNSET if none was named. */
    int64_t step;
    const char *name;
    char *name_template, *parent_url;
};

/* Makes no request. Its options may be changed until a root is opened. */
void session_init(struct session *session, const struct command_line *settings);
/* Checks the --keep options, and makes session->policy of them. Returns an exit status. */
int session_take_policy(struct session *session);

/* Opens the root, closing any other, with the given or default template. */
s3ckpt_status session_open(struct session *session, const char *url);
/* Opens it on its only series, unless a template was given. With several it fails, and names them. */
s3ckpt_status session_open_series(struct session *session, const char *url);
/* As session_open_series, where the URL may also be one checkpoint's own. Sets the step and the name. */
s3ckpt_status session_locate(struct session *session, const char *url);
/* Locates and opens a checkpoint, the latest by default. */
s3ckpt_status session_checkpoint(struct session *session, const char *url, s3ckpt_checkpoint **checkpoint);
/* As session_locate, for commands that change a checkpoint: one must be named, and "latest" is looked up. */
s3ckpt_status session_target(struct session *session, const char *url);

/* The name of a step in the open series, and that of the target. Both are yours to free. */
char *session_step_name(const struct session *session, int64_t step);
char *session_target_name(const struct session *session);

/* Starts showing progress, unless told to be quiet. */
void session_progress(const struct session *session, const char *activity);
/* The library's messages name a remedy in words. This adds the option for it, if they end in those. */
void session_name_option(struct session *session, const char *words, const char *option);
/* Closes the root, reports the status, and returns the exit status. */
int session_end(struct session *session, s3ckpt_status status);

/* Sets the session's error and evaluates to the status. */
#define session_fail(session, status, ...) (session_set_error(session, __VA_ARGS__), (s3ckpt_status)(status))
void session_set_error(struct session *session, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#endif
