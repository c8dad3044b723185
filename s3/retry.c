#include "s3/retry.h"

#include "base/size.h"
#include "s3/text.h"

static const double FIRST_DELAY = 0.04, LONGEST_DELAY = 5, LONGEST_MALFORMED_DELAY = 0.2,
                    LONGEST_RETRY_AFTER = 120;
enum { MOST_MALFORMED = 8, MOST_CORRECTIONS = 6 };

enum fault fault_of(enum http_outcome outcome, int status, const char *code)
{
    if (outcome == HTTP_UNTRUSTED || outcome == HTTP_BAD_SETTING)
        return FAULT_FINAL;
    if (outcome == HTTP_STRAGGLING && status < 300)
        return FAULT_CORRECTED;
    if (status == 429 ||
        text_among(code, "SlowDown SlowDownRead SlowDownWrite Throttling ThrottlingException "
                         "RequestLimitExceeded TooManyRequests KMS.ThrottlingException"))
        return FAULT_SLOW_DOWN;
    if (text_among(code, "BadDigest InvalidDigest XAmzContentChecksumMismatch XAmzContentSHA256Mismatch"))
        return FAULT_CHECKSUM;
    if (text_among(code,
                   "ExpiredToken ExpiredTokenException TokenRefreshRequired InvalidToken InvalidTokenId "
                   "InvalidAccessKeyId"))
        return FAULT_CREDENTIALS;
    if (text_among(code,
                   "RequestTimeout IncompleteBody ClientDisconnect ClientDisconnected InternalError "
                   "ServiceUnavailable OperationAborted ConditionalRequestConflict IDPCommunicationError"))
        return FAULT_TRANSIENT;
    /* A 507 means a full disk, which waiting does not cure. */
    if (status == 408 || status == 499 || (status >= 500 && status != 501 && status != 507))
        return status == 503 && !*code ? FAULT_SLOW_DOWN : FAULT_TRANSIENT;
    if (!*code && (outcome == HTTP_UNREACHABLE || outcome == HTTP_BROKEN || outcome == HTTP_STALLED ||
                   outcome == HTTP_STRAGGLING))
        return FAULT_TRANSIENT;
    return status < 300 && !text_among(code, "AccessDenied InvalidPart InvalidPartOrder EntityTooSmall "
                                             "NoSuchUpload NoSuchBucket")
               ? FAULT_MALFORMED
               : FAULT_FINAL;
}

double retry_delay(struct retries *retries, enum fault fault, const struct retry_inputs *terms)
{
    if (fault == FAULT_CORRECTED)
        return ++retries->corrections <= MOST_CORRECTIONS ? 0 : -1;
    bool malformed = fault == FAULT_MALFORMED || fault == FAULT_CHECKSUM;
    if (!malformed && fault != FAULT_TRANSIENT && fault != FAULT_SLOW_DOWN)
        return -1;
    if (retries->failures++ == 0)
        retries->since = terms->now;
    double left = retries->since + terms->window - terms->now;
    if (left <= 0 || (malformed && ++retries->malformed >= MOST_MALFORMED))
        return -1;
    double ceiling = MIN(FIRST_DELAY * (1U << MIN(retries->failures - 1, 16)),
                         malformed ? LONGEST_MALFORMED_DELAY : LONGEST_DELAY);
    double delay = MIN(terms->retry_after, LONGEST_RETRY_AFTER) + ceiling * (0.25 + 0.75 * terms->jitter);
    return MIN(delay, left);
}
