/* Runs the real library through histories drawn from seeds. See "The explorer" in docs/building.md. */
#include <getopt.h>
#include <inttypes.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/buffer.h"
#include "test/explorer/actors.h"
#include "test/explorer/history.h"

static const char usage[] =
    "usage: explorer [OPTION]...\n"
    "  --from SEED        the first seed; default 1\n"
    "  --histories N      stop after so many; default 1, or no limit with --seconds\n"
    "  --seconds S        stop after so long\n"
    "  --keep-going       count the histories that break each promise, instead of stopping at the first\n"
    "  --story            tell each history's calls, faults and commits\n"
    "  --requests         tell every request too\n";

struct settings {
    uint64_t from, histories, seconds;
    bool keep_going;
    enum detail detail;
};

struct finding {
    const char *promise;
    uint64_t first_seed, count;
};

static ARRAY(struct finding) findings;
static char last_words[64];

static bool parse_number(const char *text, uint64_t *number)
{
    char *end;
    *number = strtoull(text, &end, 10);
    return text[0] >= '0' && text[0] <= '9' && !*end;
}

static bool parse_settings(int count, char **arguments, struct settings *settings)
{
    static const struct option options[] = {{"from", required_argument, NULL, 'f'},
                                            {"histories", required_argument, NULL, 'h'},
                                            {"seconds", required_argument, NULL, 's'},
                                            {"keep-going", no_argument, NULL, 'k'},
                                            {"story", no_argument, NULL, 't'},
                                            {"requests", no_argument, NULL, 'r'},
                                            {0}};
    *settings = (struct settings){.from = 1};
    for (int option; (option = getopt_long(count, arguments, "", options, NULL)) != -1;) {
        uint64_t *number = option == 'f'   ? &settings->from
                           : option == 'h' ? &settings->histories
                           : option == 's' ? &settings->seconds
                                           : NULL;
        if (option == '?' || (number && !parse_number(optarg, number)))
            return false;
        settings->keep_going |= option == 'k';
        if (option == 't' || option == 'r')
            settings->detail = option == 't' ? DETAIL_STORY : DETAIL_REQUESTS;
    }
    if (!settings->histories)
        settings->histories = settings->seconds ? UINT64_MAX : 1;
    return optind == count;
}

static void name_the_seed(int signal_number)
{
    (void)!write(STDERR_FILENO, last_words, strlen(last_words));
    raise(signal_number);
}

static void watch_for_crashes(void)
{
    struct sigaction action = {.sa_handler = name_the_seed, .sa_flags = (int)SA_RESETHAND};
    sigaction(SIGABRT, &action, NULL);
    sigaction(SIGSEGV, &action, NULL);
}

static bool run(uint64_t seed, enum detail detail)
{
    text_print(last_words, sizeof last_words, "seed %" PRIu64 " crashed\n", seed);
    history_begin(seed, detail);
    return direct_history();
}

/* Returns whether no earlier history broke this promise. */
static bool record_finding(uint64_t seed)
{
    for (size_t i = 0; i < findings.count; i++)
        if (strcmp(findings.items[i].promise, history.broken) == 0)
            return !findings.items[i].count++;
    return array_push(&findings, (struct finding){history.broken, seed, 1});
}

int main(int count, char **arguments)
{
    struct settings settings;
    if (!parse_settings(count, arguments, &settings)) {
        fputs(usage, stderr);
        return 2;
    }
    /* Otherwise each history would map its buffers afresh, which takes longer than all else in it. */
    mallopt(M_MMAP_THRESHOLD, 32 * MIB);
    mallopt(M_TRIM_THRESHOLD, GIB);
    watch_for_crashes();
    setvbuf(stdout, NULL, _IOLBF, 0);

    uint64_t done = 0, requests = 0, commits = 0, digest = 0;
    time_t began = time(NULL);
    for (bool going = true; going && done < settings.histories; done++) {
        uint64_t seed = settings.from + done;
        going = run(seed, settings.detail);
        requests += history.requests;
        commits += history.commits;
        digest += history.digest;
        if (history.broken && record_finding(seed)) {
            if (going && !settings.keep_going && !settings.detail)
                run(seed, DETAIL_STORY);
            printf("seed %" PRIu64 " breaks \"%s\": %s\n", seed, history.broken, history.how);
            printf("to replay it: %s --from %" PRIu64 " --story\n", arguments[0], seed);
            going &= settings.keep_going;
        }
        going &= !settings.seconds || (uint64_t)(time(NULL) - began) < settings.seconds;
    }

    for (size_t i = 0; i < findings.count; i++)
        printf("\"%s\" is broken in %" PRIu64 " of them, first by seed %" PRIu64 "\n",
               findings.items[i].promise, findings.items[i].count, findings.items[i].first_seed);
    printf("%" PRIu64 " histories from seed %" PRIu64 " %s: %" PRIu64 " requests, %" PRIu64
           " commits, digest %016" PRIx64 ", %.0f histories a CPU-second\n",
           done, settings.from, findings.count ? "failed" : "passed", requests, commits, digest,
           (double)done * CLOCKS_PER_SEC / (double)MAX(clock(), 1));
    return findings.count != 0;
}
