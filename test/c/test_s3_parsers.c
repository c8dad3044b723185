/* The S3 client's parsers: right on what stores send, and sound on any mutation of it. */
#include <libxml/xmlerror.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "s3/credentials/parse.h"
#include "s3/endpoint.h"
#include "s3/profile.h"
#include "s3/reply.h"
#include "s3/text.h"
#include "test/support/testing.h"

#define BYTES(text) (text), sizeof(text) - 1

static const char OBJECTS[] = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n \n<ListBucketResult "
                              "xmlns=\"urn:s3\"><EncodingType>url</EncodingType>"
                              "<Contents><Key>p/a+b%2B&amp;</Key><Size>5000000000</"
                              "Size><LastModified>2026-01-02T03:04:05.678Z</LastModified>"
                              "</Contents><CommonPrefixes><Prefix><![CDATA[p/d/]]></Prefix></"
                              "CommonPrefixes><IsTruncated>true</IsTruncated>"
                              "<NextContinuationToken>1+%2F=</NextContinuationToken></ListBucketResult>";
static const char UPLOADS[] =
    "<ListMultipartUploadsResult><Upload><Key>p/k</Key><UploadId>a/b+c=</UploadId></Upload><IsTruncated>true"
    "</IsTruncated><NextUploadIdMarker>a/b+c=</NextUploadIdMarker></ListMultipartUploadsResult>";
static const char PARTS[] = "<ListPartsResult><Part><LastModified>2026-01-02T03:04:05Z</LastModified></Part>"
                            "<IsTruncated>false</IsTruncated></ListPartsResult>";
static const char UNDELETED[] = "<DeleteResult><Error><Key>p/k</Key><Code>X</Code></Error></DeleteResult>";
static const char COMPLAINT[] = "<Error><Code>SlowDown</Code><Message>two\nlines</Message></Error>";
static const char STS[] = "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>i</AccessKeyId>"
                          "<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken></Credentials>"
                          "</AssumeRoleResult></AssumeRoleResponse>";
static const char JSON[] =
    "{\"Version\": 1, \"AccessKeyId\": \"i\", \"SecretAccessKey\": \"s\", \"Token\": \"t\", "
    "\"Expiration\": \"2026-01-02T03:04:05+01:00\"}";
static const char CONFIG[] =
    "\xef\xbb\xbf[profile \"p\"]\r\nRegion = a\n# b\ns3 =\n  addressing_style = path\n";

static void a_page_is_read_exactly(void **state)
{
    (void)state;
    struct page page = {0};
    assert_null(parse_objects(&page, "p/", BYTES(OBJECTS)));
    assert_int_equal(page.items.count, 2);
    assert_string_equal(page.items.items[0].key, "p/a b+&");
    assert_int_equal(page.items.items[0].size, 5000000000);
    assert_int_equal(page.items.items[0].modified_ms, 1767323045678);
    assert_string_equal(page.items.items[1].key, "p/d/");
    assert_true(page.items.items[1].folder && page.truncated);
    assert_string_equal(page.next, "1+%2F=");

    assert_null(parse_uploads(&page, "p/", BYTES(UPLOADS)));
    assert_string_equal(page.next, "p/k");
    assert_string_equal(page.next_upload, "a/b+c=");
    page_free(&page);
}

static void no_cut_of_a_page_passes_for_a_page(void **state)
{
    (void)state;
    struct page page = {0};
    for (size_t size = 0; size < sizeof OBJECTS - 1; size++)
        assert_non_null(parse_objects(&page, "p/", OBJECTS, size));
    page_free(&page);
}

static void a_dtd_is_refused_in_any_encoding(void **state)
{
    (void)state;
    struct error_reply error_reply;
    assert_true(parse_error_reply(&error_reply, BYTES(COMPLAINT)));
    assert_string_equal(error_reply.message, "two lines");
    assert_false(
        parse_error_reply(&error_reply, BYTES("<!DOCTYPE Error [<!ENTITY e 'x'>]><Error>&e;</Error>")));
    assert_false(parse_error_reply(&error_reply, BYTES("<Error><Code>&e;</Code></Error>")));
    assert_false(parse_error_reply(&error_reply, BYTES("\xff\xfe<\0E\0r\0r\0o\0r\0/\0>\0")));
    assert_false(parse_error_reply(&error_reply, BYTES("<?xml version='1.0' encoding='UTF-7'?>"
                                                       "+ADw-!DOCTYPE Error+AD4-<Error/>")));
}

static void times_in_every_form(void **state)
{
    (void)state;
    const char *const same[] = {
        "2026-01-02T03:04:05Z",          "2026-01-02 03:04:05",      "20260102T030405Z",
        "2026-01-02T04:34:05+01:30",     "2026-01-01T22:04:05-0500", "2026-01-02T03:04:05UTC",
        "2026-01-02T03:04:05.000999999Z"};
    const char *const wrong[] = {"", "2026-01-02", "2026-13-02T03:04:05Z", "2026-01-02T03:04:05 PM",
                                 "1767323045"};
    int64_t ms;
    for (size_t i = 0; i < COUNT_OF(same); i++) {
        assert_true(text_time(same[i], &ms));
        assert_int_equal(ms, 1767323045000);
    }
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_false(text_time(wrong[i], &ms));
}

