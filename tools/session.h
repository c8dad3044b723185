/* A session turns the command line into an open root, and a failure into an exit status. */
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
    /* These name the checkpoint that the user meant. The step is UNSET if none was named. */
    int64_t step;
    const char *name;
    char *name_template, *parent_url;
};

/* This makes no request. The session's options may be changed until a root is opened. */
void session_init(struct session *session, const struct command_line *settings);
/* Does the same for a command's second location, to which the --to-* options apply. */
void session_init_second(struct session *session, const struct command_line *settings);
/* Checks the --keep options, and makes session->policy of them. Returns an exit status. */
int session_take_policy(struct session *session);

/* Opens the root, closing any other, with the given or default template. */
s3ckpt_status session_open(struct session *session, const char *url);
/* Opens the root on the given template, or else on its only series. If it has several, this names them. */
s3ckpt_status session_open_series(struct session *session, const char *url);
/* Works like session_open_series, but the URL may be a checkpoint's own. Sets the step and the name. */
s3ckpt_status session_locate(struct session *session, const char *url);
/* Locates and opens a checkpoint, the latest by default. */
s3ckpt_status session_checkpoint(struct session *session, const char *url, s3ckpt_checkpoint **checkpoint);
/* Works like session_locate, for commands that change a checkpoint. The user must name one, or "latest". */
s3ckpt_status session_target(struct session *session, const char *url);

/* These return the name of a step in the open series, and of the target. The caller frees them. */
char *session_step_name(const struct session *session, int64_t step);
char *session_target_name(const struct session *session);

/* Starts showing progress, unless told to be quiet. */
void session_progress(const struct session *session, const char *activity);
/* If the error's message ends in these words of remedy, this appends the option that applies the remedy. */
void session_name_option(struct session *session, const char *words, const char *option);
/* Closes the root, reports the status, and returns the exit status. */
int session_end(struct session *session, s3ckpt_status status);

/* Sets the session's error and evaluates to the status. */
#define session_fail(session, status, ...) (session_set_error(session, __VA_ARGS__), (s3ckpt_status)(status))
void session_set_error(struct session *session, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#endif
