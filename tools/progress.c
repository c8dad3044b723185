#include "progress.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "quantity.h"

#define REDRAW_SECONDS 0.1
/* Without a terminal, the pause between lines is this share of the time so far, within these bounds. */
#define LINE_SHARE 0.5
#define LINE_MIN_SECONDS 1.0
#define LINE_MAX_SECONDS 30.0

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    const char *activity;
    bool terminal, drawn;
    double started, next;
    uint64_t first, done, total;
} meter;

void progress_clear(void)
{
    pthread_mutex_lock(&lock);
    if (meter.drawn)
        fputs("\r\033[K", stderr);
    meter.drawn = false;
    pthread_mutex_unlock(&lock);
}

void progress_show(const char *activity)
{
    const char *terminal = getenv("TERM");
    progress_clear();
    pthread_mutex_lock(&lock);
    meter.activity = activity;
    meter.terminal = isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0);
    meter.total = 0;
    pthread_mutex_unlock(&lock);
}

static void draw_bar(double share, const char *figures)
{
    static const char full[] = "========================================";
    struct winsize screen;
    int columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &screen) == 0 && screen.ws_col > 0 ? screen.ws_col : 80;
    int room = columns - 1 - (int)(strlen(meter.activity) + strlen(" [] ") + strlen(figures));
    /* The width changes in steps, so that the bar keeps still while the figures change in length. */
    int width = room < (int)strlen(full) ? room / 8 * 8 : (int)strlen(full), filled = (int)(share * width);
    if (width > 0)
        fprintf(stderr, "\r%s [%.*s%*s] %s\033[K", meter.activity, filled, full, width - filled, "", figures);
    else
        fprintf(stderr, "\r%.*s\033[K", columns - 1, figures);
    meter.drawn = true;
}

static void draw(double elapsed)
{
    double share = fmin(1, (double)meter.done / (double)meter.total);
    double rate = (double)(meter.done - meter.first) / elapsed;
    char figures[256];
    snprintf(figures, sizeof figures, "%d%% of %s, %s/s, %s left", (int)(100 * share),
             format_size((double)meter.total).text, format_size(rate).text,
             rate > 0 ? format_duration(fmax(1, (1 - share) * (double)meter.total / rate)).text : "?");
    if (meter.terminal)
        draw_bar(share, figures);
    else
        fprintf(stderr, "%s: %s\n", meter.activity, figures);
}

void progress_update(void *user, uint64_t done, uint64_t total)
{
    double now = seconds_now();
    (void)user;
    pthread_mutex_lock(&lock);
    if (total != meter.total || done < meter.done) {
        meter.started = now;
        meter.next = now + (meter.terminal ? REDRAW_SECONDS : LINE_MIN_SECONDS);
        meter.first = done;
    }
    meter.done = done;
    meter.total = total;
    if (meter.activity && total > 0 && now >= meter.next) {
        double elapsed = now - meter.started;
        draw(elapsed);
        meter.next =
            now + (meter.terminal ? REDRAW_SECONDS
                                  : fmin(fmax(elapsed * LINE_SHARE, LINE_MIN_SECONDS), LINE_MAX_SECONDS));
    }
    pthread_mutex_unlock(&lock);
}