static void ranges_that_cannot_be(void **state)
{
    (void)state;
    const char *const wrong[] = {"bytes 5-4/9",  "bytes 0-9/9",  "bytes 0-1/*",
                                 "bytes -1-1/9", "bytes 0-1/9x", "bytes 0-1/18446744073709551616"};
    struct content_range range;
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_false(parse_content_range(&range, wrong[i]));
    assert_true(parse_content_range(&range, "bytes 1-5000000000/5000000001"));
    assert_int_equal(range.last, 5000000000);
}

static void check_page(page_parser *parse, const char *data, size_t size)
{
    struct page page = {0};
    if (!parse(&page, "p/", data, size)) {
        assert_true(!page.truncated || page.next);
        for (size_t i = 0; i < page.items.count && parse != parse_parts; i++)
            assert_true(text_starts(page.items.items[i].key, "p/"));
    }
    page_free(&page);
}

/* Whatever a parser lets through may end up in a header. */
static void check_keys(const struct keys *keys, const char *flaw)
{
    assert_true(flaw || (text_is_token(keys->id) && (!*keys->token || text_is_token(keys->token))));
}

static void check_config(const char *data, size_t size)
{
    struct profiles profiles = {0};
    s3ckpt_error error;
    if (ini_parse(&profiles.config, "config", data, size, &error) == S3CKPT_OK) {
        struct setting region = profile_get(&profiles, IN_EITHER, "p", NULL, "region");
        assert_true(!region.value || region.line > 1);
    } else {
        assert_true(text_starts(error.message, "config, line "));
    }
    profiles_free(&profiles);
}

static void check_all(const char *data, size_t size)
{
    page_parser *const pages[] = {parse_objects, parse_uploads, parse_parts, parse_undeleted};
    for (size_t i = 0; i < COUNT_OF(pages); i++)
        check_page(pages[i], data, size);
    struct error_reply error_reply;
    parse_error_reply(&error_reply, data, size);
    assert_false(text_has_control(error_reply.code) || text_has_control(error_reply.message));
    struct keys keys;
    check_keys(&keys, parse_sts_keys(&keys, "AssumeRole", data, size));
    check_keys(&keys, parse_json_keys(&keys, false, data, size));
    check_config(data, size);

    char *text = strndup(data, size);
    assert_non_null(text);
    struct endpoint endpoint;
    assert_true(endpoint_parse(&endpoint, text) ||
                (text_is_token(endpoint.host) && !strchr(endpoint.host, '/')));
    struct buffer words = {0};
    assert_true(parse_command(&words, text) || words.data[words.size - 1] == '\0');
    buffer_free(&words);
    free(text);
}

static void count_print(void *count, const char *format, ...)
{
    (void)format;
    ++*(int *)count;
}

static void mutations_are_survived_in_silence(void **state)
{
    (void)state;
    static const char TELLING[] = "<>/&%\"'\\[]=:; \n\0\xff\xc2";
    const char *const seeds[] = {OBJECTS,
                                 UPLOADS,
                                 PARTS,
                                 UNDELETED,
                                 COMPLAINT,
                                 STS,
                                 JSON,
                                 CONFIG,
                                 "https://[::1]:9000/a/",
                                 "run 'a b' \"c\\\"\" d\\ e"};
    int prints = 0;
    xmlSetGenericErrorFunc(&prints, count_print);
    uint64_t draws = 0;
    for (size_t round = 0; round < (testing_in_full() ? 60000 : 4000); round++) {
        const char *seed = seeds[round % COUNT_OF(seeds)];
        size_t size = strlen(seed);
        char work[1024];
        memcpy(work, seed, size + 1);
        for (uint64_t edits = 1 + hash_mix(++draws) % 3; edits > 0 && size > 1; edits--) {
            uint64_t draw = hash_mix(++draws);
            size_t at = (draw >> 32) % size, run = MIN((draw >> 16) % 40, size - at - 1);
            if (draw % 4 == 0) {
                memmove(work + at, work + at + run, size - at - run);
                size -= run;
            } else if (draw % 4 == 1) {
                memmove(work + at + run, work + at, size - at);
                size += run;
            } else {
                work[at] = (char)(draw % 4 == 2 ? (char)(draw >> 8) : TELLING[run % sizeof TELLING]);
            }
        }
        /* An exact fit, so that the sanitizer sees a read past the end. */
        char *data = malloc(size);
        assert_non_null(data);
        memcpy(data, work, size);
        check_all(data, size);
        free(data);
    }
    xmlSetGenericErrorFunc(NULL, NULL);
    assert_int_equal(prints, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_page_is_read_exactly),
        cmocka_unit_test(no_cut_of_a_page_passes_for_a_page),
        cmocka_unit_test(a_dtd_is_refused_in_any_encoding),
        cmocka_unit_test(times_in_every_form),
        cmocka_unit_test(ranges_that_cannot_be),
        cmocka_unit_test(mutations_are_survived_in_silence),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
